"""Which round's model is kept, and when to stop. Only validation figures ever reach this code."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from fedlens.models.checkpoint import Checkpoint
from fedlens.params.train import Train


@dataclass
class Selection:
    checkpoint: Checkpoint
    round: int = 0
    best_round: int = 0
    best_rank: tuple[float, float] = (-math.inf, -math.inf)
    blind: bool = False
    """Whether the metric that finds the best round is undefined."""

    def offer(
        self, checkpoint: Checkpoint, number: int, validation: Mapping[str, float], settings: Train
    ) -> None:
        metric = settings.select_metric
        value = validation.get(metric, math.nan)
        self.blind = math.isnan(value)
        if self.blind:
            self.best_round = number
        elif (
            rank := (-value if metric == "loss" else value, -validation["loss"])
        ) > self.best_rank:
            self.best_rank, self.best_round = rank, number
        if settings.select == "last" or self.best_round == number:
            self.checkpoint, self.round = checkpoint, number

    def out_of_patience(self, number: int, settings: Train) -> bool:
        """After this round. Earlier stages do not count, or a run could end before it unfreezes."""
        before_last_stage = max((s.from_round - 1 for s in settings.stages_reached), default=0)
        waited = number - max(self.best_round, before_last_stage)
        return settings.patience is not None and waited >= settings.patience
