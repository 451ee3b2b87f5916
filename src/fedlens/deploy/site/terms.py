"""The coordinator's params as they apply here, and what the site's policy refuses."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from fedlens import __version__
from fedlens.deploy.site.key_marks import unmarked_keys
from fedlens.deploy.site.settings import Policy, SiteSettings
from fedlens.deploy.wire import SECTIONS
from fedlens.errors import FederationError, listed
from fedlens.experiments.redaction import HIDDEN
from fedlens.federation.statistic import Report
from fedlens.methods.gradient.strategies import create_strategy
from fedlens.params import Params
from fedlens.params.messages import validated
from fedlens.params.model import NOT_FILES
from fedlens.params.schedule import plan_round

_MOST_HELD_OUT, _FEWEST_BITS = 0.75, 24
# Each step then keeps 95% of the weights, so that an update is not just its last few images.
_MOST_DECAY = 0.05

Objections = Iterator[tuple[str, str]]
"""Each is what the policy does, and a remedy."""


def local_params(header: Report, settings: SiteSettings, surveyed: bool = False) -> Params:
    """Read the study's params. No path, download or class that they name is followed.

    The survey tells the coordinator who requires secure aggregation, so it may lack that itself.
    """
    if header.get("version") != __version__:
        raise FederationError(
            f"It has fedlens {__version__}, and the coordinator {header.get('version')}. Install "
            "one version everywhere."
        )
    if unmarked := unmarked_keys():
        refuse(f"cannot account for {listed(unmarked)}", "Mark that in deploy/site/key_marks.py")
    sent = json.loads(str(header["params"]))
    tree = {section: sent[section] for section in SECTIONS}
    tree["runtime"] = settings.runtime
    data, own = tree["data"], settings.data
    asked = "test" if data["hold_out"] == settings.name else data["sites"].get(settings.name)
    role = own.role if own.role != "client" else asked or "client"
    if role != own.role and (settings.pin or settings.policy.demands_dp):
        refuse(
            f"lets only the site choose its role, and as '{role}' all its images would be scored",
            "Leave data.hold_out and the role out, have the site set data.role in site.yaml",
        )
    # The schema wants one site that trains, and that may be another.
    data["sites"] = {
        f"{settings.name}+": {"path": HIDDEN},
        settings.name: own.model_dump(exclude_unset=True) | {"role": role},
    }
    data["split"]["pin"], data["hold_out"] = settings.pin, None
    _use_own_weights(tree["model"], settings)
    params = validated(Params, tree)
    require_listed(params.own_classes, settings.policy)
    if settings.policy.require_secure_aggregation and not (
        surveyed or params.privacy.secure_aggregation
    ):
        refuse("requires secure aggregation", "Set privacy.secure_aggregation=true")
    for rule, remedy in _objections(params, settings, trains=role == "client"):
        refuse(rule, remedy)
    return params


def require_listed(classes: Iterable[str], policy: Policy) -> None:
    """Refuse a user's classes that the site has not listed, before anything could import them."""
    if foreign := [name for name in classes if name not in policy.own_classes]:
        refuse(f"does not list {listed(foreign)} in own_classes", "Install and list it there")


def _use_own_weights(model: dict[str, Any], settings: SiteSettings) -> None:
    if second := model["second"]:
        second["weights"] = second["weights"] or (
            "random" if model["weights"] == "random" else "pretrained"
        )
    unused = {"first": second, "second": model}.get(model["use"])
    for branch in filter(None, (model, second)):
        if branch is unused or branch["weights"] == "random":
            branch["weights"] = "random"
        elif file := settings.weights.get(branch["backbone"]):
            branch["weights"] = str(file)
        elif branch["weights"] not in NOT_FILES:
            raise FederationError(
                f"The weights of {branch['backbone']} are a file at the coordinator. Copy it to "
                "the site, and name it under weights in site.yaml."
            )


def _objections(params: Params, settings: SiteSettings, trains: bool) -> Objections:
    policy, train = settings.policy, params.train
    if not train.federates:
        yield "has no part in a baseline", "Choose another train.strategy"
    if train.strategy == "borrow" and train.borrow.by_site:
        yield "shows its head to no site by name", "Leave train.borrow.by_site to simulations"
    if trains and not params.privacy.dp and _decay_of_a_step(params, settings.name) > _MOST_DECAY:
        yield (
            "sends no update that has forgotten all but its last few images",
            f"Keep each learning rate times train.weight_decay under {_MOST_DECAY}",
        )
    if policy.require_secure_aggregation:
        yield from _secagg_violations(params)
    if policy.demands_dp:
        yield from _image_choice_violations(params, may_split=trains and not settings.pin)
    if policy.demands_dp and trains:
        if (dp := params.privacy.dp) is None:
            yield "requires differential privacy", "Set privacy.dp.epsilon"
        elif dp.reproducible:
            yield "requires secret noise", "Leave privacy.dp.reproducible out"
        elif dp.unit != policy.unit:
            yield f"counts privacy by {policy.unit}", f"Set privacy.dp.unit={policy.unit}"


def _decay_of_a_step(params: Params, site: str) -> float:
    train = params.train
    numbers = (1, *(stage.from_round for stage in train.stages_reached))
    plans = [plan_round(params, number, site) for number in numbers]
    largest = max(max(plan.lr, plan.backbone_lr) * plan.weight_decay for plan in plans)
    return largest * create_strategy(train).local_lr_factor


def _secagg_violations(params: Params) -> Objections:
    """Object to weak sums. One hides a site only among the same others, who count as much."""
    train, dp, secure = params.train, params.privacy.dp, params.privacy.secure_aggregation
    if secure is None:
        return
    weights = [*train.class_weights.values(), 1] if isinstance(train.class_weights, dict) else [1]
    weighing = {
        "train.clients": train.clients,
        "data.split.train_images": params.data.split.train_images,
        "train.class_weights": max(weights) > 1000 * min(weights),
        "privacy.secure_aggregation.fraction_bits": secure.fraction_bits < _FEWEST_BITS,
    }
    varying = {
        "train.fraction": train.fraction < 1,
        "train.borrow.agreement": train.strategy == "borrow" and train.borrow.agreement,
        "privacy.dp.noise_multiplier": dp and dp.noise_multiplier and dp.epsilon,
    }
    for keys, harm in (
        (weighing, "can make the other sites' part of a sum vanish"),
        (varying, "changes who is in a sum, so that two sums differ by one site"),
    ):
        for key in filter(keys.get, keys):
            yield f"requires secure aggregation, and this {key} {harm}", f"Leave {key} out"


def _image_choice_violations(params: Params, may_split: bool) -> Objections:
    """Object to a choice of images. Sizes carry no noise, so each would be an exact count."""
    data, split = params.data, params.data.split
    rule = "requires differential privacy, so only the site chooses which images count"
    if None in data.relabel.values():
        yield rule, "Drop no class in data.relabel, have the site drop it in site.yaml"
    if split.train_images:
        yield rule, "Leave data.split.train_images out"
    if may_split and split.val + (1 / split.folds if split.folds else split.test) > _MOST_HELD_OUT:
        yield rule, f"Hold out at most {_MOST_HELD_OUT:.0%}, have the site pin its split"


def refuse(rule: str, remedy: str) -> NoReturn:
    raise FederationError(f"Its policy {rule}. {remedy}, or leave the site out with --sites.")
