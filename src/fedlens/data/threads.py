"""Spreading work on images over the cores. Decoders and OpenCV release the interpreter's lock."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import threadpool_limits

from fedlens.progress import track

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 8
_ITEMS_AT_ONCE = 512


def in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], label: str
) -> Iterable[Result]:
    """The results in order, with a progress bar, and few of them in memory at once."""

    def results() -> Iterator[Result]:
        threads = min(_MOST_THREADS, os.cpu_count() or 1)
        with threadpool_limits(1, user_api="blas"), ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(items), _ITEMS_AT_ONCE):
                yield from pool.map(work, items[start : start + _ITEMS_AT_ONCE])

    return track(results(), label, len(items)) if items else ()
