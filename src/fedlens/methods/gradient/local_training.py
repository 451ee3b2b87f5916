"""One round of local training."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlens.data.images.augment import view_numbers
from fedlens.errors import ParamsError
from fedlens.federation.examples import Examples
from fedlens.methods.gradient.strategy import Batch, LocalRound, LocalRule
from fedlens.models.device import seeded
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.schedule import RoundPlan
from fedlens.params.train import Train
from fedlens.progress import log, track
from fedlens.seeds import derive_seed, generator

SCALER = "float16 loss scale"
"""In a site's memory. A new scale would skip the first steps of every round."""


def plan_batches(
    images: int, params: Params, site: int, plan: RoundPlan
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Give each step the numbers of its images and the view of each."""
    order_rng = generator(params.seed, site, plan.number, "order")
    view_rng = generator(params.seed, site, plan.number, "views")
    size, numbers = params.train.batch_size, view_numbers(params.data.augment)
    # A lone last image joins the batch before it: BatchNorm cannot train on one.
    edges = range(size, images - (size > 1), size)
    batches: list[tuple[np.ndarray, np.ndarray]] = []
    for _ in range(plan.local_epochs):
        order = order_rng.permutation(images)
        views = view_rng.integers(numbers.start, numbers.stop, size=images)
        batches += zip(np.split(order, edges), np.split(views, edges), strict=True)
    return batches


def train_locally(
    engine: Engine,
    rule: LocalRule,
    local: LocalRound,
    examples: Examples,
    params: Params,
    plan: RoundPlan,
    site: int,
) -> dict[str, float]:
    """Train the engine's network in place. The `loss` is the mean of the objective."""
    images = examples.images
    steps = [
        ([(images[i], view) for i, view in zip(rows.tolist(), views.tolist(), strict=True)], rows)
        for rows, views in plan_batches(len(images), params, site, plan)
    ]
    engine.warm(view for views, _ in steps for view in views)

    device = engine.compute.device
    optimizer = create_optimizer(local, params.train, plan, rule.local_lr_factor, device)
    scaler = torch.amp.GradScaler(device.type, enabled=engine.compute.dtype == torch.float16)
    if scaler.is_enabled() and SCALER in local.memory:
        scale, good_steps = local.memory[SCALER].tolist()
        scaler.load_state_dict(
            scaler.state_dict() | {"scale": scale, "_growth_tracker": int(good_steps)}
        )
    skipped, rates = 0, [(group, group["lr"]) for group in optimizer.param_groups]
    total = torch.zeros((), device=device)
    engine.network.train()
    with seeded(derive_seed(params.seed, site, plan.number, "dropout"), device):
        for step, (views, rows) in enumerate(track(steps, f"Round {plan.number}")):
            for group, rate in rates:
                group["lr"] = rate * (1 - plan.anneals * step / len(steps))
            batch = Batch(local, *examples.batch(engine, views, rows))
            optimizer.zero_grad()
            with engine.compute.autocast():
                loss = _loss(rule, batch)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            # The scaler skips a step whose gradients overflowed; a strategy must not count it.
            if not scaler.is_enabled() or _gradients_are_finite(local):
                with torch.no_grad():
                    rule.adjust_gradients(local)
            else:
                skipped += 1
            scaler.step(optimizer)
            scaler.update()
            total += loss.detach() * len(rows)
    optimizer.zero_grad()
    report = {"loss": float(total) / (len(images) * plan.local_epochs)}
    if not scaler.is_enabled():
        return report
    state = scaler.state_dict()
    local.memory[SCALER] = np.array([state["scale"], state["_growth_tracker"]])
    if skipped == len(steps):
        log.warning(
            f"Every step of round {plan.number} overflowed float16 at one site, and was skipped."
        )
    return report | {"skipped_steps": skipped}


def create_optimizer(
    local: LocalRound, settings: Train, plan: RoundPlan, factor: float, device: torch.device
) -> torch.optim.Optimizer:
    by_rate: dict[float, list[Tensor]] = {}
    for name, parameter in local.parameters.items():
        rate = plan.backbone_lr if name.startswith("branch.") else plan.lr
        by_rate.setdefault(rate * factor, []).append(parameter)
    groups = [{"params": parameters, "lr": rate} for rate, parameters in by_rate.items()]
    common: dict[str, Any] = {"weight_decay": plan.weight_decay}
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum, **common)
    adam = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return adam(groups, fused=device.type != "mps", **common)


def _gradients_are_finite(local: LocalRound) -> bool:
    gradients = [value.grad for value in local.parameters.values() if value.grad is not None]
    return bool(torch.nn.utils.get_total_norm(gradients, float("inf")).isfinite())


def _loss(rule: LocalRule, batch: Batch) -> Tensor:
    try:
        return rule.objective(batch)
    except ValueError as error:
        if len(batch.labels) > 1:
            raise
        raise ParamsError(
            "This backbone's BatchNorm cannot train on a batch of one image. Raise "
            "train.batch_size, use fewer sites, or set model.freeze to full."
        ) from error
