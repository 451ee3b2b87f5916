"""Keys that were set by hand and that a run does not use."""

from collections.abc import Iterator
from typing import Any

from fedlens.errors import listed
from fedlens.params.schedule import all_levels, backbone_trains
from fedlens.params.schema import Params
from fedlens.params.train import ITERATIVE, STRATEGY_NAMES, Train
from fedlens.plugins import is_plugin


def unused_settings(params: Params, sites: int | None = None) -> list[str]:
    """Return a sentence for each reason."""
    return sentences(unused_keys(params, sites))


def unused_keys(params: Params, sites: int | None = None) -> dict[str, str]:
    """Return each key, with the reason."""
    unused: dict[str, str] = {}
    for keys, applies, reason in _rules(params, sites or len(params.data.sites)):
        for key in keys:
            if applies and _was_set(params, key):
                unused.setdefault(key, reason)
    return unused


def idle_keys(params: Params) -> set[str]:
    """Return the keys and sections that a run does not use, whether they were set or not."""
    rules = _rules(params, len(params.data.sites))
    return {key for keys, applies, _ in rules if applies for key in keys}


def sentences(unused: dict[str, str]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for key, reason in unused.items():
        by_reason.setdefault(reason, []).append(key)
    return [
        f"{listed(keys, 20)} {'have' if keys[1:] else 'has'} no effect, because {reason}."
        for reason, keys in by_reason.items()
    ]


def _rules(params: Params, sites: int) -> Iterator[tuple[list[str], object, str]]:
    data, train = params.data, params.train
    kind = data.partition.kind_for(sites)
    because_kind = f"data.partition.kind is {kind}"
    yield ["data.partition.clients"], kind == "site", because_kind
    yield ["data.partition.alpha", "data.partition.min_groups"], kind != "dirichlet", because_kind
    yield ["data.split.test"], data.split.folds, "data.split.folds is set"

    because_strategy = f"train.strategy is {train.strategy}"
    iterative = [*(f"train.{key}" for key in ITERATIVE), "data.augment"]
    is_solved = train.strategy == "closed_form" or train.solves_at_sites
    yield iterative, is_solved and not train.fine_tunes, because_strategy
    yield ["train.fine_tune"], train.pools_data, because_strategy
    yield (
        [f"train.fine_tune.{key}" for key in ("lr", "anneal", "amounts")],
        not train.fine_tunes,
        "train.fine_tune.epochs is 0",
    )
    yield ["train.weighting", "model.standardize"], train.solves_at_sites, because_strategy
    in_use = (
        train.strategy,
        train.head_start,
        "auto",
        "standalone",
        *(["borrow"] if train.standalone.solve else []),
    )
    others = [name for name in STRATEGY_NAMES if name in Train.model_fields and name not in in_use]
    yield [f"train.{name}" for name in others], train.strategy != "auto", because_strategy
    solved = train.closed_form
    search = ("penalties", "leave_sites_out", "choose_features")
    yield [f"train.closed_form.{key}" for key in search], solved.ridge, "its ridge is set"
    yield ["train.closed_form.choose_features"], not solved.leave_sites_out, "no site is left out"
    yield ["train.options"], not (is_plugin(train.strategy) or train.method), because_strategy
    one_client = not train.federates
    yield ["train.fraction", "train.weighting", "train.update_bits"], one_client, because_strategy
    yield ["train.weighting"], train.strategy == "median", because_strategy
    yield ["train.clients"], train.pools_data, because_strategy

    yield ["data.augment.views"], not data.augment.continuous, "the recipe has only a few views"
    yield ["train.momentum"], train.optimizer != "sgd", f"train.optimizer is {train.optimizer}"
    yield ["train.min_lr"], train.schedule == "constant", "train.schedule is constant"
    unranked = train.select == "last" and not train.patience
    yield ["train.select_metric"], unranked, "train.select is last"
    yield ["model.standardize"], "full" not in all_levels(params)[0], "model.freeze is not full"
    yield (
        ["train.backbone_lr", "train.buffers"],
        not backbone_trains(params),
        "only the head trains",
    )
    has_no_lesion = "lesion" not in params.model.features and train.strategy != "auto"
    yield ["model.lesion_contrast"], has_no_lesion, "model.features has no lesion"
    dp = params.privacy.dp
    yield ["train.buffers"], dp, "BatchNorm learns no statistics under privacy.dp"
    uncentred = not (params.model.standardize and "full" in all_levels(params)[0])
    yield ["privacy.dp.centring"], params.borrows_privately, because_strategy
    yield ["privacy.dp.centring"], dp and uncentred, "no frozen features are standardised"
    yield ["model.most_masks"], "patches" in params.model.features, "the decoder takes every mask"
    yield (
        ["model.most_masks"],
        dp and not train.solves_at_sites,
        "under privacy.dp every mask counts",
    )
    noisy = ["privacy.dp.clip", *(f"train.closed_form.{key}" for key in ("ridge", "penalties"))]
    yield noisy, dp and is_solved, "the noise sets a closed-form head's bound and penalty"
    yield ["privacy.secure_aggregation"], one_client, because_strategy
    late = range(len(train.stages_reached), len(train.stages))
    yield [f"train.stages.{index}" for index in late], True, f"train.rounds is {train.rounds}"


def _was_set(params: Params, key: str) -> bool:
    section: Any = params
    for name in key.split("."):
        if name.isdigit():
            return True
        if name not in section.model_fields_set:
            return False
        section = getattr(section, name)
    return section not in (None, (), {})
