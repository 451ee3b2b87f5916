"""Gathering a deployed run's metrics, gains and calibration from its sites."""

import json
import uuid
from dataclasses import replace

import pandas as pd

from fedlens.deploy.coordinator.abstention import gather_limits
from fedlens.deploy.coordinator.scoring import SiteScores
from fedlens.errors import listed
from fedlens.evaluation import lesions
from fedlens.evaluation.calibration.fitting import Fit, Models, as_views
from fedlens.evaluation.calibration.summary import (
    AS_TRAINED,
    CALIBRATED,
    WARMED_UP,
    summarize_calibration,
)
from fedlens.experiments.continuing import rounds_before
from fedlens.experiments.evidence import Evidence
from fedlens.experiments.run import Run
from fedlens.experiments.tracking import Tracker, update_logged_bundle
from fedlens.metrics.calibration import CalibrationSummary
from fedlens.metrics.held_out import Model, Views
from fedlens.metrics.tables import (
    gain_notes,
    gain_table,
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
from fedlens.progress import log
from fedlens.storage.files import writing
from fedlens.strategies.protocol import Task


def metrics_evidence(scores: SiteScores) -> Evidence:
    return Evidence(
        roster=scores.roster,
        settings=scores.settings,
        split=scores.splits[0],
        metrics=metric_table(scores),
        results=results_of(scores),
        warnings=pooling_warnings(scores) + too_few_notes(scores),
    )


def gather_evidence(run: Run, scores: SiteScores, tracker: Tracker) -> None:
    evidence = metrics_evidence(scores)
    log.info("Comparing each site's result with training alone")
    comparison, notes = _compare(scores, rounds_before(run.params))
    log.info("Calibrating")
    more = {"comparison": comparison, "notes": tuple(notes), "calibration": _calibrate(run, scores)}
    if "lesion" in run.bundle.features:
        log.info("Scoring the lesion head")
        more["lesions"] = _lesion_metrics(scores)
    tracker.log_file(evidence.model_copy(update=more).write(run.folder))


def _lesion_metrics(scores: SiteScores) -> pd.DataFrame:
    records = []
    for split in dict.fromkeys([scores.splits[0], "external"]):
        task = Task("own_lesion_metrics", config={"split": split})
        for name, reply in scores.sites(split).ask(task).items():
            rows = json.loads(str(reply.report["metrics"]))
            records += [(*row, site_label(name, split)) for row in rows]
    return pd.DataFrame(records, columns=[*lesions.COLUMNS, "images_of"])


def _compare(scores: SiteScores, earlier: int) -> tuple[pd.DataFrame, list[str]]:
    """Each site that is willing trains alone first."""
    roster, baselines = scores.roster, scores.settings.baselines
    trainers, notes = roster.holding("train"), gain_notes(len(roster.sites))
    wanted = roster.holding("test", trainers) * ("standalone" in baselines)
    willing = tuple(name for name in wanted if roster.sites[name].baseline)
    if unwilling := [name for name in wanted if name not in willing]:
        notes.append(f"The policy of {listed(unwilling)} rules out a model trained alone.")
    if "centralized" in baselines:
        notes.append("There is no pooled baseline: that would take all images in one place.")
    scores.among(willing).sites().ask(Task("train_alone", config={"earlier": earlier}))
    scores = replace(scores, trained_alone=willing)
    train_images = {name: roster.images("train", [name]) for name in trainers}
    table = gain_table(scores, ["alone", "federated"], train_images, roster.holding("external"))
    return table, notes


def _calibrate(run: Run, scores: SiteScores) -> CalibrationSummary:
    """The shared calibration goes in the run's bundle, and each site's in its own copy."""
    wanted = scores.settings.calibration
    fit = Fit(_SiteModels(run.bundle, scores), wanted)
    views, stages = as_views(fit.views), {AS_TRAINED: Views()}
    if None in fit.warmed or fit.warmed.keys() >= set(scores.holding(scores.splits[0])):
        stages[WARMED_UP] = as_views(fit.warmed)
    summary = summarize_calibration(scores, stages | {CALIBRATED: views}, views, wanted.sensitivity)
    scores.sites().ask(Task("keep_calibration", config={"views": views.model_dump_json()}))
    notes = fit.notes + ["A site's own calibration is in its own copy of the model."] * bool(
        views.own
    )
    if scores.roster.personal and scores.roster.shared:
        notes.append("The shared model is not calibrated: each site has scored its own model only.")
    facts = {"settings": wanted.model_dump(), "source": fit.source, "notes": notes}
    shared: Adjustments = {None: fit.adjustments.get(None, Adjustment())}
    with writing(run.folder):
        files = write_calibration(run.model_dir, uuid.uuid4().hex[:12], shared, facts)
    update_logged_bundle(run.run_id, files)
    gather_limits(run, scores, any(view.model != "trained" for view in fit.views.values()))
    return summary


class _SiteModels(Models):
    """A site's own model stays there, so it never meets the calibration set, or another site."""

    may_withhold = True
    scores: SiteScores

    def __init__(self, bundle: Bundle, scores: SiteScores) -> None:
        self.bundle, self.scores, roster = bundle, scores, scores.roster
        self.personal = roster.holding("train", roster.scoring) * roster.personal
        self.shared = not roster.personal

    def why_no_warm_up(self) -> str | None:
        unwilling = [name for name, facts in self.scores.roster.sites.items() if not facts.warm_up]
        return f"The policy of {listed(unwilling)} rules out a warm-up." if unwilling else None

    def scores_of(self, owner: str | None, with_set: bool) -> SiteScores:
        return self.scores if owner is None else self.scores.among([owner])

    def warm_up(self, owner: str | None, split: str) -> tuple[Model, Arrays]:
        scores = self.scores_of(owner, True)
        if owner:
            scores.sites().ask(Task("try_statistics", config={"split": split}))
            return "own_warmed", {}
        layers = batch_norms(self.bundle.architecture())
        expects = {path: (2, layer.num_features) for path, layer in layers.items()}
        task = Task("warm_up", config={"split": split}, expects=expects, fine=True)
        total, images = scores.sites(split).sum(task).arrays, scores.roster.images(split)
        statistics = statistics_from_moments({path: sums / images for path, sums in total.items()})
        scores.sites().ask(Task("try_statistics", statistics))
        return "warmed", statistics
