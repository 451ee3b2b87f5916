"""Does a saliency map show what the model uses, and where the lesion is?"""

import copy

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor
from torch.nn import functional

from fedlens.models.inference import from_pixels, infer
from fedlens.models.network import Network
from fedlens.seeds import derive_seed
from fedlens.targets.rule import DecisionRule

STEPS = 8
_RANDOM_GRID = 7


def random_map(size: int, rng: np.random.Generator) -> np.ndarray:
    """Draw a map as smooth as a real one: scattered pixels would disturb a model far more."""
    grid = torch.from_numpy(rng.random((1, 1, _RANDOM_GRID, _RANDOM_GRID)))
    return functional.interpolate(grid, size, mode="bilinear")[0, 0].numpy()


def centre_map(size: int) -> np.ndarray:
    offsets = np.arange(size) - (size - 1) / 2
    return -np.hypot(offsets[:, None], offsets)


def pixel_ranks(saliency: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """0 for the most salient pixel. A smooth random map breaks ties, as in a map's zero part."""
    order = np.lexsort((random_map(len(saliency), rng).ravel(), -saliency.ravel()))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return ranks.reshape(saliency.shape)


def deletion_and_insertion(
    network: Network, image: Tensor, target: int, ranks: np.ndarray, rule: DecisionRule
) -> dict[str, float]:
    """Petsiuk et al. 2018: the target's mean served probability while pixels go, or come, by rank.

    What is missing has the image's mean colour. A good map has low deletion and high insertion.
    """
    counts = torch.linspace(0, ranks.size, STEPS + 1).view(-1, 1, 1, 1)
    chosen = (torch.from_numpy(ranks) < counts).to(image.device)
    blank = image.mean(dim=(1, 2), keepdim=True)
    # Each curve's ends are the other's.
    variants = [torch.where(chosen, blank, image), torch.where(chosen[1:-1], image, blank)]
    outputs = infer(network, from_pixels(network, variants))
    logits = (rule.logits(part.logits.double().cpu().numpy()) for part in outputs)
    deleted, inserted = (special.softmax(part, axis=1)[:, target].tolist() for part in logits)
    curves = {"deletion": deleted, "insertion": [deleted[-1], *inserted, deleted[0]]}
    return {name: float(np.trapezoid(curve, dx=1 / STEPS)) for name, curve in curves.items()}


def against_mask(ranks: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    """Score a map against a mask.

    `pointing`: the top pixel is on the lesion. `overlap`: the IoU of as many as it has.
    """
    top = ranks < mask.sum()
    return {
        "pointing": float(mask[ranks == 0].item()),
        "overlap": float((top & mask).sum() / (top | mask).sum()),
    }


def likeness(first: np.ndarray, second: np.ndarray) -> float:
    """Spearman's correlation; 0 where a map is flat, and so like nothing."""
    if not (np.ptp(first) and np.ptp(second)):
        return 0.0
    return float(stats.spearmanr(first.ravel(), second.ravel()).statistic)


@torch.no_grad()
def scrambled(network: Network, head_only: bool, draw: str) -> Network:
    """Adebayo et al. 2018. Each tensor's values are shuffled, which keeps its scale."""
    twin = copy.deepcopy(network)
    generator = torch.Generator().manual_seed(derive_seed("scrambled", draw))
    for parameter in (twin.head if head_only else twin).parameters():
        order = torch.randperm(parameter.numel(), generator=generator).to(parameter.device)
        parameter.copy_(parameter.flatten()[order].view(parameter.shape))
    return twin
