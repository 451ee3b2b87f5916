"""Models by the name on their card, each against its own library's output."""

import argparse
import collections
import json
import pathlib

import httpx
import numpy as np
import pytest
import timm
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file

import fedlens
from fedlens import FedlensError
from fedlens.evaluation.choice import newest_run
from fedlens.evaluation.explain.explanations import saliency_maps
from fedlens.experiments.redaction import shareable_params
from fedlens.models.backbones import repository
from fedlens.models.backbones.base import Blueprint
from fedlens.models.branch import Branch
from fedlens.models.kernels import quick_linear_layers
from fedlens.models.network import build_network
from fedlens.storage.migrations import bundle_description
from tests.helpers import SOLVED, command, sweep, tiny_params, write_lesions

MEAN, STD = [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]
GIVEN = {"model.normalize": {"mean": MEAN, "std": STD}}
VIT = {"hidden_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 8}
VIT |= {"intermediate_size": 32, "image_size": 48}
CNN = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 2, 1]}


def branch_of(settings, size=32):
    params = tiny_params("x", {"model.weights": "pretrained", "data.image.size": size} | settings)
    return build_network(params, 2).eval().branches[0]


def pictures(size=32, mean=MEAN, std=STD):
    """Images from 0 to 1, and the same as a library takes them."""
    images = torch.rand(2, 3, size, size, generator=torch.manual_seed(0))
    return images, (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


@torch.no_grad()
def shaken(model):
    """Libraries start some layers at zero, which would hide a mistake behind them."""
    for values in model.parameters():
        values += 0.05 * torch.randn(values.shape)
    return model.eval()


def assert_close(found, expected):
    assert expected.std() > 0
    torch.testing.assert_close(found, expected, atol=2e-4 * expected.abs().max().item(), rtol=0)


def saved_by_timm(folder, name="test_vit", **options):
    model = shaken(timm.create_model(name, **options))
    model.pretrained_cfg |= {"mean": MEAN, "std": STD, "license": "cc-by-nc-4.0"}
    timm.models._hub.save_for_hf(model, folder, model_args=options, safe_serialization=True)
    return model


def features_of(model, inputs):
    return model.forward_head(model.forward_features(inputs), pre_logits=True)


def test_a_folder_of_timms_brings_its_options_statistics_and_licence(tmp_path):
    saved_by_timm(folder := tmp_path / "green", reg_tokens=2, img_size=32)
    settings, (images, inputs) = {"model.backbone": f"local-dir:{folder}"}, pictures()
    theirs = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    assert_close((branch := branch_of(settings))(images), features_of(theirs, inputs))
    assert branch.licence == "cc-by-nc-4.0"
    assert str(tmp_path) not in json.dumps(
        [shareable_params(tiny_params("x", settings)), *branch.blueprint]
    )
    by_file = {"model.backbone": "test_vit", "model.weights": f"{folder}/model.safetensors"}
    assert_close(branch_of(by_file)(images), features_of(theirs, inputs))
    with pytest.raises(FedlensError, match="holds test_vit, and not test_resnet"):
        branch_of({"model.weights": str(folder)})


@pytest.mark.parametrize("name", ["hf-hub:timm/resnet18.a1_in1k", "timm/resnet18.a1_in1k"])
def test_timms_names_on_the_hub(name):
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    images, inputs = pictures(64, *(theirs.pretrained_cfg[key] for key in ("mean", "std")))
    assert_close((branch := branch_of({"model.backbone": name}, 64))(images), theirs(inputs))
    assert branch.licence == "apache-2.0"


def test_the_options_of_a_card_and_the_statistics_of_a_file_must_be_given():
    own = {"init_values": 1e-5, "mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
    theirs = shaken(timm.create_model("test_vit", img_size=32, num_classes=0, **own))
    torch.save(theirs.state_dict(), "uni.bin")
    settings = {"model.backbone": "test_vit", "model.weights": "uni.bin"}
    with pytest.raises(FedlensError, match=r"differ in .*model\.options"):
        branch_of(settings | GIVEN)
    options = own | {"mlp_layer": "timm.layers.SwiGLUPacked", "act_layer": "SiLU"}
    with pytest.raises(FedlensError, match=r"does not say which pixel mean.*model\.normalize"):
        branch_of(settings := settings | {"model.options": options})
    images, inputs = pictures()
    assert_close(branch_of(settings | GIVEN)(images), theirs(inputs))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.options": {"checkpoint_path": "x"}}, "no option of an architecture"),
        ({"model.options": {"widht": 3}}, "timm cannot build"),
        ({"model.options": {"act_layer": "Nothing"}}, "has 'Nothing'"),
        ({"model.normalize": {"mean": [124, 116, 104], "std": 58}}, "divide by 255"),
        ({"model.backbone": "/models/own"}, "local-dir:FOLDER"),
        ({"model.options": {"in_chans": 1}}, "model of one channel"),
        ({"model.backbone": "local-dir:gone"}, "does not exist"),
    ],
)
def test_wrong_settings_are_explained(settings, message):
    with pytest.raises(FedlensError, match=message):
        branch_of({"model.weights": "random"} | settings)


class Trap:
    def __reduce__(self):
        return exec, ("open('sprung', 'w')",)


class AttributeDict(dict):
    """As Lightning's."""


def under(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


CHECKPOINTS = {
    "mae": lambda state: {
        "model": state | {"mask_token": torch.ones(1), "decoder_blocks.0.weight": torch.ones(2)},
        "args": argparse.Namespace(output=pathlib.Path("out")),
    },
    "lightning": lambda state: {
        "state_dict": under("net.encoder.", state) | {"classifier.weight": torch.ones(2, 3)},
        "hyper_parameters": AttributeDict(folder=pathlib.Path("x"), best=np.float64(0.9)),
        "counts": collections.defaultdict(list, a=[1]),
    },
    "old": lambda state: {"model": state, "args": argparse.Namespace(lr=0.1)},
    "ddp": lambda state: {"teacher": under("module.backbone.", state)},
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_trainers_checkpoint(kind):
    theirs = shaken(timm.create_model("test_vit", img_size=32, num_classes=0))
    content = CHECKPOINTS[kind](dict(theirs.state_dict()))
    torch.save(content, "last.ckpt", _use_new_zipfile_serialization=kind != "old")
    images, inputs = pictures()
    ours = branch_of({"model.backbone": "test_vit", "model.weights": "last.ckpt"} | GIVEN)
    assert_close(ours(images), theirs(inputs))


def test_a_run_of_an_earlier_release_keeps_the_statistics_that_its_file_got(images):
    torch.save(timm.create_model("test_resnet").state_dict(), "w.pt")
    run = fedlens.train(
        tiny_params(images, {"model.weights": "w.pt", "model.normalize": "published"})
    )
    content = json.loads((file := run.folder / "run.json").read_text())
    del content["params"]["model"]["weights_prefix"]
    content["params"]["model"]["normalize"] = "backbone"
    file.write_text(json.dumps(content))
    alone = fedlens.compare(fedlens.load_run(run.run_id)).runs["alone"].state_dict("client-1")
    assert alone["branch.0.pixel_std"].flatten().tolist() == [0.5] * 3  # As timm has published.


def test_a_folder_moves_with_its_project_and_is_known_by_its_place_and_content(
    images, project, monkeypatch
):
    for name in ("one", "two"):
        saved_by_timm(project / name / "best", "test_resnet")
    first, second = (
        tiny_params(
            images, {"model.backbone": f"local-dir:{name}/best", "model.weights": "pretrained"}
        )
        for name in ("one", "two")
    )
    run_id = fedlens.train(first).run_id
    assert (newest_run(first).run_id, newest_run(second)) == (run_id, None)
    monkeypatch.chdir(moved := project.rename(project.with_name("moved")))
    assert fedlens.load_run(run_id).params.weights_paths == [moved / "one" / "best"]
    assert fedlens.load_params(moved / "runs" / run_id / "params.yaml").weights_paths == [
        moved / "one" / "best"
    ]
    saved_by_timm(moved / "one" / "best", "test_resnet")
    with pytest.raises(FedlensError, match="have changed since run"):
        fedlens.compare(fedlens.load_run(run_id))


def test_a_checkpoint_runs_no_code():
    torch.save({"state_dict": timm.create_model("test_resnet").state_dict(), "x": Trap()}, "x.ckpt")
    branch_of({"model.weights": "x.ckpt"} | GIVEN)
    assert not pathlib.Path("sprung").exists()


def test_of_two_backbones_in_a_checkpoint_one_must_be_named():
    student, teacher = (shaken(timm.create_model("test_resnet", num_classes=0)) for _ in "st")
    torch.save({"student": student.state_dict(), "teacher": teacher.state_dict()}, "dino.pth")
    with pytest.raises(FedlensError, match=r"student, teacher\. Set model\.weights_prefix"):
        branch_of(settings := {"model.weights": "dino.pth"} | GIVEN)
    images, inputs = pictures()
    assert_close(branch_of(settings | {"model.weights_prefix": "teacher"})(images), teacher(inputs))
    with pytest.raises(FedlensError, match="Did you mean 'teacher'"):
        branch_of(settings | {"model.weights_prefix": "teachr"})


@pytest.mark.parametrize(
    ("other", "message"), [({"reg_tokens": 4}, "reg_token"), ({"patch_size": 8}, "patch_embed")]
)
def test_no_tensor_is_dropped_or_resampled(other, message):
    save_file(timm.create_model("test_vit", **other).state_dict(), "other.safetensors")
    with pytest.raises(FedlensError, match=f"differ in .*{message}"):
        branch_of({"model.backbone": "test_vit", "model.weights": "other.safetensors"} | GIVEN)


FAMILIES = {
    "resnet": CNN,
    "convnext": CNN,
    "convnextv2": CNN,
    "regnet": CNN | {"groups_width": 8},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "efficientnet": {"width_coefficient": 0.2, "depth_coefficient": 0.2, "hidden_dim": 256},
    "dinov3_vit": VIT | {"num_register_tokens": 4},
    "vit_mae": VIT | {"mask_ratio": 0.0, "decoder_num_hidden_layers": 1},
    **{
        kind: {"vision_config": VIT, "text_config": VIT | {"vocab_size": 50_000}}
        for kind in ("clip", "siglip")
    },
}


@pytest.mark.parametrize("kind", FAMILIES)
@torch.no_grad()
def test_the_families_of_transformers(tmp_path, kind):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **FAMILIES[kind])
    auto = transformers.AutoModelForPreTraining if kind == "vit_mae" else transformers.AutoModel
    theirs = shaken(auto.from_config(config))
    if kind in ("mobilenet_v2", "efficientnet"):  # Or no signal would reach their last layer.
        torch.optim.swa_utils.update_bn([pictures(64)[1]], theirs)
    theirs.save_pretrained(tmp_path)
    statistics = {"image_mean": MEAN, "image_std": STD}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(statistics))
    size = 48 if kind == "vit_mae" else 64
    images, inputs = pictures(size)
    if kind == "vit_mae":
        expected = theirs.vit(inputs).last_hidden_state[:, 0]
    elif kind in ("clip", "siglip"):
        expected = theirs.vision_model(inputs, interpolate_pos_encoding=True).pooler_output
    else:
        expected = theirs(inputs).pooler_output.flatten(1)
    branch = branch_of(settings := {"model.backbone": f"local-dir:{tmp_path}"}, size)
    for level in ("none", "partial", "full"):
        branch.freeze(level)
        assert_close(branch.suffix(branch.prefix(images)), expected)
    if kind != "efficientnet":  # Its squeeze layers spread any change over a random network.
        assert_sees_places(settings | {"model.weights": "pretrained"}, 128)


def test_transformers_drops_no_registers(tmp_path):
    import transformers

    config = transformers.AutoConfig.for_model("dinov2", **VIT)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(FedlensError, match="does not say which pixel mean"):
        branch_of(settings := {"model.backbone": f"local-dir:{tmp_path}"})
    state = load_file(tmp_path / "model.safetensors")
    save_file(state | {"embeddings.register_tokens": torch.ones(1, 4, 24)}, tmp_path / "more")
    (tmp_path / "more").replace(tmp_path / "model.safetensors")
    with pytest.raises(FedlensError, match=r"have embeddings\.register_tokens"):
        branch_of(settings | GIVEN)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tower",
    [
        {"layers": 3, "width": 32, "head_width": 16, "patch_size": 8, "image_size": 32},
        {"timm_model_name": "test_vit", "timm_pool": "", "timm_proj": "linear", "image_size": 160},
    ],
)
@torch.no_grad()
def test_open_clips_image_towers(tmp_path, tower):
    import open_clip

    text = {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1}
    config = {"embed_dim": 16, "vision_cfg": tower, "text_cfg": text, "quick_gelu": True}
    theirs = shaken(open_clip.CLIP(**config))
    torch.save(theirs.state_dict(), tmp_path / "open_clip_pytorch_model.bin")
    stated = {"model_cfg": config, "preprocess_cfg": {"mean": MEAN, "std": STD}}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(stated))
    images, inputs = pictures(size := tower["image_size"])
    features = branch_of({"model.backbone": f"local-dir:{tmp_path}"}, size)(images)
    projected = features @ theirs.visual.proj if "layers" in tower else theirs.visual.head(features)
    assert_close(projected, theirs.encode_image(inputs))


def assert_sees_places(settings, size):
    """A change at the top right changes the patches there most, and every kind of map is drawn."""
    inner = {"model.features": ["layers", "lesion"], "train.strategy": "closed_form"}
    params = tiny_params("x", settings | inner | {"data.image.size": size})
    network, (images, _) = build_network(params, 2).eval(), pictures(size)
    changed, (branch,) = images.clone(), network.branches
    changed[..., : size // 4, -size // 4 :] = 1
    with torch.no_grad():
        change = (branch.extract(changed).patches - branch.extract(images).patches).norm(dim=1)[0]
        network.head.weight.normal_()
    row, column = np.array(divmod(int(change.argmax()), len(change))) / len(change)
    assert row < 0.4
    assert column >= 0.5
    for maps in saliency_maps(network, images[:1], np.array([0])).values():
        assert maps.shape == (1, size, size)
        assert np.isfinite(maps).all()


SIZES = {
    "vit_small_patch16_dinov3": 96, "repvit_m0_9": 128, "hiera_tiny_224": 224, "levit_128s": 224,
    "eva02_tiny_patch14_224": 112, "efficientvit_m0": 224, "shvit_s1": 224, "iformer_t": 224,
    "caformer_s18": 128, "mobilevit_xxs": 128, "fastvit_t8": 128, "mobilenetv4_conv_small": 128,
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep(SIZES, 4))
def test_a_family_loads_its_own_weights_and_has_inner_layers(name):
    theirs, size = timm.create_model(name).eval(), timm.get_pretrained_cfg(name).input_size[1]
    torch.save(theirs.state_dict(), "own.pt")
    images, inputs = pictures(size)
    settings = {"model.backbone": name, "model.weights": "own.pt"} | GIVEN
    theirs.reset_classifier(0)
    with torch.no_grad():
        assert_close(branch_of(settings, size)(images), theirs(inputs))
    if name != "levit_128s":  # With random weights, its attention spreads any change evenly.
        assert_sees_places(settings, SIZES[name])


@pytest.mark.slow
def test_a_stored_model_reads_the_blocks_that_it_was_fitted_on():
    """Those that fedlens 0.2.0 found in this family."""
    blueprint = Blueprint("focalnet_tiny_srf", {})
    earlier, now = (Branch(blueprint, 64, ["layers"], block_search=n).blocks for n in (1, 2))
    assert earlier == ["stem", *(f"layers.{stage}.downsample" for stage in (1, 2, 3))]
    assert len(now) == 16
    assert bundle_description({"clients": [], "backbones": ["x"]})["block_search"] == 1


def test_a_size_that_is_no_multiple_of_the_patch_loses_no_edge(images):
    run = fedlens.train(tiny_params(images, {"model.backbone": "test_vit", "data.image.size": 40}))
    (branch,), (plain, _) = run.bundle.network().branches, pictures(40)
    edged = plain.clone()
    edged[..., -2:, :] = 0
    assert (branch(edged) - branch(plain)).abs().max() > 1e-3
    served = fedlens.predict(run, run.predictions["path"])
    np.testing.assert_allclose(served["p_benign"], run.predictions["p_benign"], atol=1e-4)


def test_a_wrong_name_is_refused_before_the_data_is_read():
    with pytest.raises(FedlensError, match="Did you mean 'resnet18'"):
        fedlens.train(tiny_params("no such folder", {"model.backbone": "resnett18"}))
    refused = command("all", "--set=model.backbone=resnett18")
    assert "Did you mean 'resnet18'" in refused.stderr
    assert not pathlib.Path("runs").exists()


def test_a_gated_model_says_how_to_get_access(monkeypatch):
    def gated(*_, **__):
        response = httpx.Response(401, request=httpx.Request("GET", "http://localhost"))
        raise GatedRepoError("restricted", response=response)

    monkeypatch.setattr(repository, "hf_hub_download", gated)
    with pytest.raises(FedlensError, match=r"access at https://huggingface.co/lab/own.*hf auth"):
        branch_of({"model.backbone": "hf-hub:lab/own"})


def test_the_quick_kernels_give_pytorchs_outputs_and_gradients():
    model = shaken(timm.create_model("test_vit3")).requires_grad_(False)
    inputs = pictures(160)[1].requires_grad_()
    with quick_linear_layers(torch.device("cpu")):
        quick = model(inputs)
    assert_close(quick, plain := model(inputs))
    assert_close(*(torch.autograd.grad(one[:, 0].sum(), inputs)[0] for one in (quick, plain)))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_vit_on_several_cores_gives_pytorchs_features_also_after_its_weights_change(threads):
    wide = {"model.options": {"embed_dim": 256, "num_heads": 2}, "model.features": ["layers"]}
    branch = branch_of({"model.backbone": "test_vit", "model.weights": "random"} | wide, 192)
    images, before = torch.rand(5, 3, 192, 192), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for _ in range(2):
            assert_close(shaken(branch).frozen_output(images), branch.prefix(images))
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)


@pytest.mark.export
@pytest.mark.parametrize(
    ("name", "weights", "licence"),
    sweep(
        [
            ("vit_small_patch16_dinov3", "random", "began with random weights"),
            ("microsoft/resnet-50", "pretrained", "microsoft/resnet-50: apache-2.0"),
            ("hf-hub:timm/resnet18.a1_in1k", "pretrained", "in1k: apache-2.0"),
            ("eva02_tiny_patch14_224", "random", "random"),
            ("repvit_m0_9", "random", "random"),
        ],
        2,
    ),
)
def test_auto_trains_explains_and_exports(project, name, weights, licence):
    settings = SOLVED | {"model.backbone": name, "model.weights": weights, "data.image.size": 64}
    data = {"data": {"sites": {"a": write_lesions(project / "x", each=15)}}}
    run = fedlens.train(fedlens.load_params(data, settings))
    assert "lesion" in run.params.model.features
    scores = fedlens.explain(run, {"evaluate.explained_images": 2}).scores
    assert scores["pointing"].notna().any()
    exported = fedlens.export_model(run, {"export.formats": ["onnx"]})
    assert (exported.failures, exported.checks["passed"].all()) == ({}, True)
    assert licence in (exported.folder / "MODEL_CARD.md").read_text("utf-8")
