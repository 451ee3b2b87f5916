"""All that a real site answers within a run: a simulated site's tasks, and its own."""

import json
from functools import partial

from fedlens.deploy.site.own_models import OwnModels
from fedlens.deploy.site.reporting import Reporting
from fedlens.deploy.site.site_run import SiteRun
from fedlens.errors import FederationError, ParamsError
from fedlens.federation.private_site import PrivateSite
from fedlens.federation.tasks import TASKS, Cost
from fedlens.models.checkpoint import Arrays
from fedlens.privacy.accounting import epsilon_of
from fedlens.strategies.protocol import Handler, Handlers, Reply, Report


def handlers_of(run: SiteRun) -> Handlers:
    models = OwnModels(run)
    reporting = Reporting(run, models)
    handlers = run.site.handlers(
        {
            "keep_model": models.keep_model,
            "train_alone": models.train_alone,
            "warm_up": models.warm_up,
            "try_statistics": models.try_statistics,
            "keep_calibration": models.keep_calibration,
            "count_scores": reporting.count_scores,
            "resample_scores": reporting.resample_scores,
            "try_temperatures": reporting.try_temperatures,
            "own_metrics": reporting.own_metrics,
            "own_lesion_metrics": reporting.own_lesion_metrics,
        }
    )
    if not isinstance(run.site, PrivateSite):
        return handlers
    charged = {
        task: partial(_noting_trained, run, handler)
        for task, handler in handlers.items()
        if TASKS[task].cost is Cost.CHARGED
    }
    return {**handlers, **charged, "account": partial(_account, run, run.site)}


def _noting_trained(run: SiteRun, handler: Handler, arrays: Arrays, config: Report) -> Reply:
    if not run.ledger.entries:
        run.ledger.note_trained(run.rows)
    return handler(arrays, config)


def _account(run: SiteRun, site: PrivateSite, arrays: Arrays, config: Report) -> Reply:
    dp = run.params.privacy.dp
    assert dp
    try:
        whole_run = site.spending.whole_run
    except ParamsError as error:
        raise FederationError(str(error)) from None
    run.ledger.require_room(dp, site.spending)
    planned, entries = epsilon_of(whole_run, dp.delta), json.dumps(run.ledger.entries)
    return Reply(report=site.account() | {"planned": planned, "entries": entries})
