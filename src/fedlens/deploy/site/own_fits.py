"""What a site fits for itself without noise: its calibration, a baseline, and their folds."""

import json
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from fedlens.abstention.fitting import OwnLimitsFit
from fedlens.abstention.statistics import ServedImages, ServedModel
from fedlens.data.splits import SPLITS, assign_folds, split_by_fold
from fedlens.deploy.site.own_models import AfterTraining, OwnModels
from fedlens.deploy.site.policy import refuse
from fedlens.deploy.site.releases import DisclosureLog
from fedlens.experiments.baselines import baseline_params
from fedlens.experiments.calibration import Fit
from fedlens.federation.site import Site, create_site
from fedlens.federation.sites import DirectSites, Member, Sites
from fedlens.federation.statistic import Cost, Reads, Reply
from fedlens.methods.coordinator import Coordinator
from fedlens.methods.own_model import Borrowed, solve_own_head
from fedlens.methods.pipeline import Pipeline
from fedlens.metrics.from_rows import RowScores
from fedlens.metrics.held_out import Model
from fedlens.metrics.intervals import FOLD
from fedlens.metrics.tables import ONE_INPUT
from fedlens.models.adjustment import Adjustment, Adjustments, write_calibration
from fedlens.models.checkpoint import Arrays, lesion_heads_in
from fedlens.models.engine import Engine
from fedlens.models.limits import stage_name, write_limits
from fedlens.params import Params, load_params
from fedlens.params.schedule import plan_round
from fedlens.progress import log
from fedlens.storage.array_files import read_arrays
from fedlens.storage.files import staged, writing
from fedlens.targets.kinds import reportable
from fedlens.targets.rule import DecisionRule

Training = Callable[[Site], tuple[Arrays, int]]
"""From a site to the arrays of the model that it trains, and the round that they are of."""


def cross_validates(params: Params) -> bool:
    """Return whether each site tests all folds. What it borrows holds none of its own patients."""
    return params.data.split.tests_all_folds and params.train.strategy == "borrow"


class _OwnFit(AfterTraining):
    reads, cost = Reads.TRAINING, Cost.BY_POLICY


class CalibrateOwn(_OwnFit):
    name = "calibrate_own"
    reveals = "How many of its test images its own model answers, or refuses to, and how rightly"
    reveals_under_dp = "Nothing. It calibrates its own model, and keeps that to itself"

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        return params.train.strategy == "borrow"

    def compute(self, site: OwnModels) -> Reply:
        run, rows = site.run, site.scored("trained")
        params = load_params(run.params, {"privacy": None})
        fit = _calibration(site, rows, params)
        for note in fit.warnings:
            log.warning(note)
        site.keep_rule("calibrated", rule := fit.views[site.name].plain)
        with writing(site.folder):
            chosen: Adjustments = {None: Adjustment.of(rule, {})}
            write_calibration(site.folder, uuid.uuid4().hex[:12], chosen, fit.facts())
        limits = OwnLimitsFit(
            partial(_itself, site),
            ServedModel(),
            params,
            run.classes,
            left_out=rows[rows["split"].isin(("train", "val"))],
        )
        fitted, facts = {stage_name(warmed=False): limits.limits}, limits.facts()
        write_limits(site.folder, fitted, facts)
        tests = cross_validates(run.params) and _cross_validate(
            site, "calibrated", params, run.engine, partial(_borrow_again, site)
        )
        answers = [] if site.is_private else facts["answers"]
        return Reply(report={"answers": json.dumps(answers), "cross_validated": int(tests)})


def _borrow_again(site: OwnModels, fold: Site) -> tuple[Arrays, int]:
    first, model = site.run.site, read_arrays(site.file("shared", "weights"))[0]
    if not first.with_masks.empty:  # The shared lesion head has seen this fold's test masks.
        model |= {key: np.zeros_like(array) for key, array in lesion_heads_in(model).items()}
    solve_own_head(fold, model, Borrowed.recall(first.memory), 1)
    return model | fold.own_layers(1), 1


class TrainAlone(_OwnFit):
    name = "train_alone"
    reveals = "Nothing. It trains a model by itself and without noise, to compare the study's with"
    earlier_rounds: int = 0
    inputs: Literal["images", "covariates"] | None = None
    """If given, the model sees only these."""

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        return "standalone" in params.evaluate.baselines

    def compute(self, site: OwnModels) -> Reply:
        run = site.run
        if not run.settings.policy.trains_alone:
            refuse("rules out a model trained alone", "Set evaluate.baselines=[]")
        model: Model = ONE_INPUT[self.inputs] if self.inputs else "alone"
        if site.file(model, "logits").exists():
            return Reply()
        params, engine = baseline_params(run.params, "standalone", self.earlier_rounds), run.engine
        if self.inputs:
            params = load_params(params, {"model.inputs": self.inputs})
            engine = Engine(params, len(run.classes))
        if cross_validates(run.params):
            _cross_validate(site, model, params, engine, self._train)
        logits, rule = _fitted(site, run.rows, params, engine, self._train)
        site.keep_rule(model, rule)
        site.keep(model, logits)
        return Reply()

    def _train(self, alone: Site) -> tuple[Arrays, int]:
        params = alone.params
        coordinator = Coordinator(params, alone.target, Pipeline.of(params).start(alone.engine))
        # With its place in the federation, it draws what the simulation's baseline draws.
        member = Member(alone.name, self.position, len(alone.train), len(alone.val))
        coordinator.train(DirectSites({member: alone}))
        kept = coordinator.teams[0].federation.kept
        return kept.checkpoint.arrays | alone.final_layers(kept.round), kept.round


def _fitted(
    site: OwnModels, rows: pd.DataFrame, params: Params, engine: Engine, train: Training
) -> tuple[np.ndarray, DecisionRule]:
    """Train on the training rows, and return the logits of the others, and the calibration."""
    target, held_out = site.run.target, rows[rows["split"] != "train"]
    with tempfile.TemporaryDirectory(dir=site.run.folder) as memory:
        known = rows[target.knows(rows)]
        arrays, number = train(
            alone := create_site(site.name, known, target, params, engine, Path(memory))
        )
        engine.load(arrays, plan_round(params, number).levels, as_served=True)
        parts = (
            (held_out, logits := engine.scores(held_out, target)),
            alone.left_out(shared=False),
        )
    scored = pd.concat(target.with_scores(*part) for part in parts)
    return logits, _calibration(site, scored, params).views[site.name].plain


def _calibration(site: OwnModels, scored: pd.DataFrame, params: Params) -> Fit:
    scores = RowScores({"trained": scored}, site.run.target, params.evaluate)
    return Fit(scores, params, [site.name], shared=False)


def _cross_validate(
    site: OwnModels, model: Model, params: Params, engine: Engine, train: Training
) -> bool:
    """Keep each image's score by the fold that tests it, and say if enough can be reported."""
    run, split, tested = site.run, site.run.params.data.split, []
    rows = run.manifest[run.manifest["split"].isin(SPLITS) & run.target.knows(run.manifest)]
    least, folds = run.settings.policy.min_count, assign_folds(rows, split)
    released = reportable(rows.assign(split="test"), run.target.kind, least, True)
    DisclosureLog(run.home.path, run.settings).note(run.inventory, released)
    for fold in range(split.folds or 0):
        own = rows.assign(split=split_by_fold(rows, folds, split.model_copy(update={"fold": fold})))
        logits, rule = _fitted(site, own, params, engine, train)
        scored = run.target.with_scores(own[own["split"] != "train"], logits)
        scored = run.target.calibrated(scored[scored["split"] == "test"], rule)
        tested.append(scored.assign(**{FOLD: fold}))
    with writing(run.folder), staged(site.folds_file(model)) as scratch:
        pd.concat(tested).to_parquet(scratch)
    return not released.empty


@dataclass(frozen=True)
class _Unsent:
    """A site whose sums stay where they are, and so need no noise."""

    site: OwnModels
    name: str
    is_private: bool = False

    def served(self, which: ServedModel, split: str, with_features: bool) -> ServedImages:
        return self.site.images(which, split)


def _itself(site: OwnModels, split: str) -> Sites:
    has_some = not site.run.site.split(split).empty
    return DirectSites({Member(site.name, 0, 0, 0): _Unsent(site, site.name)} if has_some else {})
