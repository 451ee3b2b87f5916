"""The limits for abstaining, from real sites. They come after the calibration."""

from dataclasses import replace

from fedlens.deploy.coordinator.scoring import SiteScores
from fedlens.errors import listed
from fedlens.experiments.abstention import store_limits
from fedlens.experiments.run import Run
from fedlens.experiments.tracking import update_logged_bundle
from fedlens.federation.abstention.fitting import Holders
from fedlens.models.checkpoint import Arrays
from fedlens.params import load_params
from fedlens.storage.array_files import read_arrays
from fedlens.strategies.protocol import Reply, Task


def gather_limits(run: Run, scores: SiteScores, is_warmed: bool) -> None:
    """They go in the run's bundle, and in each site's own copy."""
    scores = scores.among(scores.roster.scoring)
    params = load_params(run.params, {"evaluate": scores.settings.model_dump()})
    width = len(run.bundle.architecture().head.feature_mean)
    served, as_trained = _RealSites(scores, calibrated=True), _RealSites(scores, calibrated=False)
    file = store_limits(run.bundle, params, width, served, as_trained if is_warmed else None)
    scores.sites().ask(Task("keep_limits", read_arrays(file)[0]))
    update_logged_bundle(run.run_id, [file])


class _RealSites(Holders):
    def __init__(self, scores: SiteScores, calibrated: bool) -> None:
        self._scores, self._calibrated, sites = scores, calibrated, scores.roster.sites
        asked = dict.fromkeys([*self.holding("train"), *self.holding("val")])
        if unwilling := [name for name in asked if not sites[name].feature_sums]:
            self.refusal = f"The policy of {listed(unwilling)} rules out sums of features."

    def holding(self, split: str) -> list[str]:
        return self._scores.holding(split)

    def sum(self, split: str, task: Task) -> Arrays:
        return self._scores.sites(split).sum(self._of_model(task)).arrays

    def ask(self, split: str, task: Task) -> dict[str, Reply]:
        return self._scores.sites(split).ask(self._of_model(task))

    def _of_model(self, task: Task) -> Task:
        return replace(task, config=task.config | {"calibrated": int(self._calibrated)})
