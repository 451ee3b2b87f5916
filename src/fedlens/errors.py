"""Errors that a user can cause. Each message gives the cause and the remedy."""

import difflib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path


class FedlensError(Exception):
    """The base of every error that a user can cause.

    Args:
        *args: The message, which gives the cause and the remedy.

    Examples:
        >>> import fedlens
        >>> try:
        ...     fedlens.example_params({"train.ronuds": 5})
        ... except fedlens.FedlensError as error:
        ...     print("Did you mean 'train.rounds'?" in str(error))
        True
    """

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback through our code.
        return [f"Error: {self}"]


class ParamsError(FedlensError):
    """A setting is unknown, out of range or contradicts another."""


class DataError(FedlensError):
    """The images or labels cannot be used as they are."""


class ModelError(FedlensError):
    """A model cannot be built, or its weights cannot be had."""


class FederationError(FedlensError):
    """A site failed, or sent something that cannot be aggregated."""


class StaysAtSites(DataError):
    """What was asked of a deployed run needs images or per-image scores."""


class StorageError(FedlensError):
    """A run, a bundle or the tracking store cannot be read or written."""


class Awaiting(Exception):
    """A study by files has written its requests, and can go on once the replies are there."""


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """Return a sentence that names the nearest valid word or, if none is near, lists them."""
    choices = list(valid)
    nearest = difflib.get_close_matches(wrong.lower(), choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {listed(choices, 20)}."


def listed(items: Sequence[object], most: int = 8) -> str:
    """Return the first few items on one line, with a count of the rest."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(str(item) for item in items[:most]) + rest


def first_line(error: Exception, most: int = 120) -> str:
    """Return the first line of a library's message, which may run to pages."""
    return str(error).strip().partition("\n")[0][:most] or type(error).__name__


def readable_name(path: Path) -> Path:
    """Spell out any bytes that are not UTF-8. Tables and messages cannot hold them."""
    return Path(os.fsencode(path).decode(errors="backslashreplace"))


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, as in `3 sites`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def short_path(path: str | os.PathLike[str]) -> str:
    """Return a path from the working directory, or whole where it lies on another drive."""
    try:
        return os.path.relpath(path)
    except ValueError:
        return os.fspath(path)
