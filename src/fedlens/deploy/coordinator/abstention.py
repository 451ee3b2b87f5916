"""The limits for abstaining, from real sites. They come after the calibration."""

from dataclasses import replace

from fedlens.deploy.coordinator.scoring import SiteScores
from fedlens.errors import listed
from fedlens.experiments.abstention import store_limits
from fedlens.experiments.calibration import Fit
from fedlens.experiments.run import Run
from fedlens.experiments.tracking import update_logged_bundle
from fedlens.federation.abstention.fitting import Holders
from fedlens.models.checkpoint import Arrays
from fedlens.params import load_params
from fedlens.storage.array_files import read_arrays
from fedlens.strategies.protocol import Reply, Report, Task


def gather_limits(run: Run, scores: SiteScores, fit: Fit) -> None:
    """Fit the limits, and store them in the run's bundle and in each site's own copy."""
    scores = scores.among(scores.roster.scoring)
    params = load_params(run.params, {"evaluate": scores.settings.model_dump()})
    width = run.bundle.architecture().embedding_width

    def holders(calibrated: bool, shared: bool) -> Holders:
        config: Report = {"calibrated": int(calibrated)}
        if shared:
            return _RealSites(scores, config | {"shared": fit.views[None].model_dump_json()})
        return _RealSites(scores.among(fit.personal or scores.roster.sites), config)

    file = store_limits(run.bundle, params, width, holders, fit)
    scores.sites().ask(Task("keep_limits", read_arrays(file)[0]))
    update_logged_bundle(run.run_id, [file])


class _RealSites(Holders):
    def __init__(self, scores: SiteScores, model: Report) -> None:
        """`model` tells the sites which of theirs is meant."""
        self._scores, self._model, sites = scores, model, scores.roster.sites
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
        return replace(task, config=task.config | self._model)
