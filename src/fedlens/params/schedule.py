"""What holds in one round at one site, once stages, annealing and its own settings apply."""

import math
from dataclasses import dataclass, replace
from typing import Any

from fedlens.params.model import Freeze
from fedlens.params.schema import Params
from fedlens.params.train import ClientSettings

Levels = tuple[Freeze, ...]
"""The freezing level of each branch."""


@dataclass(frozen=True)
class RoundPlan:
    number: int
    levels: Levels
    local_epochs: int
    lr: float
    backbone_lr: float
    weight_decay: float
    anneals: bool = False
    """Whether the rates fall to 0 within the round."""


def plan_round(params: Params, number: int, client: str | None = None) -> RoundPlan:
    model, train = params.model, params.train
    now: dict[str, Any] = {
        "freeze": model.freeze,
        "second_freeze": model.second and model.second.freeze,
        "local_epochs": train.local_epochs,
        "lr": train.lr,
        "backbone_lr": train.backbone_lr,
    }
    for stage in train.stages:
        if stage.from_round <= number:
            now |= stage.model_dump(exclude_none=True)
    overrides = train.clients.get(client or "", ClientSettings())
    factor = (overrides.lr or train.lr) / train.lr
    if train.schedule == "cosine":
        floor = train.min_lr / train.lr
        factor *= (
            floor + (1 - floor) * (1 + math.cos(math.pi * (number - 1) / train.last_round)) / 2
        )
    return RoundPlan(
        number=number,
        levels=model.in_use(now["freeze"], now["second_freeze"] or now["freeze"]),
        local_epochs=now["local_epochs"],
        lr=now["lr"] * factor,
        backbone_lr=(now["backbone_lr"] or now["lr"]) * factor,
        weight_decay=train.weight_decay
        if overrides.weight_decay is None
        else overrides.weight_decay,
    )


def all_levels(params: Params) -> list[Levels]:
    """Return those that the run goes through, the first round's first."""
    rounds = [1, *(stage.from_round for stage in params.train.stages_reached)]
    return list(dict.fromkeys(plan_round(params, number).levels for number in rounds))


def backbone_trains(params: Params) -> bool:
    return any(level != "full" for levels in all_levels(params) for level in levels)


def features_train(params: Params) -> bool:
    """Return whether any layer before the head trains: the backbone's, or a decoder's."""
    return backbone_trains(params) or "patches" in params.model.features


def plan_fine_tuning(params: Params, kept_round: int, client: str) -> RoundPlan:
    """Return a further round, at the kept round's cut and with the first round's rates."""
    train, first = params.train, plan_round(params, 1, client)
    factor = (train.fine_tune.lr or train.lr) / train.lr
    return replace(
        first,
        number=train.last_round + 1,
        levels=plan_round(params, kept_round).levels,
        local_epochs=train.fine_tune.epochs,
        anneals=train.fine_tune.anneal,
        lr=first.lr * factor,
        backbone_lr=first.backbone_lr * factor,
    )


def centres_features(params: Params) -> bool:
    """Return whether features are centred on the federation's mean.

    A site that solves for its own head uses its own, and patches are normalised already.
    """
    wanted = params.model.standardize and not (params.privacy.dp and not params.privacy.dp.centring)
    train = params.train
    averages = not train.in_rounds and train.averages_heads and not params.privacy.dp
    has_its_own = train.solves_at_sites or train.keeps_the_head or averages or params.segments
    return wanted and "full" in all_levels(params)[0] and not has_its_own


def uses_rings(params: Params) -> bool:
    """Return whether the head sees the ring around the lesion.

    In a noisy closed-form head, the ring around the lesion adds more noise than signal.
    """
    return not (params.privacy.dp and not params.train.in_rounds)
