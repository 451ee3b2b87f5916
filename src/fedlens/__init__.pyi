"""The public names. `__init__.py` imports each when it is first used."""

from .data.default_split import prepare as prepare
from .data.images.decode import load_image as load_image
from .errors import FedlensError as FedlensError
from .evaluation.attacks.audit import audit_membership as audit_membership
from .evaluation.attacks.inversion import audit_updates as audit_updates
from .evaluation.calibration.calibrate import calibrate as calibrate
from .evaluation.evaluate import compare as compare
from .evaluation.evaluate import evaluate as evaluate
from .evaluation.explain.explanations import explain as explain
from .evaluation.feature_map import embed as embed
from .evaluation.learning_curve import learning_curve as learning_curve
from .evaluation.review import review as review
from .evaluation.sample_size import plan_sample as plan_sample
from .experiments.adapt import adapt as adapt
from .experiments.listing import list_runs as list_runs
from .experiments.plan import plan_run as plan_run
from .experiments.run import load_run as load_run
from .experiments.train import train as train
from .export.exporting import export_model as export_model
from .federation.statistic import Statistic as Statistic
from .methods.base import Method as Method
from .methods.gradient.loss import Loss as Loss
from .methods.gradient.strategy import Strategy as Strategy
from .models.backbones.base import Backbone as Backbone
from .models.locate import locate as locate
from .models.predict import predict as predict
from .params import load_params as load_params
from .params.base import Options as Options
from .params.example import example_params as example_params
from .report.study_report import write_report as write_report
from .report.validation_report import validate as validate
from .studies.ablation import ablate as ablate
from .studies.files import load_study as load_study
from .studies.plan import plan_study as plan_study
from .studies.tuning import tune as tune
from .targets.metric import Metric as Metric

__version__: str
__all__: list[str]
