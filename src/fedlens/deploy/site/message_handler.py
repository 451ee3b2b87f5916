"""Where each of the coordinator's messages is checked, answered and recorded."""

import json
import re
import traceback
from functools import partial

from flwr.app import Error, Message, RecordDict

from fedlens.data.cohort import Cohort, prepare_alone
from fedlens.deploy.site.folder import SiteFolder, SiteSettings
from fedlens.deploy.site.own_models import OwnModels
from fedlens.deploy.site.plan import (
    AFTER_TRAINING_STATISTICS,
    planned_statistics,
    require_enough_patients,
)
from fedlens.deploy.site.policy import local_params
from fedlens.deploy.site.releases import DisclosureLog
from fedlens.deploy.site.reporting import OF_SCORES
from fedlens.deploy.site.sent import record
from fedlens.deploy.site.site_run import SiteRun
from fedlens.deploy.site.survey import Survey, admit
from fedlens.deploy.wire import unwrapped, wrapped
from fedlens.errors import DataError, FederationError, FedlensError, ModelError
from fedlens.experiments.evidence import SiteFacts
from fedlens.federation.channel import Describe, pack, unpack
from fedlens.federation.local import answer
from fedlens.federation.secure.site import Contributor, with_masking
from fedlens.federation.statistic import (
    IN_SECURE_SUM,
    STATISTICS,
    Handlers,
    Reads,
    Reply,
    Report,
    Statistic,
    contributes,
    name_in,
)
from fedlens.methods.gradient.updates import Update
from fedlens.models.checkpoint import Arrays
from fedlens.params import Params
from fedlens.progress import log

_REFUSED = 2
"""Flower's code for a ClientApp that has raised."""
_CAUSES: dict[type, str] = {
    DataError: "Its data cannot be used",
    ModelError: "It cannot build the model",
}


class MessageHandler:
    def __init__(self, home: SiteFolder) -> None:
        self._home = home
        self._surveyed: tuple[object, Cohort] | None = None
        self._current: tuple[object, Handlers] | None = None
        self._trained: tuple[object, RecordDict] | None = None

    def answer(self, message: Message) -> Message:
        """Answer and record a message. Only an error's kind leaves, as its text may hold an id."""
        try:
            reply = self._reply(message)
        except FederationError as error:
            log.warning(f"Refused: {error}")
            reply = Message(Error(_REFUSED, str(error)), reply_to=message)
        except Exception as error:
            log.warning(str(error) if isinstance(error, FedlensError) else traceback.format_exc())
            cause = _CAUSES.get(type(error), f"It met a {type(error).__name__}")
            reason = f"{cause}. The details stay there: ask its operator for the site's output."
            reply = Message(Error(_REFUSED, reason), reply_to=message)
        record(self._home, message, reply)
        if reply.has_content():
            reply.content = wrapped(reply.content)
        return reply

    def _reply(self, message: Message) -> Message:
        request = (message.content.object_id, self._home.settings)
        message.content = unwrapped(message.content)
        if (name := name_in(message.metadata.message_type)) != Update.name:
            return Message(self._do(name, message.content), reply_to=message)
        # After a cut link the same round is asked for again, and may have taken an hour.
        if not (self._trained and self._trained[0] == request):
            self._trained = (request, self._do(name, message.content))
            log.info(f"Trained round {message.content['scalars']['round']!s}")
        return Message(self._trained[1], reply_to=message)

    def _do(self, name: str, content: RecordDict) -> RecordDict:
        reply = self._computed(name, *unpack(content))
        return pack(reply.arrays, reply.report)

    def _computed(self, name: str, arrays: Arrays, config: Report) -> Reply:
        config.pop(IN_SECURE_SUM, None)  # Only this site's own masking may say so.
        settings = self._home.settings
        if name == Survey.name:
            return self._survey(local_params(config, settings, surveyed=True))
        key = (settings, [config[part] for part in ("version", "params", "run", "classes")])
        if not (self._current and self._current[0] == key):
            self._current = None  # One model at a time in memory.
            self._current = (key, self._open(config, settings))
        return answer(self._current[1], name, arrays, config)

    def _survey(self, params: Params) -> Reply:
        self._surveyed = None
        facts = self._admitted(params)[1]
        return Reply(report={"facts": facts.model_dump_json()})

    def _admitted(self, params: Params) -> tuple[Cohort, SiteFacts]:
        settings = self._home.settings
        admitted = admit(self._home, settings, params, lambda: self._cohort(params, settings.name))
        DisclosureLog(self._home.path, settings).fix_settings(params)
        return admitted

    def _cohort(self, params: Params, name: str) -> Cohort:
        if not (self._surveyed and self._surveyed[0] == params.data):
            self._surveyed = (params.data, prepare_alone(params, name))
        return self._surveyed[1]

    def _open(self, config: Report, settings: SiteSettings) -> Handlers:
        if not re.fullmatch(r"[0-9a-f]{32}", run_id := str(config["run"])):
            raise FederationError("The run's id is not one of MLflow's. Use MLflow's own store.")
        params, (classes, positive) = (
            local_params(config, settings),
            json.loads(str(config["classes"])),
        )
        run = SiteRun(self._home, settings, run_id, params, tuple(classes), positive)
        run.begin(lambda: self._admitted(params)[0])
        log.info(f"Run {run_id}: {params.train.label} on {params.model.label}")
        return handlers_of(run)


def handlers_of(run: SiteRun) -> Handlers:
    """Return the run's statistics by name, each behind the site's checks."""
    models, trains = OwnModels(run), bool((run.rows["split"] == "train").any())
    planned = planned_statistics(run.params, run.settings.policy, trains)
    noted: set[tuple[Reads, bool]] = set()

    def checked(statistic: type[Statistic], arrays: Arrays, config: Report) -> Reply:
        # A run begins with `describe`, so it is refused before anything has left.
        asked = planned if statistic is Describe else [statistic]
        require_enough_patients(asked, run.site.released, run.params, run.engine, run.settings)
        if (kind := (statistic.reads, statistic.reads_masks)) not in noted:
            _note_images(run, *kind)
            noted.add(kind)
        site = models if statistic in AFTER_TRAINING_STATISTICS else run.site
        return statistic.handle(site, arrays, config)

    def parts(name: str, config: Report) -> list[bool]:
        return contributes(models if STATISTICS.get(name) in OF_SCORES else run.site, name, config)

    required = run.settings.policy.require_secure_aggregation
    contributor = Contributor(run.folder, parts, real=True, requires_secagg=required)
    gated = {one.name: partial(checked, one) for one in planned}
    return with_masking(run.settings.name, gated, run.params, contributor)


def _note_images(run: SiteRun, reads: Reads, with_masks: bool) -> None:
    """Record the images, before the first reply that depends on them."""
    rows, releases = run.site.released, DisclosureLog(run.home.path, run.settings)
    if reads is Reads.TRAINING and run.params.privacy.dp:
        run.ledger.note_trained(run.rows)
    elif with_masks:
        releases.note(run.inventory, run.site.with_masks.assign(label=""), of_masks=True)
    elif reads in (Reads.TRAINING, Reads.HELD_OUT):
        releases.note(run.inventory, rows[(rows["split"] == "train") == (reads is Reads.TRAINING)])
