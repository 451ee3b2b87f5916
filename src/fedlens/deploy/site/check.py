"""What a site's staff see before they join: their data, its audit, and what a run would be told."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from fedlens.data.cohort import prepare_alone
from fedlens.deploy.coordinator.admission import deployed_params, with_secure_sums, with_stand_ins
from fedlens.deploy.site.folder import Policy, SiteFolder
from fedlens.deploy.site.ledger import SiteLedger
from fedlens.deploy.site.own_models import BatchNormMoments, TrainAlone
from fedlens.deploy.site.plan import planned_statistics, require_enough_patients
from fedlens.deploy.site.policy import local_params, require_listed
from fedlens.deploy.site.survey import admit, facts_of
from fedlens.deploy.wire import study_header
from fedlens.display.table import Table
from fedlens.errors import listed
from fedlens.experiments.auto import choose
from fedlens.federation.site import released_rows
from fedlens.federation.statistic import Cost, Reads, Statistic
from fedlens.methods.base import Validate
from fedlens.methods.gradient.updates import Update
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.loading import ParamsSource
from fedlens.privacy.accounting import epsilon_of
from fedlens.privacy.accounts import rounded_up
from fedlens.privacy.spending import plan_spending
from fedlens.progress import quiet
from fedlens.report import cohort as tables


def check(home: SiteFolder, study: ParamsSource, overrides: Mapping[str, Any]) -> Iterator[str]:
    """Yield what the site's staff should see.

    With a study's params, it also checks them against the policy, and builds their model.
    """
    settings, policy, has_study = home.settings, home.settings.policy, bool(study or overrides)
    with quiet(logging.ERROR):
        # Which sites there are is the coordinator's business.
        sites, alone = [settings.name, f"{settings.name}+"], {"deployment.min_sites": None}
        asked = with_stand_ins(study, {**overrides, **alone}, sites)
        require_listed(asked.own_classes, policy)
        held_out = asked.data.hold_out if asked.data.hold_out == settings.name else None
        sent = deployed_params(asked, {"data.hold_out": held_out}, sites, [])
    lenient = settings.model_copy(update={"policy": _lenient(policy)})
    settings = settings if has_study else lenient
    sent = with_secure_sums(sent) if settings.policy.require_secure_aggregation else sent
    params = local_params(study_header(sent), settings)
    cohort = prepare_alone(params, settings.name)
    yield f"{settings.name}: {cohort!r}"
    yield repr(tables.splits_table(cohort))
    yield repr(tables.audit_table(cohort))
    facts = facts_of(cohort, params, settings, home)
    if has_study:
        admit(home, settings, params, lambda: cohort)
    sizes = (f"{n:,} {s} images in {facts.groups[s]:,} groups" for s, n in facts.images.items())
    names = listed(facts.classes) or "(none)"
    yield f"A run would be told of the classes {names}, and of {', '.join(sizes)}."
    if summary := facts.summary:
        yield f"For auto, it would also be told: {summary}."
        if summary.images:  # As the coordinator would, beside another site like this one.
            params = local_params(study_header(choose(sent, [summary] * 2, True)[0]), settings)
    for name, column in facts.columns.items():
        said = (
            listed(column.categories)
            or f"a mean of {column.mean} and a deviation of {column.deviation}"
        )
        told = said if column.groups else "nothing, as too few have it"
        yield f"Of '{name}', it would be told: {told}."
    if facts.unnamed_classes:
        yield "It would not be told all names, and would stop, unless data.classes lists them all."
    if not facts.has_ids:
        yield f"Some images have no patient id, so {policy.min_count} groups can be one person."
    if facts.withheld:
        yield (
            f"A class has fewer than {policy.min_count} groups in {' and '.join(facts.withheld)}, "
            "so nothing that is sent depends on it there. More images of it would help."
        )
    ledger = SiteLedger(home.ledger, policy)
    if policy.epsilon_ceiling or ledger.all_entries:
        ceiling = f" of {policy.epsilon_ceiling:g}" if policy.epsilon_ceiling else ""
        yield f"Epsilon of all runs: {ledger.total():.3g}{ceiling}, at delta {policy.delta:g}."
    if has_study:
        cost = "It has no differential privacy, so no epsilon bounds what it sends."
        if (dp := params.privacy.dp) and "train" in facts.groups:
            spending = plan_spending(params, dp, facts.groups["train"], settings.name)
            ledger.require_room(dp, spending)
            epsilon = rounded_up(dp.budget or epsilon_of(spending.whole_run, dp.delta))
            cost = f"It would spend up to epsilon {epsilon} for each training {dp.unit}."
        engine, trains = Engine(params, max(len(cohort.classes), 2)), "train" in facts.groups
        rows = released_rows(cohort.manifest, params, policy.min_count)
        planned = planned_statistics(params, policy, trains)
        require_enough_patients(planned, rows, params, engine, settings)
        yield repr(_what_would_leave(planned, params, policy, cost if trains else None))
        yield f"The policy allows these params, and {params.model.label} loads ({engine.compute})."


def _lenient(policy: Policy) -> Policy:
    return Policy(min_count=policy.min_count, require_secure_aggregation=False)


def _what_would_leave(
    planned: Sequence[type[Statistic]], params: Params, policy: Policy, cost: str | None
) -> Table:
    declined: dict[type[Statistic], bool] = {
        TrainAlone: not policy.trains_alone,
        BatchNormMoments: not policy.warm_up,
    }
    sent = [one for one in planned if not (declined.get(one) or one.reveals.startswith("Nothing."))]
    secure, lines = params.sums_securely, []
    for reads in (Reads.TRAINING, Reads.HELD_OUT):
        for one in (one for one in sent if one.reads is reads):
            words = ["In each round" if one in (Update, Validate) else "Once or a few times"]
            words.append(f"of the {reads.lower()}")
            if params.privacy.dp and one.cost in (Cost.CHARGED, Cost.HELD_OUT):
                words.append("with noise")
            if secure and one.summed:
                words.append("in a secure sum")
            lines.append(f"- {', '.join(words)} ({one.name}): {one.reveals.replace('`', '')}.")
    if cost:
        lines.append(cost)
    lines.append(
        "The coordinator sees only the total of a secure sum. With two sites, each can work out "
        "the other's part."
        if secure
        else "There is no secure aggregation, so the coordinator sees this site's own replies."
    )
    lines.append("No image, file name or patient id is sent.")
    return Table("This study would also send:", pd.DataFrame(), tuple(lines))
