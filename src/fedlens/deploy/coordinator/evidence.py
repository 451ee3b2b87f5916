"""Gathering a deployed run's metrics, gains and calibration from its sites."""

import json
import uuid
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fedlens.abstention.statistics import ServedModel
from fedlens.deploy.coordinator.scoring import SiteScores
from fedlens.deploy.site.own_models import (
    BatchNormMoments,
    KeepCalibration,
    KeepLimits,
    TrainAlone,
    TryBatchNorm,
)
from fedlens.deploy.site.reporting import OwnLesionMetrics
from fedlens.errors import listed
from fedlens.evaluation import lesions
from fedlens.evaluation.calibration.calibrated import summarize_calibration
from fedlens.experiments.abstention import store_limits
from fedlens.experiments.calibration import NO_BATCH_NORM, Fit, WarmUp, as_views
from fedlens.experiments.continuing import rounds_before
from fedlens.experiments.evidence import Evidence
from fedlens.experiments.recording import update_metrics
from fedlens.experiments.run import Run
from fedlens.experiments.served import AS_TRAINED, CALIBRATED, WARMED_UP, served_metrics
from fedlens.experiments.tracking import Tracker, update_logged_bundle
from fedlens.federation.sites import Sites
from fedlens.metrics.calibration import CalibrationSummary
from fedlens.metrics.held_out import Model, ScoringSpecs
from fedlens.metrics.tables import (
    gain_notes,
    gain_table,
    inputs_table,
    metric_table,
    pooling_warnings,
    results_of,
    site_label,
    too_few_notes,
)
from fedlens.models.adjustment import (
    Adjustment,
    Adjustments,
    batch_norms,
    statistics_from_moments,
    write_calibration,
)
from fedlens.models.bundle import Bundle
from fedlens.models.checkpoint import Arrays
from fedlens.params import Params, load_params
from fedlens.progress import log
from fedlens.storage.array_files import read_arrays
from fedlens.storage.files import writing


def calibrate_at_sites(
    run: Run, scores: SiteScores, warm_up: WarmUp | None = None
) -> tuple[Fit, list[Path]]:
    """Store the shared calibration in the bundle, and each site's in its own copy."""
    bundle, roster = run.bundle, scores.roster
    personal = roster.holding("train", roster.scoring) if roster.personal else []
    params = run.params.model_copy(update={"evaluate": scores.settings})
    release = SiteScores.noisy_scores if bundle.privacy else None
    fit = Fit(scores, params, personal, roster.scores_shared or not personal, warm_up, release)
    views = as_views(fit.views)
    if views.own:
        fit.notes.append("A site's own calibration is in its own copy of the model.")
    scores.sites().ask(KeepCalibration(views=views, facts=fit.facts()))
    adjustments: Adjustments = {None: fit.adjustments.get(None, Adjustment())}
    with writing(bundle.folder):
        return fit, write_calibration(
            bundle.folder, uuid.uuid4().hex[:12], adjustments, fit.facts()
        )


def store_served(run: Run, scores: SiteScores, fit: Fit) -> Evidence:
    """Write the evidence of the calibrated models."""
    served = _served(scores, fit)
    evidence = Evidence(
        roster=scores.roster,
        settings=scores.settings,
        split=scores.splits[0],
        metrics=metric_table(served),
        results=results_of(served),
        warnings=pooling_warnings(served) + too_few_notes(served),
    )
    evidence.write(run.folder)
    return evidence


def served_figures(scores: SiteScores, fit: Fit) -> tuple[dict[str, float], list[str]]:
    """Return the metrics of the calibrated models, and notes on them."""
    served, shared = _served(scores, fit), None
    if None in fit.views and len(fit.views) > 1:
        shared = replace(scores, served=ScoringSpecs(usual=fit.views[None]))
    return served_metrics(served, shared), fit.warnings + served.notes + too_few_notes(served)


def _served(scores: SiteScores, fit: Fit) -> SiteScores:
    return replace(scores, served=as_views(fit.views))


def gather_evidence(run: Run, scores: SiteScores, tracker: Tracker) -> None:
    """Calibrate with any warm-up, and store the figures of the model as it is then served."""
    log.info("Calibrating")
    fit, files = calibrate_at_sites(run, scores, _WarmUp(run.bundle, scores))
    update_logged_bundle(run.run_id, files)
    evidence = store_served(run, scores, fit)
    update_metrics(run, served_figures(scores, fit)[0])
    _gather_limits(run, scores, fit)
    more: dict[str, object] = {"calibration": _summary(scores, fit)}
    log.info("Comparing each site's result with training alone")
    more |= _compare(_served(scores, fit), run.params)
    if OwnLesionMetrics.is_needed(run.params):
        log.info("Scoring the lesion head")
        more["lesions"] = _lesion_metrics(scores)
    tracker.log_file(evidence.model_copy(update=more).write(run.folder))


def _gather_limits(run: Run, scores: SiteScores, fit: Fit) -> None:
    """Fit the limits for abstaining, and store them in the bundle and in each site's own copy."""
    scores, refusal = scores.among(scores.roster.scoring), None
    params = load_params(run.params, {"evaluate": scores.settings.model_dump()})
    asked = dict.fromkeys([*scores.holding("train"), *scores.holding("val")])
    if unwilling := [name for name in asked if not scores.roster.sites[name].feature_sums]:
        refusal = f"The policy of {listed(unwilling)} rules out sums of features."

    def holding(which: ServedModel, split: str) -> Sites:
        has_own = fit.personal and not which.shared
        return (scores.among(fit.personal) if has_own else scores).sites(split)

    file = store_limits(run.bundle, params, holding, fit, refusal)
    scores.sites().ask(KeepLimits(model=read_arrays(file)[0]))
    update_logged_bundle(run.run_id, [file])


def _lesion_metrics(scores: SiteScores) -> pd.DataFrame:
    records = []
    for split in dict.fromkeys([scores.splits[0], "external"]):
        task = OwnLesionMetrics(split=split)
        for name, reply in scores.sites(split).ask(task).items():
            rows = json.loads(str(reply.report["metrics"]))
            records += [(*row, site_label(name, split)) for row in rows]
    return pd.DataFrame(records, columns=[*lesions.COLUMNS, "images_of"])


def _compare(scores: SiteScores, params: Params) -> dict[str, object]:
    """Return the evidence of gains, with its notes. Each willing site trains alone first."""
    earlier = rounds_before(params)
    roster, baselines = scores.roster, scores.settings.baselines
    trainers, notes = roster.holding("train"), gain_notes(len(roster.sites))
    wanted = roster.holding("test", trainers) * ("standalone" in baselines)
    willing = tuple(name for name in wanted if roster.sites[name].baseline)
    if unwilling := [name for name in wanted if name not in willing]:
        notes.append(f"The policy of {listed(unwilling)} rules out a model trained alone.")
    if "centralized" in baselines:
        notes.append("There is no pooled baseline: that would take all images in one place.")
    scores.among(willing).sites().ask(TrainAlone(earlier_rounds=earlier))
    scores = replace(scores, trained_alone=willing)
    train_images = {name: roster.images("train", [name]) for name in trainers}
    table = gain_table(scores, ["alone", "federated"], train_images, roster.holding("external"))
    evidence = {"comparison": table, "notes": tuple(notes)}
    if not (willing and params.data.covariates and params.model.inputs == "both"):
        return evidence
    for inputs in ("covariates", "images"):
        scores.among(willing).sites().ask(TrainAlone(earlier_rounds=earlier, inputs=inputs))
    return evidence | {"inputs": inputs_table(scores, "alone")}


def _summary(scores: SiteScores, fit: Fit) -> CalibrationSummary:
    views, stages = as_views(fit.views), {AS_TRAINED: ScoringSpecs()}
    if None in fit.warmed or fit.warmed.keys() >= set(scores.holding(scores.splits[0])):
        stages[WARMED_UP] = as_views(fit.warmed)
    return summarize_calibration(scores, stages | {CALIBRATED: views}, views, fit.params.aim)


class _WarmUp:
    def __init__(self, bundle: Bundle, scores: SiteScores) -> None:
        self._layers, self._scores = batch_norms(bundle.architecture()), scores

    def why_not(self, owner: str | None) -> str | None:
        roster = self._scores.roster
        if not self._layers:
            return NO_BATCH_NORM
        if unwilling := [name for name, facts in roster.sites.items() if not facts.warm_up]:
            return f"The policy of {listed(unwilling)} rules out a warm-up."
        if owner is None and roster.personal:
            return "Only the sites' own models are warmed up, and not the shared one."
        return None

    def __call__(self, owner: str | None, split: str) -> tuple[Model, Arrays]:
        scores = self._scores.among([owner]) if owner else self._scores
        if owner:
            scores.sites().ask(TryBatchNorm(split=split))
            return "own_warmed", {}
        task = BatchNormMoments(split=split)
        total, images = scores.sites(split).sum(task).arrays, scores.roster.images(split)
        statistics = statistics_from_moments({path: sums / images for path, sums in total.items()})
        scores.sites().ask(TryBatchNorm(model=statistics))
        return "warmed", statistics
