"""The fast path against federated training written out slowly, with timm and torchvision."""

import copy
import functools

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score
from torchvision.transforms import functional as tv

import fedlens
from fedlens import FedlensError
from fedlens.methods.gradient.local_training import plan_batches
from fedlens.models.network import build_network
from fedlens.params.schedule import plan_round
from tests.helpers import (
    assert_identical,
    simulated,
    tiny_params,
    weights_of,
    write_class_folders,
)

LAST = {"train.select": "last"}
STAGES = ["conv1", "bn1", "layer1", "layer2", "layer3", "layer4"]


def tensor_of(paths, flips, config):
    images = []
    for path, flip in zip(paths, flips, strict=True):
        image = tv.to_tensor(tv.resize(Image.open(path), [32, 32]))
        images.append(
            tv.normalize(tv.hflip(image) if flip else image, config["mean"], config["std"])
        )
    return torch.stack(images)


def slow_fedavg(params, cohort, frozen):
    backbone = timm.create_model("test_resnet", num_classes=0)
    backbone.load_state_dict(build_network(params, 2).branches[0].backbone.state_dict())
    config = backbone.pretrained_cfg
    head = torch.nn.Linear(backbone.num_features, 2)
    for value in head.parameters():
        torch.nn.init.zeros_(value)
    model = torch.nn.ModuleDict({"backbone": backbone, "head": head}).eval()
    train = cohort.manifest.query("split == 'train'")
    mean, scale = 0, 1
    if frozen == STAGES:
        features = backbone(tensor_of(train["path"], [0] * len(train), config)).detach()
        mean, variance = features.mean(0), features.var(0, correction=0)
        scale = (variance + 0.01 * variance.mean()).sqrt()

    for number in range(1, params.train.rounds + 1):
        total = {}
        for position, (_, rows) in enumerate(train.groupby("client")):
            local = copy.deepcopy(model).train()
            for name in frozen:
                local["backbone"].get_submodule(name).eval().requires_grad_(False)
            trainable = [value for value in local.parameters() if value.requires_grad]
            optimizer = torch.optim.Adam(trainable, params.train.lr)
            for batch, flips in plan_batches(
                len(rows), params, position, plan_round(params, number)
            ):
                chosen = rows.iloc[batch]
                features = local["backbone"](tensor_of(chosen["path"], flips, config))
                labels = torch.tensor((chosen["label"] == "malignant").tolist()).long()
                optimizer.zero_grad()
                logits = local["head"]((features - mean) / scale)
                torch.nn.functional.cross_entropy(logits, labels).backward()
                optimizer.step()
            for key, value in local.state_dict().items():
                total[key] = total.get(key, 0) + value.double() * len(rows) / len(train)
        model.load_state_dict(total)
    held_out = cohort.manifest.query("split != 'train'")
    features = backbone(tensor_of(held_out["path"], [0] * len(held_out), config))
    return head((features - mean) / scale).detach()


@pytest.mark.parametrize(
    ("freeze", "frozen"), [("none", 0), ("early", 2), ("partial", 4), ("most", 5), ("full", 6)]
)
def test_cached_training_equals_a_plain_loop(images, freeze, frozen, monkeypatch):
    # With its usual eps, Adam turns rounding noise in a zero gradient into a whole step.
    monkeypatch.setattr(torch.optim, "Adam", functools.partial(torch.optim.Adam, eps=1e-3))
    uneven = {"data.partition": {"kind": "dirichlet", "alpha": 1, "min_groups": 6}}
    params = tiny_params(images, LAST | uneven | {"model.freeze": freeze})
    cohort = fedlens.prepare(params)
    assert cohort.manifest.query("split == 'train'")["client"].value_counts().nunique() == 2
    logits = slow_fedavg(params, cohort, STAGES[:frozen])
    expected = (logits[:, 1] - logits[:, 0]).numpy()
    ours = simulated(params)[0].predictions
    log_odds = np.log(ours["p_malignant"] / ours["p_benign"])
    assert np.ptp(expected) > 0
    np.testing.assert_allclose(log_odds, expected, atol=0.001 * np.ptp(expected))


@pytest.mark.parametrize("freeze", ["none", "full"])
def test_one_client_equals_centralized_training(images, freeze):
    one = tiny_params(images, {"model.freeze": freeze, "data.partition.clients": 1})
    pooled = {"train.strategy": "centralized", "data.partition.clients": 3}
    assert_identical(weights_of(one), weights_of(fedlens.load_params(one, pooled)))


def test_the_seed_alone_decides_the_weights(images):
    torch.save(timm.create_model("test_resnet").state_dict(), "w.pt")
    settings = LAST | {
        "model.freeze": "none",
        "model.weights": "w.pt",
        "model.normalize": "published",
    }
    first = weights_of(tiny_params(images, settings))
    torch.manual_seed(123)
    state = torch.get_rng_state()
    assert_identical(weights_of(tiny_params(images, settings)), first)
    assert torch.equal(torch.get_rng_state(), state)
    other = weights_of(tiny_params(images, settings | {"seed": 1}))
    assert not np.array_equal(other["head.weight"], first["head.weight"])


def test_a_standalone_site_is_a_federation_of_itself(images, tmp_path):
    other = write_class_folders(tmp_path / "other", seed=1)
    both = tiny_params(images, {"data.sites.b": other, "train.strategy": "standalone"})
    kept = simulated(both)[0].kept
    only_a = weights_of(tiny_params(images, {"data.partition.kind": "site"}))
    assert_identical(kept["a"].checkpoint.arrays, only_a)
    assert not np.array_equal(kept["b"].checkpoint.arrays["head.weight"], only_a["head.weight"])


@pytest.mark.parametrize("classes", ["ab", "abcd"])
def test_validation_is_pooled_and_not_averaged(tmp_path, classes):
    folder = write_class_folders(tmp_path / "x", classes, each=40)
    outcome, _ = simulated(tiny_params(folder, LAST | {"data.partition.clients": 3}))
    val = outcome.predictions.query("split == 'val'")
    scores = val[[f"p_{name}" for name in classes]].to_numpy()
    last = outcome.history.iloc[-1]
    auc = roc_auc_score(
        val["label"], scores[:, 1] if classes == "ab" else scores, multi_class="ovr"
    )
    assert last["val/auc"] == pytest.approx(auc, abs=0.005)
    assert last["val/loss"] == pytest.approx(log_loss(val["label"], scores), rel=1e-5)
    predicted = np.array(list(classes))[scores.argmax(axis=1)]
    assert last["val/accuracy"] == pytest.approx(accuracy_score(val["label"], predicted))


def test_the_best_round_is_the_one_that_is_kept(images):
    settings = {"train.rounds": 12, "train.lr": 0.1, "train.select_metric": "loss"}
    outcome, _ = simulated(tiny_params(images, settings))
    best = int(outcome.history.loc[outcome.history["val/loss"].idxmin(), "round"])
    assert outcome.kept[None].round == best < 12
    stopped = weights_of(tiny_params(images, settings | LAST | {"train.rounds": best}))
    assert_identical(outcome.kept[None].checkpoint.arrays, stopped)


def test_without_validation_images_the_last_round_is_kept_and_the_run_says_so(images):
    outcome, _ = simulated(tiny_params(images, {"data.split.val": 0}))
    assert outcome.kept[None].round == 2
    assert "last round was kept" in outcome.notes[-1]


def test_test_images_choose_nothing(images):
    from fedlens.experiments.simulation import simulate
    from fedlens.models.engine import Engine

    params = tiny_params(images, {"train.rounds": 5})
    cohort = fedlens.prepare(params)
    cohort.manifest.loc[cohort.manifest["split"] == "test", "label"] = "benign"
    changed = simulate(params, cohort, Engine(params, 2))
    assert_identical(changed.kept[None].checkpoint.arrays, weights_of(params))


def test_mixed_precision_stays_near_float32(images):
    full, mixed = (
        simulated(tiny_params(images, LAST | {"runtime.precision": precision}))[0].predictions
        for precision in ("float32", "mixed")
    )
    assert 0 < (full["p_benign"] - mixed["p_benign"]).abs().max() < 0.05


def test_divergence_names_the_site(images):
    with pytest.raises(FedlensError, match=r"site 'client-1'.*Lower train\.lr"):
        simulated(tiny_params(images, {"model.freeze": "none", "train.lr": 1e30}))


@pytest.mark.parametrize("count", [1, 8, 9, 17, 20])
def test_each_epoch_sees_each_image_once_and_never_alone(count):
    params = tiny_params("unused", {"train.local_epochs": 1})
    batches = plan_batches(count, params, 0, plan_round(params, 1))
    assert sorted(np.concatenate([rows for rows, _ in batches])) == list(range(count))
    assert min(len(rows) for rows, _ in batches) >= min(count, 2)
