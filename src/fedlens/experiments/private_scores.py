"""Under DP, a model is calibrated on made-up rows that follow noisy histograms of its scores."""

import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

from fedlens.metrics.from_rows import RowScores
from fedlens.metrics.held_out import HeldOutScores, Model
from fedlens.metrics.intervals import labels_and_probabilities
from fedlens.models.bundle import Guarantee
from fedlens.models.checkpoint import Arrays
from fedlens.privacy.held_out import LOG_ODDS, HeldOutNoise, Normal, fit_by_class
from fedlens.storage.files import read_entry, write_document, writing
from fedlens.targets.classification import log_odds
from fedlens.targets.target import probability_columns

NOISE_KEY = "noise-key.json"
"""In a run's folder. Whoever has it and the other images can take the noise off."""
# A law has its doubt in it already, so its quantiles need no further margin for few rows.
_ROWS_A_GROUP = 10

Release: TypeAlias = Callable[[Sequence[str], str, Model], Arrays]
"""From some sites, a split and a model, to the sum of those sites' `noisy_scores`."""


def noisy_scores(
    rows: pd.DataFrame, classes: Sequence[str], positive: int | None, noise: HeldOutNoise
) -> Arrays:
    """Return a site's histogram for each class: of the positive class's log odds, or of its own."""
    labels, probabilities = labels_and_probabilities(rows, classes)
    by_class = np.stack([log_odds(probabilities, column) for column in range(len(classes))])
    odds = by_class[labels if positive is None else positive, np.arange(len(rows))]
    groups = rows["group"].to_numpy()
    return noise.histograms("scores", LOG_ODDS.of(odds), groups, labels, len(classes))


def simulated_release(scores: RowScores, noise: HeldOutNoise | None) -> Release | None:
    if noise is None:
        return None

    def release(sites: Sequence[str], split: str, model: Model) -> Arrays:
        rows = scores.among(sites).tables[model]
        by_site = rows[rows["split"] == split].groupby("client")
        replies = [noisy_scores(part, scores.classes, scores.column, noise) for _, part in by_site]
        return {key: np.sum([part[key] for part in replies], axis=0) for key in replies[0]}

    return release


def new_noise(guarantee: Guarantee, seed: int) -> HeldOutNoise:
    return HeldOutNoise(guarantee, secrets.token_hex() if guarantee.holds else str(seed))


def kept_noise(folder: Path, new: HeldOutNoise) -> HeldOutNoise:
    """Return the noise of the run in this folder, so that calibrating again spends nothing."""
    if not (file := folder / NOISE_KEY).exists():
        with writing(folder):
            write_document(file, 1, {"secret": new.secret})
    return HeldOutNoise(new.guarantee, read_entry(file, 1, "secret", str))


def made_up_scores(
    scores: HeldOutScores, release: Release, models: Sequence[Model], by_site: bool
) -> tuple[RowScores, bool]:
    """Return the rows, and whether the classes' shares stand out of the noise."""
    tables: dict[Model, pd.DataFrame] = {}
    are_known = True
    for model in models:
        parts = [_rows([Normal(0, 0, 1)] * len(scores.classes), scores).assign(split="", client="")]
        for split in ("val", "calibration"):
            holders = scores.holding(split, model)
            for sites in [[name] for name in holders] if by_site else filter(None, [holders]):
                total = release(sites, split, model)
                laws = fit_by_class(total["scores"], total["scores_facts"], scores.column)
                are_known &= all(law.size_error < law.size / 2 for law in laws)
                parts.append(_rows(laws, scores).assign(split=split, client=sites[0]))
        rows = pd.concat(parts[1:] or parts, ignore_index=True)
        tables[model] = rows.assign(group=rows.index, site=rows["client"])
    return RowScores(tables, scores.target, scores.settings), are_known


def _rows(laws: Sequence[Normal], scores: HeldOutScores) -> pd.DataFrame:
    """Space each class's rows over its law. The other classes share the rest by their sizes."""
    counts = np.array([max(round(_ROWS_A_GROUP * law.size), bool(law.size_error)) for law in laws])
    labels = np.repeat(np.arange(len(laws)), counts)
    odds = np.concatenate(
        [
            law.mean + law.deviation * ndtri(np.arange(1, count + 1) / (count + 1))
            for law, count in zip(laws, counts, strict=True)
        ]
    )
    columns = labels if scores.column is None else np.full_like(labels, scores.column)
    scored = np.eye(len(laws))[columns]
    rest = (1 - scored) * counts
    probabilities = expit(odds)[:, None] * scored
    probabilities += expit(-odds)[:, None] * rest / rest.sum(axis=1, keepdims=True)
    names = np.array(scores.classes)[labels]
    return pd.DataFrame({"label": names} | probability_columns(probabilities, scores.classes))
