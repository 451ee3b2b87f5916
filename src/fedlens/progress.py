"""Live progress as plain text, which reads the same in a terminal, JupyterLab and papermill.

`logging.getLogger("fedlens").setLevel("WARNING")` leaves only the warnings.
"""

import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import length_hint
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
REDIRECTED = "FEDLENS_REDIRECTED"
"""Set for a kernel whose output goes on to a file."""


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), flush=True)


log = logging.getLogger("fedlens")
log.addHandler(_Console())
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def track(items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
    """Iterate with a progress bar, which appears only if the work takes more than a moment."""
    if not log.isEnabledFor(logging.INFO):
        return items
    if not is_watched():
        return _with_a_line_a_minute(items, label, total or length_hint(items))
    return tqdm(
        items,
        desc=label,
        total=total,
        file=sys.stdout,
        delay=3,
        mininterval=1,
        leave=False,
        ncols=80,
        bar_format="{desc} {percentage:3.0f}% |{bar}| {remaining} left",
    )


def is_watched() -> bool:
    """Return whether the output is a terminal or a live notebook, where a bar can be redrawn."""
    in_a_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    return REDIRECTED not in os.environ and (in_a_notebook or sys.stdout.isatty())


def _with_a_line_a_minute(items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    said_at = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - said_at >= 60:
            log.info(f"{label}: {done:,}{f' of {total:,}' * bool(total)}")
            said_at = time.monotonic()
        yield item


@contextmanager
def quiet(least: int = logging.WARNING) -> Iterator[None]:
    level = log.level
    log.setLevel(max(level, least))
    try:
        yield
    finally:
        log.setLevel(level)


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
