"""Does what a run shares give away which images it was made from?"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy.special import ndtri, softmax

from fedlens.data.images.store import image_refs
from fedlens.display.result import Result
from fedlens.errors import DataError
from fedlens.evaluation.attacks.membership import (
    CLASS,
    LesionAttack,
    Reference,
    are_read,
    attack_metrics,
    attack_scores,
    by_histogram,
    by_leverage,
    by_whitening,
    class_of,
    confidence,
    outputs_from_products,
)
from fedlens.evaluation.attacks.shared import (
    SharedArray,
    scores_around_a_round,
    shared_arrays,
    shared_replies,
)
from fedlens.evaluation.stored_model import StoredModel, by_model, require_files
from fedlens.experiments.run import Run
from fedlens.methods.lesion.masked_images import MaskedImages
from fedlens.methods.ridge import packed_size, unpacked
from fedlens.metrics.intervals import Estimate, named
from fedlens.metrics.site_sums import cell_limits
from fedlens.metrics.validation_counts import BINS, class_cells, coarse_histogram, score_bins
from fedlens.models.checkpoint import FEATURE_SCALE, LESION_HEAD, head_inputs
from fedlens.models.engine import Engine
from fedlens.models.inference import joined
from fedlens.models.limits import vectors_of_version_1
from fedlens.models.measures import unit_vectors
from fedlens.params.privacy import MIN_COUNT

_FOLDS = 5
_Score: TypeAlias = Callable[[np.ndarray, np.ndarray, Reference], np.ndarray] | pd.Series
"""From candidates' features and labels, and a reference, to their scores; or those scores."""


@dataclass(frozen=True)
class Attack:
    target: str
    method: str
    members: str
    """The split that it looks for."""
    places: str


@dataclass(frozen=True, repr=False)
class Membership(Result):
    """Whether what a run shares gives away which images it was made from.

    Attributes:
        attacks: One row for each attack: its `target`, `method`, the split of its `members`, the
            `places` that hold the target, and its metrics.
        metrics: The worst `auc`, `tpr_at_0.01` and `tpr_at_0.1`, each with `_low` and `_high`.
        detected: Whether any attack's AUC is above chance, allowing for their number.
        labels_read: The share of training labels that a Gram matrix gives back, if one is sent.
        scores: Of the attack with the highest AUC, for each image: `member`, `confidence`, `score`.
    """

    run: Run
    scores_by_attack: dict[Attack, pd.DataFrame]
    labels_read: float | None = None

    @cached_property
    def _estimates(self) -> dict[Attack, dict[str, Estimate]]:
        resamples = self.run.params.evaluate.resamples
        return {one: attack_metrics(rows, resamples) for one, rows in self.scores_by_attack.items()}

    @cached_property
    def attacks(self) -> pd.DataFrame:
        rows = [vars(attack) | named(estimates) for attack, estimates in self._estimates.items()]
        return pd.DataFrame(rows).sort_values("auc", ascending=False, ignore_index=True)

    @cached_property
    def metrics(self) -> dict[str, float]:
        table = pd.DataFrame(self._estimates.values())
        return named({name: max(table[name], key=lambda one: one.value) for name in table})

    @property
    def worst(self) -> Attack:
        """The attack with the highest AUC."""
        return max(self._estimates, key=lambda attack: self._estimates[attack]["auc"].value)

    @property
    def scores(self) -> pd.DataFrame:
        return self.scores_by_attack[self.worst]

    @property
    def detected(self) -> bool:
        reach = ndtri(1 - 0.025 / len(self._estimates))  # Bonferroni's correction.
        return any(estimates["auc"].at(reach)[0] > 0.5 for estimates in self._estimates.values())

    def __repr__(self) -> str:
        auc, low, high = (self.metrics[f"auc{end}"] for end in ("", "_low", "_high"))
        return f"Membership attack on {self.worst.target}: AUC {auc:.3f} ({low:.3f} to {high:.3f})"


def audit_membership(run: Run, replies: bool = True) -> Membership:
    """Attack a run's predictions, model folder, sums, exports, copy in MLflow and replies.

    Each attack tries to tell the images that went into its target from the test, or else
    validation, images.

    Args:
        run: What `train` or `load_run` gave.
        replies: Whether to attack what each site sends too, which repeats the first round.

    Returns:
        The `attacks`, with the worst `metrics` and whether a leak was `detected`.

    Examples:
        >>> import fedlens
        >>> audit = fedlens.audit_membership(fedlens.train(fedlens.example_params()))
        >>> sorted(set(audit.attacks["method"]))
        ['confidence', 'margin', 'mean']
    """
    attacker = _Attacker(run)
    scored = {
        Attack("the predictions", "confidence", "train", "any copy"): [attacker.confidences()]
    }
    if replies and "patches" in run.bundle.features and run.params.train.federates:
        attack = Attack("a site's train: decoder", "confidence", "train", "a reply")
        scored[attack] = [attacker.against_updates()]
    if replies and run.params.train.federates and len(rows := attacker.against_histograms()):
        scored[Attack("a site's count_scores", "histogram", "test", "a reply")] = [rows]
    arrays = [*shared_arrays(run), *(shared_replies(run) if replies else ())]
    for array in sorted(arrays, key=lambda array: array.client or ""):
        for attack, rows in attacker.on(array):
            scored.setdefault(attack, []).append(rows)
    tables = {attack: pd.concat(parts, ignore_index=True) for attack, parts in scored.items()}
    scores = {attack: rows.assign(score=attack_scores(rows)) for attack, rows in tables.items()}
    read = float(np.mean(attacker.labels_read)) if attacker.labels_read else None
    return Membership(run, scores, read)


def _as_sent(bins: np.ndarray, groups: np.ndarray, is_coarse: bool) -> np.ndarray:
    """Return one class's histogram, as a real site with the default minimum count sends it."""
    most, step = cell_limits(is_coarse)
    return coarse_histogram(bins, class_cells(bins, 0 * bins, groups, MIN_COUNT, most), step)


def _as_head(values: np.ndarray, width: int, classes: int) -> np.ndarray | None:
    """Return (width, classes), from a layer's weights or from heads with a bias."""
    if values.shape == (classes, width):
        return values.T
    if values.shape[-2:] == (width + 1, classes):
        return values.reshape(-1, width + 1, classes)[:, :-1].mean(axis=0)
    return None


class _Attacker:
    """It has the run's images, and takes the held-out ones for its reference."""

    def __init__(self, run: Run) -> None:
        self._run, self._target = run, run.bundle.target
        self._rows = run.manifest.query("split in ('train', 'val', 'test')")
        if not self._target.is_exclusive:  # Its labels are no classes to compare within.
            self._rows = self._rows.assign(**{CLASS: ""})
        self._unseen = "test" if (self._rows["split"] == "test").any() else "val"
        self.labels_read: list[bool] = []
        self._lesion_attacks: dict[str, LesionAttack] = {}
        self._known: tuple[str | None, list[pd.DataFrame]] = (None, [])

    def confidences(self) -> pd.DataFrame:
        if not len(rows := self._candidates(self._rows)):
            raise DataError(
                "The audit needs held-out images of the classes and sites that trained, and this "
                "run has none. Raise data.split.test, and train again."
            )
        privacy = self._run.bundle.privacy  # It may leave out own models, which are not shared.
        models = [(None, rows)] if privacy and privacy.shared_only else by_model(self._run, rows)
        for client, part in models:
            scores = StoredModel(self._run, client).scores(part)
            rows.loc[part.index, "confidence"] = self._confidence(part, scores)
        return rows

    def against_histograms(self) -> pd.DataFrame:
        """Take half of the held-out groups as a real site's test set, and attack its histograms."""
        rows = self._rows[self._rows["split"] != "train"]
        if not (self._target.is_exclusive and self._run.bundle.shared):
            return rows[:0]
        places = rows.groupby(["client", "label"])["group"].transform(lambda g: g.factorize()[0])
        rows = rows.assign(member=places % 2 == 0, confidence=float("nan"))
        scores = softmax(StoredModel(self._run).scores(rows), axis=1)
        labels, is_coarse = self._target.encode(rows), self._run.bundle.privacy is not None
        for alike in rows.groupby(["client", "label"]).indices.values():
            own = rows.iloc[alike]
            bins, member = score_bins(scores[alike], labels[alike[0]]), own["member"].to_numpy()
            counts = _as_sent(bins[member], own["group"].to_numpy()[member], is_coarse)
            if counts.any() and not member.all():
                rows.loc[own.index, "confidence"] = by_histogram(bins * len(counts) // BINS, counts)
        return rows.dropna(subset="confidence")

    def against_updates(self) -> pd.DataFrame:
        """Score by how much one more round at a site makes a decoder surer of each image."""
        rows = self._candidates(self._rows)
        for client, part in rows.groupby("client"):
            before, after = scores_around_a_round(self._run, client, part)
            gain = self._confidence(part, after) - self._confidence(part, before)
            rows.loc[part.index, "confidence"] = gain
        return rows

    def _confidence(self, rows: pd.DataFrame, scores: np.ndarray) -> np.ndarray:
        if self._run.params.segments:
            return -np.log(self._target.with_scores(rows, scores)["loss"].to_numpy() + 1e-6)
        return confidence(self._labels(rows), scores, self._target.logit_scale)

    def on(self, array: SharedArray) -> Iterator[tuple[Attack, pd.DataFrame]]:
        """Attack an array in whichever way its shape allows, so that a new one is tried too."""
        if array.client is None and not self._run.bundle.shared and "/" not in array.name:
            return  # No model has these arrays as they are.
        owner = "" if array.client is None else "a site's "
        if array.name.endswith(LESION_HEAD[0]):
            if len(rows := self._against_lesion_head(array)):
                yield Attack(owner + array.name, "gradient", "train", ", ".join(array.places)), rows
            return
        # Limits may come from the validation images, who are patients too.
        is_limit = "/" in array.name or array.name.startswith("checks.")
        splits = ["train", *(["val"] if is_limit and self._unseen == "test" else [])]
        for space in self._spaces(array.client):
            if (scores := self._method(array, space)) is None:
                continue
            for split in splits:
                if len(rows := self._scored(space, split, scores[1])):
                    yield (
                        Attack(owner + array.name, scores[0], split, ", ".join(array.places)),
                        rows,
                    )

    def _against_lesion_head(self, array: SharedArray) -> pd.DataFrame:
        path = array.name.rpartition(" ")[2].rpartition(".")[0]
        if path not in self._lesion_attacks:
            require_files(self._rows)
            images = (self._rows, self._engine(None), self._run.params, self._target.classes)
            self._lesion_attacks[path] = LesionAttack(MaskedImages(*images), path)
        scores = self._lesion_attacks[path].scores(array.values)
        rows = self._rows.loc[scores.index]
        rows = self._candidates(rows[rows["client"] == array.client] if array.client else rows)
        return rows.assign(confidence=scores[rows.index])

    def _method(self, array: SharedArray, space: pd.DataFrame) -> tuple[str, _Score] | None:
        values, classes, width = (
            array.values.astype(np.float64),
            len(self._target.classes),
            space.shape[1],
        )
        if values.shape == (width,):
            return "mean", lambda x, _, reference: reference.by_mean(x, values)
        if (head := _as_head(values, width, classes)) is not None:
            raw = head / np.reshape(array.siblings.get(FEATURE_SCALE, 1), (-1, 1))
            by_head = Reference.by_head if self._target.is_exclusive else Reference.by_regression
            return "margin", lambda x, labels, reference: by_head(reference, x, labels, raw)
        if values.shape == (packed_size(width, classes),):
            inputs, products = head_inputs(space.to_numpy(), array.siblings), unpacked(values)
            rows = self._rows.loc[space.index]
            is_read = are_read(outputs_from_products(inputs, products), self._labels(rows))
            self.labels_read += is_read[rows["split"] == "train"].tolist()
            scores = by_leverage(inputs, products[: width + 1, : width + 1])
        elif values.shape[1:] == (width,) and array.name.endswith("whitening"):
            centre = array.siblings[array.name.replace("whitening", "centre")]
            scores = by_whitening(space.to_numpy(), centre, values)
        elif values.shape[1:] == (width,):
            scores = by_leverage(space.to_numpy(), values)
        else:
            return None
        return "leverage", pd.Series(scores, space.index)

    def _scored(self, space: pd.DataFrame, split: str, score: _Score) -> pd.DataFrame:
        """Score each fold of the candidates, with the other held-out images as the reference."""
        every = self._rows.loc[space.index]
        rows = self._candidates(every, split)
        if isinstance(score, pd.Series):
            return rows.assign(confidence=score[rows.index])
        others = every[~every["split"].isin(("train", split))]
        folds = pd.Series(pd.factorize(every["group"], sort=True)[0] % _FOLDS, every.index)
        for fold, part in rows.groupby(folds):
            if (known := others.index[folds[others.index] != fold]).empty:
                return rows[:0]
            features, reference = space.loc[part.index], Reference(space.loc[known].to_numpy())
            scores = score(features.to_numpy(), self._labels(part), reference)
            rows.loc[part.index, "confidence"] = scores
        return rows

    def _candidates(self, rows: pd.DataFrame, split: str = "train") -> pd.DataFrame:
        rows = rows[rows["split"].isin((split, self._unseen))]
        rows = rows.assign(member=rows["split"] == split, confidence=float("nan"))
        # A class that a client has on one side only would tell membership by itself.
        return rows[
            rows.groupby([class_of(rows), "client"])["member"].transform("nunique") == 2
        ].copy()

    def _spaces(self, client: str | None) -> list[pd.DataFrame]:
        """Give a model's images as each kind of vector that a statistic may be of."""
        if self._known[0] != client or not self._known[1]:  # One model at a time.
            rows = self._rows
            require_files(rows := rows[rows["client"] == client] if client else rows)
            engine, images = self._engine(client), image_refs(rows)
            outputs, measures = joined(engine.outputs(images)), engine.measures(images)
            spaces = (
                outputs.features,
                unit_vectors(measures, outputs.embedding),
                vectors_of_version_1(measures, outputs.features),
            )
            self._known = (client, [pd.DataFrame(x.double().numpy(), rows.index) for x in spaces])
        return self._known[1]

    def _engine(self, client: str | None) -> Engine:
        bundle = self._run.bundle
        usual = None if bundle.shared else bundle.clients[0]
        return StoredModel(self._run, client if client in bundle.clients else usual).engine

    def _labels(self, rows: pd.DataFrame) -> np.ndarray:
        return self._target.as_outputs(self._target.encode(rows))
