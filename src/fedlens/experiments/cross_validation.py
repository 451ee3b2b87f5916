"""The other folds of a cross-validated run, which train before that run is stored."""

import logging
from pathlib import Path

from fedlens.data.cohort import prepare
from fedlens.experiments.baselines import Companions, train_companion
from fedlens.experiments.run import BASELINE_ROLES, Run
from fedlens.params import Params, load_params
from fedlens.progress import quiet


def other_folds(asked: Params, parent: str, folder: Path) -> list[Run]:
    """Train those that `folder` has no record of. `asked` are the params before `auto` chose."""
    known, split = Companions(folder), asked.data.split
    role, runs = BASELINE_ROLES.get(asked.train.strategy, "federated"), []
    for fold in (fold for fold in range(split.folds or 0) if fold != split.fold):
        if (key := f"{role} {fold}") not in known.ids:
            params = load_params(asked, {"data.split.fold": fold})
            with quiet(logging.ERROR):
                cohort = prepare(params)
            train_companion(params, None, cohort, parent, known.recorder(key))
        runs.append(known.run(key))
    return runs
