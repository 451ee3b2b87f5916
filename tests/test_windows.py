"""One intensity scale for a set of deep images, in training and in prediction."""

import numpy as np
import pytest
from PIL import Image

import fedlens
from fedlens import FedlensError
from fedlens.data.images.store import ImageStore, image_refs
from fedlens.storage.cache import Cache
from tests.helpers import cohort_of, tiny_params

QUICK = {"data.duplicates": "exact", "train.strategy": "closed_form", "evaluate.baselines": []}


def write_slices(root, tops):
    """Each has a corner of the value 819, which is a fifth of 4095."""
    for number in range(24):
        values = np.random.default_rng(number).integers(tops[number % len(tops)], size=(32, 32))
        values[:8, :8] = 819
        (folder := root / ("benign", "malignant")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values.astype(np.uint16)).save(folder / f"n{number}n.png")
    return root


def test_slices_that_disagree_stop_with_the_window_that_settles_it(project):
    root = write_slices(project / "x", [1000, 1000, 4000])
    with pytest.raises(FedlensError, match=r"data\.image\.window=\[0,4095\]"):
        cohort_of(root, QUICK)
    for window, levels in (([0, 4095], {51}), ("per_image", {51, 204})):
        params = tiny_params(root, QUICK | {"data.image.window": window})
        store = ImageStore(params.data.image, Cache(0))
        images = image_refs(fedlens.prepare(params).manifest)
        assert {store.get(image)[1, 1, 0] for image in images} == levels


@pytest.mark.parametrize(("tops", "window"), [([4000], None), ([1000, 4000], [0, 4095])])
def test_a_dark_new_slice_gets_the_scale_of_the_training_images(project, tops, window):
    root = write_slices(project / "x", tops)
    run = fedlens.train(tiny_params(root, QUICK | {"data.image.window": window}))
    dark = np.random.default_rng(0).integers(1000, size=(32, 32))
    Image.fromarray(dark.astype(np.uint16)).save("deep.png")
    Image.fromarray((dark / 4095 * 255).round().astype(np.uint8)).save("twin.png")
    deep, twin = fedlens.predict(run, ["deep.png", "twin.png"])["p_benign"]
    assert deep == pytest.approx(twin, abs=1e-6)
    assert np.array_equal(run.bundle.load_image("deep.png"), fedlens.load_image("twin.png"))


@pytest.mark.parametrize("window", [[5, 5], [1], "auto"])
def test_a_wrong_window_is_explained(window):
    with pytest.raises(FedlensError, match="window"):
        tiny_params("x", {"data.image.window": window})
