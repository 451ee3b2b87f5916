"""A branch's grids."""

import pytest
import torch

from fedlens.models.network import build_network
from tests.helpers import tiny_params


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
