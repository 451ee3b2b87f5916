"""The cohorts of a study: runs that read and split the data alike share one."""

import logging
from contextlib import nullcontext

from fedlens.data.cohort import Cohort, prepare
from fedlens.params import Params
from fedlens.progress import quiet

_MOST_KEPT = 16


class Cohorts:
    def __init__(self, announce: bool = True) -> None:
        self._kept: dict[str, Cohort] = {}
        self._announce = announce

    def __call__(self, params: Params) -> Cohort:
        unread = {"augment": True, "image": {"size", "fit", "intensity"}}
        key = params.data.model_dump_json(exclude=unread)  # type: ignore[arg-type]
        if key not in self._kept:
            # The notes on the data are the same each time.
            with nullcontext() if self._announce else quiet(logging.ERROR):
                self._kept[key] = prepare(params)
            self._announce = False
            if len(self._kept) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
        return self._kept[key]
