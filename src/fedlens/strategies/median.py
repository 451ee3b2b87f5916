"""The median or trimmed mean of each weight: Yin et al. 2018, arXiv 1803.01498."""

import numpy as np

from fedlens.params.strategies import MedianOptions
from fedlens.strategies.base import Strategy
from fedlens.strategies.protocol import WEIGHT, Sites, Task, Total


class Median(Strategy):
    Options = MedianOptions

    def combine(self, sites: Sites, task: Task) -> Total:
        """All sites count alike, or a faulty one could claim to be the largest."""
        replies = sites.ask(task)
        updates, count = [reply.arrays for reply in replies.values()], len(replies)
        if not (trimmed := min(int(self.options.trim * count), (count - 1) // 2)):
            self.notes.append(f"With {count} site(s) in a round, none is trimmed from the mean.")
        arrays = {}
        for key in task.expects:
            ranked = np.sort([update[key] / update[WEIGHT] for update in updates], axis=0)
            arrays[key] = ranked[trimmed : count - trimmed].mean(axis=0)
        return Total(arrays, {name: reply.report for name, reply in replies.items()})
