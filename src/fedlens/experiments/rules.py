"""How one model's rule is fitted to left-out scores, for each kind of target."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedlens.experiments.private_scores import ROWS_A_GROUP, Release, noisy_line
from fedlens.metrics.decisions import conformal_rank, smoothed_shares
from fedlens.metrics.held_out import LEFT_OUT, HeldOutScores, Model, ScoringSpec, ScoringSpecs
from fedlens.metrics.numbers import Line
from fedlens.params import Params
from fedlens.params.target import Kind

FEWEST_IMAGES = 10
NO_OPERATING_POINT = "so it predicts its most probable class, which may miss most cases"
# A model that is no better than chance keeps this much of its spread, and so its ranking.
_SLOPES = (0.05, 100.0)
# From noisy histograms that are worth fewer exact cases, a line adds error to most models.
_FEWEST_UNDER_NOISE = 100


@dataclass
class Rules:
    """It changes nothing, as for masks, and for findings, each of which has a rule of its own."""

    params: Params
    scales: bool
    """Whether the outputs are to be rescaled."""
    release: Release | None = None
    """Under DP, all that may be learnt of the scores."""
    notes: list[str] = field(default_factory=list)

    def stands_alone(self, own: HeldOutScores) -> bool:
        """Return whether one site has enough left-out scores for a rule of its own."""
        return True

    def count(self, scores: HeldOutScores, split: str, model: Model) -> int:
        """Return the cases that a rule rests on."""
        return 0

    def scaled(self, scores: HeldOutScores, model: Model, split: str) -> ScoringSpec:
        return ScoringSpec(model=model)

    def decided(self, who: str, scores: HeldOutScores, view: ScoringSpec) -> ScoringSpec:
        """Add the operating point."""
        return view


class ClassRules(Rules):
    def stands_alone(self, own: HeldOutScores) -> bool:
        counts, column = own.class_counts(LEFT_OUT), own.column
        return are_enough(counts) and (column is None or bool(counts[column]))

    def count(self, scores: HeldOutScores, split: str, model: Model) -> int:
        return int(scores.class_counts(split, model).sum())

    def scaled(self, scores: HeldOutScores, model: Model, split: str) -> ScoringSpec:
        if not (self.scales and are_enough(scores.class_counts(split, model))):
            return ScoringSpec(model=model)
        with_offsets = self.params.evaluate.calibration.operating_point
        rule = scores.scaling(split, model, with_offsets)
        return ScoringSpec(model=model, temperature=rule.temperature, offsets=rule.offsets)

    def decided(self, who: str, scores: HeldOutScores, view: ScoringSpec) -> ScoringSpec:
        split = _deciding_split(scores, view)
        counts, column = scores.class_counts(split, view.model), scores.column
        if self.scales and not view.rescales:
            self.notes.append(
                f"{who} has fewer than {FEWEST_IMAGES} images to calibrate on, or one class only, "
                "and keeps its probabilities. Raise data.split.val, or add a calibration set."
            )
        if (aim := self.params.aim) is None:
            return view
        changes: dict[str, Any] = {}
        if view.offsets and (column is None or len(counts) > 2):
            priors = smoothed_shares(counts)
            if scores.holding_left_out_training(view.model):
                priors[counts == 0] = 1  # These sites have no such patients to miss.
            changes["priors"] = tuple(priors.tolist())
        elif self.release and column is None and counts.any():
            # The noise outweighs a class, so each has one patient more than it seems to.
            changes["priors"] = tuple(smoothed_shares(counts + ROWS_A_GROUP).tolist())
        if column is not None:
            cases = counts[column] if aim.metric == "sensitivity" else counts.sum() - counts[column]
            if cases:
                changes["threshold"] = scores.score_counts(
                    split, ScoringSpecs(usual=view)
                ).threshold(aim)
            if cases and not conformal_rank(aim.value, cases, cases):
                self.notes.append(
                    f"{who} has {cases} left-out image(s) to set its {aim.metric} by, which are "
                    f"too few to aim at {aim.value:g}. Expect another on new patients."
                )
        if ("priors" if column is None else "threshold") in changes:
            return view.model_copy(update=changes)
        if column is not None or self.params.evaluate.calibration.temperature:
            self.notes.append(
                f"{who} has too few left-out scores for an operating point, {NO_OPERATING_POINT}. "
                "Raise data.split.val, and train again."
            )
        return view


class NumberRules(Rules):
    """A straight line from the predictions to the true values undoes a ridge's shrinkage."""

    def stands_alone(self, own: HeldOutScores) -> bool:
        return self._line(own, LEFT_OUT, ScoringSpec()) is not None

    def count(self, scores: HeldOutScores, split: str, model: Model) -> int:
        line = self._line(scores, split, ScoringSpec(model=model))
        return round(line.cases) if line else 0

    def scaled(self, scores: HeldOutScores, model: Model, split: str) -> ScoringSpec:
        view = ScoringSpec(model=model)
        if not (self.scales and (line := self._line(scores, split, view))):
            return view
        if self.params.privacy.dp and line.cases < _FEWEST_UNDER_NOISE:
            self.notes.append(
                "This private model keeps its predictions as trained, since its validation "
                "patients are too few to correct them under the noise. Raise data.split.val."
            )
            return view
        slope, (true_mean, said_mean) = line.covariance / line.said_variance, line[1:3]
        # Few cases, or much noise, leave the line in doubt, and so near to no change at all.
        error = max(line.true_variance - slope * line.covariance, 1e-9) / line.cases
        slope = np.clip(1 + _sure_part(slope - 1, error / line.said_variance), *_SLOPES)
        offset = said_mean + _sure_part(true_mean - said_mean, error) - slope * said_mean
        return ScoringSpec(model=model, temperature=1 / slope, offsets=(offset,))

    def _line(self, scores: HeldOutScores, split: str, view: ScoringSpec) -> Line | None:
        if not scores.holding(split, view.model):
            return None
        line = (
            noisy_line(scores, self.release, split, view.model)
            if self.release and self.params.privacy.dp
            else scores.line(split, view)
        )
        is_usable = (
            line.cases >= FEWEST_IMAGES and min(line.true_variance, line.said_variance) > 1e-9
        )
        return line if is_usable else None


class GradeRules(NumberRules):
    """The probabilities are scaled as those of classes are, and the expected grade is cut."""

    def scaled(self, scores: HeldOutScores, model: Model, split: str) -> ScoringSpec:
        scales = self.scales and not self.release  # The budget goes to the cut points.
        return ClassRules(self.params, scales).scaled(scores, model, split)

    def decided(self, who: str, scores: HeldOutScores, view: ScoringSpec) -> ScoringSpec:
        """Stretch the expected grades to the true ones' spread, which gives the best kappa."""
        if not self.params.evaluate.calibration.operating_point:
            return view
        if not (line := self._line(scores, _deciding_split(scores, view), view)):
            self.notes.append(
                f"{who} has fewer than {FEWEST_IMAGES} left-out images, or one grade only, so it "
                "rounds its expected grade. Raise data.split.val, and train again."
            )
            return view
        halfway = np.arange(len(scores.classes) - 1) + 0.5 - line.true_mean
        points = line.said_mean + halfway * (line.said_variance / line.true_variance) ** 0.5
        return view.model_copy(update={"cut_points": tuple(points.tolist())})


RULES: dict[Kind, type[Rules]] = {
    "classes": ClassRules,
    "ordinal": GradeRules,
    "multilabel": Rules,
    "number": NumberRules,
    "mask": Rules,
}


def are_enough(counts: np.ndarray) -> bool:
    return bool(counts.sum() >= FEWEST_IMAGES and (counts > 0).sum() > 1)


def _deciding_split(scores: HeldOutScores, view: ScoringSpec) -> str:
    return LEFT_OUT if scores.holding(LEFT_OUT, view.model) else "calibration"


def _sure_part(change: float, variance: float) -> float:
    """Shrink a change towards 0, as far as chance could have given it."""
    return change**3 / (change**2 + variance)
