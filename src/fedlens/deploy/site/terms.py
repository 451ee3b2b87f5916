"""The coordinator's params as they apply here, and what the site's policy refuses."""

import json
from typing import Any, NoReturn

from fedlens import __version__
from fedlens.deploy.site.settings import Policy, SiteSettings
from fedlens.deploy.wire import SECTIONS
from fedlens.errors import FederationError, listed
from fedlens.experiments.redaction import HIDDEN
from fedlens.params import Params
from fedlens.params.messages import validated
from fedlens.params.model import NOT_FILES
from fedlens.strategies import sums_securely
from fedlens.strategies.protocol import Report


def local_params(header: Report, settings: SiteSettings) -> Params:
    """No path, download or class that the coordinator names is followed."""
    if header.get("version") != __version__:
        raise FederationError(
            f"It has fedlens {__version__}, and the coordinator {header.get('version')}. Install "
            "one version everywhere."
        )
    sent = json.loads(str(header["params"]))
    tree = {section: sent[section] for section in SECTIONS}
    tree["runtime"] = settings.runtime
    data, own = tree["data"], settings.data
    role = own.role if own.role != "client" else data["sites"].get(settings.name, "client")
    # The schema wants one site that trains, and that may be another.
    data["sites"] = {
        f"{settings.name}+": {"path": HIDDEN},
        settings.name: own.model_dump(exclude_unset=True) | {"role": role},
    }
    data["split"]["pin"], data["hold_out"] = settings.pin, None
    _use_own_weights(tree["model"], settings)
    params = validated(Params, tree)
    _require_allowed(params, settings.policy, trains=role == "client")
    return params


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


def _require_allowed(params: Params, policy: Policy, trains: bool) -> None:
    if foreign := [name for name in params.own_classes if name not in policy.own_classes]:
        refuse(f"does not list {listed(foreign)} in own_classes", "Install and list it there")
    if policy.require_secure_aggregation and not sums_securely(params):
        refuse("requires secure aggregation", "Set privacy.secure_aggregation=true")
    if params.train.strategy == "borrow" and params.train.borrow.by_site:
        refuse("shows its head to no site by name", "Leave train.borrow.by_site to simulations")
    if policy.require_secure_aggregation and params.train.borrow.agreement:
        refuse(
            "rules out a second sum, which can expose its head", "Leave train.borrow.agreement out"
        )
    if policy.demands_dp and trains:
        if (dp := params.privacy.dp) is None:
            refuse("requires differential privacy", "Set privacy.dp.epsilon")
        if dp.reproducible:
            refuse("requires secret noise", "Leave privacy.dp.reproducible out")
        if dp.unit != policy.unit:
            refuse(f"counts privacy by {policy.unit}", f"Set privacy.dp.unit={policy.unit}")


def refuse(rule: str, remedy: str) -> NoReturn:
    raise FederationError(f"Its policy {rule}. {remedy}, or leave the site out with --sites.")
