"""Calibrating a stored run: a warm-up, a temperature, a threshold. No test image chooses."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from fedlens.errors import DataError, ParamsError, StorageError
from fedlens.evaluation.calibration.calibrated import Calibrated
from fedlens.evaluation.calibration.summary import AS_TRAINED, CALIBRATED, WARMED_UP
from fedlens.evaluation.choice import Overrides, with_settings
from fedlens.evaluation.deployed import DeployedCalibration, as_gathered
from fedlens.evaluation.stored_model import Pixels, StoredModel, by_model, missing_files
from fedlens.experiments.run import Run
from fedlens.metrics.calibration import TEMPERATURES, fit_temperature, threshold_for
from fedlens.metrics.intervals import (
    DECISION,
    Estimate,
    estimate,
    labels_and_probabilities,
    probability_columns,
)
from fedlens.models.adjustment import (
    Adjustment,
    batch_norms,
    read_calibration,
    warm_up,
    warm_up_batches,
)
from fedlens.params.evaluate import Evaluate
from fedlens.progress import log

FEWEST_IMAGES = 10

Scores = Mapping[str, Estimate]


def calibrate(run: Run, overrides: Overrides = None) -> Calibrated:
    """Fit `evaluate.calibration`, and store it in the run's bundle, in place of any earlier one.

    What the earlier one was asked for stays, so that a plain second call drops no threshold.
    A deployed run was calibrated at its sites, and that is returned.
    """
    if run.deployed:
        return DeployedCalibration.of(as_gathered(run, overrides))
    try:
        earlier = read_calibration(run.model_dir)
    except StorageError:
        log.warning("The stored calibration is damaged. A new one is fitted from the run's params.")
        earlier = None
    asked = {"evaluate.calibration": earlier[2]["settings"]} if earlier else {}
    run = with_settings(with_settings(run, asked), overrides)
    calibrated = _Fitting(run, run.params.evaluate).fit()
    calibrated.store()
    return calibrated


@dataclass
class _Fitting:
    run: Run
    settings: Evaluate
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        bundle, manifest, wanted = self.run.bundle, self.run.manifest, self.settings.calibration
        self.classes, self.pixels = bundle.classes, Pixels(self.run)
        self.positive = bundle.positive_index
        self.val = self.run.predictions.query("split == 'val'")
        self.set = manifest.query("split == 'calibration'")
        if wanted.data == "calibration" and not len(self.set):
            raise DataError(
                "evaluate.calibration.data is calibration, and this run has no such set. Train "
                "with a source whose role is calibration, or use val."
            )
        if wanted.data == "val":
            self.set = self.set.head(0)
        if wanted.sensitivity and self.positive is None:
            raise ParamsError(
                "evaluate.calibration.sensitivity needs a positive class. Train with data.positive."
            )
        self.warms_up = wanted.warm_up != "never" and self._can_warm_up()

    def _can_warm_up(self) -> bool:
        if not batch_norms(self.run.bundle.network(*self.run.bundle.clients[:1])):
            self.notes.append("The model has no BatchNorm, so there is nothing to warm up.")
        elif self.settings.calibration.warm_up == "auto" and missing_files(self.run.predictions):
            self.notes.append("No warm-up was tried, since the run's images have moved.")
        else:
            return True
        return False

    def fit(self) -> Calibrated:
        bundle, predictions = self.run.bundle, self.run.predictions
        by_site = self.settings.calibration.scope == "site"
        served = dict(by_model(self.run, predictions))
        if by_site and not bundle.clients:
            own = predictions[predictions["split"] != "external"]
            fitting = {n: rows for n, rows in own.groupby("client") if self._stands_alone(n, rows)}
            served = fitting | {None: predictions.drop(own.index[own["client"].isin(fitting)])}
        adjustments, stages = {}, [predictions.assign(Stage=AS_TRAINED)]
        for owner in dict.fromkeys([*[None] * bundle.shared, *bundle.clients, *served]):
            val = self.val if owner is None else self.val[self.val["client"] == owner]
            on_set = len(self.set) and not (by_site and owner is not None)
            rows = served.get(owner, predictions.head(0))
            adjustments[owner], own = self._fit_one(owner, self.set if on_set else val, val, rows)
            stages += own
        if by_site and not bundle.clients:  # So that `predict` knows every site by name.
            sites = predictions.loc[predictions["split"] != "external", "client"].unique()
            adjustments |= {site: adjustments[None] for site in sites if site not in adjustments}
        if bundle.privacy:
            self.notes.append("The images that calibrate are outside the privacy guarantee.")
        wanted, source = self.settings.calibration, self._source()
        return Calibrated(self.run, wanted, source, adjustments, pd.concat(stages), self.notes)

    def _source(self) -> str:
        bundle, on_set = self.run.bundle, len(self.set)
        common = f"{len(self.val):,} validation images"
        if on_set:
            common = f"{on_set:,} images of the calibration set"
        if not (self.settings.calibration.scope == "site" or (bundle.clients and not on_set)):
            return common
        own = "each site's own validation images"
        return f"{own}, and {common} for any other site" if bundle.shared else own

    def _stands_alone(self, site: str, rows: pd.DataFrame) -> bool:
        val = rows[rows["split"] == "val"]
        has_positive = (val["label"] == self.run.bundle.positive).any()
        if not (
            enough := _enough(val) and (has_positive or not self.settings.calibration.sensitivity)
        ):
            self.notes.append(
                f"{site} has fewer than {FEWEST_IMAGES} validation images, or lacks a class that "
                "is needed, and takes the global calibration."
            )
        return enough

    def _fit_one(
        self, owner: str | None, fitting: pd.DataFrame, val: pd.DataFrame, served: pd.DataFrame
    ) -> tuple[Adjustment, list[pd.DataFrame]]:
        """One model's adjustment, and its predictions at each stage for the rows that it serves."""
        wanted, model = self.settings.calibration, owner if self.run.bundle.clients else None
        who = owner or "The shared model"
        rows = pd.concat([fitting, val, served]).drop_duplicates("image_id").set_index("image_id")
        rows = rows.assign(image_id=rows.index)
        fitting, val, served = (rows.loc[part["image_id"]] for part in (fitting, val, served))
        logits, stages = self._logits(model, rows), []
        adjustment = self._with_temperature(Adjustment(), fitting, logits)
        if self.warms_up and len(fitting) > 1:
            network, shuffled = self.pixels.network(model), fitting.sort_values("digest")
            parts = warm_up_batches(len(fitting))
            statistics = warm_up(network, (self.pixels.of(shuffled.iloc[part]) for part in parts))
            new_logits = pd.DataFrame(self.pixels.logits(network, rows), rows.index)
            warmed = self._with_temperature(Adjustment(statistics=statistics), fitting, new_logits)
            stages.append(self._predict(warmed, served, new_logits).assign(Stage=WARMED_UP))
            before, after = (
                self._predict(adjustment, val, logits),
                self._predict(warmed, val, new_logits),
            )
            if self._keeps_warm_up(f"{who}, warmed up on {len(fitting):,} images", before, after):
                adjustment, logits = warmed, new_logits
        if wanted.temperature and not _enough(fitting):
            self.notes.append(
                f"{who} has fewer than {FEWEST_IMAGES} images to calibrate on, or one class only, "
                "and keeps temperature 1. Raise data.split.val, or add a calibration set."
            )
        elif not TEMPERATURES[0] * 1.01 < adjustment.temperature < TEMPERATURES[1] / 1.01:
            self.notes.append(f"{who} has a temperature at the end of its range; distrust it.")
        if wanted.sensitivity:
            chosen_on = self._predict(adjustment, val if len(val) else fitting, logits)
            adjustment = replace(adjustment, threshold=self._threshold(owner, chosen_on))
        return adjustment, [
            *stages,
            self._predict(adjustment, served, logits).assign(Stage=CALIBRATED),
        ]

    def _logits(self, model: str | None, rows: pd.DataFrame) -> pd.DataFrame:
        """Stored probabilities serve where this model made them, so most runs need no image."""
        known = dict(by_model(self.run, self.run.predictions)).get(model, self.val.head(0))
        stored = np.log(labels_and_probabilities(known, self.classes)[1].clip(1e-300))
        logits = pd.DataFrame(stored, known["image_id"]).reindex(rows.index)
        if len(new := rows[logits[0].isna()]):
            logits.loc[new.index] = StoredModel(self.run, model).logits(new)
        return logits

    def _with_temperature(
        self, adjustment: Adjustment, fitting: pd.DataFrame, logits: pd.DataFrame
    ) -> Adjustment:
        if not (self.settings.calibration.temperature and _enough(fitting)):
            return adjustment
        labels = pd.Index(self.classes).get_indexer(fitting["label"])
        temperature = fit_temperature(labels, logits.loc[fitting.index].to_numpy())
        return replace(adjustment, temperature=temperature)

    def _predict(
        self, adjustment: Adjustment, rows: pd.DataFrame, logits: pd.DataFrame
    ) -> pd.DataFrame:
        probabilities = adjustment.probabilities(logits.loc[rows.index].to_numpy(float))
        decided = np.array(self.classes)[adjustment.decide(probabilities, self.positive)]
        columns = probability_columns(probabilities, self.classes)
        return rows.reset_index(drop=True).assign(**columns, **{DECISION: decided})

    def _keeps_warm_up(self, what: str, before: pd.DataFrame, after: pd.DataFrame) -> bool:
        def scores(rows: pd.DataFrame) -> dict[str, Estimate]:
            return estimate(rows, self.classes, None, self.settings.resamples)

        pair = (scores(before), scores(after)) if _enough(before) else None
        keeps, note = judge_warm_up(what, pair, self.settings.calibration.warm_up == "always")
        self.notes.append(note)
        return keeps

    def _threshold(self, owner: str | None, rows: pd.DataFrame) -> float | None:
        positive, target = self.run.bundle.positive, self.settings.calibration.sensitivity
        is_positive = (rows["label"] == positive).to_numpy()
        who = owner or "The shared model"
        if owner and not is_positive.any():
            self.notes.append(f"{who} has no positive validation image, and so no threshold.")
            return None
        if not (target and is_positive.any()):
            raise DataError(
                f"{who} has no validation image of '{positive}' to choose a threshold on. Raise "
                "data.split.val and train again, or leave evaluate.calibration.sensitivity out."
            )
        if (1 - target) * is_positive.sum() < 1 - 1e-9:
            self.notes.append(
                f"{who} has {is_positive.sum()} positive validation image(s), so the threshold "
                "hangs on the least suspicious one. Expect another sensitivity on new patients."
            )
        return threshold_for(target, is_positive, rows[f"p_{positive}"].to_numpy())


def _enough(rows: pd.DataFrame) -> bool:
    return len(rows) >= FEWEST_IMAGES and rows["label"].nunique() > 1


def judge_warm_up(
    what: str, scores: tuple[Scores, Scores] | None, always: bool
) -> tuple[bool, str]:
    """The choice and a note, from validation scores before and after, if there are enough."""
    if scores is None:
        ending = "kept unchecked" if always else "not kept"
        return always, f"{what}: there are too few validation images to judge, so it is {ending}."
    old, new = scores
    gain = new["auc"].value - old["auc"].value
    helps = (new["loss"] - old["loss"]).interval[1] < 0 and gain >= 0
    harms = gain < 0 and new["loss"].value > old["loss"].value
    verdict = "helps" if helps else "harms it" if harms else "makes no sure difference"
    ending = "kept" if helps else "kept only because warm_up is always" if always else "not kept"
    return helps or always, (
        f"{what}: validation AUC goes from {old['auc'].value:.3f} to {new['auc'].value:.3f}, "
        f"and loss from {old['loss'].value:.3f} to {new['loss'].value:.3f}. Warm-up {verdict}, "
        f"and is {ending}."
    )
