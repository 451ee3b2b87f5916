"""One round of local training."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedlens.data.augment import VIEW_COUNT
from fedlens.data.store import ImageRef
from fedlens.errors import ParamsError
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.progress import track
from fedlens.seeds import derive_seed, generator

Objective = Callable[[Sequence[Tensor], Tensor], Tensor]
"""The loss of a batch, from its prefix outputs and labels."""

Batch = tuple[np.ndarray, np.ndarray]
"""The numbers of a batch's images, and the view of each."""


def plan_batches(images: int, params: Params, site: int, round_number: int) -> list[Batch]:
    order_rng = generator(params.seed, site, round_number, "order")
    view_rng = generator(params.seed, site, round_number, "views")
    size = params.train.batch_size
    # A lone last image joins the batch before it: BatchNorm cannot train on one.
    edges = range(size, images - (size > 1), size)
    batches: list[Batch] = []
    for _ in range(params.train.local_epochs):
        order = order_rng.permutation(images)
        views = view_rng.integers(VIEW_COUNT[params.data.augment.recipe], size=images)
        batches += zip(np.split(order, edges), np.split(views, edges), strict=True)
    return batches


def train_locally(
    engine: Engine,
    objective: Objective,
    images: Sequence[ImageRef],
    labels: np.ndarray,
    params: Params,
    site: int,
    round_number: int,
) -> float:
    """Train the engine's network in place, and return the mean loss."""
    steps = [
        ([(images[i], view) for i, view in zip(rows.tolist(), views.tolist(), strict=True)], rows)
        for rows, views in plan_batches(len(images), params, site, round_number)
    ]
    engine.warm(view for views, _ in steps for view in views)

    device = engine.compute.device
    optimizer = torch.optim.Adam(
        engine.network.trainable().values(),
        lr=params.train.lr,
        weight_decay=params.train.weight_decay,
        fused=device.type != "mps",
    )
    scaler = torch.amp.GradScaler(device.type, enabled=engine.compute.dtype == torch.float16)
    total = torch.zeros((), device=device)
    engine.network.train()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(params.seed, site, round_number, "dropout"))
        for views, rows in track(steps, f"Round {round_number}"):
            activations = engine.activations(views)
            with engine.compute.autocast():
                loss = _loss(objective, activations, torch.from_numpy(labels[rows]).to(device))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            total += loss.detach() * len(rows)
    return float(total) / (len(images) * params.train.local_epochs)


def _loss(objective: Objective, activations: Sequence[Tensor], labels: Tensor) -> Tensor:
    try:
        return objective(activations, labels)
    except ValueError as error:
        if len(labels) > 1:
            raise
        raise ParamsError(
            "This backbone's BatchNorm cannot train on a batch of one image. Raise "
            "train.batch_size, use fewer clients, or set model.freeze to full."
        ) from error
