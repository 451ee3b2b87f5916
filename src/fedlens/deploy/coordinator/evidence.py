"""Gathering a deployed run's metrics, gains and subgroups from its sites."""

import json
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from fedlens.data.names import word
from fedlens.data.traits import in_order
from fedlens.deploy.coordinator.calibration import Calibrating, SiteWarmUp
from fedlens.deploy.coordinator.scoring import SiteScores
from fedlens.deploy.site.own_fits import TrainAlone
from fedlens.deploy.site.reporting import OwnLesionMetrics
from fedlens.errors import listed
from fedlens.evaluation import lesions
from fedlens.evaluation.calibration.calibrated import summarize_calibration
from fedlens.evaluation.fairness import Subgroups, all_gaps, named_subgroups
from fedlens.evaluation.subgroups import FEWEST_GROUPS
from fedlens.experiments.calibration import Fit, as_views
from fedlens.experiments.continuing import rounds_before
from fedlens.experiments.evidence import Evidence
from fedlens.experiments.recording import update_metrics
from fedlens.experiments.run import Run
from fedlens.experiments.served import AS_TRAINED, CALIBRATED, WARMED_UP, served_metrics
from fedlens.experiments.tracking import Tracker, update_logged_bundle
from fedlens.metrics.calibration import CalibrationSummary
from fedlens.metrics.held_out import ScoringSpecs
from fedlens.metrics.scores import PooledScores
from fedlens.metrics.tables import (
    ONE_INPUT,
    gain_notes,
    gain_table,
    inputs_table,
    metric_table,
    pooling_warnings,
    results_of,
    site_label,
    too_few_notes,
    units_of,
)
from fedlens.params import Params
from fedlens.progress import log


def store_served(
    run: Run, calibrating: Calibrating, fit: Fit
) -> tuple[dict[str, float], list[str]]:
    """Write the evidence of the calibrated models, and return their metrics and notes on them."""
    served, shared = calibrating.served(fit), None
    if None in fit.views and len(fit.views) > 1:
        shared = replace(served, served=ScoringSpecs(usual=fit.views[None]), in_folds=False)
    _expect_figures(served, shared)
    if served.roster.self_calibrated:
        _expect_the_rest(calibrating, fit)
    by_subgroup, warnings = _by_subgroup(served), too_few_notes(served)
    Evidence(
        roster=served.roster,
        settings=served.settings,
        split=served.splits[0],
        metrics=metric_table(served, named_subgroups(by_subgroup)),
        results=results_of(served),
        warnings=pooling_warnings(served) + warnings,
        gaps=all_gaps(
            served.target,
            served.metric.key,
            by_subgroup,
            lambda name: _by_subgroup(served.about(name)),
        ),
    ).write(run.folder)
    return served_metrics(served, shared), fit.warnings + served.notes + warnings


def gather_evidence(run: Run, calibrating: Calibrating, tracker: Tracker) -> None:
    """Calibrate with any warm-up, and store the figures of the model as it is then served."""
    log.info("Calibrating")
    fit = calibrating.fit(SiteWarmUp(run.bundle, calibrating.scores))
    metrics = store_served(run, calibrating, fit)[0]
    update_logged_bundle(run.run_id, calibrating.store(run.bundle, fit))
    update_metrics(run, metrics)
    update_logged_bundle(run.run_id, [calibrating.store_limits(run.bundle, fit)])
    served = calibrating.served(fit)
    more: dict[str, object] = {"calibration": _summary(served, fit)}
    log.info("Comparing each site's result with training alone")
    more |= _compare(calibrating, served)
    if OwnLesionMetrics.is_needed(run.params):
        log.info("Scoring the lesion head")
        more["lesions"] = _lesion_metrics(served)
    tracker.log_file(Evidence.read(run.folder).model_copy(update=more).write(run.folder))


def expect_baselines(calibrating: Calibrating) -> None:
    willing = calibrating.scores.among(_willing(calibrating.scores)).sites()
    for request in _baselines(calibrating.params):
        willing.expect(request)


def _expect_figures(served: SiteScores, shared: SiteScores | None) -> None:
    """Announce what the metrics and their table will ask, so that one reply holds it all."""
    views, best = served.by_unit, served.splits[0]
    for split in served.splits:
        served.expect_pooled(split, views)
        served.expect_own(split, views)
    for unit in units_of(served):
        served.expect_pooled(best, views.changed(unit=unit))
    for subgroup in _subgroups(served):
        replace(served, subgroup=subgroup).expect_pooled(best, views)
    if shared:
        shared.expect_pooled("test", views)
        shared.expect_own("test", views)


def _expect_the_rest(calibrating: Calibrating, fit: Fit) -> None:
    """Announce what the summary, the limits, the gains and the lesions will ask."""
    served, params = calibrating.served(fit), calibrating.params
    served.expect_pooled(served.splits[0], ScoringSpecs())
    calibrating.expect_limits(fit)
    compared, views = served.among(_willing(calibrating.scores)), served.by_unit
    compared.expect_own("test", views, alone := views.changed(model="alone"))
    for request in _baselines(params)[1:]:
        compared.expect_own("test", alone, views.changed(model=ONE_INPUT[str(request.inputs)]))
    for split in _lesion_splits(served) if OwnLesionMetrics.is_needed(params) else ():
        served.sites(split).expect(OwnLesionMetrics(split=split))


def _subgroups(scores: SiteScores) -> list[tuple[str, str]]:
    """List each trait and value that some site has described, of those that the study wants."""
    wanted, values = scores.settings.subgroups, dict[str, dict[str, None]]()
    for profile in filter(None, (facts.profile for facts in scores.roster.sites.values())):
        for trait, counts in profile.traits.items():
            values.setdefault(trait, {}).update(dict.fromkeys(counts))
    traits = (name for name in values if wanted is None or name in map(word, wanted))
    return [(t, value) for t in traits if len(values[t]) > 1 for value in in_order(values[t])]


def _by_subgroup(scores: SiteScores) -> Subgroups:
    split, found = scores.splits[0], dict[str, dict[str, PooledScores]]()
    for trait, value in _subgroups(scores):
        if (within := replace(scores, subgroup=(trait, value))).groups(split) >= FEWEST_GROUPS:
            found.setdefault(trait, {})[value] = within.pooled(split, scores.by_unit)
    return found


def _lesion_splits(scores: SiteScores) -> Iterator[str]:
    return iter(dict.fromkeys([scores.splits[0], "external"]))


def _lesion_metrics(scores: SiteScores) -> pd.DataFrame:
    records = []
    for split in _lesion_splits(scores):
        for name, reply in scores.sites(split).ask(OwnLesionMetrics(split=split)).items():
            rows = json.loads(str(reply.report["metrics"]))
            records += [(*row, site_label(name, split)) for row in rows]
    return pd.DataFrame(records, columns=[*lesions.COLUMNS, "images_of"])


def _comparing(scores: SiteScores) -> list[str]:
    """Return the sites whose gain the study asks for."""
    roster = scores.roster
    trainers = roster.holding("train", roster.scoring)
    tested = trainers if roster.folds else roster.holding("test", trainers)
    return tested * ("standalone" in scores.settings.baselines)


def _willing(scores: SiteScores) -> tuple[str, ...]:
    return tuple(name for name in _comparing(scores) if scores.roster.sites[name].baseline)


def _baselines(params: Params) -> list[TrainAlone]:
    """Return the request for a model alone and then, with covariates, for one with each input."""
    earlier, has_both = (
        rounds_before(params),
        params.data.covariates and params.model.inputs == "both",
    )
    inputs = (None, *ONE_INPUT) if has_both else (None,)
    return [TrainAlone.model_validate({"earlier_rounds": earlier, "inputs": one}) for one in inputs]


def _compare(calibrating: Calibrating, served: SiteScores) -> dict[str, object]:
    """Return the evidence of gains, with its notes. Each willing site trains alone first."""
    scores, roster, requests = calibrating.scores, served.roster, _baselines(calibrating.params)
    willing, notes = _willing(scores), gain_notes(len(roster.sites))
    if unwilling := [name for name in _comparing(scores) if name not in willing]:
        notes.append(f"The policy of {listed(unwilling)} rules out a model trained alone.")
    if "centralized" in scores.settings.baselines:
        notes.append("There is no pooled baseline: that would take all images in one place.")
    if roster.folds:
        notes.append(
            f"Each image is scored once, by the model of the {roster.folds} that did not see it."
        )
    for request in requests:
        scores.among(willing).sites().ask(request)
    served = replace(served, trained_alone=willing)
    train_images = {name: roster.images("train", [name]) for name in roster.holding("train")}
    table = gain_table(served, ["alone", "federated"], train_images, roster.holding("external"))
    inputs = inputs_table(served, "alone") if willing and requests[1:] else None
    return {"comparison": table, "notes": tuple(notes), "inputs": inputs}


def _summary(served: SiteScores, fit: Fit) -> CalibrationSummary:
    """Say what the calibration has changed, where the sites are asked for figures before it."""
    aim = fit.params.aim
    if served.roster.self_calibrated or served.is_private:
        return summarize_calibration(served, {CALIBRATED: ScoringSpecs()}, None, aim, False)
    scores = replace(served, served=None)
    views, stages = as_views(fit.views), {AS_TRAINED: ScoringSpecs()}
    if None in fit.warmed or fit.warmed.keys() >= set(scores.holding(scores.splits[0])):
        stages[WARMED_UP] = as_views(fit.warmed)
    return summarize_calibration(scores, stages | {CALIBRATED: views}, views, aim)
