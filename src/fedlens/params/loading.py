"""From a file or a dict, through `extends` and dotted overrides, to validated params."""

import os
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from fedlens.errors import ParamsError, listed
from fedlens.params.base import map_paths
from fedlens.params.messages import validated
from fedlens.params.schema import Params
from fedlens.params.yaml_text import read_yaml

Tree = dict[str, Any]

ParamsSource = str | os.PathLike[str] | Mapping[str, Any] | Params | None

PROJECT = "project"
"""In a run's stored params: the folder that its paths were written in."""
_DEEPEST = 50
# Their keys are themselves dotted.
_OF_KEYS = {("ablation", "axes"), ("ablation", "reference"), ("tuning", "space")}
# Merging these would leave a parent's sites or axes among the user's own.
_REPLACED_WHOLE = {
    ("data", "sites"),
    ("data", "relabel"),
    ("ablation", "variants"),
    ("export", "labels"),
    ("export", "advice"),
    *_OF_KEYS,
}


def load_params(source: ParamsSource = None, overrides: Mapping[str, Any] | None = None) -> Params:
    """Read and validate the settings of a run.

    Args:
        source: A YAML file, a dict or other params. `fedlens params` lists the keys.
        overrides: Dotted keys to change, as in `{"train.rounds": 5}`.

    Returns:
        Frozen params, with a default for each key that was left out.

    Examples:
        >>> import fedlens
        >>> params = fedlens.load_params({"data": {"sites": {"a": "scans"}}}, {"train.rounds": 5})
        >>> params.train.rounds, params.train.strategy
        (5, 'fedavg')
    """
    given = overlay({}, _tree(source))
    params = validated(Params, overlay(given, checked_overrides(overrides)))
    if isinstance(source, str | os.PathLike):
        _refuse_images_beside_a_demo(params, given, source)
    return params


def checked_overrides(overrides: object) -> Mapping[str, Any]:
    if overrides and not isinstance(overrides, Mapping):
        raise ParamsError(
            f"The overrides are {overrides!r:.60}. Give a dict, as in {{'train.rounds': 5}}."
        )
    return overrides if isinstance(overrides, Mapping) else {}


def _refuse_images_beside_a_demo(params: Params, given: Tree, file: object) -> None:
    """Refuse overrides that add real images to a file's synthetic sites."""
    sites = params.data.sites
    in_file = given["data"].get("sites") if isinstance(given.get("data"), Mapping) else None
    kept = [name for name in sites if isinstance(in_file, Mapping) and name in in_file]
    real = [name for name, site in sites.items() if not site.synthetic]
    if kept and real and not {*kept} & {*real}:
        raise ParamsError(
            f"{listed(real)} would train beside the synthetic sites of {file}. For a study of "
            "your own images, leave that file out: in a notebook, set params_file = None."
        )


def load_layers(*sources: ParamsSource) -> Params:
    return validated(Params, merged(*sources))


def merged(*sources: ParamsSource) -> Tree:
    """Lay each source over those before it."""
    return reduce(overlay, map(_tree, sources), {})


def for_a_study(*sources: ParamsSource) -> Params:
    """Name FedAvg where no method is named: `auto` could choose another model for each run."""
    tree = merged(*sources)
    names_a_method = isinstance(train := tree.get("train"), dict) and train.get("method")
    return load_layers({} if names_a_method else {"train": {"strategy": "fedavg"}}, tree)


def without_studies(params: Params) -> Params:
    return load_params(params.model_dump(exclude_unset=True, exclude={"ablation", "tuning"}))


def _tree(source: ParamsSource) -> Tree:
    if isinstance(source, Params):
        return source.model_dump(exclude_unset=True)
    if source is None or isinstance(source, Mapping):
        tree = dict(source or {})
        return _with_parents(tree, Path(), ()) if "extends" in tree else tree
    return _read(Path(source), ())


def _read(path: Path, children: tuple[Path, ...]) -> Tree:
    path = Path(os.path.expanduser(path))  # noqa: PTH111
    real = Path(os.path.realpath(path))
    if real in children or len(children) > _DEEPEST:
        raise ParamsError(f"{path} extends itself, directly or not. Remove one 'extends'.")
    tree = read_yaml(path)
    if (former := tree.pop(PROJECT, None)) and real.parent.parent.name == "runs":
        tree = _moved(tree, Path(str(former)), real.parents[2])
    return _with_parents(tree, path.parent, (*children, real))


def _moved(tree: Any, former: Path, project: Path) -> Any:
    """Move the paths inside a project, so that a moved or copied one uses its own data."""

    def moved(text: str) -> str:
        is_inside = Path(text).is_relative_to(former)
        return str(project / Path(text).relative_to(former)) if is_inside else text

    return map_paths(tree, moved)


def _with_parents(tree: Tree, folder: Path, children: tuple[Path, ...]) -> Tree:
    parents = tree.pop("extends", None) or []
    merged: Tree = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, str | Path):
            raise ParamsError("'extends' takes the path of a params file, or a list of paths.")
        merged = overlay(merged, _read(folder / os.path.expanduser(parent), children))  # noqa: PTH111
    return overlay(merged, tree)


def overlay(tree: Tree, changes: Mapping[str, Any]) -> Tree:
    for key, value in changes.items():
        tree = _assign(tree, (), tuple(str(key).split(".")), value)
    return tree


def _assign(current: Any, at: tuple[str, ...], keys: tuple[str, ...], value: Any) -> Any:
    """Return a copy of `current`, which lies at `at`, with `value` merged in under `keys`."""
    if len(at) + len(keys) > _DEEPEST:
        start = ".".join((*at, *keys))[:40]
        raise ParamsError(f"The key '{start}...' has over {_DEEPEST} parts. Check its dots.")
    if keys and at in _OF_KEYS:
        return {**(current if isinstance(current, Mapping) else {}), ".".join(keys): value}
    if keys and isinstance(current, list | tuple) and keys[0] in map(str, range(len(current))):
        items, index = list(current), int(keys[0])
        items[index] = _assign(items[index], (*at, keys[0]), keys[1:], value)
        return items
    if keys:
        is_source_or_sheet = (
            at[:2] == ("data", "sites") and len(at) > 2 and at[3:] in ((), ("sheet",))
        )
        if is_source_or_sheet and isinstance(current, str | Path):
            current = {"path": current}
        section = dict(current) if isinstance(current, Mapping) else {}
        section[keys[0]] = _assign(section.get(keys[0]), (*at, keys[0]), keys[1:], value)
        return section
    if isinstance(value, Mapping) and isinstance(current, Mapping) and at not in _REPLACED_WHOLE:
        for key, item in value.items():
            current = _assign(current, at, (key,), item)
        return current
    return value
