"""All that a real site answers within a run: those tasks that the run's params call for."""

import json
from functools import partial

from fedlens.deploy.site.abstention import abstention_handlers
from fedlens.deploy.site.own_models import OwnModels
from fedlens.deploy.site.plan import certain_tasks, planned_tasks
from fedlens.deploy.site.releases import Releases
from fedlens.deploy.site.reply_sizes import require_enough_patients
from fedlens.deploy.site.reporting import Reporting
from fedlens.deploy.site.site_run import SiteRun
from fedlens.errors import FederationError, ParamsError
from fedlens.federation.private_site import PrivateSite
from fedlens.federation.secure.contributors import Contributor
from fedlens.federation.sites import with_masking
from fedlens.federation.tasks import TASKS, Reads
from fedlens.models.checkpoint import Arrays
from fedlens.privacy.accounting import epsilon_of
from fedlens.strategies.protocol import Handlers, Reply, Report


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
            "try_scaling": reporting.try_scaling,
            "noisy_scores": reporting.noisy_scores,
            "own_metrics": reporting.own_metrics,
            "own_lesion_metrics": reporting.own_lesion_metrics,
            **abstention_handlers(run),
        }
    )
    if isinstance(run.site, PrivateSite):
        handlers = {**handlers, "account": partial(_account, run, run.site)}
    trains = bool((run.rows["split"] == "train").any())
    planned = planned_tasks(run.params, trains)
    noted: set[tuple[Reads, bool]] = set()

    def answer(task: str, arrays: Arrays, config: Report) -> Reply:
        if task not in planned:
            raise FederationError(
                f"These params do not call for '{task}', so it does not answer that. Send the "
                "params of the method that is run."
            )
        # A run begins with `describe`, so it is refused before anything has left.
        asked = certain_tasks(run.params, trains) if task == "describe" else [task]
        require_enough_patients(asked, run.site.released, run.params, run.engine, run.settings)
        if (kind := (TASKS[task].reads, TASKS[task].reads_masks)) not in noted:
            _note_images(run, *kind)
            noted.add(kind)
        return handlers[task](arrays, config)

    insists = run.settings.policy.require_secure_aggregation
    own = Contributor(run.folder, reporting.parts, real=True, insists=insists)
    gated = {task: partial(answer, task) for task in handlers}
    return with_masking(run.settings.name, gated, run.params, own)


def _note_images(run: SiteRun, reads: Reads, with_masks: bool) -> None:
    """Before the first reply that depends on them."""
    rows, releases = run.site.released, Releases(run.home.path, run.settings)
    if reads is Reads.TRAINING and run.params.privacy.dp:
        run.ledger.note_trained(run.rows)
    elif with_masks:
        releases.note(run.inventory, run.site.with_masks.assign(label=""), of_masks=True)
    elif reads in (Reads.TRAINING, Reads.HELD_OUT):
        releases.note(run.inventory, rows[(rows["split"] == "train") == (reads is Reads.TRAINING)])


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
