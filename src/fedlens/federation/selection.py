"""Which round's model is kept. Only validation figures ever reach this code."""

import math
from collections.abc import Mapping

from fedlens.models.checkpoint import Checkpoint
from fedlens.params.schema import Train


class Selection:
    def __init__(self, settings: Train, start: Checkpoint) -> None:
        self._settings = settings
        self._best = (-math.inf, -math.inf)
        self.checkpoint, self.round = start, 0
        self.blind = False
        """Whether the best round was asked for, and the metric to find it is undefined."""

    def offer(self, checkpoint: Checkpoint, number: int, validation: Mapping[str, float]) -> None:
        if self._settings.select == "best":
            metric = self._settings.select_metric
            value = validation.get(metric, math.nan)
            self.blind = math.isnan(value)
            if not self.blind:
                rank = (-value if metric == "loss" else value, -validation["loss"])
                if rank <= self._best:
                    return
                self._best = rank
        self.checkpoint, self.round = checkpoint, number
