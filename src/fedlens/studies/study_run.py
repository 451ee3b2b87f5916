"""One run of a study, in a form that another process can be sent."""

import json
import logging
import traceback
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from fedlens.data.cohort import Cohort, prepare
from fedlens.errors import DataError, FedlensError, StorageError
from fedlens.experiments.lifecycle import TrackingOptions, run_and_store
from fedlens.experiments.plan import resolve
from fedlens.experiments.simulation import Simulation
from fedlens.experiments.workspace import run_key
from fedlens.params import Params, load_params
from fedlens.progress import quiet
from fedlens.studies.folder import StudyFolder

_MOST_KEPT = 16


class Cohorts:
    """Runs that read and split the data alike share one cohort."""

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


@dataclass(frozen=True)
class StudyRun:
    key: str
    params: Params
    tags: dict[str, str]
    folder: StudyFolder

    def run(self, cohorts: Cohorts) -> None:
        """Train and record the run.

        A failure is recorded, unless it is the disk's, which would fail every other run too.
        """
        options = TrackingOptions(
            self.tags, False, lambda run: self.folder.record(self.key, run_id=run.run_id)
        )
        try:
            cohort = cohorts(self.params)
            if run_key(self.params, cohort) != self.key:
                raise DataError("The data or code changed during the study. Run the study again.")
            with quiet(logging.ERROR):  # The study's summary has the runs' notes.
                run_and_store(Simulation(resolve(self.params, cohort)), options)
        except StorageError:
            raise
        except Exception as error:
            self.folder.record(self.key, error=reason(error), traceback=traceback.format_exc())

    def to_json(self) -> str:
        params = self.params.model_dump(mode="json", exclude_unset=True)
        return json.dumps([self.key, params, self.tags, str(self.folder.folder)])

    @classmethod
    def from_json(cls, text: str) -> "StudyRun":
        key, params, tags, folder = json.loads(text)
        return cls(key, load_params(params), tags, StudyFolder(Path(folder)))


_COHORTS = Cohorts(announce=False)


def run_from_json(text: str) -> None:
    """Run a task in a worker, which keeps its cohorts from one task to the next."""
    StudyRun.from_json(text).run(_COHORTS)


def reason(error: Exception) -> str:
    return str(error) if isinstance(error, FedlensError) else f"{type(error).__name__}: {error}"
