"""Every key of the schema, and the table of them that `fedlens params` prints."""

import json
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fedlens.params.schema import Params


def all_keys(
    annotation: Any = Params, prefix: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], FieldInfo]]:
    """Yield every valid key under a type, with `*` for a name or a position in a list."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (*prefix, name), field
            yield from all_keys(field.annotation, (*prefix, name))
    else:
        named = ("*",) if typing.get_origin(annotation) in (dict, tuple) else ()
        for argument in typing.get_args(annotation):
            yield from all_keys(argument, prefix + named)


def reference_table() -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in all_keys():
        if field.description:
            default = (
                "required"
                if field.is_required()
                else f"`{json.dumps(field.default, ensure_ascii=False)}`"
            )
            meaning = " ".join(field.description.split())
            if choices := _choices(field.annotation):
                meaning += f" Values: {', '.join(f'`{choice}`' for choice in choices)}."
            lines.append(f"| `{'.'.join(key)}` | {default.replace(chr(34), '')} | {meaning} |")
    return "\n".join(lines)


def _choices(annotation: Any) -> list[str]:
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return list(arguments)
    return [choice for argument in arguments for choice in _choices(argument)]
