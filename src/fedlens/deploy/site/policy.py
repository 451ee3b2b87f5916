"""The coordinator's params as they apply at a site, and what the site's policy refuses."""

import json
from collections.abc import Iterable, Iterator
from enum import StrEnum
from functools import cache
from typing import Any, NoReturn

from fedlens import __version__
from fedlens.data.cases import OUR_COLUMNS
from fedlens.data.names import word
from fedlens.deploy.site.folder import Policy, SiteSettings
from fedlens.deploy.wire import SECTIONS
from fedlens.errors import FederationError, ParamsError, listed
from fedlens.experiments.redaction import HIDDEN
from fedlens.federation.statistic import Report
from fedlens.methods.gradient.strategies import create_strategy
from fedlens.params import Params
from fedlens.params.base import LOCAL_DIR
from fedlens.params.messages import validated
from fedlens.params.model import NOT_FILES
from fedlens.params.reference import all_keys
from fedlens.params.schedule import plan_round


class KeyPolicy(StrEnum):
    OWN = "the site's own"
    CHECKED = "checked by the policy"
    NO_EFFECT = "without effect on what leaves"


# A name that ends in a full stop stands for all keys under it. Only what never reaches a site's
# code is marked that way, so that a new key of any other section has to be thought about.
_KEYS = {
    # `local_params` replaces them with those of site.yaml.
    KeyPolicy.OWN: "data.sites. data.split.pin model.weights model.second.weights runtime.",
    KeyPolicy.CHECKED: " ".join((
        # Which images count: `_objections` and `releases.py`.
        "data.sites.*.role data.hold_out data.relabel data.classes data.duplicates data.skip "
        "data.image.frame data.split.val data.split.test data.split.seed data.split.folds "
        "data.split.fold data.split.train_images model.most_masks",
        # Which columns of its sheet count, and what they mean: `_objections` and `releases.py`.
        "data.target.kind data.target.order data.target.columns data.target.cuts data.covariates "
        "data.case evaluate.subgroups",
        # What code runs, which mechanism holds, and what a site or an image weighs: `_objections`.
        "model.backbone model.options model.second.backbone model.second.options model.use "
        "model.weights_prefix model.second.weights_prefix train.auto.backbones "
        "train.method train.loss evaluate.metrics evaluate.metric "
        "train.strategy train.options train.fraction train.weighting train.clients "
        "train.clients.*.lr train.clients.*.weight_decay train.lr train.backbone_lr "
        "train.weight_decay train.stages train.stages.*.lr train.stages.*.backbone_lr "
        "train.fedadagrad.eta_l train.fedyogi.eta_l train.fedadam.eta_l train.borrow.agreement "
        "train.borrow.by_site privacy.dp.unit privacy.dp.reproducible "
        "privacy.secure_aggregation.threshold privacy.secure_aggregation.fraction_bits",
        # What a run costs: `ledger.py`.
        "privacy.dp.epsilon privacy.dp.noise_multiplier privacy.dp.delta privacy.dp.clip "
        "privacy.dp.centring train.rounds train.local_epochs train.batch_size "
        "train.stages.*.from_round train.stages.*.local_epochs",
        # Which tasks a run needs: `plan.py`.
        "model.features model.pooling model.freeze model.second.freeze model.standardize "
        "train.head_start train.start_from train.gram_matrices "
        "train.class_weights train.fine_tune.epochs train.closed_form.leave_sites_out "
        "train.closed_form.leave_groups_out "
        "train.standalone.solve evaluate.baselines evaluate.calibration.warm_up",
        # They change the values in a reply, and not which images are behind it or what it costs.
        # So the check of that reply's task holds for any of them.
        "seed data.positive data.image.size data.image.fit data.image.intensity "
        "data.image.window data.image.most_frames model.inputs data.encoding "
        "data.encoding.*.mean data.encoding.*.deviation data.encoding.*.categories "
        "evaluate.at_specificity "
        "data.augment.recipe data.augment.views model.normalize model.normalize.mean "
        "model.normalize.std model.second.normalize model.second.normalize.mean "
        "model.second.normalize.std "
        "model.lesion_contrast train.buffers train.optimizer "
        "train.momentum train.schedule train.min_lr train.stages.*.freeze "
        "train.stages.*.second_freeze train.fine_tune.lr train.fine_tune.amounts "
        "train.fine_tune.anneal train.fedprox.mu train.fedmri.mu "
        "train.fedmri.contrastive_weight train.fedmri.temperature train.ditto.mu "
        "train.borrow.amounts train.borrow.penalties train.closed_form.ridge "
        "train.closed_form.scale train.closed_form.penalties train.closed_form.choose_features "
        "train.select train.select_metric train.patience train.update_bits "
        "evaluate.resamples evaluate.unit "
        "evaluate.pooling evaluate.calibration.temperature evaluate.calibration.data "
        "evaluate.calibration.scope evaluate.calibration.sensitivity "
        "evaluate.calibration.specificity evaluate.calibration.operating_point "
        "evaluate.abstention.level evaluate.abstention.unfamiliar evaluate.abstention.tolerance",
    )),
    # Only the coordinator, a simulation or a report reads them.
    KeyPolicy.NO_EFFECT: (
        "export. deployment. tracking. ablation. tuning. data.partition. train.auto.goal "
        "train.fedadagrad.eta train.fedadagrad.tau train.fedadagrad.beta1 train.fedyogi.eta "
        "train.fedyogi.tau train.fedyogi.beta1 train.fedyogi.beta2 train.fedadam.eta "
        "train.fedadam.tau train.fedadam.beta1 train.fedadam.beta2 train.fedadam.bias_correction "
        "train.scaffold.eta train.median.trim evaluate.prevalence "
        "evaluate.bands evaluate.explained_images evaluate.perturbed_images "
        "evaluate.learning_curve evaluate.report_images"
    ),
}  # fmt: skip
MARKS = {key: mark for mark, keys in _KEYS.items() for key in keys.split()}


def mark_of(key: str) -> KeyPolicy | None:
    sections = (name for name in MARKS if name.endswith(".") and f"{key}.".startswith(name))
    return MARKS.get(key) or MARKS.get(next(sections, ""))


@cache
def unmarked_keys() -> list[str]:
    """Return the params keys that hold a value, and that have no mark."""
    paths = [".".join(path) for path, _ in all_keys()]
    sections = {path.rpartition(".")[0] for path in paths}
    return [key for key in paths if key not in sections and mark_of(key) is None]


_MOST_HELD_OUT, _FEWEST_BITS = 0.75, 24
# Each step then keeps 95% of the weights, so that an update is not just its last few images.
_MOST_DECAY = 0.05

Objections = Iterator[tuple[str, str]]
"""Each is what the policy does, and a remedy."""


def local_params(header: Report, settings: SiteSettings, surveyed: bool = False) -> Params:
    """Read the study's params. No path, download or class that they name is followed.

    The survey tells the coordinator what privacy a site requires, so it may lack that itself.
    """
    if header.get("version") != __version__:
        raise FederationError(
            f"It has fedlens {__version__}, and the coordinator {header.get('version')}. Install "
            "one version everywhere."
        )
    if unmarked := unmarked_keys():
        refuse(f"cannot account for {listed(unmarked)}", "Mark that in deploy/site/policy.py")
    sent = json.loads(str(header["params"]))
    tree = {section: sent[section] for section in SECTIONS}
    tree["runtime"] = settings.runtime
    data, site_data = tree["data"], settings.data
    asked = "test" if data["hold_out"] == settings.name else data["sites"].get(settings.name)
    role = site_data.role if site_data.role != "client" else asked or "client"
    if role != site_data.role and (settings.pin or settings.policy.demands_dp):
        refuse(
            f"lets only the site choose its role, and as '{role}' all its images would be scored",
            "Leave data.hold_out and the role out, have the site set data.role in site.yaml",
        )
    # The schema wants one site that trains, and that may be another.
    data["sites"] = {
        f"{settings.name}+": {"path": HIDDEN},
        settings.name: site_data.model_dump(exclude_unset=True) | {"role": role},
    }
    data["split"]["pin"], data["hold_out"] = settings.pin, None
    _use_own_weights(tree["model"], settings)
    auto = tree["train"]["auto"]
    auto["backbones"] = [_at_this_site(name, settings) for name in auto["backbones"]]
    params = validated(Params, tree)
    if surveyed and settings.policy.demands_dp and role == "client" and not params.privacy.dp:
        params = _under_dp(tree, settings.policy)
    require_listed(params.own_classes, settings.policy)
    if settings.policy.require_secure_aggregation and not (
        surveyed or params.privacy.secure_aggregation
    ):
        refuse("requires secure aggregation", "Set privacy.secure_aggregation=true")
    for rule, remedy in _objections(params, settings, trains=role == "client"):
        refuse(rule, remedy)
    return params


def _under_dp(tree: dict[str, Any], policy: Policy) -> Params:
    """Return the params as the site answers a survey: as if they had the DP that it requires."""
    try:
        return validated(
            Params, tree | {"privacy": tree["privacy"] | {"dp": {"unit": policy.unit}}}
        )
    except ParamsError as error:
        raise FederationError(f"Its policy requires differential privacy, and {error}") from None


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
    follows = model["normalize"] if isinstance(model["normalize"], str) else "backbone"
    for branch in filter(None, (model, second)):
        name, file = branch["backbone"], settings.weights.get(branch["backbone"])
        is_folder = name.strip().startswith(LOCAL_DIR)
        if branch is unused or (branch["weights"] == "random" and not is_folder):
            branch["weights"] = "random"
        elif file and is_folder:
            branch["backbone"] = f"{LOCAL_DIR}{file}"
            branch["weights"] = "random" if branch["weights"] == "random" else "pretrained"
        elif file:
            # The file is a copy of the published one, as the digest of its weights will show.
            if branch["weights"] == "pretrained" and (branch["normalize"] or follows) == "backbone":
                branch["normalize"] = "published"
            branch["weights"] = str(file)
        elif is_folder or branch["weights"] not in NOT_FILES:
            raise _not_here(name)


def _at_this_site(backbone: str, settings: SiteSettings) -> str:
    """Return the name under which a backbone that is to be tried loads here."""
    if (place := settings.weights.get(backbone)) is None:
        if backbone.strip().startswith(LOCAL_DIR):
            raise _not_here(backbone)
        return backbone
    return f"{LOCAL_DIR}{place.parent if place.is_file() else place}"


def _not_here(backbone: str) -> FederationError:
    return FederationError(
        f"The weights of {backbone} are a file at the coordinator. Copy it to the site, and name "
        "it under weights in site.yaml."
    )


def _objections(params: Params, settings: SiteSettings, trains: bool) -> Objections:
    policy, train = settings.policy, params.train
    if not train.federates:
        yield "has no part in a baseline", "Choose another train.strategy"
    if unlisted := _unlisted_columns(params, settings):
        yield (
            f"does not offer {listed(unlisted)} of its sheet",
            f"Have the site set policy.columns=[{','.join([*policy.columns, *unlisted])}]",
        )
    target, sheet = params.data.target, settings.data.sheet
    if target.kind == "multilabel" and sheet and not (target.columns or sheet.label):
        yield "does not offer every yes or no of its sheet", "Name them in data.target.columns"
    if train.strategy == "borrow" and train.borrow.by_site:
        yield "shows its head to no site by name", "Leave train.borrow.by_site to simulations"
    if trains and params.borrows_privately and not policy.trains_alone:
        yield (
            "reports nothing of a model without noise, such as its own under borrow",
            "Use auto, have the site set policy.baseline=true",
        )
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


def _unlisted_columns(params: Params, settings: SiteSettings) -> list[str]:
    """List what a study would read of the sheet without leave. A sheet may hold names and notes."""
    data, label = params.data, settings.data.sheet.label if settings.data.sheet else None
    own = [label] if isinstance(label, str) else label or ()
    offered = set(map(word, (*settings.policy.columns, *own, "image", *OUR_COLUMNS)))
    asked = (*data.target.columns, *data.covariates, *filter(None, [data.case]))
    return [name for name in asked if word(name) not in offered]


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
