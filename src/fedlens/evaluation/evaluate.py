"""`evaluate` and `compare`, for a run that was simulated or deployed."""

from fedlens.errors import ParamsError
from fedlens.evaluation.choice import Overrides, with_settings
from fedlens.evaluation.deployed import DeployedComparison, DeployedEvaluation, as_gathered
from fedlens.evaluation.evaluation import Evaluation
from fedlens.evaluation.subgroups import subgroups
from fedlens.experiments import baselines
from fedlens.experiments.run import Run


def evaluate(run: Run, overrides: Overrides = None) -> Evaluation:
    """`overrides` are keys under `evaluate`. Each part is worked out when it is first asked for."""
    if run.deployed:
        return DeployedEvaluation(as_gathered(run, overrides))
    evaluation = Evaluation(with_settings(run, overrides))
    if evaluation.settings.prevalence and not run.bundle.positive:
        raise ParamsError("evaluate.prevalence needs a positive class. Train with data.positive.")
    subgroups(evaluation.rows, evaluation.settings.subgroups)  # It refuses a wrong name now.
    return evaluation


def compare(run: Run) -> baselines.Comparison:
    """Each site's test AUC beside that of the baselines, which are trained unless stored."""
    return DeployedComparison.of(run) if run.deployed else baselines.compare(run)
