"""Live progress as plain text, which reads the same in a terminal, JupyterLab and papermill.

`logging.getLogger("fedlens").setLevel("WARNING")` leaves only the warnings.
"""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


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
