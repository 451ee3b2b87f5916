"""Params for trying the Python interface."""

from collections.abc import Mapping
from typing import Any

from fedlens.params.loading import load_params
from fedlens.params.schema import Params

_EXAMPLE = {
    "data": {
        "sites": {
            "north": {"synthetic": {"patients": 30}},
            "south": {"synthetic": {"patients": 24, "scanner": "noisy"}},
        },
        "image": {"size": 32},
        "split": {"val": 0.25, "test": 0.25},
        "duplicates": "exact",
    },
    "model": {"backbone": "test_resnet", "weights": "random"},
    "train": {"rounds": 2, "local_epochs": 1},
    "evaluate": {"resamples": 100},
}


def example_params(overrides: Mapping[str, Any] | None = None) -> Params:
    """Return params for two small synthetic sites and a tiny model, which train in seconds.

    They are for trying calls out. Their metrics mean nothing.

    Args:
        overrides: Dotted keys to change, as for `load_params`.

    Returns:
        Params whose images are generated in `data/` on first use.

    Examples:
        >>> import fedlens
        >>> list(fedlens.example_params().data.sites)
        ['north', 'south']
    """
    return load_params(_EXAMPLE, overrides)
