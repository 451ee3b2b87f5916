"""Single cases of a study of masks, to look at."""

from collections.abc import Iterator, Sequence

import pandas as pd

from fedlens.data.images.true_masks import true_masks
from fedlens.display.plots.explanations import OutlinedCase
from fedlens.evaluation.stored_model import StoredModel, require_files
from fedlens.models.lesion_maps import labels_of

_RANK = "Rank"


def best_middle_worst(rows: pd.DataFrame) -> pd.DataFrame:
    ranked = rows.dropna(subset="dice").sort_values(["dice", "digest"], ascending=False)
    names = {len(ranked) // 2: "middle", len(ranked) - 1: "worst", 0: "best"}
    return ranked.iloc[sorted(names)].assign(**{_RANK: [names[at] for at in sorted(names)]})


def outlined(
    model: StoredModel, rows: pd.DataFrame, classes: Sequence[str]
) -> Iterator[OutlinedCase]:
    """Yield each of `best_middle_worst`. A volume is shown by the slice with most of its mask."""
    require_files(rows)
    store = model.engine.store
    masks = true_masks(rows, classes, store.settings)
    for mask, rank, dice in zip(masks, rows[_RANK], rows["dice"], strict=True):
        image = mask.images[int((mask.labels > 0).sum(axis=(1, 2)).argmax())]
        (maps,), true = model.engine.maps([image]), mask.shares(image.frame, store.settings.size)
        title = f"{rank}: Dice {dice:.2f}"
        yield OutlinedCase(title, store.get(image), labels_of(true), labels_of(maps))
