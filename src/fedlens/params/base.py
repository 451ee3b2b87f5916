"""What every section of the schema shares."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    model_validator,
)

from fedlens.errors import readable_name
from fedlens.plugins import name_of

LOCAL_DIR = "local-dir:"
"""Before the path of a backbone's folder."""


def absolute(path: str | Path) -> Path:
    # Not resolve(): a link's own name is the one that the user knows. And not Path.expanduser(),
    # which fails on `~name` where there is no such user.
    return Path(os.path.normpath(Path(os.path.expanduser(path)).absolute()))  # noqa: PTH111


def _storable(path: Path) -> Path:
    if (spelt := readable_name(path)) != path:
        raise ValueError(f"the name {spelt} is not UTF-8; rename it")
    return path


Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
ClassName = Annotated[Name, BeforeValidator(name_of)]
AbsolutePath = Annotated[Path, AfterValidator(absolute), AfterValidator(_storable)]


_ADDED: dict[str, Any] = {"added": True}


def added(default: Any, **limits: Any) -> Any:
    """Declare a setting from after the first release. At its default it changes no run's key."""
    return Field(default, json_schema_extra=_ADDED, **limits)


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_section_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value


def drop_idle_additions(section: Any, tree: dict[str, Any]) -> None:
    """Remove each added setting that has its default from a dump of the section."""
    fields = type(section).model_fields if isinstance(section, Section) else {}
    for name, value in dict(section).items():
        if name in fields and fields[name].json_schema_extra == _ADDED:
            if value == fields[name].default:
                del tree[name]
        elif isinstance(value, Section | dict) and name in tree:
            drop_idle_additions(value, tree[name])


class Options(Section):
    """The options of a strategy or a backbone: a frozen pydantic model with no unknown keys.

    Subclass it as `Options` inside your own class. `train.options` or `model.options` fills it.

    Args:
        **values: One for each field that you declare.

    Examples:
        >>> import fedlens
        >>> class Options(fedlens.Options):
        ...     gamma: float = 2.0
        >>> Options(gamma=1)
        Options(gamma=1.0)
    """


def map_paths(tree: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to each text of a tree of params that could be a path."""
    if isinstance(tree, dict):
        return {key: map_paths(value, change) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map_paths(value, change) for value in tree)
    if isinstance(tree, str) and tree.startswith(LOCAL_DIR):
        return LOCAL_DIR + change(tree.removeprefix(LOCAL_DIR))
    return change(tree) if isinstance(tree, str) else tree
