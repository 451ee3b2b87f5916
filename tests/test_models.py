from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

from fedlens import FedlensError
from fedlens.models.backbones import repository
from fedlens.models.device import choose_compute
from fedlens.models.network import build_network
from fedlens.params.schema import Runtime
from tests.helpers import tiny_params

LEVELS = ["none", "early", "partial", "most", "full"]
FAMILIES = {
    "resnet18": 32,
    "densenet121": 32,
    "mobilenetv2_050": 32,
    "mobilenetv3_small_050": 32,
    "mobilenetv4_conv_small_050": 32,
    "test_efficientnet": 32,
    "convnext_atto": 32,
    "test_vit": 32,
    "swin_tiny_patch4_window7_224": 64,
}


def network(overrides=None):
    return build_network(tiny_params("unused", overrides), classes=2)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_cut_computes_what_the_backbone_does(name):
    model = network({"model.backbone": name, "data.image.size": FAMILIES[name]}).eval()
    (branch,) = model.branches
    images = torch.rand(2, 3, FAMILIES[name], FAMILIES[name], generator=torch.manual_seed(0))
    trainable = []
    with torch.no_grad():
        expected = branch.backbone((images - branch.pixel_mean) / branch.pixel_std)
        for level in LEVELS:
            branch.freeze(level)
            torch.testing.assert_close(branch.suffix(branch.prefix(images)), expected)
            trainable.append(sum(value.numel() for value in model.trainable().values()))
    assert trainable == sorted(set(trainable), reverse=True)
    assert trainable[-1] == 2 * expected.shape[1] + 2


@pytest.mark.parametrize(
    ("level", "stages"),
    [
        ("early", {"layer2", "layer3", "layer4"}),
        ("partial", {"layer3", "layer4"}),
        ("most", {"layer4"}),
    ],
)
def test_resnet18_is_cut_between_its_stages(level, stages):
    model = network({"model.backbone": "resnet18", "model.freeze": level}).train()
    checkpoint = model.checkpoint()
    for keys in (checkpoint.parameters, checkpoint.buffers):
        assert {key.split(".")[3] for key in keys if key.startswith("branch")} == stages
    norms = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.BatchNorm2d)}
    assert {name.split(".")[3] for name, norm in norms.items() if norm.training} == stages


def test_the_octa_papers_head_has_its_14343_parameters():
    model = build_network(tiny_params("unused", {"model.backbone": "resnet50"}), classes=7)
    assert sum(value.numel() for value in model.trainable().values()) == 14_343


def test_a_backbone_that_is_no_chain_is_refused_a_cut():
    with pytest.raises(FedlensError, match="full or none"):
        network({"model.backbone": "xcit_nano_12_p16_224", "model.freeze": "most"})


def test_hub_weights_are_timms_own():
    ours = network({"model.backbone": "resnet18.a1_in1k", "model.weights": "pretrained"})
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    torch.testing.assert_close(ours.branches[0].backbone.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pt"])
def test_weights_from_a_file_with_a_classifier(name):
    state = timm.create_model("test_resnet").state_dict()
    (save_file if name.endswith("safetensors") else torch.save)(state, name)
    loaded = (
        network({"model.weights": name, "model.normalize": "imagenet"})
        .branches[0]
        .backbone.state_dict()
    )
    assert torch.equal(loaded["layer4.0.conv1.weight"], state["layer4.0.conv1.weight"])


def test_unusable_weights_are_never_a_random_start(monkeypatch):
    state = timm.create_model("test_resnet").state_dict()
    del state["bn1.weight"]
    save_file(state, "short.safetensors")
    Path("junk.pt").write_text("junk")

    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(repository, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(repository, "hf_hub_download", offline)
    for weights, message in {
        "short.safetensors": "differ in bn1.weight",
        "junk.pt": "does not hold weights",
        "gone.pt": "does not exist",
        "pretrained": "Cannot get timm/test_resnet.*model.weights",
    }.items():
        with pytest.raises(FedlensError, match=message):
            network({"model.weights": weights})


@pytest.mark.parametrize(
    ("name", "message"), [("resnett18", "'resnet18'"), ("resnet18.a1_in1", "'resnet18.a1_in1k'")]
)
def test_a_misspelt_backbone(name, message):
    with pytest.raises(FedlensError, match=f"Did you mean {message}"):
        network({"model.backbone": name})


@pytest.mark.parametrize(
    ("cuda", "bfloat16", "mps", "expected"),
    [
        (True, True, False, "cuda, bfloat16"),
        (True, False, False, "cuda, float16"),
        (False, False, True, "mps, float32"),
        (False, False, False, "cpu, float32"),
    ],
)
def test_the_device_is_picked_from_what_pytorch_reports(monkeypatch, cuda, bfloat16, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(cuda))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: bfloat16)
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert str(choose_compute(Runtime())) == expected
    with pytest.raises(FedlensError, match="finds only"):
        choose_compute(Runtime(device="cuda:7"))
