from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.ndimage import distance_transform_cdt

import fedlens
from fedlens import FedlensError
from fedlens.data.images.masks import lesion_mask
from fedlens.evaluation.explain import map_scores
from fedlens.evaluation.explain.explanations import saliency_maps
from fedlens.evaluation.explain.grad_cam import grad_cam
from fedlens.evaluation.explain.rollout import Rollout
from fedlens.models.network import Outputs, build_network
from fedlens.params.data import Image as ImageSettings
from fedlens.report import explanations as sections
from fedlens.targets.rule import DecisionRule
from tests.helpers import simulated, sweep, tiny_params, write_image

SIZE = 96
LEVELS = ["full", "most", "partial", "early", "none"]


def write_patches(root, size=SIZE, each=24):
    """Grey noise; a malignant image also has a red chequered patch, at a corner or an edge."""
    rng, side = np.random.default_rng(0), size // 3
    for number in range(2 * each):
        pixels = np.repeat(rng.normal(110, 10, (size, size, 1)), 3, axis=2)
        folder = root / ("benign", "malignant")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        if number % 2:
            mask = np.zeros((size, size), bool)
            top, left = (side * at for at in divmod(rng.choice([0, 1, 2, 3, 5, 6, 7, 8]), 3))
            mask[top : top + side, left : left + side] = True
            pixels[mask] = (255, 0, 0)
            pixels[mask & (np.add(*np.indices(mask.shape) // 4) % 2 == 0)] = (255, 230, 0)
            Image.fromarray(mask).save(folder / f"{number}_mask.png")
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    return root


def patch_params(folder, overrides):
    settings = {
        "data.image.size": SIZE,
        "data.duplicates": "exact",
        "data.partition.clients": 1,
        "data.split": {"val": 0, "test": 0.33},
        "data.augment.recipe": "none",
        "train": {"rounds": 1, "local_epochs": 6, "lr": 0.003, "backbone_lr": 0.00002},
    }
    return tiny_params(folder, settings | overrides)


def assert_peaks_on_the_patch(tmp_path, overrides, methods=("Grad-CAM",), size=SIZE, slack=0):
    params = patch_params(
        write_patches(tmp_path / "patches", size), overrides | {"data.image.size": size}
    )
    outcome, engine = simulated(params)
    rows = outcome.predictions.query("label == 'malignant'")
    images = torch.stack([torch.from_numpy(fedlens.load_image(path)) for path in rows["path"]])
    maps = saliency_maps(
        engine.network.eval(), images.permute(0, 3, 1, 2) / 255, np.ones(len(rows), int)
    )
    masks = [lesion_mask(row, params.data.image) for _, row in rows.iterrows()]
    for method in methods:
        pairs = zip(masks, maps[method], strict=True)
        distances = [distance_transform_cdt(~mask).flat[own.argmax()] for mask, own in pairs]
        assert sum(distance <= slack for distance in distances) >= 7, method  # Of 8.
    return maps


@pytest.mark.slow
@pytest.mark.parametrize("freeze", sweep(LEVELS, ["none", "full"]))
@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_the_map_peaks_on_a_planted_patch(tmp_path, backbone, freeze):
    assert_peaks_on_the_patch(tmp_path, {"model.backbone": backbone, "model.freeze": freeze})


@pytest.mark.slow
@pytest.mark.parametrize("freeze", sweep(LEVELS, ["full"]))
@pytest.mark.parametrize(
    ("backbone", "weights", "size"),
    [
        ("test_convnext", "random", 96),
        ("swin_tiny_patch4_window7_224", "random", 96),
        ("facebook/dinov2-small", "pretrained", 84),
    ],
)
def test_so_it_does_in_other_families(tmp_path, backbone, weights, size, freeze):
    model = {"backbone": backbone, "weights": weights, "freeze": freeze}
    assert_peaks_on_the_patch(tmp_path, {"model": model}, size=size)


@pytest.mark.release
@pytest.mark.parametrize("freeze", LEVELS[:3])
def test_pretrained_resnet_18_peaks_on_it_or_in_the_next_cell(tmp_path, freeze):
    """Its last stage sees most of the image, and answers from the cell nearer the centre."""
    model = {"backbone": "resnet18.a1_in1k", "weights": "pretrained", "freeze": freeze}
    assert_peaks_on_the_patch(tmp_path, {"model": model}, size=192, slack=17)


def test_a_hybrid_has_all_three_maps(tmp_path):
    hybrid = {"model.second": {"backbone": "test_vit", "freeze": "most"}}
    maps = assert_peaks_on_the_patch(tmp_path, hybrid, ("Grad-CAM, CNN", "Grad-CAM, ViT"))
    assert list(maps) == ["Grad-CAM, CNN", "Grad-CAM, ViT", "rollout, ViT"]


def random_network(backbone, size=64):
    network = build_network(
        tiny_params(".", {"model.backbone": backbone, "data.image.size": size}), 3
    )
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return network.eval(), torch.rand(2, 3, size, size, generator=generator)


def stretched(grid, size=64):
    grid = torch.nn.functional.interpolate(grid[:, None], size, mode="bilinear")[:, 0]
    low, high = grid.amin((1, 2), keepdim=True), grid.amax((1, 2), keepdim=True)
    return ((grid - low) / (high - low)).numpy()


@torch.no_grad()
def test_grad_cam_of_a_cnn_is_its_class_activation_map():
    network, images = random_network("test_resnet", 128)
    branch, weights = network.branches[0], network.head.weight
    features = branch.backbone.forward_features((images - branch.pixel_mean) / branch.pixel_std)
    by_class = torch.einsum("kc,nchw->knhw", weights - weights.mean(dim=0), features)
    for target in range(3):
        if (by_class[target].amax((1, 2)) > 0).all():
            found = grad_cam(network, 0, images, np.full(2, target))
            assert found == pytest.approx(stretched(by_class[target].relu(), 128), abs=1e-3)
            return
    pytest.fail("No class has evidence in both images.")


@torch.no_grad()
def test_rollout_equals_the_product_of_the_attention_matrices():
    network, images = random_network("test_vit")
    branch, seen = network.branches[0], []
    for block in branch.backbone.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, __, weights: seen.append(weights))
    branch.prefix(images)
    steps = [0.5 * weights.mean(dim=1) + 0.5 * torch.eye(17) for weights in seen]
    slow = torch.stack([torch.linalg.multi_dot([s[i] for s in steps[::-1]]) for i in range(2)])
    with Rollout(branch) as rollout:
        branch.prefix(images)
    found = torch.from_numpy(rollout.maps())
    assert stretched(found) == pytest.approx(stretched(slow[:, 0, 1:].view(2, 4, 4)), abs=1e-3)


def test_deletion_and_insertion_by_hand():
    def logits(images):
        """The share of the top-left quarter that is still white, as a probability."""
        share = (images[:, 0, :4, :4] == 1).float().mean(dim=(1, 2))
        return torch.stack([1 - share, share], dim=1).log()

    network = SimpleNamespace(
        eval=lambda: None,
        alone=lambda images: [logits(images)],
        branches=[SimpleNamespace(is_vit=False)],
        outputs=lambda given: Outputs(*given * 3),
    )
    image, saliency = torch.zeros(3, 8, 8), np.zeros((8, 8))
    image[:, :4, :4] = saliency[:4, :4] = 1
    good, bad = (map_scores.pixel_ranks(s, np.random.default_rng(0)) for s in (saliency, -saliency))
    found = [
        map_scores.deletion_and_insertion(network, image, 1, ranks, DecisionRule())
        for ranks in (good, bad)
    ]
    assert found == [
        pytest.approx({"deletion": 1 / 8, "insertion": 7 / 8}),
        pytest.approx({"deletion": 7 / 8, "insertion": 1 / 8}),
    ]
    sharper = DecisionRule(temperature=0.01, offsets=(0, 5))  # A half counts as found.
    served = map_scores.deletion_and_insertion(network, image, 1, good, sharper)
    assert served["deletion"] == pytest.approx(1.5 / 8, abs=0.01)
    mask = np.roll(saliency, 2, axis=1) > 0
    assert map_scores.against_mask(good, mask)["overlap"] == 8 / 24
    assert map_scores.against_mask(good, saliency > 0) == {"pointing": 1, "overlap": 1}
    assert map_scores.against_mask(bad, saliency > 0) == {"pointing": 0, "overlap": 0}


def test_masks_are_joined_cropped_and_padded_as_their_image_is(tmp_path):
    first, second = np.zeros((2, 32, 64), np.uint8)
    first[:8, 32:40], second[24:, 56:] = 1, 255
    Image.fromarray(first).save(tmp_path / "a.png")
    Image.fromarray(second).resize((32, 16), Image.Resampling.NEAREST).save(tmp_path / "b.png")
    row = {"masks": f"{tmp_path}/a.png|{tmp_path}/b.png", "width": 64, "height": 32, "crop": None}
    row["path"] = write_image(tmp_path / "scan.png", 0, size=(32, 64))
    padded = lesion_mask(pd.Series(row), ImageSettings(size=64, fit="pad"))
    np.testing.assert_array_equal(padded, np.pad((first | second) > 0, ((16, 16), (0, 0))))
    right, left = (
        lesion_mask(pd.Series(row | {"crop": c}), ImageSettings(size=32))
        for c in ("0.5 0 1 1", "0 0 0.5 1")
    )
    np.testing.assert_array_equal(right, (first | second)[:, 32:] > 0)
    assert left is None


@pytest.mark.slow
def test_a_runs_scores_galleries_and_named_images(tmp_path):
    folder = write_patches(tmp_path / "patches")
    settings = {
        "data.partition.clients": 2,
        "train.strategy": "standalone",
        "train.local_epochs": 12,
    }
    run = fedlens.train(patch_params(folder, settings))
    explanations = fedlens.explain(run)
    means = (
        explanations.scores.query("label == 'malignant'").groupby("method").mean(numeric_only=True)
    )
    ours, chance = means.loc["Grad-CAM"], means.loc["random map"]
    assert ours["deletion"] < chance["deletion"]
    assert ours["insertion"] > chance["insertion"]
    assert (ours["pointing"], means.loc["centre of image", "pointing"]) == (1, 0)
    assert ours["other_site"] > 0.8
    assert list(sections.scores(run, explanations.scores).items) == [
        "faithfulness", "localisation", "randomisation", "explanations-by-site",
    ]  # fmt: skip
    for examples in explanations.galleries.values():
        assert [e.title for e in examples] == ["true positive: malignant", "true negative: benign"]

    (example,) = explanations.of(folder / "malignant" / "1.png", client="client-1")
    mask = np.asarray(Image.open(folder / "malignant" / "1_mask.png"))
    assert example.prediction.startswith("malignant")
    assert mask.flat[example.maps["Grad-CAM"].argmax()]
    with pytest.raises(FedlensError, match="Name the site"):
        explanations.of(folder)


def test_scrambling_changes_the_twin_alone():
    network, images = random_network("test_resnet")
    before = network(images)
    network.freeze(("none",))
    head, whole = (map_scores.scrambled(network, only, "a") for only in (True, False))
    assert network(images).equal(before)
    features = [twin.features([twin.branches[0].prefix(images)]) for twin in (network, head, whole)]
    assert (features[0].equal(features[1]), features[0].equal(features[2])) == (True, False)
    assert head.head.weight.flatten().sort()[0].equal(network.head.weight.flatten().sort()[0])
    assert not head.head.weight.equal(network.head.weight)
