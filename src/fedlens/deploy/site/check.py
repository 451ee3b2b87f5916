"""What a site's staff see before they join: their data, its audit, and what a run would be told."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from fedlens.data.cohort import prepare_alone
from fedlens.deploy.coordinator.admission import deployed_params
from fedlens.deploy.site.folder import SiteFolder
from fedlens.deploy.site.ledger import SiteLedger
from fedlens.deploy.site.settings import Policy
from fedlens.deploy.site.survey import facts_of
from fedlens.deploy.site.terms import local_params
from fedlens.deploy.wire import study_header
from fedlens.errors import listed
from fedlens.experiments.auto import choose
from fedlens.models.engine import Engine
from fedlens.params.loading import ParamsSource
from fedlens.privacy.spending import Units, plan_spending
from fedlens.progress import quiet
from fedlens.report import cohort as tables


def check(home: SiteFolder, study: ParamsSource, overrides: Mapping[str, Any]) -> Iterator[str]:
    """With a study's params, it also checks them against the policy, and builds their model."""
    settings, policy, has_study = home.settings, home.settings.policy, bool(study or overrides)
    with quiet(logging.ERROR):
        # Which sites there are is the coordinator's business.
        alone = {"data.hold_out": None, "deployment.min_sites": None}
        sent = deployed_params(
            study, {**overrides, **alone}, [settings.name, f"{settings.name}+"], []
        )
    lenient = settings.model_copy(update={"policy": Policy(min_count=policy.min_count)})
    params = local_params(study_header(sent), settings if has_study else lenient)
    cohort = prepare_alone(params, settings.name)
    yield f"{settings.name}: {cohort!r}"
    yield repr(tables.splits_table(cohort))
    yield repr(tables.audit_table(cohort))
    facts = facts_of(cohort, params, settings, "")
    sizes = (f"{n:,} {s} images in {facts.groups[s]:,} groups" for s, n in facts.images.items())
    names = listed(facts.classes) or "(none)"
    yield f"A run would be told of the classes {names}, and of {', '.join(sizes)}."
    if summary := facts.summary:
        yield f"For auto, it would also be told: {summary}."
        params = choose(params, [summary], are_sites=True)[0] if summary.images else params
    if facts.unnamed_classes:
        yield "It would not be told all names, and would stop, unless data.classes lists them all."
    if not facts.has_ids:
        yield f"Some images have no patient id, so {policy.min_count} groups can be one person."
    if facts.withheld:
        yield (
            f"A class has fewer than {policy.min_count} groups in {' and '.join(facts.withheld)}, "
            "so nothing is reported of it there. A larger share in data.split would help."
        )
    ledger = SiteLedger(home.ledger, policy)
    if policy.epsilon_ceiling or ledger.all_entries:
        ceiling = f" of {policy.epsilon_ceiling:g}" if policy.epsilon_ceiling else ""
        yield f"Epsilon of all runs: {ledger.total():.3g}{ceiling}, at delta {policy.delta:g}."
    if has_study:
        ledger.require_untrained(cohort.manifest)
        if (dp := params.privacy.dp) and len(rows := cohort.manifest.query("split == 'train'")):
            units = len(Units.of(rows, dp.unit))
            ledger.require_room(dp, plan_spending(params, dp, units, settings.name))
        engine = Engine(params, max(len(cohort.classes), 2))
        yield f"The policy allows these params, and {params.model.label} loads ({engine.compute})."
