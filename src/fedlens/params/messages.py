"""Pydantic's validation errors, said in the user's terms."""

import re

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fedlens.errors import suggest
from fedlens.params.reference import all_keys


def explain(error: ValidationError) -> str:
    problems = list(dict.fromkeys(_explain_one(detail) for detail in error.errors()))
    if len(problems) == 1:
        return problems[0]
    return "\n  ".join([f"{len(problems)} settings are wrong:", *problems])


def _explain_one(detail: ErrorDetails) -> str:
    location = tuple(str(part) for part in detail["loc"])
    key, kind, given = ".".join(location), detail["type"], detail["input"]
    if key.startswith("data.image.frame"):  # A union fails once for each of its members.
        return f"data.image.frame cannot be {given!r}. Give a number from 0, or middle."
    if kind == "missing" and key != "data" and key != "data.sites":
        return f"{key} is missing. Add it."
    if kind == "extra_forbidden":
        return f"Unknown key '{key}'. {_nearest_key(location)}"
    if key in ("data", "data.sites") and kind in ("missing", "too_short"):
        return (
            "No data is named. Set data.sites, as in {data: {sites: {clinic: {path: images}}}}, "
            "or run `make DATA=images`."
        )
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", detail["ctx"]["expected"])
        return f"{key} cannot be {given!r}. {suggest(str(given), choices)}"
    if kind == "value_error":
        return f"{key}: {detail['ctx']['error']}."
    if kind in ("model_type", "dict_type"):
        return f"{key} holds other keys, so it cannot be {given!r}. Write {key}: {{key: value}}."
    if kind == "tuple_type":
        return f"{key} cannot be {given!r}. Give a list, as in [a, b]."
    return f"{key} cannot be {given!r}. {detail['msg']}."


def _nearest_key(location: tuple[str, ...]) -> str:
    *parents, name = location
    section = ["*" if parents[:2] == ["data", "sites"] and i == 2 else part
               for i, part in enumerate(parents)]  # fmt: skip
    keys = [key for key, _ in all_keys()]
    siblings = [key[-1] for key in keys if list(key[:-1]) == section]
    advice = suggest(name, siblings)
    elsewhere = [".".join(key) for key in keys if key[-1] == name and "*" not in key]
    if elsewhere:
        return f"Did you mean '{elsewhere[0]}'?"
    return advice.replace("mean '", "mean '" + "".join(f"{part}." for part in parents), 1)
