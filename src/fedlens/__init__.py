"""Federated learning research on medical images. The names in `__all__` are the public API."""

import atexit
import gc
import os
from typing import Any

import lazy_loader

from fedlens.interrupts import uninterrupted as _uninterrupted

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
# Idle threads of numpy's BLAS would spin for milliseconds, on the cores that PyTorch needs.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")
# MLflow would wait for four minutes, in silence, for a server that is down.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
# A last search of the libraries' objects for garbage would hold the exit up for two seconds.
atexit.register(gc.freeze)

# Names are imported on first use, so that `--help` and a params error do not wait for PyTorch.
_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    # The libraries make a million lasting objects, and the collector would go over them many times.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with _uninterrupted():
            return _import_name(name)
    finally:
        if collecting:
            gc.enable()
