"""`train.start_from`: a run that begins with an earlier run's model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedlens.errors import ParamsError
from fedlens.experiments.run import LEDGERS, TRAINED_HEAD, Run, load_run
from fedlens.methods.base import Start
from fedlens.models.checkpoint import HEAD_KEYS, Arrays, is_standardized
from fedlens.models.engine import Engine
from fedlens.params import Params, load_params
from fedlens.params.schedule import centres_features, plan_round
from fedlens.privacy.accounts import LEDGERS_VERSION
from fedlens.storage.array_files import read_arrays, write_arrays
from fedlens.storage.files import read_entry
from fedlens.storage.run_index import resolve_run
from fedlens.targets.target import Target


def with_whole_id(params: Params) -> Params:
    """Resolve `train.start_from` to a whole id. A name may mean another run tomorrow."""
    if (named := params.train.start_from) and (run_id := resolve_run(named)) != named:
        return load_params(params, {"train.start_from": run_id})
    return params


def continuation_overrides(run: Run) -> dict[str, Any]:
    """Return the settings with which a run goes on at the cut and rates of its last stage."""
    params, changes = run.params, dict[str, Any]()
    if not params.train.in_rounds:
        raise ParamsError(
            f"{params.train.strategy} solves for its head in one round, so more add nothing. To "
            f"train on from its model, set train.start_from={run.run_id[:8]} in a run of fedavg."
        )
    if params.train.stages:
        last = plan_round(load_params(params, {"train.schedule": "constant"}), params.train.rounds)
        changes = {"train.stages": [], "train.lr": last.lr, "train.backbone_lr": last.backbone_lr}
        changes["train.local_epochs"] = last.local_epochs
        keys = (f"{branch.key}.freeze" for branch in params.model.branches)
        changes |= dict(zip(keys, last.levels, strict=True))
    if params.train.head_start != "zero":
        changes["train.head_start"] = "zero"
    return changes | {"tracking.run_name": None, "train.start_from": run.run_id}


def inherited(params: Params, target: Target, engine: Engine, start: Start) -> Arrays:
    """Return the earlier model's values of all that this run sends.

    The rest must be equal already.
    """
    if not params.train.start_from:
        return {}
    bundle = (earlier := load_run(params.train.start_from)).bundle
    if params.data.split.folds or params.train.solves_at_sites:
        _refuse("Folds, and heads that each site solves for, need a fresh start", "Leave one out")
    if not bundle.shared:
        _refuse("That run has a model for each site, and none that they share", "Name another")
    if replace(bundle.target, positive=target.positive) != target:
        _refuse(
            f"That run has {bundle.target.description}",
            "Give this one the same data.target and data.encoding",
        )
    if bundle.inputs != engine.network.inputs:
        _refuse(
            "That run has other covariates or pooling",
            "Give this one the same, with its data.encoding",
        )
    theirs = {key: value.numpy() for key, value in bundle.state_dict().items()}
    ours = {key: value.cpu().numpy() for key, value in engine.network.state_dict().items()}
    shapes = [{key: array.shape for key, array in arrays.items()} for arrays in (theirs, ours)]
    is_read_alike = (
        bundle.lesion_contrast == params.model.lesion_contrast or not start.lesion_channels
    )
    if shapes[0] != shapes[1] or bundle.image.size != params.data.image.size or not is_read_alike:
        _refuse(
            "That run has another model or image size, or another head", "Give this one the same"
        )
    frozen = (key for key in ours if key not in engine.changing_keys)
    if not all(np.array_equal(ours[key], theirs[key]) for key in frozen):
        _refuse(
            "That run has other weights in layers that are frozen here",
            "Give both the same model.weights and seed, and freeze no more than it did",
        )
    if (file := earlier.folder / TRAINED_HEAD).exists():
        theirs |= read_arrays(file)[0]
    elif not is_standardized(theirs) and any(
        centres_features(r.params) for r in _ancestors(params)
    ):
        _refuse(f"That run's folder lacks {TRAINED_HEAD}", "Copy it from where the run was trained")
    return {key: theirs[key] for cut in start.untrained.values() for key in cut.arrays}


def write_trained_head(path: Path, arrays: Arrays) -> None:
    write_arrays(path, {key: arrays[key] for key in HEAD_KEYS if key in arrays})


def require_unseen(params: Params, manifest: pd.DataFrame) -> None:
    """Refuse to hold out, or to pass for private, what the earlier runs trained on."""
    held_out, training = (manifest[(manifest["split"] == "train") == one] for one in (False, True))
    for earlier in _ancestors(params):
        if earlier.deployed:
            continue
        seen = earlier.manifest.query("split == 'train'")["digest"]
        if count := held_out["digest"].isin(seen).sum():
            _refuse(
                f"Run {earlier.run_id[:8]} trained on {count:,} images that are held out here",
                "Give both the same data.split, or pin it with that run's manifest",
            )
        guarantee, dp = earlier.bundle.privacy, params.privacy.dp
        covers = (
            guarantee and dp and guarantee.unit == dp.unit and (guarantee.holds or dp.reproducible)
        )
        if dp and not covers and training["digest"].isin(seen).any():
            _refuse(
                f"Run {earlier.run_id[:8]} trained on these images without such a guarantee",
                "Leave privacy.dp out, or start afresh",
            )


def spent_before(params: Params, fingerprint: str, client: str) -> list[dict[str, Any]]:
    """Return the ledger's entries that a site carries over.

    With other sites, the worst one's.
    """
    earlier = next(iter(_ancestors(params)), None)
    if not (params.privacy.dp and earlier and earlier.bundle.privacy):
        return []
    ledgers = read_entry(earlier.folder / LEDGERS, LEDGERS_VERSION, "ledgers", dict)
    if earlier.fingerprint != fingerprint or client not in ledgers:
        client = max(ledgers, key=lambda name: earlier.metrics[f"site/{name}/privacy/epsilon"])
    return ledgers[client]


def rounds_before(params: Params) -> int:
    """Return those that earlier runs on the same sites have trained for."""
    same = (run for run in _ancestors(params) if run.params.data.sites == params.data.sites)
    return sum(int(run.history["round"].max()) for run in same)


def _ancestors(params: Params) -> list[Run]:
    runs = []
    while params.train.start_from:
        runs.append(load_run(params.train.start_from))
        params = runs[-1].params
    return runs


def _refuse(cause: str, remedy: str) -> None:
    raise ParamsError(f"train.start_from cannot be used. {cause}. {remedy}.")
