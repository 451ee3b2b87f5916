"""Inner layers and the lesion head, against plain references."""

import shutil

import mlflow
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from scipy.special import softmax
from sklearn.linear_model import Ridge

import fedlens
from fedlens import FedlensError
from fedlens.data.images.masks import fitted_mask, own_mask
from fedlens.evaluation.lesions import agreement, relies_on_something_else
from fedlens.methods.gradient.updates import Update
from fedlens.methods.lesion.ridge import FALSE_OUTLINES, outline_cut, peak_moments
from fedlens.methods.lesion.steps import LesionProducts
from fedlens.methods.ridge import Moments, packed
from fedlens.models.inference import Pixels
from fedlens.models.lesion_maps import without_weak_regions
from fedlens.models.network import build_network
from fedlens.report import explanations as explanation_sections
from tests.helpers import (
    LESION,
    assert_identical,
    simulated,
    sweep,
    tiny_params,
    trained_state,
    weights_of,
    write_lesions,
)

WEIGHT, BIAS = "branch.0.readout.lesion_weight", "branch.0.readout.lesion_bias"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_lesions(tmp_path_factory.mktemp("lesions"))


def params_of(folder, overrides=None):
    return tiny_params(folder, LESION | (overrides or {}))


def tokens_by_timm(branch, images):
    """For each block that is read: (N, 1 + patches, channels), normalised."""
    found = branch.backbone.forward_intermediates(
        branch.normalised(images), indices=[2, 4, 5], return_prefix_tokens=True, output_fmt="NLC"
    )[1]
    tokens = [torch.cat([first, rest], dim=1).detach().double().numpy() for rest, first in found]
    return [
        (t - t.mean(2, keepdims=True)) / np.sqrt(t.var(2, keepdims=True) + 1e-6) for t in tokens
    ]


@pytest.mark.parametrize(
    "more",
    [
        {"data.partition.clients": 1},
        {"data.partition": {"kind": "dirichlet", "clients": 5, "alpha": 0.1}},
        {"data.partition.clients": 3, "privacy.secure_aggregation": True},
    ],
    ids=["alone", "skewed", "secure"],
)
def test_both_heads_equal_a_centralized_fit(folder, more):
    params = params_of(folder, more | {"train.closed_form": {"ridge": 0.5, "scale": 4}})
    outcome, engine = simulated(params)
    rows = fedlens.prepare(params).manifest
    train = (rows["split"] == "train").to_numpy()
    blocks = tokens_by_timm(engine.network.branches[0], Pixels(engine.store, "cpu").of(rows))
    patches = np.concatenate([block[:, 1:] for block in blocks], axis=2)

    masks = np.stack([fitted_mask(row, params.data.image) for _, row in rows[train].iterrows()])
    shares = (
        masks.reshape(-1, 6, 2, 8, 6, 2, 8).mean((3, 6)).transpose(0, 1, 3, 2, 4).reshape(-1, 4)
    )
    inputs = patches[train].reshape(len(shares), -1)
    inside = shares.mean(1).reshape(-1, 6, 6)
    nearby, area = ndimage.maximum_filter(inside, (1, 3, 3)), inside.mean((1, 2), keepdims=True)
    weights = (1 + (0.1 * inside + 0.2 * nearby) / area.clip(0.005)).ravel()
    variances = np.diag(np.cov(inputs.T, aweights=weights, bias=True))
    scale = np.sqrt(variances + 0.01 * variances.mean())
    head = Ridge((0.1 + 5 / train.sum()) * weights.sum()).fit(inputs / scale, shares, weights)
    arrays = outcome.kept[None].checkpoint.arrays
    np.testing.assert_allclose(arrays[WEIGHT], head.coef_ / scale, atol=2e-4)

    pooled = []
    for own in patches:
        found = head.predict(own / scale).mean(1).clip(1e-4)
        inside = (found / found.max()) ** 3
        ring = ndimage.maximum_filter(inside.reshape(6, 6), 3).ravel() - inside + 1e-6
        pooled.append(np.concatenate([w / w.sum() @ own for w in (inside, ring)]))
    layers = np.hstack([part for block in blocks for part in (block[:, 0], block[:, 1:].mean(1))])
    features = np.hstack(
        [
            x / np.sqrt(x[train].var(0) + 0.01 * x[train].var(0).mean())
            for x in (layers, np.array(pooled))
        ]
    )
    classifier = Ridge(0.5 * features[train].var(0).mean() * train.sum())
    classifier.fit(features[train], np.eye(2)[(rows["label"] == "malignant")[train].astype(int)])
    expected = softmax(4 * classifier.predict(features[~train]), axis=1)[:, 1]
    assert np.ptp(expected) > 0.5
    np.testing.assert_allclose(outcome.predictions["p_malignant"], expected, atol=2e-3)


def test_a_head_that_is_wider_than_its_images_equals_scikit_learn():
    rng = np.random.default_rng(0)
    inputs, targets = rng.normal(size=(40, 1300)) + 1, rng.normal(size=(40, 2))
    rows, used = np.column_stack([inputs, np.ones(40), targets]), np.arange(100, 1250)
    (head,) = Moments.of(packed(rows.T @ rows), 2).regression(40, used).heads(np.array([2.0]))
    theirs = Ridge(2 * 40 * inputs[:, used].var(0).mean()).fit(inputs[:, used], targets)
    np.testing.assert_allclose(head[[*used, -1]], [*theirs.coef_.T, theirs.intercept_], atol=1e-10)
    assert np.count_nonzero(head) == 2 * (len(used) + 1)


@pytest.mark.slow
def test_held_out_masks_reach_no_fit_and_none_is_needed_to_predict(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "copy")
    run = fedlens.train(params_of(folder))
    truth = [own_mask(row, None) for _, row in run.predictions.iterrows()]
    for path in run.predictions["masks"]:
        Image.new("L", (120, 80), 255).save(path)
    assert_identical(
        *(
            {k: v.numpy() for k, v in r.state_dict().items()}
            for r in (run, fedlens.train(run.params))
        )
    )

    for path in folder.rglob("*_mask.png"):
        path.unlink()
    paths = list(run.predictions["path"])
    for table in (
        fedlens.predict(run.run_id, paths),
        mlflow.pyfunc.load_model(run.model_uri).predict(paths),
    ):
        np.testing.assert_allclose(table["p_benign"], run.predictions["p_benign"], atol=1e-4)
    maps = fedlens.locate(run.model_dir, paths)
    assert {(found.shape, found.min() >= 0, found.max() <= 1) for found in maps} == {
        ((80, 120), True, True)
    }
    assert np.mean([agreement(*pair)["dice"] for pair in zip(maps, truth, strict=True)]) > 0.75


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        {"train.strategy": "fedavg", "data.augment.recipe": "dihedral", "data.image.fit": "pad"},
        {"train.strategy": "scaffold", "model.backbone": "test_resnet", "model.features": "lesion"},
        {"model.second.backbone": "test_convnext", "model.features": ["lesion", "last"]},
    ],
    ids=["ViT", "CNN", "hybrid"],
)
def test_a_few_masks_at_one_site_serve_all(tmp_path, more):
    first, second = (
        write_lesions(tmp_path / "a", 12, 1, masked=12),
        write_lesions(tmp_path / "b", 12, 2),
    )
    sites = {"data.sites.b": {"path": second, "masks": "none"}}
    run = fedlens.train(params_of(first, sites | more))
    again = fedlens.predict(run.run_id, run.predictions["path"])
    np.testing.assert_allclose(again["p_benign"], run.predictions["p_benign"], atol=1e-3)
    paths = sorted(second.glob("*/[0-9].png"))
    masks = [np.asarray(Image.open(path.with_stem(f"{path.stem}_mask"))) for path in paths]
    pairs = zip(fedlens.locate(run.run_id, paths), masks, strict=True)
    assert np.mean([agreement(*pair)["pointing"] for pair in pairs]) >= 0.9
    assert "lesion head" in fedlens.explain(run).of(paths[0])[0].maps
    alone, _ = simulated(fedlens.load_params(run.params, {"train.strategy": "standalone"}))
    assert [note[:12] for note in alone.notes if "no mask" in note] == ["Alone, b has"]


def test_the_backbone_runs_once_for_any_choice_of_features(folder):
    uncached = weights_of(params_of(folder, {"runtime.cache_gb": 0}))
    assert simulated(params_of(folder))[1].views_computed == 60
    for features in (["lesion"], ["last", "layers"]):
        assert simulated(params_of(folder, {"model.features": features}))[1].views_computed == 0
    assert_identical(weights_of(params_of(folder)), uncached)


@pytest.mark.slow
def test_an_interrupted_run_keeps_its_lesion_head_unless_a_mask_has_changed(
    folder, tmp_path, monkeypatch
):
    params = params_of(shutil.copytree(folder, tmp_path / "copy"), {"train.strategy": "fedavg"})
    straight, honest = weights_of(params), Update.handle

    def interrupted():
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(
                Update, "handle", lambda s, a, c: 1 / (2 - c["round"]) and honest(s, a, c)
            ) or fedlens.train(params)

    interrupted()
    with monkeypatch.context() as patch:
        patch.setattr(LesionProducts, "compute", None)
        run = fedlens.train(params)
    assert_identical({key: trained_state(run)[key].numpy() for key in straight}, straight)
    interrupted()
    Image.new("L", (120, 80)).save(run.manifest.query("split == 'train'")["masks"].iloc[0])
    assert not np.array_equal(fedlens.train(params).state_dict()[BIAS], straight[BIAS])


@pytest.mark.parametrize("marks", [False, True])
def test_the_audit_finds_a_mark_that_gives_the_class_away(tmp_path, marks):
    folder = write_lesions(tmp_path / "set", 40, marks=marks)
    run = fedlens.train(params_of(folder, {"data.split.test": 0.4}))
    found = fedlens.evaluate(run).lesions
    assert found.set_index("measure")["value"]["auc_as_is"] > 0.85
    assert relies_on_something_else(found) == marks


def test_only_a_strong_second_region_is_outlined():
    found = np.array([[1, 0.6, 0.1, 0.7, 0.6, 0.3, 0.6, 0.9]])
    assert without_weak_regions(found)[0].tolist() == [1, 0.6, 0.1, 0.495, 0.495, 0.3, 0.6, 0.9]


def test_pointing_dice_and_iou_by_hand():
    mask, found = np.zeros((4, 4), bool), np.zeros((4, 4))
    mask[:2, :2], found[1, :3] = True, (0.6, 0.7, 0.9)
    assert agreement(found, mask) == {"pointing": 0, "dice": 4 / 7, "iou": 2 / 5}
    assert agreement(0 * found, mask) == {"pointing": 0, "dice": 0, "iou": 0}


@pytest.mark.slow
def test_the_report_has_the_lesion_head_beside_grad_cam(folder):
    run = fedlens.train(params_of(folder, {"evaluate.baselines": []}))
    rows = run.predictions.query("split == 'test'")
    pairs = zip(fedlens.locate(run.run_id, rows["path"]), rows.iterrows(), strict=True)
    dice = np.mean([agreement(found, own_mask(row, None))["dice"] for found, (_, row) in pairs])
    measured = fedlens.evaluate(run).lesions.set_index("measure").loc["dice"]
    assert measured["low"] < measured["value"] == pytest.approx(dice, abs=1e-3)

    scores = fedlens.explain(run, {"evaluate.explained_images": 4}).scores
    table = explanation_sections.scores(run, scores).items["localisation"].rows
    assert {"Grad-CAM", "lesion head"} <= set(table.loc[table["Dice"] != "", "map"])
    page = fedlens.write_report(run).read_text()
    assert all(words in page for words in ("The lesion head", "lesion hidden", "the ring around"))


@pytest.mark.export
@pytest.mark.parametrize("backbone", sweep(["test_vit", "test_resnet"], ["test_resnet"]))
def test_it_is_exported(folder, backbone):
    run = fedlens.train(params_of(folder, {"model.backbone": backbone}))
    exported = fedlens.export_model(run, {"export.formats": ["onnx", "coreml"]})
    assert (exported.failures, len(exported.checks)) == ({}, 2)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"train.strategy": "fedavg", "model.freeze": "most"}, "come from a frozen backbone"),
        ({"data.sites.a.masks": "none"}, "No training image has a mask"),
        ({"model.features": ["lesoin"]}, "Did you mean 'lesion'"),
        ({"data.image.size": 16}, "no block with a grid"),
    ],
)
def test_what_cannot_work_is_explained(folder, more, message):
    with pytest.raises(FedlensError, match=message):
        simulated(params_of(folder, more))


@pytest.mark.slow
def test_inner_layers_work_under_dp_and_locate_nothing(folder):
    settings = {"model.features": "layers", "train.strategy": "fedavg", "privacy.dp": {}}
    run = fedlens.train(params_of(folder, settings))
    assert run.state_dict()["head.weight"].shape == (2, 6 * 64)
    with pytest.raises(FedlensError, match="has no lesion head"):
        fedlens.locate(run.run_id, folder)


def test_a_cnn_gives_the_mean_of_each_block():
    params = params_of("x", {"model.backbone": "resnet18", "model.features": "layers"})
    (branch,), images = build_network(params, 2).eval().branches, torch.rand(2, 3, 96, 96)
    stages = branch.backbone.forward_intermediates(branch.normalised(images))[1][2:]
    torch.testing.assert_close(branch(images), torch.cat([s.mean((2, 3)) for s in stages], dim=1))


def test_a_plan_counts_each_folds_lesion_sums_once(folder, monkeypatch):
    # A second for each mask, and no time for other work.
    monkeypatch.setattr("fedlens.studies.estimate._timed", lambda work, rows: len(rows))
    monkeypatch.setattr("fedlens.studies.estimate.Estimator.seconds", lambda *_: 0)
    study = {"ablation.axes": {"train.lr": [0.01, 0.1]}, "data.split.folds": 2}
    plan = fedlens.plan_study(params_of(folder, study))
    folds = [fedlens.prepare(run.params).manifest for run in plan.runs[:2]]
    assert (
        plan.seconds == sum(fold.query("split == 'train'")["masks"].count() for fold in folds) > 0
    )


def test_a_sites_lesion_sums_are_reused_until_a_mask_changes(folder, project, monkeypatch):
    own = shutil.copytree(folder, project / "lesions")
    params = params_of(own)
    cold = weights_of(params)
    with monkeypatch.context() as patch:
        patch.setattr("fedlens.methods.lesion.masked_images.lesion_products", None)
        assert_identical(weights_of(params), cold)

    rows = fedlens.prepare(params).manifest.query("split == 'train'").dropna(subset="masks")
    with Image.open(mask := rows["masks"].iloc[0]) as old:
        Image.fromarray(np.roll(np.asarray(old), 20, axis=0)).save(mask)
    changed = weights_of(params)
    assert not np.array_equal(changed[WEIGHT], cold[WEIGHT])
    assert_identical(changed, weights_of(fedlens.load_params(params, {"runtime.cache_gb": 0})))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["closed_form", "borrow"])
def test_few_healthy_images_get_an_outline_and_the_report_counts_them(tmp_path, strategy):
    folder, rng = write_lesions(tmp_path / "a", 20), np.random.default_rng(1)
    for number in range(100):  # A faint disc, which is no lesion.
        pixels = rng.normal(60, 12, (80, 120, 3))
        pixels[np.hypot(*(np.indices((80, 120)) - 40)) < 15] += rng.uniform(20, 60)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"benign/h{number}.png")
        Image.new("1", (120, 80)).save(folder / f"benign/h{number}_mask.png")
    changes = {"train.strategy": strategy, "data.split.test": 0.4}
    run = fedlens.train(tiny_params(folder, LESION | changes))
    healthy = run.predictions.query("split == 'test' and path.str.contains('/benign/h')")
    drawn = [
        found.max() > 0.5
        for client, own in healthy.groupby("client")
        for found in fedlens.locate(run, own["path"], client if run.bundle.clients else None)
    ]
    measured = fedlens.evaluate(run).lesions.set_index("measure")["value"]
    assert measured["false_outlines"] == pytest.approx(np.mean(drawn))
    assert (np.mean(drawn) < 0.25, measured["dice"] > 0.6) == (True, True)
    assert run.state_dict()["outline_cut"] > 0


def test_the_cut_is_passed_by_the_stated_share_of_new_peaks():
    rng = np.random.default_rng(0)
    peaks = np.exp(rng.normal(-1.2, 0.4, (4000, 9)))
    cuts = [outline_cut(peak_moments(own[:8]))["outline_cut"] for own in peaks]
    assert (peaks[:, 8] > cuts).mean() == pytest.approx(FALSE_OUTLINES, abs=0.015)
