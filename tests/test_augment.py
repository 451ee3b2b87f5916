import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage.color import hed2rgb

import fedlens
from fedlens.data.images.augment import apply_views, to_input, view_numbers
from fedlens.data.images.augment_octa import Draw, apply_draws
from fedlens.data.images.augment_stain import restain
from fedlens.data.images.decode import fit_square
from fedlens.data.images.store import ImageRef
from fedlens.params.data import Augment, Image
from tests.helpers import assert_identical, simulated, tiny_params, weights_of

PIXELS = np.random.default_rng(0).integers(40, 200, (21, 21, 3), dtype=np.uint8)
SMOOTH = ndimage.gaussian_filter(PIXELS / 255, (1, 1, 0))
CPU = torch.device("cpu")
OCTA = {"data.augment.recipe": "octa", "train.select": "last"}


def drawn(image, **steps):
    batch = torch.tensor(image, dtype=torch.float32).permute(2, 0, 1)[None]
    return apply_draws(batch, [Draw(**steps)])[0].permute(1, 2, 0).numpy()


def test_the_eight_views_are_numpys_flips_and_turns():
    views = [(ImageRef("", "x", ""), number) for number in range(8)]
    images = apply_views(to_input([PIXELS] * 8, Image(), CPU), views).permute(0, 2, 3, 1)
    for number, image in enumerate(images):
        expected = np.rot90(PIXELS[:, ::-1] if number % 2 else PIXELS, number // 2)
        np.testing.assert_allclose(image * 255, expected, atol=1e-4)


def zoomed(image, by):
    centre = np.array([10, 10, 0])
    scales = np.array([1 / by, 1 / by, 1])
    return ndimage.affine_transform(
        image, scales, centre - scales * centre, order=1, mode="grid-constant"
    )


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ({}, SMOOTH),
        ({"turns": 1}, np.rot90(SMOOTH)),
        ({"turns": 2}, np.rot90(SMOOTH, 2)),
        ({"zoom": 1.1}, zoomed(SMOOTH, 1.1)),
        ({"zoom": 0.9}, zoomed(SMOOTH, 0.9)),
        ({"gamma": 1.25}, SMOOTH**1.25),
        ({"blur": 0.8}, ndimage.gaussian_filter(SMOOTH, (0.8, 0.8, 0), mode="nearest")),
        (
            {"knots": (0, 0.25, 0.45, 0.55, 0.8, 1)},
            np.interp(SMOOTH, np.linspace(0, 1, 6), (0, 0.25, 0.45, 0.55, 0.8, 1)),
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_each_octa_step_against_scipy(steps, expected):
    np.testing.assert_allclose(drawn(SMOOTH, **steps), expected, atol=1.2 / 255)


def test_the_noise_has_its_deviation():
    assert drawn(np.full((96, 96, 3), 0.5), noise=0.02).std() == pytest.approx(0.02, rel=0.05)


def test_a_view_depends_on_its_image_and_number_and_not_on_its_batch():
    views = [(ImageRef("", digest, ""), number) for digest in "ab" for number in range(8, 28)]
    together = apply_views(to_input([PIXELS] * 40, Image(), CPU), views)
    for view, image in zip(views, together, strict=True):
        assert torch.equal(apply_views(to_input([PIXELS], Image(), CPU), [view])[0], image)
    assert len(together.flatten(1).unique(dim=0)) > 30
    assert all(0.9 <= Draw.from_seed(seed).zoom <= 1.1 for seed in range(200))


@pytest.mark.slow
def test_fixed_views_are_cached_exactly_and_called_an_approximation(images):
    settings = OCTA | {"data.augment.views": 3, "train.rounds": 15}
    outcome, engine = simulated(tiny_params(images, settings))
    assert engine.views_computed == 24 * 3 + 40
    assert "approximated by 3 fixed views" in outcome.notes[0]
    assert simulated(tiny_params(images, settings | {"train.lr": 0.1}))[1].views_computed == 0
    uncached = weights_of(tiny_params(images, settings | {"runtime.cache_gb": 0}))
    assert_identical(outcome.kept[None].checkpoint.arrays, uncached)


def test_fresh_views_pass_the_cache_by_and_follow_the_seed(images):
    params = tiny_params(images, OCTA | {"data.augment.views": "fresh"})
    outcome, engine = simulated(params)
    assert (engine.views_computed, outcome.notes) == (40, [])
    assert_identical(outcome.kept[None].checkpoint.arrays, weights_of(params))


def test_minmax_spans_each_image_and_leaves_a_flat_one_finite():
    first, flat = to_input([PIXELS, np.full_like(PIXELS, 9)], Image(intensity="minmax"), CPU)
    np.testing.assert_allclose(first.permute(1, 2, 0), (PIXELS - 40) / 159, atol=1e-6)
    assert not flat.any()


def test_center_pads_one_side_and_crops_the_other_without_rescaling():
    fitted = fit_square(PIXELS[:10, :20], Image(size=16, fit="center"))
    np.testing.assert_array_equal(fitted, np.pad(PIXELS[:10, 2:18], ((3, 3), (0, 0), (0, 0))))


def test_a_saved_model_preprocesses_as_training_did(images):
    paper = {
        "data.image.fit": "center",
        "data.image.intensity": "minmax",
        "model.normalize": "none",
    }
    run = fedlens.train(tiny_params(images, paper))
    assert run.state_dict()["branch.0.pixel_std"].flatten().tolist() == [1, 1, 1]
    again = fedlens.predict(run.model_dir, run.predictions["path"])
    np.testing.assert_allclose(again["p_benign"], run.predictions["p_benign"], atol=1e-5)


def test_restaining_gives_the_slide_that_more_dye_would():
    stains = np.random.default_rng(0).uniform(0.01, 0.06, (9, 9, 3))
    unit = -np.log(1e-6)  # scikit-image counts a stain in this much optical density.
    expected = hed2rgb(stains * [1.2, 0.8, 1] + np.array([0.04, -0.03, 0]) / unit)
    found = restain(hed2rgb(stains), np.array([1.2, 0.8]), np.array([0.04, -0.03]))
    np.testing.assert_allclose(found, expected, atol=1e-9)
    np.testing.assert_allclose(restain(SMOOTH, np.ones(2), np.zeros(2)), SMOOTH)


@pytest.mark.parametrize("views", [8, "fresh"])
def test_a_stain_view_only_moves_masks_and_grey_images(views):
    numbers = view_numbers(Augment(recipe="stain", views=views))[:8]
    own, plain = ([(ImageRef("", "x", ""), n) for n in some] for some in (numbers, range(8)))
    grey = PIXELS[..., :1].repeat(3, axis=2)

    def shown(pixels, which, **options):
        return apply_views(to_input([pixels] * len(which), Image(), CPU), which, **options)

    assert torch.equal(shown(grey, own), shown(grey, plain))
    assert torch.equal(shown(PIXELS, own, of_masks=True), shown(PIXELS, plain))
    changes = (shown(PIXELS, own) - shown(PIXELS, plain)).abs().mean((1, 2, 3))
    assert 0 < changes.min() < changes.max() < 0.15
    assert torch.equal(shown(PIXELS, own[3:4])[0], shown(PIXELS, own)[3])


def test_two_recipes_never_share_a_cached_view(images):
    stain = tiny_params(images, OCTA | {"data.augment.recipe": "stain"})
    uncached = weights_of(fedlens.load_params(stain, {"runtime.cache_gb": 0}))
    weights_of(tiny_params(images, OCTA))
    assert_identical(weights_of(stain), uncached)
