"""Federated learning research on medical images. The names in `__all__` are the public API."""

import atexit
import gc
import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

# These libraries report usage by default, and some read the switch only when first imported.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="",  # Or `ray start` reports that reporting is off.
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
)
# A model from the hub brings weights, and no code.
os.environ["USE_HUB_KERNELS"] = "NO"
# With huge pages for PyTorch's large tensors, a CPU step loses less time to page faults.
if os.access("/sys/kernel/mm/transparent_hugepage", os.F_OK):
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# A last search of the libraries' objects for garbage would hold the exit up for two seconds.
atexit.register(gc.freeze)

if TYPE_CHECKING:
    from fedlens.data.default_split import prepare
    from fedlens.data.images.decode import load_image
    from fedlens.errors import FedlensError
    from fedlens.evaluation.calibration.calibrate import calibrate
    from fedlens.evaluation.evaluate import compare, evaluate
    from fedlens.evaluation.explain.explanations import explain
    from fedlens.evaluation.feature_map import embed
    from fedlens.evaluation.inversion import audit_updates
    from fedlens.evaluation.learning_curve import learning_curve
    from fedlens.evaluation.membership import audit_membership
    from fedlens.evaluation.review import review
    from fedlens.evaluation.sample_size import plan_sample
    from fedlens.experiments.adapt import adapt
    from fedlens.experiments.listing import list_runs
    from fedlens.experiments.run import load_run
    from fedlens.experiments.train import train
    from fedlens.export.exporting import export_model
    from fedlens.models.backbones.base import Backbone
    from fedlens.models.locate import locate
    from fedlens.models.predict import predict
    from fedlens.params import load_params
    from fedlens.params.base import Options
    from fedlens.params.example import example_params
    from fedlens.report.study_report import write_report
    from fedlens.report.validation_report import validate
    from fedlens.strategies.base import Strategy
    from fedlens.studies.ablation import ablate
    from fedlens.studies.files import load_study
    from fedlens.studies.plan import plan_study
    from fedlens.studies.tuning import tune

__all__ = [
    "Backbone",
    "FedlensError",
    "Options",
    "Strategy",
    "ablate",
    "adapt",
    "audit_membership",
    "audit_updates",
    "calibrate",
    "compare",
    "embed",
    "evaluate",
    "example_params",
    "explain",
    "export_model",
    "learning_curve",
    "list_runs",
    "load_image",
    "load_params",
    "load_run",
    "load_study",
    "locate",
    "plan_sample",
    "plan_study",
    "predict",
    "prepare",
    "review",
    "train",
    "tune",
    "validate",
    "write_report",
]

_MODULE_OF = {
    "Backbone": "models.backbones.base",
    "FedlensError": "errors",
    "Options": "params.base",
    "Strategy": "strategies.base",
    "ablate": "studies.ablation",
    "adapt": "experiments.adapt",
    "audit_membership": "evaluation.membership",
    "audit_updates": "evaluation.inversion",
    "calibrate": "evaluation.calibration.calibrate",
    "compare": "evaluation.evaluate",
    "embed": "evaluation.feature_map",
    "evaluate": "evaluation.evaluate",
    "example_params": "params.example",
    "explain": "evaluation.explain.explanations",
    "export_model": "export.exporting",
    "learning_curve": "evaluation.learning_curve",
    "list_runs": "experiments.listing",
    "load_image": "data.images.decode",
    "load_params": "params",
    "load_run": "experiments.run",
    "load_study": "studies.files",
    "locate": "models.locate",
    "plan_sample": "evaluation.sample_size",
    "plan_study": "studies.plan",
    "predict": "models.predict",
    "prepare": "data.default_split",
    "review": "evaluation.review",
    "train": "experiments.train",
    "tune": "studies.tuning",
    "validate": "report.validation_report",
    "write_report": "report.study_report",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` and a params error do not wait for PyTorch."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'fedlens' has no attribute {name!r}")
    # The libraries make a million lasting objects, and the collector would go over them many times.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return getattr(import_module(f"fedlens.{_MODULE_OF[name]}"), name)
    finally:
        if collecting:
            gc.enable()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
