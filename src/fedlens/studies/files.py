"""Study files: params that are laid over others, so that one file serves any data."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from fedlens.errors import ParamsError, suggest
from fedlens.params import Params, load_params
from fedlens.params.loading import ParamsSource, load_layers
from fedlens.storage.locations import template_folder

Kind = Literal["ablation", "tuning"]

_FOLDERS = {"ablation": "ablations", "tuning": "tuning"}
_DEFAULTS = {"ablation": ("freezing", "local-epochs", "clients"), "tuning": ("optimizer",)}
PRIVACY_STUDIES = ["privacy-epsilon", "privacy-mechanisms", "privacy-clients"]
_CLEARED: dict[str, dict[str, object]] = {
    "ablation": {"axes": {}, "variants": {}, "reference": {}},
    "tuning": {"space": {}},
}


def load_study(
    study: str | os.PathLike[str],
    params: ParamsSource = None,
    overrides: Mapping[str, Any] | None = None,
) -> Params:
    """Lay a study file over other params, so that one file serves any data.

    Args:
        study: A file, or its name in `params/ablations` or `params/tuning`.
        params: The data and the other settings, as `load_params` takes them.
        overrides: Dotted keys to change, which win over both.

    Returns:
        Params for `ablate`, `plan_study` or `tune`.

    Examples:
        >>> import fedlens
        >>> params = fedlens.load_study("local-epochs", fedlens.example_params())
        >>> list(params.ablation.axes)
        ['train.local_epochs']
    """
    path, overrides = _find(study), overrides or {}
    base = load_params(params, overrides)
    # A study's name is its file's, unless the file says otherwise.
    fresh = {kind: cleared | {"name": path.stem} for kind, cleared in _CLEARED.items()}
    return load_layers(base, fresh, path, base.ablation.per_study.get(path.stem, {}), overrides)


def load_studies(
    kind: Kind, names: list[str], params: ParamsSource, overrides: Mapping[str, Any]
) -> list[Params]:
    """Return those named; or the one that the params hold; or the default ones."""
    base = load_params(params, overrides)
    if not names and _has_study(base, kind):
        return [base]
    studies = []
    for name in dict.fromkeys(names or _DEFAULTS[kind]):
        studies.append(study := load_study(name, params, overrides))
        if not _has_study(study, kind):
            raise ParamsError(
                f"'{name}' has no {kind} section. Name a file in params/{_FOLDERS[kind]}."
            )
    return studies


def _has_study(params: Params, kind: Kind) -> bool:
    return any(getattr(getattr(params, kind), key) for key in _CLEARED[kind])


def _find(study: str | os.PathLike[str]) -> Path:
    if Path(study).is_file():
        return Path(study)
    known = {
        path.stem: path
        for root in (template_folder(), Path())  # The project's own file wins.
        for folder in _FOLDERS.values()
        for path in sorted((root / "params" / folder).glob("*.yaml"))
    }
    if (name := str(study).removesuffix(".yaml").replace("_", "-")) not in known:
        name = str(study).removesuffix(".yaml")
    if name not in known:
        raise ParamsError(f"There is no study '{study}'. {suggest(name, known)}")
    return known[name]
