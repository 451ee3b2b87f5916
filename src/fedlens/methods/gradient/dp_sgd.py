"""One round of DP-SGD: Abadi et al. 2016, Deep Learning with Differential Privacy.

Opacus clips and sums. The gradients come from `torch.func`, as in its no-op mode: its hooks take
the first axis for the batch, which Swin's windows are not. So the objective only ever meets one
image, and no strategy or layer can mix two.
"""

import copy
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn

from fedlens.data.images.augment import view_numbers
from fedlens.errors import ModelError, first_line
from fedlens.federation.examples import Examples
from fedlens.methods.gradient.local_training import create_optimizer
from fedlens.methods.gradient.strategy import Batch, LocalRound, LocalRule
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.schedule import RoundPlan
from fedlens.privacy.accounting import Charge
from fedlens.privacy.noise import Keystream
from fedlens.privacy.spending import Units
from fedlens.progress import track

# A batch is worked off in parts: this many images at most, and this many gradient values.
_IMAGES_FOR_A_HEAD, _IMAGES_FOR_A_BACKBONE, _GRADIENT_VALUES = 512, 16, 2**26


def train_privately(
    engine: Engine,
    rule: LocalRule,
    local: LocalRound,
    examples: Examples,
    params: Params,
    plan: RoundPlan,
    units: Units,
    charge: Charge,
    secret: Keystream,
) -> None:
    """Train the engine's network in place. In eval mode, so BatchNorm learns no statistics."""
    assert params.privacy.dp
    numbers, steps = view_numbers(params.data.augment), []
    for _ in range(charge.steps):
        rows = units.sample(charge.sample_rate, secret)
        rows = rows[examples.is_known[rows]]
        drawn = numbers.start + secret.below(np.full(len(rows), len(numbers)))
        images = (examples.images[row] for row in rows.tolist())
        steps.append((list(zip(images, drawn.tolist(), strict=True)), rows))
    engine.warm(view for views, _ in steps for view in views)

    device, size = engine.compute.device, _images_at_once(local)
    optimizer = SecretNoise(
        create_optimizer(local, params.train, plan, rule.local_lr_factor, device),
        noise_multiplier=charge.noise_multiplier,
        max_grad_norm=params.privacy.dp.clip,
        expected_batch_size=charge.sample_rate * len(units),
        secret=secret,
    )
    engine.network.eval()
    for views, rows in track(steps, f"Round {plan.number}"):
        for start in range(0, len(views), size):
            part = slice(start, start + size)
            activations, labels = examples.batch(engine, views[part], rows[part])
            gradients = _finite_or_zero(image_gradients(rule, local, activations, labels))
            if local.class_weights is not None:
                shares = local.class_weights[labels] / local.class_weights.max()
                gradients = _clipped_to_shares(gradients, optimizer.max_grad_norm, shares)
            optimizer.add_clipped({local.parameters[name]: g for name, g in gradients.items()})
        optimizer.add_noise()
        # After the noise, so that what a strategy derives from the gradient is private too.
        with torch.no_grad():
            rule.adjust_gradients(local)
        optimizer.original_optimizer.step()
    optimizer.zero_grad(set_to_none=True)


class SecretNoise(DPOptimizer):
    """Opacus's optimiser, with noise from a cryptographic generator."""

    def __init__(self, optimizer: Any, secret: Keystream, **settings: Any) -> None:
        super().__init__(optimizer, **settings)
        self._secret = secret

    def add_clipped(self, gradients: dict[Any, Tensor]) -> None:
        for parameter, by_image in gradients.items():
            parameter.grad_sample = by_image
        self.clip_and_accumulate()
        for parameter in gradients:
            parameter.grad_sample = None

    def add_noise(self) -> None:
        """Add noise to the summed gradients.

        An empty batch gets its noise too: skipping the step would tell that it was empty.
        """
        deviation = self.noise_multiplier * self.max_grad_norm
        # The cipher runs in a thread, and in order, while the device turns its words into noise.
        with ThreadPoolExecutor(1) as cipher:
            drawn = cipher.map(self._secret.words, [p.numel() for p in self.params])
            for parameter, words in zip(self.params, drawn, strict=True):
                total = _normal(words, parameter.device).view(parameter.shape).mul_(deviation)
                if parameter.summed_grad is not None:
                    total += parameter.summed_grad.to(total.device)
                mean = total.div_(self.expected_batch_size).to(parameter.dtype)
                parameter.grad = torch.empty_like(parameter).copy_(mean)
                parameter.summed_grad = None


def _normal(words: np.ndarray, device: torch.device) -> Tensor:
    """Draw as `Keystream.normal` does, in float64. For Apple's GPUs, the CPU does it."""
    with warnings.catch_warnings(action="ignore"):  # That the words are read-only.
        signed = torch.from_numpy(words.view(np.int64))
    top_bits = (signed.to("cpu" if device.type == "mps" else device) >> 12) & (2**52 - 1)
    return torch.special.ndtri(top_bits.double().add_(0.5).div_(2.0**52))


def image_gradients(
    rule: LocalRule, local: LocalRound, activations: Sequence[Tensor], labels: Tensor
) -> dict[str, Tensor]:
    """Return one gradient for each image, for each trainable parameter."""
    objective = _Objective(rule, local)

    def loss(values: dict[str, Tensor], inputs: list[Tensor], label: Tensor) -> Tensor:
        state = {f"network.{name}": value for name, value in values.items()}
        alone = (values, [one[None] for one in inputs], label[None])
        return torch.func.functional_call(objective, state, alone)

    values = {name: parameter.detach() for name, parameter in local.parameters.items()}
    by_image = torch.func.vmap(torch.func.grad(loss), (None, 0, 0), randomness="different")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return by_image(values, [activation.float() for activation in activations], labels)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ModelError(
            f"DP-SGD cannot take a gradient for each image here: {first_line(error)}. The "
            "objective and the trainable layers must not branch on a value or store one. Change "
            "them, or set model.freeze to full."
        ) from error


class _Objective(nn.Module):
    def __init__(self, rule: LocalRule, local: LocalRound) -> None:
        super().__init__()
        self.network, self._rule, self._local = local.network, rule, copy.copy(local)
        self._local.class_weights = None  # They come after the clipping, which would undo them.

    def forward(self, values: dict[str, Any], activations: list[Tensor], labels: Tensor) -> Tensor:
        self._local.parameters = values  # A term on the weights themselves gets its gradient too.
        return self._rule.objective(Batch(self._local, activations, labels))


def _finite_or_zero(gradients: dict[str, Tensor]) -> dict[str, Tensor]:
    """Clipping would keep a NaN, and the error that follows would tell of that one image."""
    is_finite = _norms(gradients).isfinite()
    return {
        name: torch.where(is_finite.view(-1, *[1] * (g.ndim - 1)), g, 0)
        for name, g in gradients.items()
    }


def _norms(gradients: dict[str, Tensor]) -> Tensor:
    return torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradients.values()]).norm(dim=0)


def _clipped_to_shares(
    gradients: dict[str, Tensor], clip: float, shares: Tensor
) -> dict[str, Tensor]:
    factors = shares * (clip / _norms(gradients)).clamp(max=1)
    return {name: torch.einsum("i,i...->i...", factors, g) for name, g in gradients.items()}


def _images_at_once(local: LocalRound) -> int:
    is_head = all(name.startswith("head.") for name in local.parameters)
    most = _IMAGES_FOR_A_HEAD if is_head else _IMAGES_FOR_A_BACKBONE
    values = sum(parameter.numel() for parameter in local.parameters.values())
    return max(1, min(most, _GRADIENT_VALUES // values))
