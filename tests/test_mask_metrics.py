"""The figures of masks, against MONAI's and against hand calculations."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage

from fedlens.metrics.from_rows import pooled_rows
from fedlens.metrics.overlap import overlap
from fedlens.params.evaluate import Evaluate
from fedlens.targets.masks import Masks


def scored(pairs, labels=("lesion",), spacing=None):
    numbers = range(1, len(labels) + 1)
    scores = [
        [value for n in numbers for value in (*overlap(true == n, drawn == n, spacing), 0.5)]
        for true, drawn in pairs
    ]
    rows = pd.DataFrame({"group": [f"g{n}" for n in range(len(pairs))], "label": labels[0]})
    return Masks(labels).with_scores(rows, np.array(scores, float))


def blobs(shape, seed):
    smooth = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 3)
    return np.digitize(smooth, np.quantile(smooth, [0.6, 0.85]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("shape", "spacing"),
    [((50, 70), None), ((50, 70), (0.3, 0.8)), ((12, 30, 25), (5.0, 0.7, 0.9))],
)
def test_dice_iou_and_the_distance_are_monais(shape, spacing):
    from monai import metrics

    pairs = [(one := blobs(shape, n), np.roll(one, n + 1, -1)) for n in range(3)]
    pairs += [(blobs(shape, n), blobs(shape, n + 10)) for n in range(3)]
    ours = scored(pairs, ("1", "2"), spacing)
    true, drawn = (
        torch.tensor(np.array([[one == 1, one == 2] for one in side])).float()
        for side in zip(*pairs, strict=True)
    )
    theirs = {
        "dice": metrics.compute_dice(drawn, true),
        "iou": metrics.compute_iou(drawn, true),
        "hd95_mm" if spacing else "hd95_px": metrics.compute_hausdorff_distance(
            drawn, true, include_background=True, percentile=95, spacing=spacing
        ),
    }
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[[f"{name}_1", f"{name}_2"]], values, rtol=1e-5)
        np.testing.assert_allclose(ours[name], values.mean(1), rtol=1e-5)


def test_missed_lesions_false_outlines_and_empty_masks_by_hand():
    def boxes(*lefts):
        mask = np.zeros((10, 40), int)
        for left in lefts:
            mask[2:6, left : left + 4] = 1
        return mask

    rows = scored(
        [
            (boxes(0, 10), boxes(2, 30)),  # One found by half, one missed, one false.
            (boxes(0), boxes()),
            (boxes(), boxes()),
            (boxes(), boxes(5)),
            (boxes(7), boxes(7)),
        ]
    )
    np.testing.assert_allclose(rows["dice"], [0.25, 0, np.nan, np.nan, 1])
    assert rows["prediction"].tolist() == ["lesion", "none", "none", "lesion", "lesion"]
    assert rows["hd95_px"].notna().tolist() == [True, False, False, False, True]
    estimates = pooled_rows(rows, Masks(("lesion",)), Evaluate(resamples=100)).estimates
    expected = {"dice": 1.25 / 3, "lesions_missed": 2 / 4, "false_outlines": 2 / 5}
    for name, value in (expected | {"empty_outlined": 1 / 2, "dice_of_all": 2.25 / 5}).items():
        assert estimates[name].value == pytest.approx(value)
    assert "hd95_mm" not in estimates
