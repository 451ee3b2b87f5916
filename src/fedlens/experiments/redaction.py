"""What may go to MLflow, which may be shared: no patient's image, id or path."""

import json
from pathlib import Path
from typing import Any

from fedlens.params import Params
from fedlens.params.model import NOT_FILES, public_name
from fedlens.params.unused import idle_keys

HIDDEN = "<local>"
_BY_USERS_NAMES = ("relabel", "encoding", "cuts", "bands")


def shareable_params(params: Params) -> dict[str, Any]:
    """Return the params of one run as a tree that is still valid, with every path hidden."""
    tree = _without_paths(params.model_dump(exclude={"ablation", "tuning"}))
    for section in filter(None, (tree["model"], tree["model"]["second"])):
        section["backbone"] = public_name(section["backbone"])
        if section["weights"] not in (None, *NOT_FILES):
            section["weights"] = HIDDEN
    tree["train"]["auto"]["backbones"] = tuple(map(public_name, params.train.auto.backbones))
    return tree


def effective_params(params: Params, deployed: bool = False) -> dict[str, str]:
    """Return the shareable params that take effect in a run, by their dotted keys."""
    idle = tuple(
        f"{key}." for key in (*idle_keys(params), "export", *["deployment"] * (not deployed))
    )
    flat = flatten(shareable_params(params))
    return {key: text for key, text in flat.items() if not f"{key}.".startswith(idle)}


def shareable_value(params: Params, key: str) -> Any:
    value: Any = shareable_params(params)
    for part in key.split("."):
        value = value[int(part)] if isinstance(value, list | tuple) else (value or {}).get(part)
    return value


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    return HIDDEN if isinstance(value, Path) else value


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Dotted keys, as overrides are written, and values as text."""
    flat: dict[str, str] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and key not in _BY_USERS_NAMES:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            flat[prefix + key] = text
    return flat


def as_settings(values: dict[str, Any]) -> str:
    """Spell settings as SET takes them."""
    words = (f"{key}={text.replace(' ', '')}" for key, text in flatten(values).items())
    return '"' + " ".join(word.replace('"', "") for word in words) + '"'
