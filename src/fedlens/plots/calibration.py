"""Reliability diagrams."""

from collections.abc import Mapping

import pandas as pd
from scipy import stats

from fedlens.plots.style import INK, Chart, chart, colour, short


def reliability_diagrams(stages: Mapping[str, pd.DataFrame], of: str, synthetic: bool) -> Chart:
    """`stages` has each one's bins, under its title. `of` says what the probability is of."""
    with chart("Reliability", synthetic, max(6.2, 3.3 * len(stages)), 4.3) as figure:
        grid = figure.subplots(
            2, len(stages), sharex=True, sharey="row", height_ratios=(4, 1), squeeze=False
        )
        for index, (title, bins) in enumerate(stages.items()):
            curve, counts = grid[:, index]
            hits = (bins["true"] * bins["count"]).round()
            # Jeffreys' interval, which stays wide in a bin of one or two images.
            low, high = stats.beta.interval(0.95, hits + 0.5, bins["count"] - hits + 0.5)
            curve.plot([0, 1], [0, 1], c=INK, ls=":", lw=1)
            curve.vlines(bins["said"], low, high, color=colour(index), alpha=0.45)
            curve.plot(bins["said"], bins["true"], "o-", c=colour(index), ms=4)
            curve.set(title=title, xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
            counts.bar((bins.index + 0.5) / 10, bins["count"], 0.09, color=colour(index))
            counts.set_xlabel(f"Probability of {short(of, 22)}")
        grid[0, 0].set_ylabel("Share that came true")
        grid[1, 0].set_ylabel("Images")
    return figure
