"""Calibrating across real sites: the steps of `evaluation/calibrate.py`, from sums."""

import math
import uuid
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from fedlens.deploy.coordinator.scoring import Scorer
from fedlens.deploy.wire import Model, View, Views
from fedlens.errors import listed
from fedlens.evaluation.calibration import summary as summaries
from fedlens.evaluation.calibration.calibrate import FEWEST_IMAGES, judge_warm_up
from fedlens.evaluation.calibration.summary import AS_TRAINED, CALIBRATED, WARMED_UP
from fedlens.experiments.run import Run
from fedlens.experiments.tracking import update_logged_bundle
from fedlens.metrics.from_sums import temperature_from, threshold_from
from fedlens.metrics.intervals import named
from fedlens.metrics.site_sums import TEMPERATURE_GRID
from fedlens.models.adjustment import (
    Adjustment,
    batch_norms,
    statistics_from_moments,
    write_calibration,
)
from fedlens.models.checkpoint import Arrays
from fedlens.storage.files import writing
from fedlens.strategies.protocol import Task

_SHARED = "The shared model"


class Calibrating:
    def __init__(self, run: Run, scorer: Scorer, split: str) -> None:
        """`split` is the one on which the outcome is shown."""
        self._run, self._scorer, self._split = run, scorer, split
        self._wanted, self._notes = run.params.evaluate.calibration, list[str]()
        on_set = scorer.roster.holding("calibration") and self._wanted.data != "val"
        self._fitted_on = "calibration" if on_set else "val"
        self._statistics: Arrays = {}
        self._warmed: dict[str | None, View] = {}
        self._layers = self._layers_to_warm()

    def _layers_to_warm(self) -> dict[str, int]:
        if self._wanted.warm_up == "never":
            return {}
        if unwilling := [n for n, facts in self._scorer.roster.sites.items() if not facts.warm_up]:
            self._notes.append(f"The policy of {listed(unwilling)} rules out a warm-up.")
            return {}
        if not (layers := batch_norms(self._run.bundle.architecture())):
            self._notes.append("The model has no BatchNorm, so there is nothing to warm up.")
        return {path: layer.num_features for path, layer in layers.items()}

    def run(self) -> summaries.CalibrationSummary:
        """It stores the calibration in the run's bundle, and each site in its own copy."""
        scorer, roster, own = self._scorer, self._scorer.roster, {}
        usual = View() if roster.personal else self._fit(None, scorer, self._fitted_on)
        for name in roster.holding("val") * (roster.personal or self._wanted.scope == "site"):
            site = scorer.among([name])
            if roster.personal or self._enough(site, "val"):
                own[name] = self._fit(name, site, "val")
            else:
                self._notes.append(f"{name} has too little to fit on, and takes the global one.")
        if own:
            self._notes.append("A site's own calibration is in its own copy of the model.")
        if self._run.bundle.privacy:
            self._notes.append("The images that calibrate are outside the privacy guarantee.")
        views = Views(usual=usual, own=own)
        summary = self._summary(views)
        scorer.sites().ask(Task("keep_calibration", config={"views": views.model_dump_json()}))
        self._store(views)
        return summary

    def _fit(self, owner: str | None, scorer: Scorer, split: str) -> View:
        who, enough = owner or _SHARED, self._enough(scorer, split)
        view = self._with_temperature(scorer, split, "trained")
        if self._layers and (images := scorer.roster.images(split)):
            model = self._warm_up(owner, scorer, split)
            self._warmed[owner] = warmed = self._with_temperature(scorer, split, model)
            scores = None
            if self._enough(scorer, "val"):
                before, after = (scorer.pooled("val", Views(usual=v)) for v in (view, warmed))
                scores = (before.estimates, after.estimates)
            what, always = (
                f"{who}, warmed up on {images:,} images",
                self._wanted.warm_up == "always",
            )
            keeps, note = judge_warm_up(what, scores, always)
            self._notes.append(note)
            view = warmed if keeps else view
        if self._wanted.temperature and not enough:
            self._notes.append(f"{who} has too little to calibrate on, and keeps temperature 1.")
        if target := self._wanted.sensitivity:
            chosen_on = "val" if scorer.roster.holding("val") else split
            threshold = self._threshold(scorer, chosen_on, Views(usual=view), target)
            if threshold is None:
                self._notes.append(f"{who} has too few positive images, and so no threshold.")
            view = view.model_copy(update={"threshold": threshold})
        return view

    def _enough(self, scorer: Scorer, split: str) -> bool:
        if scorer.roster.images(split) < FEWEST_IMAGES:
            return False
        return len(scorer.counts(split, Views())["confusion"].sum(axis=1).nonzero()[0]) > 1

    def _with_temperature(self, scorer: Scorer, split: str, model: Model) -> View:
        view = View(model=model)
        if not (self._wanted.temperature and self._enough(scorer, split)):
            return view
        images = scorer.roster.images(split)
        task = scorer.task("try_temperatures", split, Views(usual=view), images=images)
        total = scorer.sites(split).sum(replace(task, expects={"losses": TEMPERATURE_GRID.shape}))
        return View(model=model, temperature=temperature_from(total.arrays["losses"]))

    def _warm_up(self, owner: str | None, scorer: Scorer, split: str) -> Model:
        if owner:
            scorer.sites().ask(Task("try_statistics", config={"split": split}))
            return "own_warmed"
        expects = {path: (2, width) for path, width in self._layers.items()}
        task = Task("warm_up", config={"split": split}, expects=expects, fine=True)
        total, images = scorer.sites(split).sum(task).arrays, scorer.roster.images(split)
        self._statistics = statistics_from_moments({k: v / images for k, v in total.items()})
        scorer.sites().ask(Task("try_statistics", self._statistics))
        return "warmed"

    def _threshold(self, scorer: Scorer, split: str, views: Views, target: float) -> float | None:
        if scorer.column is None or not scorer.roster.holding(split):
            return None
        histogram = scorer.counts(split, views)["histogram"][scorer.column]
        return threshold_from(histogram, target) if histogram[1].any() else None

    def _summary(self, views: Views) -> summaries.CalibrationSummary:
        scorer, stages = self._scorer, {AS_TRAINED: Views()}
        warmed = {name: view for name, view in self._warmed.items() if name}
        if None in self._warmed or warmed.keys() >= set(scorer.roster.holding(self._split)):
            stages[WARMED_UP] = Views(usual=self._warmed.get(None, View()), own=warmed)
        stages[CALIBRATED] = views
        pooled = {stage: scorer.pooled(self._split, view) for stage, view in stages.items()}
        figures = {stage: found.estimates for stage, found in pooled.items()}
        positives, shares = 0, None
        if scorer.column is not None and scorer.roster.holding("val"):
            positives = round(scorer.counts("val", Views())["confusion"][scorer.column].sum())
        if scorer.column is not None and len(scorer.classes) == 2:
            count, said, true = pooled[CALIBRATED].counts["reliability"].sum(axis=1)
            shares = (said / count, true / count)
        return summaries.CalibrationSummary(
            split=self._split,
            metrics=summaries.by_stage(figures),
            reliability={stage: found.reliability for stage, found in pooled.items()},
            sites=pd.DataFrame(self._sites(views)),
            thresholds=pd.DataFrame(self._thresholds(views)),
            positives=positives,
            shares=shares,
            warm_up_gain=summaries.warm_up_gain(figures),
        )

    def _sites(self, views: Views) -> Iterator[dict[str, object]]:
        before, after = (self._scorer.own(self._split, v) for v in (Views(), views))
        for site, own in after.items():
            view, old = views.of(site), before[site]["figures"]
            yield {
                "site": site,
                "temperature": view.temperature,
                "warmed_up": view.model != "trained",
                "threshold": math.nan if view.threshold is None else view.threshold,
                **{f"ece_before{end}": old[f"ece{end}"] for end in ("", "_low", "_high")},
                **own["figures"],
            }

    def _thresholds(self, views: Views) -> Iterator[dict[str, float]]:
        for target in summaries.targets(self._wanted.sensitivity):
            threshold = self._threshold(self._scorer, "val", views.changed(threshold=None), target)
            if threshold is not None:
                found = self._scorer.pooled(self._split, views.changed(threshold=threshold))
                yield {"target": target, "threshold": threshold, **named(found.estimates)}

    def _store(self, views: Views) -> None:
        run, usual, roster = self._run, views.usual, self._scorer.roster
        kind = "validation images" if self._fitted_on == "val" else "images of the calibration set"
        sources = ["each site's own validation images"] * bool(views.own)
        sources += [f"{roster.images(self._fitted_on):,} {kind}"] * (not roster.personal)
        source = ", and for any other site ".join(sources) or "no images"
        facts = {"settings": self._wanted.model_dump(), "source": source, "notes": self._notes}
        statistics = self._statistics if usual.model == "warmed" else {}
        adjustment = Adjustment(usual.temperature, usual.threshold, statistics)
        with writing(run.folder):
            name = uuid.uuid4().hex[:12]
            files = write_calibration(run.model_dir, name, {None: adjustment}, facts)
        update_logged_bundle(run.run_id, files)
