"""`train`: one tracked run of simulated sites."""

from collections.abc import Callable
from functools import partial

from fedlens.data.cohort import Cohort
from fedlens.data.default_split import with_default_split
from fedlens.experiments.auto import choose_for
from fedlens.experiments.continuing import with_whole_id
from fedlens.experiments.lifecycle import TrackingOptions, run_and_store
from fedlens.experiments.run import Run
from fedlens.experiments.simulation import Simulation
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.unused import unused_settings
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
    params, cohort = with_default_split(params)
    for sentence in unused_settings(choose_for(params, cohort)[0], len(cohort.layouts)):
        log.warning(sentence)
    if not params.data.split.folds or "fold" in params.data.split.model_fields_set:
        return train_on(cohort, params, TrackingOptions())
    from fedlens.experiments.cross_validation import other_folds  # It trains with `train_on`.

    return train_on(cohort, params, TrackingOptions(other_folds=partial(other_folds, params)))


def train_on(
    cohort: Cohort,
    params: Params,
    options: TrackingOptions,
    simulate: Callable[[Params, Cohort, Engine], Simulation] = Simulation,
) -> Run:
    params, choice = choose_for(with_whole_id(params), cohort)
    simulation = simulate(params, cohort, Engine(params, len(cohort.classes)))
    simulation.choice = choice
    return run_and_store(simulation, options)
