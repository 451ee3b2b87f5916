"""Under DP, a model is calibrated on made-up rows that follow noisy histograms of its scores."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

from fedlens.metrics.from_rows import RowScores
from fedlens.metrics.held_out import LEFT_OUT, HeldOutScores, Model, ScoringSpec, ScoringSpecs
from fedlens.metrics.numbers import Line
from fedlens.models.bundle import Guarantee
from fedlens.models.checkpoint import Arrays
from fedlens.privacy.held_out import (
    LOG_ODDS,
    Bins,
    HeldOutNoise,
    Normal,
    fit_anywhere,
    fit_by_class,
)
from fedlens.storage.files import read_entry, write_document, writing
from fedlens.targets.classes import probability_columns
from fedlens.targets.classification import log_odds
from fedlens.targets.target import Target

NOISE_KEY = "noise-key.json"
"""In a run's folder. Whoever has it and the other images can take the noise off."""
# A law has its doubt in it already, so its quantiles need no further margin for few rows.
ROWS_A_GROUP = 10
_BINS_OF_A_LAW = 8

Release: TypeAlias = Callable[[Any, Sequence[str], str, Model], Arrays]
"""From `HeldOutScores`, some sites, a split and a model, to the sum of their `noisy_scores`."""


def noisy_scores(rows: pd.DataFrame, target: Target, noise: HeldOutNoise) -> Arrays:
    """Return a site's histogram for each class: of the positive class's log odds, or of its own.

    For numbers and grades they are of the true values, the predicted ones, and the errors.
    """
    groups = rows["group"].to_numpy()
    if target.kind != "classes":
        true, said = target.on_a_line(rows)
        pairs = zip(_line_bins(target), (true, said, said - true), strict=True)
        return noise.side_by_side("scores", np.column_stack([b.of(v) for b, v in pairs]), groups)
    (labels, probabilities, _, positive), classes = target.cases(rows), len(target.classes)
    by_class = np.stack([log_odds(probabilities, column) for column in range(classes)])
    odds = by_class[labels if positive is None else positive, np.arange(len(rows))]
    return noise.histograms("scores", LOG_ODDS.of(odds), groups, labels, classes)


def _line_bins(target: Target) -> list[Bins]:
    low, high = target.span
    return [Bins(low, high), Bins(low, high), Bins((low - high) / 2, (high - low) / 2)]


def noisy_line(scores: HeldOutScores, release: Release, split: str, model: Model) -> Line:
    """Estimate the moments of the true and predicted values, from their noisy histograms."""
    total = release(scores, scores.holding(split, model), split, model)
    (groups, variance), bins = total["scores_facts"], _line_bins(scores.target)
    if scores.target.is_ordered:  # Grades are a few spikes, to which no normal law fits.
        places = np.arange(len(scores.classes))
        sizes = total["scores"][0][bins[0].of(places)].clip(1e-9)
        mean = np.average(places, weights=sizes)
        true = Normal(groups, mean, np.average((places - mean) ** 2, weights=sizes) ** 0.5)
    else:
        true = fit_anywhere(total["scores"][0], total["scores_facts"], bins[0])
    said, error = (fit_anywhere(total["scores"][k], total["scores_facts"], bins[k]) for k in (1, 2))
    variances = (true.deviation**2, said.deviation**2)
    # So many exact cases would leave as much doubt.
    cases = groups / (1 + _BINS_OF_A_LAW * variance / max(groups, 1))
    return Line(cases, true.mean, said.mean, *variances, (sum(variances) - error.deviation**2) / 2)


def for_target(noise: HeldOutNoise, target: Target) -> HeldOutNoise:
    """Divide the budget of the scores among all that is released of them."""
    return replace(noise, releases=len(target.questions) + (target.kind != "multilabel"))


def simulated_release(target: Target, noise: HeldOutNoise | None) -> Release | None:
    if noise is None:
        return None

    def release(scores: RowScores, sites: Sequence[str], split: str, model: Model) -> Arrays:
        views, divided = ScoringSpecs(usual=ScoringSpec(model=model)), for_target(noise, target)
        by_site = scores.among(sites).rows(split, views).groupby("client")
        replies = [noisy_scores(part, scores.target, divided) for _, part in by_site]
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
        for split, name in ((LEFT_OUT, "val"), ("calibration", "calibration")):
            holders = scores.holding(split, model)
            for sites in [[name] for name in holders] if by_site else filter(None, [holders]):
                total = release(scores, sites, split, model)
                laws = fit_by_class(total["scores"], total["scores_facts"], scores.column)
                are_known &= all(law.size_error < law.size / 2 for law in laws)
                parts.append(_rows(laws, scores).assign(split=name, client=sites[0]))
        rows = pd.concat(parts[1:] or parts, ignore_index=True)
        tables[model] = rows.assign(group=rows.index, site=rows["client"])
    tables.setdefault("trained", tables[models[0]])
    return RowScores(tables, scores.target, scores.settings), are_known


def _rows(laws: Sequence[Normal], scores: HeldOutScores) -> pd.DataFrame:
    """Space each class's rows over its law. The other classes share the rest by their sizes."""
    counts = np.array([max(round(ROWS_A_GROUP * law.size), bool(law.size_error)) for law in laws])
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
