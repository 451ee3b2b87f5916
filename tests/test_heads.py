"""A head of another kind, and a branch's grids."""

import numpy as np
import pytest
import torch
from torch import nn

import fedlens
from fedlens import FedlensError
from fedlens.evaluation.explain.grad_cam import grad_cam
from fedlens.export.graph import Graph
from fedlens.metrics.decisions import DecisionRule
from fedlens.models import network as network_module
from fedlens.models.heads import HEADS, Head
from fedlens.models.network import build_network
from fedlens.report.methods import methods_paragraph
from tests.helpers import tiny_params


class TwoLayers(Head):
    name, wording = "two_layers", "a small network"

    def __init__(self, width, classes):
        super().__init__(width, classes)
        self.layers = nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, classes))

    def classify(self, standardized):
        return self.layers(standardized)


@pytest.fixture
def two_layers(monkeypatch):
    monkeypatch.setitem(HEADS, TwoLayers.name, TwoLayers)
    monkeypatch.setattr(network_module, "head_for", lambda _: TwoLayers)


@pytest.mark.slow
@pytest.mark.parametrize("more", [{"train.class_weights": "balanced"}, {"privacy.dp": {}}])
def test_another_head_trains_is_saved_and_is_named(images, two_layers, more):
    run = fedlens.train(tiny_params(images, more))
    again = fedlens.predict(run.model_dir, run.predictions["path"])
    np.testing.assert_allclose(again["p_benign"], run.predictions["p_benign"], atol=1e-5)
    assert "head.layers.2.weight" in run.state_dict()
    assert "a small network on" in methods_paragraph(run, run.params.evaluate, None)
    graph = Graph(run.bundle.network(), run.bundle.image, DecisionRule(), None)
    assert graph.outputs == ["probabilities", "decision"]


def test_it_has_no_closed_form(images, two_layers):
    with pytest.raises(FedlensError, match="no closed form for a small network"):
        fedlens.train(tiny_params(images, {"train.head_start": "closed_form"}))


def test_grad_cam_runs_the_other_branch_of_a_hybrid_under_it(two_layers):
    params = tiny_params("x", {"data.image.size": 64, "model.second.backbone": "test_resnet"})
    network = build_network(params, 2).eval()
    network.head.feature_scale.fill_(0.01)
    image, branch = torch.rand(1, 3, 64, 64, generator=torch.manual_seed(0)), network.branches[0]
    grid = branch.patch_grid(image).requires_grad_()
    features = [grid.mean((2, 3)), network.branches[1].prefix(image)]
    logits = network.head(torch.cat(features, dim=1))[0]
    for target in (0, 1):
        (slopes,) = torch.autograd.grad(logits[target] - logits.mean(), grid, retain_graph=True)
        by_hand = (slopes.mean((2, 3), keepdim=True) * grid).sum(1).relu()[0].detach().numpy()
        corners = grad_cam(network, 0, image, np.array([target]))[0][::63, ::63]
        expected = (by_hand - by_hand.min()) / (np.ptp(by_hand) or 1)
        np.testing.assert_allclose(corners, expected, atol=0.01)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_a_branch_gives_the_layers_that_timm_does(name):
    params = tiny_params("x", {"model.backbone": name, "data.image.size": 96})
    (branch,) = build_network(params, 2).eval().branches
    images = torch.rand(2, 3, 96, 96, generator=torch.manual_seed(0))
    last, stages = branch.backbone.forward_intermediates(branch.normalised(images))
    _, ours = branch.inner_layers(images, branch.blocks)
    for stage in stages[1:]:
        assert any(o.grid.shape == stage.shape and torch.allclose(o.grid, stage) for o in ours)
    if name == "test_vit":
        torch.testing.assert_close(branch.backbone.norm(ours[-1].class_token), last[:, 0])
        last = last[:, 1:].mT.unflatten(2, (6, 6))
    torch.testing.assert_close(branch.patch_grid(images), last)
