"""Exported models against `fedlens.predict`, from the raw files."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import fedlens
from fedlens import FedlensError
from fedlens.evaluation.explain.grad_cam import grad_cam
from fedlens.export.description import class_texts
from fedlens.export.graph import DecisionGraph
from fedlens.models.network import build_network
from fedlens.targets.classes import Classes
from fedlens.targets.rule import DecisionRule
from tests.helpers import LESION, REPOSITORY, sweep, tiny_params, warm_up_on, write_lesions
from tests.namespaces import Host

pytestmark = pytest.mark.export
MOBILENETS = ["mobilenetv2_100", "mobilenetv3_large_100", "mobilenetv4_conv_small"]
ONNX = {"export.formats": ["onnx"]}


def lively_run(images, backbone, more=None):
    """Random weights give every image the same features, unless BatchNorm has seen some."""
    from safetensors.torch import save_file

    overrides = {"model.backbone": backbone, "data.image.size": 64} | (more or {})
    network = build_network(tiny_params(images, overrides), 2)
    pixels = np.stack([squared(path, 64) for path in sorted(images.rglob("*.png"))])
    warm_up_on(network, torch.tensor(pixels).permute(0, 3, 1, 2) / 64 - 2)
    state = {k: v.contiguous() for k, v in network.branches[0].backbone.state_dict().items()}
    save_file(state, "weights.safetensors")
    if "model.second.backbone" in overrides:
        overrides["model.second.weights"] = "random"
    run = fedlens.train(
        tiny_params(
            images,
            overrides | {"model.weights": "weights.safetensors", "model.normalize": "published"},
        )
    )
    fedlens.calibrate(run, {"evaluate.calibration.warm_up": "never"})
    return run


def squared(path, size):
    with Image.open(path) as image:
        return np.array(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))


def by_onnx(file, table, size):
    import onnxruntime

    session = onnxruntime.InferenceSession(file)
    inputs = (squared(path, size).transpose(2, 0, 1)[None].astype("f4") for path in table["path"])
    return np.vstack([session.run(["probabilities"], {"image": one})[0] for one in inputs])


def expected_of(run, images, client=None):
    table = fedlens.predict(run.run_id, images, client)
    probabilities = table.filter(like="p_").to_numpy()
    assert np.ptp(probabilities[:, 0]) > 0.1
    return table, probabilities


@pytest.mark.parametrize(
    ("backbone", "more"),
    sweep(
        [
            ("resnet10t", {"model.second.backbone": "test_vit"}),
            *((name, {"data.image.intensity": "minmax"}) for name in MOBILENETS),
            ("densenet121", {"export.formats": ["onnx"]}),
            ("resnet18", {"model.freeze": "most", "train.rounds": 1}),
            ("resnet10t", {"model.second.backbone": "facebook/dinov2-small"}),
        ],
        2,
    ),
)
def test_exports_agree_with_predict(images, backbone, more):
    from fedlens.export.coreml_replay import Replay

    run = lively_run(images, backbone, {"export.formats": ["onnx", "coreml"]} | more)
    exported, (table, expected) = fedlens.export_model(run), expected_of(run, images)
    assert exported.failures == {}
    assert set(exported.checks["changed_statuses"]) == {0}
    np.testing.assert_allclose(
        by_onnx(exported.folder / "model.onnx", table, 64), expected, atol=1e-3
    )
    if "coreml" in run.params.export.formats:
        replay = Replay(exported.folder / "model.mlpackage")
        found = [replay(squared(path, 64))["probabilities"][0] for path in table["path"][::4]]
        np.testing.assert_allclose(found, expected[::4], atol=1e-3)


@pytest.mark.parametrize(
    ("backbone", "strategy"), sweep([("test_vit", "borrow"), ("test_resnet", "closed_form")], 1)
)
def test_a_model_with_a_lesion_head_exports_its_map(project, backbone, strategy):
    from fedlens.export.coreml_replay import Replay
    from fedlens.export.onnx_files import Onnx

    more = {"model.backbone": backbone, "train.strategy": strategy, "export.images": 6}
    run = fedlens.train(tiny_params(write_lesions(project / "x", shape=(96, 96)), LESION | more))
    client, path = next(iter(run.bundle.clients), None), run.manifest["path"][0]
    exported = fedlens.export_model(run, {"export.formats": ["onnx", "coreml"]}, client=client)
    assert (exported.failures, set(exported.checks["changed_statuses"])) == ({}, {0})
    (expected,) = fedlens.locate(run, path, client)
    for model in (
        Onnx.open(exported.folder / "model.onnx"),
        Replay(exported.folder / "model.mlpackage"),
    ):
        outputs = model(fedlens.load_image(path))
        assert outputs["heat_map"].max() > 0
        np.testing.assert_allclose(
            outputs["lesion"][0].clip(max=0.49), expected.clip(max=0.49), atol=0.01
        )


@pytest.mark.skipif(sys.platform != "darwin", reason="Apple's runtime needs macOS")
@pytest.mark.parametrize("backbone", MOBILENETS)
def test_apples_runtime_agrees_with_predict(images, backbone):
    import coremltools

    run = lively_run(images, backbone)
    folder = fedlens.export_model(run, {"export.formats": ["coreml"]}).folder
    model, (table, expected) = (
        coremltools.models.MLModel(str(folder / "model.mlpackage")),
        expected_of(run, images),
    )
    pictures = (Image.fromarray(squared(path, 64)) for path in table["path"])
    found = [model.predict({"image": picture})["probabilities"][0] for picture in pictures]
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    "backbone", ["resnet10t", "mobilenetv3_small_050", MOBILENETS[2], "test_vit"]
)
def test_the_heat_map_is_grad_cam_or_the_head_on_each_token(images, backbone):
    params = tiny_params(images, {"model.backbone": backbone, "data.image.size": 128})
    network, pixels = (
        build_network(params, 3),
        torch.rand(8, 3, 128, 128, generator=torch.manual_seed(0)),
    )
    warm_up_on(network, pixels * torch.rand(8, 1, 1, 1))
    torch.nn.init.normal_(network.head.weight)
    network.head.feature_scale.uniform_(0.5, 2)
    graph = DecisionGraph(
        network, params.data.image, DecisionRule(temperature=2.0), Classes(("a", "b", "c"))
    )
    if backbone == "test_vit":
        tokens = network.branches[0].backbone.forward_features(
            network.branches[0].normalised(pixels[:1])
        )
        by_patch = network.head(tokens[0, 1:]).detach()
        expected = by_patch - by_patch.mean(1, keepdim=True)
        expected = (expected - expected.mean(0)).relu().T
        assert np.corrcoef(graph(pixels[:1] * 255)[1].flatten(), expected.flatten())[0, 1] > 0.999
        return
    coarse = graph(pixels[:1] * 255)[1]
    target = int(coarse.flatten(2).std(dim=2).argmax())
    ours = torch.nn.functional.interpolate(coarse, 128, mode="bilinear")[0, target]
    theirs = grad_cam(network, 0, pixels[:1], np.array([target]))[0]
    assert np.corrcoef(ours.flatten(), theirs.flatten())[0, 1] > 0.98


def test_smaller_precisions_and_what_a_failed_one_leaves(images, tmp_path):
    labels = {
        "export.labels": {"Malignant": "<b>Suspicious</b>"},
        "export.formats": ["onnx", "ios"],
    }
    run = lively_run(images, "resnet10t", labels)
    lenient = {
        "export.precisions": ["int8", "float16", "float32"],
        "export.tolerance.int8": 1,
        "export.tolerance.float16": 1,
    }
    exported = fedlens.export_model(run, lenient)
    checks, (table, expected) = exported.checks.set_index("file"), expected_of(run, images)
    for suffix in (".onnx", ".mlpackage"):
        ratios = checks["megabytes"][f"model{suffix}"] / checks["megabytes"]
        assert ratios[f"model-int8{suffix}"] > 3
        assert ratios[f"model-float16{suffix}"] > 1.9
    tested = table["path"].isin(run.predictions.query("split == 'test'")["path"])
    found = by_onnx(exported.folder / "model-int8.onnx", table, 64)
    reported = checks.loc["model-int8.onnx"]
    assert reported["largest_change"] == pytest.approx(
        abs(found - expected)[tested].max(), abs=1e-4
    )
    assert reported["changed_decisions"] == (found.argmax(1) != expected.argmax(1))[tested].sum()
    assert 0 < reported["largest_change"] < 0.3

    assert r"malignant (\<b\>Suspicious\</b\>)" in (exported.folder / "MODEL_CARD.md").read_text()
    assert (
        json.loads((exported.folder / "export.json").read_text())["labels"][1]
        == "<b>Suspicious</b>"
    )
    for file in filter(Path.is_file, exported.folder.rglob("*")):
        content = file.read_bytes()
        assert not any(str(path).encode() in content for path in (tmp_path, REPOSITORY)), file
    assert (exported.folder / "ios/Screening.swiftpm/Sources/Model/model.mlpackage").is_dir()

    strict = {"export.precisions": ["int8", "float32"], "export.tolerance.int8": 1e-7}
    exported = fedlens.export_model(run, strict | {"export.formats": ["web"]})
    assert list(exported.failures) == ["model-int8.onnx", "web"]
    left = {path.name for path in exported.folder.iterdir()}
    assert left == {"model.onnx", "export.json", "MODEL_CARD.md", "checks.csv"}


@pytest.mark.parametrize(
    ("other", "reassures"), [("normal", True), ("negative", False), ("pneumonia", False)]
)
def test_the_app_reassures_only_for_a_class_that_is_known_to_be_healthy(other, reassures):
    params = tiny_params("x")
    bundle = SimpleNamespace(classes=("tuberculosis", other), positive="tuberculosis")
    found, texts = class_texts(SimpleNamespace(bundle=bundle, params=params)), params.export.texts
    assert found["labels"] == ["Suspicious for tuberculosis", "No finding" if reassures else other]
    assert [text == texts.after_finding for text in found["advice"]] == [True, not reassures]


def test_a_sites_own_model_and_its_warm_up_are_what_is_exported(images):
    own = {"train.strategy": "standalone", "data.split.val": 0.5, "train.lr": 0.02}
    run = fedlens.train(tiny_params(images, own))
    fedlens.calibrate(run, {"evaluate.calibration": {"warm_up": "always", "sensitivity": 0.8}})
    with pytest.raises(FedlensError, match="Name the site"):
        fedlens.export_model(run, ONNX)
    with pytest.raises(FedlensError, match="'benin', which is no class"):
        fedlens.export_model(run, {"export.labels.benin": "Fine"}, client="client-2")

    moved = images.rename(images.with_name("moved"))
    with pytest.raises(FedlensError, match="make export IMAGES="):
        fedlens.export_model(run, ONNX, client="client-2")
    wrong_runtime = {"export.formats": ["web"], "export.web_runtime": REPOSITORY / "README.md"}
    exported = fedlens.export_model(run, wrong_runtime, moved, "client-2")
    assert "is not onnxruntime-web" in exported.failures["web"]
    table = fedlens.predict(run.run_id, moved, "client-2")
    found = by_onnx(exported.folder / "model.onnx", table, 32)
    np.testing.assert_allclose(found, table.filter(like="p_"), atol=1e-3)
    assert not np.allclose(
        found, fedlens.predict(run.run_id, moved, "client-2", False).filter(like="p_"), atol=0.01
    )
    threshold = json.loads((exported.folder / "export.json").read_text())["threshold"]
    assert (found[:, 1] >= threshold).tolist() == (table["prediction"] == "malignant").tolist()


def test_make_export_calibrates_exports_and_calls_nobody(images, project, shared_store):
    run = fedlens.train(tiny_params(images))
    host = Host(project)
    try:
        make = ("make", "-f", REPOSITORY / "Makefile", f"PYTHON={sys.executable}")
        output = host.run(
            *make, "export", "SET=export.formats=[onnx,ios]", MLFLOW_TRACKING_URI=shared_store
        )
        assert host.stray_packets == 0
    finally:
        host.remove()
    assert "Each export against PyTorch, on 8 test images" in output
    assert json.loads((run.folder / "export" / "export.json").read_text())["calibrated"]
    assert (run.folder / "08_export.ipynb").exists()


def test_the_swift_files_parse():
    import tree_sitter_swift
    from tree_sitter import Language, Parser

    parser = Parser(Language(tree_sitter_swift.language()))
    files = list((REPOSITORY / "src/fedlens/export/ios").rglob("*.swift"))
    assert len(files) == 4
    for source in map(Path.read_bytes, files):
        assert not parser.parse(source).root_node.has_error, source
        assert parser.parse(source.replace(b"(", b"", 1)).root_node.has_error
