"""The papers' architectures, transformers checkpoints and the hybrid, end to end."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch

import fedlens
from fedlens import FedlensError
from fedlens.experiments.simulation import Simulation
from fedlens.models.network import build_network
from tests.helpers import (
    assert_identical,
    simulated,
    sweep,
    tiny_params,
    write_class_folders,
)

LEVELS = ["none", "early", "partial", "most", "full"]
NAMED = [
    "resnet18", "resnet50", "resnet101", "densenet121", "densenet161", "densenet201",
    "mobilenetv2_100", "mobilenetv3_small_100", "mobilenetv3_large_100", "mobilenetv4_conv_small",
    "tf_efficientnetv2_s", "convnext_tiny", "swin_tiny_patch4_window7_224",
    "vit_small_patch16_224", "vit_base_patch32_224",
]  # fmt: skip


def log_odds(table):
    return np.log(table["p_malignant"] / table["p_benign"]).to_numpy()


def trains_saves_and_predicts_alike(params, folder):
    """Cached and uncached; and the saved model, which has no cut and no cache, on the raw files."""
    simulation = Simulation(fedlens.plan_run(params))
    outcome = simulation.run(folder, lambda _: None, checkpoints=False)
    simulation.save_model(folder / "model")
    ours, trained = log_odds(outcome.predictions), outcome.kept[None].checkpoint.parameters
    untrained = next(iter(simulation.engine.untrained.values())).parameters
    moved = {key[:8] for key in trained if not np.array_equal(trained[key], untrained[key])}
    assert moved == {key[:8] for key in trained}  # The head, and each branch that trains.
    reloaded = log_odds(fedlens.predict(folder / "model", outcome.predictions["path"]))
    np.testing.assert_allclose(reloaded, ours, atol=0.01 * np.ptp(ours) + 1e-5 * np.abs(ours).max())
    shutil.rmtree(folder)
    if params.model.freeze != "none":
        uncached, _ = simulated(fedlens.load_params(params, {"runtime.cache_gb": 0}))
        assert_identical(uncached.kept[None].checkpoint.parameters, trained)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sweep(NAMED, ["resnet18", "mobilenetv4_conv_small", "vit_small_patch16_224"])
)
def test_each_named_architecture(tmp_path, name):
    folder = write_class_folders(tmp_path / "few", each=4)
    settings = {"model.backbone": name, "train.rounds": 1, "data.partition.clients": 1}
    params = tiny_params(folder, settings | {"data.image.size": 64, "train.lr": 1e-4})
    branch, shares = build_network(params, 2).branches[0], []
    for level in LEVELS:  # Each cut checks itself against the backbone's own output.
        branch.freeze(level)
        shares.append(sum(value.numel() for value in branch.parameters() if value.requires_grad))
    assert shares == sorted(set(shares), reverse=True)
    for level in ("none", "most", "full"):
        at_level = fedlens.load_params(params, {"model.freeze": level})
        trains_saves_and_predicts_alike(at_level, tmp_path / level)


def save_checkpoint(folder, model_type, classifier=False):
    import transformers

    sizes = {"hidden_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type, image_size=48, patch_size=8, intermediate_size=32, **sizes
    )
    torch.manual_seed(0)
    kind = transformers.AutoModelForImageClassification if classifier else transformers.AutoModel
    kind.from_config(config).save_pretrained(folder)
    statistics = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]}
    (folder / "preprocessor_config.json").write_text(json.dumps(statistics))
    return {"model.backbone": "transformers", "model.weights": str(folder)}


def assert_features_are_the_librarys(settings, source, mean, std, size):
    import transformers

    (branch,) = (
        build_network(tiny_params("x", settings | {"data.image.size": size}), 2).eval().branches
    )
    theirs = transformers.AutoModel.from_pretrained(source).eval()
    images = torch.rand(2, 3, size, size, generator=torch.manual_seed(0))
    inputs = (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    resized = {"interpolate_pos_encoding": True} if theirs.config.model_type == "vit" else {}
    with torch.no_grad():
        expected = theirs(inputs, **resized).last_hidden_state[:, 0]
        for level in LEVELS:
            branch.freeze(level)
            torch.testing.assert_close(
                branch.suffix(branch.prefix(images)), expected, atol=1e-4, rtol=0
            )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "classifier"),
    [("vit", True), ("dinov2", False), ("dinov2_with_registers", False)],
)
def test_a_transformers_checkpoint(images, tmp_path, model_type, classifier):
    settings = save_checkpoint(tmp_path / "checkpoint", model_type, classifier)
    assert_features_are_the_librarys(
        settings, tmp_path / "checkpoint", [0.1, 0.2, 0.3], [0.5, 0.6, 0.7], 32
    )
    for level in ("none", "partial"):
        params = tiny_params(images, settings | {"model.freeze": level})
        trains_saves_and_predicts_alike(params, tmp_path / level)


@pytest.mark.slow
def test_its_bundle_needs_the_checkpoint_no_more_and_does_not_name_it(images, tmp_path):
    run = fedlens.train(tiny_params(images, save_checkpoint(tmp_path / "checkpoint", "dinov2")))
    shutil.rmtree(tmp_path / "checkpoint")
    again = fedlens.predict(run.model_dir, run.predictions["path"])
    np.testing.assert_allclose(again["p_benign"], run.predictions["p_benign"], atol=1e-4)
    assert str(tmp_path) not in (run.model_dir / "model.json").read_text()


def test_no_config_of_a_checkpoint_or_a_bundle_can_ask_for_code(images, tmp_path, monkeypatch):
    import transformers

    asking = {"quantization_config": {"quant_method": "mxfp4", "dequantize": True}, "auto_map": {}}
    settings, seen = save_checkpoint(tmp_path / "checkpoint", "vit"), set()
    file = tmp_path / "checkpoint" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | asking))
    honest = transformers.AutoConfig.for_model
    monkeypatch.setattr(
        transformers.AutoConfig, "for_model", lambda **keys: seen.update(keys) or honest(**keys)
    )
    run = fedlens.train(tiny_params(images, settings))
    bundle = json.loads((file := run.model_dir / "model.json").read_text())
    assert not bundle["backbone_options"][0].keys() & asking.keys()
    bundle["backbone_options"][0] |= asking
    file.write_text(json.dumps(bundle))
    assert len(fedlens.predict(run, images)) == 40
    assert seen & {"hidden_size", *asking} == {"hidden_size"}
    assert os.environ["USE_HUB_KERNELS"] == "NO"


@pytest.mark.slow
def test_dinov2_from_the_hub():
    settings = {"model.backbone": "facebook/dinov2-small", "model.weights": "pretrained"}
    statistics = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    assert_features_are_the_librarys(settings, "facebook/dinov2-small", *statistics, 56)


def test_unusable_checkpoints_are_explained(tmp_path, monkeypatch):
    from safetensors.torch import load_file, save_file

    settings = save_checkpoint(folder := tmp_path / "checkpoint", "dinov2")

    def refused(message, changes=None):
        with pytest.raises(FedlensError, match=message):
            build_network(tiny_params("unused", settings | (changes or {})), 2)

    refused("local-dir:FOLDER", {"model.backbone": str(folder), "model.weights": "pretrained"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        refused("transformers extra")
    state = load_file(folder / "model.safetensors")
    del state["layernorm.weight"]
    save_file(state, folder / "short")
    (folder / "short").replace(folder / "model.safetensors")
    refused("lack layernorm.weight")
    (folder / "model.safetensors").write_text("junk")
    refused("does not hold weights")
    (folder / "config.json").write_text('{"model_type": "bert"}')
    refused("of the type 'bert'")
    (folder / "config.json").write_text("{")
    refused("is damaged")
    (folder / "config.json").unlink()
    refused("no config.json")


@pytest.mark.slow
@pytest.mark.parametrize(("cnn", "vit"), [("full", "full"), ("most", "full"), ("early", "none")])
def test_the_hybrid(images, tmp_path, cnn, vit):
    second = {"backbone": "test_vit", "freeze": vit}
    params = tiny_params(images, {"model.freeze": cnn, "model.second": second})
    trains_saves_and_predicts_alike(params, tmp_path / "run")
    kept = simulated(params)[0].kept[None].checkpoint
    training = {key[:8] for key in kept.parameters if key.startswith("branch")}
    assert training == {f"branch.{n}" for n, level in enumerate((cnn, vit)) if level != "full"}
    # Only a frozen branch's features are standardised: 96 of the CNN, then 64 of the ViT.
    for scales, level in zip(
        np.split(kept.constants["head.feature_scale"], [96]), (cnn, vit), strict=True
    ):
        assert (scales == 1).all() == (level != "full")


def test_a_hybrid_reuses_what_its_branch_cached_alone(images):
    plain = {"data.augment.recipe": "none"}
    assert simulated(tiny_params(images, plain))[1].views_computed == 40
    hybrid = plain | {"model.second.backbone": "test_vit"}
    assert simulated(tiny_params(images, hybrid))[1].views_computed == 40
