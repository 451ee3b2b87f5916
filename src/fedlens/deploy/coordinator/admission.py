"""What is settled before round 1: who takes part, and whether their data fits one study."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedlens.data.classes import sites_apart
from fedlens.data.outcomes import in_order
from fedlens.data.sources.mask_labels import labels_in
from fedlens.errors import FederationError, ParamsError, listed, suggest
from fedlens.experiments.continuing import with_whole_id
from fedlens.experiments.evidence import Roster, SiteFacts
from fedlens.experiments.redaction import HIDDEN
from fedlens.methods.pipeline import Pipeline
from fedlens.params import Params, load_params
from fedlens.params.loading import ParamsSource, merged, overlay, without_studies
from fedlens.privacy.accounts import require_company
from fedlens.progress import log

_ORIGINS, _NOWHERE = {"path", "synthetic", "download"}, {"path": HIDDEN}


def deployed_params(
    source: ParamsSource, overrides: Mapping[str, Any], added: Sequence[str], chosen: Sequence[str]
) -> Params:
    """Return the simulation's params, with the real sites in place of `data.sites`."""
    if not added:
        raise FederationError("No site is added. Add each with fedlens coordinator add.")
    if unknown := [name for name in chosen if name not in added]:
        raise FederationError(f"No site '{unknown[0]}' is added. {suggest(unknown[0], added)}")
    names = sorted(set(chosen or added))
    params = with_stand_ins(source, overrides, names)
    data, method = params.data, Pipeline.of(params).method
    if method.trains_alone or method.pools_data:
        raise ParamsError(
            f"{params.train.strategy} is a baseline, and federates nothing. Choose another "
            "train.strategy: each site's gain over training alone comes with the run."
        )
    if data.partition.kind not in (None, "site"):
        raise ParamsError(
            "Only a simulation can deal images to sites. Set data.partition.kind=site."
        )
    if params.train.start_from and params.privacy.dp:
        raise ParamsError(
            "Real sites cannot yet carry a run's budget over to another. Leave train.start_from or "
            "privacy.dp out."
        )
    if data.partition.flipped:
        raise ParamsError("Real sites keep their labels. Leave data.partition.flipped out.")
    if data.split.pin:
        raise ParamsError("A manifest stays at its site. Move data.split.pin to pin in site.yaml.")
    if data.hold_out and data.hold_out not in names:
        raise ParamsError(f"data.hold_out is no site here. {suggest(data.hold_out, names)}")
    if (params.deployment.min_sites or 0) > len(names):
        raise ParamsError(f"deployment.min_sites is above the {len(names)} site(s). Lower it.")
    if unused := [name for name in data.sites if name not in added]:
        log.warning(f"data.sites names {listed(unused)}. This run is on {listed(names)} instead.")
    sites = {name: {"path": HIDDEN, "role": "client"} for name in names}
    for name in sites.keys() & data.sites.keys():
        sites[name]["role"] = data.sites[name].role
        if local := sorted(data.sites[name].model_fields_set - {*_ORIGINS, "role", "sheet"}):
            log.warning(f"{name} takes {listed(local)} from its own site.yaml, not from these.")
    if data.hold_out:
        sites[data.hold_out]["role"] = "test"
    changes = {"data.sites": sites, "data.hold_out": None, "data.partition.kind": "site"}
    return with_whole_id(load_params(params, changes))


def with_secure_sums(params: Params) -> Params:
    """Turn secure aggregation on for sites that require it, unless the study says otherwise."""
    if "secure_aggregation" in params.privacy.model_fields_set:
        return params
    try:
        return load_params(params, {"privacy.secure_aggregation": True})
    except ParamsError as error:
        raise ParamsError(f"A site's policy requires secure aggregation, and {error}") from None


def with_stand_ins(
    source: ParamsSource, overrides: Mapping[str, Any], names: Sequence[str]
) -> Params:
    """Valid params, though real sites have no paths here. It imports nothing that they name."""
    stand_ins = {"data": {"sites": dict.fromkeys(names, Path(HIDDEN))}}
    tree = merged(stand_ins, source, overrides)
    named = tree["data"].get("sites") if isinstance(tree["data"], dict) else None
    for name, entry in named.items() if isinstance(named, dict) else ():
        if isinstance(entry, dict) and not entry.keys() & _ORIGINS:
            tree = overlay(
                tree, {"data": {"sites": {**tree["data"]["sites"], name: entry | _NOWHERE}}}
            )
    return without_studies(load_params(tree))


def agreed_classes(sites: Mapping[str, SiteFacts], params: Params) -> tuple[str, ...]:
    remedy = "Merge, rename or drop classes with data.relabel"
    for name, facts in sites.items():
        if facts.unnamed_classes:
            raise FederationError(
                f"Site '{name}' has {facts.unnamed_classes} class(es) that it does not name: one "
                f"is rare, they are many, or data.classes lacks them. {remedy}, or list all in "
                "data.classes. fedlens site check shows them there."
            )
    if classes := params.data.classes:
        if absent := set(classes).difference(*(facts.classes for facts in sites.values())):
            raise FederationError(
                f"No site has enough images of {listed(sorted(absent))}. Correct data.classes."
            )
        apart = sites_apart({name: facts.classes for name, facts in sites.items()})
        if apart and params.data.target.is_exclusive:
            log.warning(apart)
        return classes
    usual = Counter(tuple(facts.classes) for facts in sites.values()).most_common(1)[0][0]
    holder = next(name for name, facts in sites.items() if tuple(facts.classes) == usual)
    for name, facts in sites.items():
        if tuple(facts.classes) != usual:
            raise FederationError(
                f"Site '{name}' has the classes {listed(facts.classes)}, and '{holder}' has "
                f"{listed(usual)}. {remedy}. If a site just lacks one, list all in data.classes."
            )
    if params.segments:
        if not usual:
            raise FederationError("No site has enough masks that mark anything. Check the masks.")
        return labels_in(usual)
    if len(usual) < 2 and params.data.target.kind != "number":
        raise FederationError(f"The sites have one class, {listed(usual)}. Check their labels.")
    return in_order(usual, params.data) if params.data.target.kind == "ordinal" else usual


def require_workable(roster: Roster, params: Params, positive: str | None) -> None:
    if not (trainers := roster.holding("train")):
        raise FederationError("No site has training images. Give at least one the role client.")
    require_company(params, len(trainers))
    require_scorable(roster if roster.shared else roster.scored_at(trainers), params, positive)


def require_scorable(roster: Roster, params: Params, positive: str | None) -> None:
    settings = params.evaluate
    by_patient = settings.unit == "patient"
    if by_patient and (lacking := [n for n, facts in roster.sites.items() if not facts.has_ids]):
        raise FederationError(
            f"Metrics by patient need ids, and some images at {listed(lacking)} have none. Give "
            "ids there, or set evaluate.unit to image."
        )
    target = params.data.target
    settings.calibration.require_positive(positive or target.cuts or target.kind == "multilabel")
    needing = {
        "pooling=max": by_patient and settings.pooling == "max",
        "prevalence": settings.prevalence,
    }
    if positive is None and (keys := [key for key, is_set in needing.items() if is_set]):
        raise ParamsError(f"evaluate.{keys[0]} needs a positive class. Train with data.positive.")
    if settings.calibration.data == "calibration" and not roster.holding("calibration"):
        raise ParamsError("No site has the role calibration. Set evaluate.calibration.data=val.")
    if not any(map(roster.holding, ("val", "test", "external"))):
        raise FederationError(
            "No site that can score the model has a held-out class that reaches its minimum count. "
            "Raise data.split.val and data.split.test, or bring back the sites that have one."
        )


def roster_notes(roster: Roster, fine: bool) -> Iterator[str]:
    for name, facts in roster.sites.items():
        if facts.withheld:
            yield (
                f"At {name}, a class has fewer than {facts.min_count} groups in "
                f"{' and '.join(facts.withheld)}, and is left out of those figures."
                + (
                    " It has no part in what the site sends of its training."
                    if "train" in facts.withheld
                    else ""
                )
            )
    few = [
        name
        for name, facts in roster.sites.items()
        if any(n < 6 * facts.min_count for split, n in facts.groups.items() if split != "train")
    ]
    if few and not fine:
        yield (
            f"There are few held-out groups at {listed(few)}, so the histograms are coarse, and "
            "the pooled AUC, ROC curve and thresholds rough. Each site's own figures are exact."
        )
