"""The validated, frozen settings of a run."""

from fedlens.params.loading import load_params
from fedlens.params.schema import Params

__all__ = ["Params", "load_params"]
