"""`evaluate` and `compare`, for a run that was simulated or deployed."""

from typing import overload

from fedlens.errors import ParamsError
from fedlens.evaluation.choice import Overrides, with_settings
from fedlens.evaluation.deployed import DeployedComparison, DeployedEvaluation, as_gathered
from fedlens.evaluation.difference import Difference
from fedlens.evaluation.evaluation import Evaluation
from fedlens.evaluation.subgroups import subgroups
from fedlens.experiments import baselines
from fedlens.experiments.run import Run, load_run


def evaluate(run: Run, overrides: Overrides = None) -> Evaluation:
    """Score a stored run by site, class, patient and subgroup. It trains nothing.

    Args:
        run: What `train` or `load_run` gave.
        overrides: Keys under `evaluate`, as in `{"evaluate.unit": "patient"}`.

    Returns:
        An evaluation, each part of which is worked out when it is first asked for.

    Examples:
        >>> import fedlens
        >>> run = fedlens.train(fedlens.example_params())
        >>> metrics = fedlens.evaluate(run).metrics
        >>> metrics.query("scope == 'site' and metric == 'auc'")["name"].tolist()
        ['north', 'south']
    """
    if run.deployed:
        return DeployedEvaluation(as_gathered(run, overrides))
    evaluation = Evaluation(with_settings(run, overrides))
    if evaluation.settings.prevalence and not run.bundle.positive:
        raise ParamsError("evaluate.prevalence needs a positive class. Train with data.positive.")
    (
        subgroups(evaluation.rows, evaluation.settings),
        evaluation.run.metric,
    )  # They refuse a wrong name.
    return evaluation


@overload
def compare(run: Run) -> baselines.Comparison: ...
@overload
def compare(run: Run, other: Run | str) -> Difference: ...
def compare(run: Run, other: Run | str | None = None) -> baselines.Comparison | Difference:
    """Ask whether each site gains by federating, against training alone and against pooling.

    It trains the baselines in `evaluate.baselines`, and any other folds, unless they are stored.
    Given two runs, it trains nothing, and compares those on their common test images.

    Args:
        run: What `train` or `load_run` gave.
        other: A second run, or its id.

    Returns:
        A comparison, whose `table` has each site's `evaluate.metric` and `gain`, with 95%
        intervals. For two runs it has their `difference` and its `p_value`.

    Examples:
        >>> import fedlens
        >>> params = fedlens.example_params({"evaluate.baselines": ["standalone"]})
        >>> table = fedlens.compare(fedlens.train(params)).table.set_index("site")
        >>> list(table.index), list(table.filter(like="gain"))
        (['north', 'south', 'all sites'], ['gain', 'gain_low', 'gain_high'])
    """
    if other is not None:
        first, second = (load_run(one) if isinstance(one, str) else one for one in (run, other))
        return Difference.between(first, second)
    return DeployedComparison.of(run) if run.deployed else baselines.compare(run)
