"""Held-out images against their masks: does the model find the lesion, and does it rely on it?"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import ndimage

from fedlens.data.images.decode import unfit_square
from fedlens.data.images.masks import apply_crop, lesion_mask, own_mask
from fedlens.data.images.store import image_refs
from fedlens.metrics.intervals import Estimate, estimate, mean_of
from fedlens.models.engine import Engine
from fedlens.models.inference import EVALUATION_BATCH, Pixels, from_pixels, logits_of
from fedlens.models.lesion_maps import OUTLINE
from fedlens.progress import track
from fedlens.storage.columns import COVARIATES, IMAGES
from fedlens.targets.classes import Classes, probability_columns

AGREEMENT = ("pointing", "dice", "iou")
FALSE_OUTLINES = "false_outlines"
AS_IS, HIDDEN = "auc_as_is", "auc_hidden"
COLUMNS = ["measure", "value", "low", "high", "images"]
_MOST_HIDDEN = 120
_MARGIN = 0.01


def agreement(lesion: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    """Return whether a map's peak lies on the lesion, and how well its outline fits."""
    drawn = lesion > OUTLINE
    both, either = (drawn & mask).sum(), (drawn | mask).sum()
    pointing = float(lesion.any() and mask.flat[lesion.argmax()])
    return {"pointing": pointing, "dice": 2 * both / (both + either), "iou": both / either}


def score_images(engine: Engine, rows: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """Return a row for each image and `measure`: as in `located`, or an AUC's, with `p_<class>`."""
    parts = [located(engine, rows)]
    # With other images or covariates beside it, one hidden lesion would show nothing.
    if engine.params.data.target.is_exclusive and not {IMAGES, COVARIATES} & {*rows}:
        parts += _with_and_without_lesions(engine, rows, classes)
    return pd.concat(parts, ignore_index=True)


def located(engine: Engine, rows: pd.DataFrame) -> pd.DataFrame:
    """Score the lesion head on each image with a mask, in the image's own pixels.

    The `measure` is `located` where the mask has a lesion, and `healthy` where it is empty.
    """
    rows = rows.dropna(subset="masks") if engine.network.lesion_heads else rows[:0]
    settings, records = engine.store.settings, []
    images = image_refs(rows)
    for (_, row), image, (square,) in zip(
        rows.iterrows(), images, engine.maps(images), strict=True
    ):
        mask = apply_crop(own_mask(row, settings.frame), image.crop)
        lesion = unfit_square(square, mask.shape[1], len(mask), settings)
        scores = (
            agreement(lesion, mask)
            if mask.any()
            else {FALSE_OUTLINES: float(lesion.max() > OUTLINE)}
        )
        measure = "located" if mask.any() else "healthy"
        records.append({**row[["image_id", "group", "label"]], **scores, "measure": measure})
    return pd.DataFrame(records).reindex(
        columns=["image_id", "group", "label", "measure", *AGREEMENT, FALSE_OUTLINES]
    )


def _with_and_without_lesions(
    engine: Engine, rows: pd.DataFrame, classes: Sequence[str]
) -> Iterator[pd.DataFrame]:
    """Score images with their lesions covered, and as they are.

    One image of each class gets the same holes, so that a hole tells nothing of the class.
    """
    has_masks = rows["masks"].notna()
    # A class with no mask at all is taken to have no lesion, as healthy images have none.
    rows = rows[has_masks | ~has_masks.groupby(rows["label"]).transform("any")].sort_values(
        "digest"
    )
    counts, turn = rows["label"].value_counts(), rows.groupby("label").cumcount()
    if len(counts) < 2 or not has_masks.any():
        return
    rows = rows.assign(turn=turn)[turn < min(counts.min(), max(_MOST_HIDDEN // len(counts), 1))]
    size, settings = engine.store.settings.size, engine.store.settings
    holes = np.zeros((rows["turn"].max() + 1, size, size), bool)
    for _, row in rows.iterrows():
        if (mask := lesion_mask(row, settings)) is not None:
            holes[row["turn"]] |= ndimage.binary_dilation(mask, iterations=int(_MARGIN * size) + 1)
    if not (rows := rows[holes.sum(axis=(1, 2))[rows["turn"]] > 0]).empty:
        pixels = Pixels(engine.store, engine.compute.device)
        squares = [
            _hidden(engine.store.get(image), holes[at])
            for image, at in zip(image_refs(rows), rows["turn"], strict=True)
        ]
        starts = track(range(0, len(rows), EVALUATION_BATCH), "Hiding lesions")
        batches = (pixels.from_squares(squares[at : at + EVALUATION_BATCH]) for at in starts)
        hidden = logits_of(engine.network, from_pixels(engine.network, batches))
        for measure, logits in ((AS_IS, engine.logits(image_refs(rows))), (HIDDEN, hidden)):
            scores = probability_columns(logits.softmax(dim=1).numpy(), classes)
            yield rows[["image_id", "group", "label"]].assign(measure=measure, **scores)


def _hidden(square: np.ndarray, hole: np.ndarray) -> np.ndarray:
    fill = np.median(square[~hole], axis=0) if not hole.all() else 0
    return np.where(hole[..., None], fill, square).astype(np.uint8)


def summarize(
    scored: pd.DataFrame, classes: Sequence[str], resamples: int, min_count: int = 0
) -> pd.DataFrame:
    """Return each `measure` with its interval, unless it rests on fewer than `min_count` groups."""
    records = []
    for measure, rows in scored.groupby("measure", sort=False):
        estimates: dict[str, Estimate] = {}
        means = {"located": AGREEMENT, "healthy": (FALSE_OUTLINES,)}.get(measure)
        if means and rows["group"].nunique() >= min_count:
            estimates = {name: mean_of(rows[name], rows["group"], resamples) for name in means}
        elif not means and rows.groupby("label")["group"].nunique().min() >= min_count:
            estimates = {measure: estimate(rows, Classes(tuple(classes)), resamples)["auc"]}
        records += [(name, one.value, *one.interval, len(rows)) for name, one in estimates.items()]
    return pd.DataFrame(records, columns=COLUMNS)


def relies_on_something_else(summary: pd.DataFrame) -> bool:
    """Surely above chance without the lesion, and with half of its lead over chance left."""
    rows = summary.set_index("measure")
    if HIDDEN not in rows.index:
        return False
    hidden, as_is = rows.loc[HIDDEN], rows.loc[AS_IS]
    return bool(hidden["low"] > 0.5 and hidden["value"] - 0.5 >= (as_is["value"] - 0.5) / 2)
