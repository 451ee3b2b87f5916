"""What may go to MLflow, which may be shared: no patient's image, id or path."""

import json
from typing import Any

from fedlens.params import Params

HIDDEN = "<local>"


def shareable_params(params: Params) -> dict[str, Any]:
    """The params as a tree that is still valid, with every path hidden."""
    tree = params.model_dump(mode="json")
    for source in tree["data"]["sites"].values():
        source["path"] = source["path"] and HIDDEN
    if params.model.weights_file:
        tree["model"]["weights"] = HIDDEN
    return tree


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Dotted keys, as overrides are written, and values as text."""
    flat: dict[str, str] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and key != "relabel":
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            flat[prefix + key] = text
    return flat
