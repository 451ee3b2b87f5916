"""`train`: one tracked run of simulated sites."""

from functools import partial

from fedlens.data.default_split import with_default_split
from fedlens.experiments.baselines import other_folds
from fedlens.experiments.lifecycle import TrackingOptions, run_and_store
from fedlens.experiments.plan import require_usable_backbones, resolve
from fedlens.experiments.run import Run
from fedlens.experiments.simulation import Simulation
from fedlens.params import Params
from fedlens.progress import log


def train(params: Params) -> Run:
    """Federate in this process, track the run in MLflow, and store it in `runs/`.

    After an interruption, the same call goes on from the last round. With `data.split.folds`, which
    few images get by default, it trains every fold, unless `data.split.fold` names one.

    Args:
        params: What `load_params` gave.

    Returns:
        The stored run, with its `metrics`, `history` and `predictions`.

    Examples:
        >>> import fedlens
        >>> run = fedlens.train(fedlens.example_params({"train.rounds": 3}))
        >>> run.history["round"].tolist()
        [1, 2, 3]
        >>> run.metrics["test/auc_low"] <= run.metrics["test/auc"] <= run.metrics["test/auc_high"]
        True
    """
    require_usable_backbones(params)
    params, cohort = with_default_split(params)
    plan = resolve(params, cohort)
    for sentence in plan.unused:
        log.warning(sentence)
    options = TrackingOptions()
    if plan.trains_all_folds:
        options = TrackingOptions(other_folds=partial(other_folds, params))
    return run_and_store(Simulation(plan), options)
