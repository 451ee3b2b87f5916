"""Which run to evaluate, with which settings, and on which of its images."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from fedlens.errors import DataError, ParamsError, StorageError, listed
from fedlens.experiments.plan import plan_run
from fedlens.experiments.redaction import shareable_params
from fedlens.experiments.run import Run, load_run
from fedlens.experiments.train import train
from fedlens.metrics.held_out import SPLIT_NAMES
from fedlens.params import Params, load_params
from fedlens.params.evaluate import is_after_training
from fedlens.progress import log
from fedlens.storage.run_index import stored_runs

_AIMS = ("sensitivity", "specificity")
Overrides = Mapping[str, Any] | None


def with_settings(run: Run, overrides: Overrides) -> Run:
    """Return the same run, to be scored another way. Nothing is stored."""
    if others := [key for key in overrides or () if not is_after_training(key)]:
        raise ParamsError(
            f"{listed(others)} cannot change a run that is trained already. Set only keys under "
            "evaluate or export, or train again."
        )
    if not overrides:
        return run
    # A new aim replaces the earlier one, whichever metric that was for.
    aims = {f"evaluate.calibration.{name}": None for name in _AIMS}
    asked = load_params(load_params(run.params, aims), overrides)
    has_aim = any(getattr(asked.evaluate.calibration, name) for name in _AIMS)
    return replace(run, params=asked if has_aim else load_params(run.params, overrides))


def held_out_split(predictions: pd.DataFrame) -> str:
    """Return the best that the run has."""
    for split in SPLIT_NAMES:
        if (predictions["split"] == split).any():
            return split
    raise DataError("This run has no held-out images. Raise data.split.test, and train again.")


def newest_run(like: Params | None = None) -> Run | None:
    """Return the newest run that was asked for by itself, and not as a baseline or in a study."""
    stored = [run.id for run in stored_runs() if not run.auxiliary]
    wanted = None
    if like and stored:
        plan = plan_run(like)
        wanted = (plan.cohort.fingerprint, _training(plan.params))
    for run_id in stored:
        try:
            run = load_run(run_id)
        except StorageError as error:
            log.warning(f"Passing over {run_id}: {error}")
            continue
        if wanted is None or (run.fingerprint, _training(run.params)) == wanted:
            return run
    return None


def run_for(params: Params) -> Run:
    """Return the newest run with these params and data, trained now if there is none."""
    if run := newest_run(params):
        return run
    log.info("No stored run has these params and data, so one is trained first.")
    return train(params)


def _training(params: Params) -> list[object]:
    tree = shareable_params(params)
    return [
        params.weights_paths,
        *(tree[key] for key in ("seed", "data", "model", "train", "privacy")),
    ]
