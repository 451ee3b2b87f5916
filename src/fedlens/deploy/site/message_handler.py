"""Where each of the coordinator's messages is checked, answered and recorded."""

import json
import re
import traceback
from functools import partial

from flwr.app import Context, Error, Message, RecordDict

from fedlens.data.cohort import Cohort, prepare_alone
from fedlens.deploy.site.folder import SiteFolder
from fedlens.deploy.site.handlers import handlers_of
from fedlens.deploy.site.releases import Releases
from fedlens.deploy.site.sent import record
from fedlens.deploy.site.settings import SiteSettings
from fedlens.deploy.site.site_run import SiteRun
from fedlens.deploy.site.survey import admit
from fedlens.deploy.site.terms import local_params
from fedlens.deploy.wire import unwrapped, wrapped
from fedlens.errors import DataError, FederationError, FedlensError, ModelError
from fedlens.experiments.evidence import SiteFacts
from fedlens.federation.client import answer, build_client_app
from fedlens.federation.records import IN_SECURE_SUM
from fedlens.federation.tasks import TASKS, require_known_message
from fedlens.models.checkpoint import Arrays
from fedlens.params import Params
from fedlens.progress import log
from fedlens.strategies.protocol import Handlers, Reply, Report

_REFUSED = 2
"""Flower's code for a ClientApp that has raised."""
_CAUSES: dict[type, str] = {
    DataError: "Its data cannot be used",
    ModelError: "It cannot build the model",
}


class MessageHandler:
    def __init__(self, home: SiteFolder) -> None:
        handlers = {task: partial(self._do, task) for task in TASKS}
        self._home, self._app = home, build_client_app(lambda _: handlers)
        self._surveyed: tuple[object, Cohort] | None = None
        self._current: tuple[object, Handlers] | None = None
        self._trained: tuple[object, RecordDict] | None = None

    def answer(self, message: Message) -> Message:
        """A local error's text can hold a path or an id, so only its kind leaves."""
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
        require_known_message(message.metadata.message_type)
        context = Context(message.metadata.run_id, 0, {}, RecordDict(), {})
        request = (message.content.object_id, self._home.settings)
        message.content = unwrapped(message.content)
        if message.metadata.message_type != "train":
            return self._app(message, context)
        # After a cut link the same round is asked for again, and may have taken an hour.
        if not (self._trained and self._trained[0] == request):
            self._trained = (request, self._app(message, context).content)
            log.info(f"Trained round {message.content['scalars']['round']!s}")
        return Message(self._trained[1], reply_to=message)

    def _do(self, task: str, arrays: Arrays, config: Report) -> Reply:
        config.pop(IN_SECURE_SUM, None)  # Only this site's own masking may say so.
        settings = self._home.settings
        if task == "survey":
            return self._survey(local_params(config, settings, surveyed=True))
        key = (settings, [config[name] for name in ("version", "params", "run", "classes")])
        if not (self._current and self._current[0] == key):
            self._current = None  # One model at a time in memory.
            self._current = (key, self._open(config, settings))
        return answer(self._current[1], task, arrays, config)

    def _survey(self, params: Params) -> Reply:
        self._surveyed = None
        facts = self._admitted(params)[1]
        return Reply(report={"facts": facts.model_dump_json()})

    def _admitted(self, params: Params) -> tuple[Cohort, SiteFacts]:
        settings = self._home.settings
        found = admit(self._home, settings, params, lambda: self._cohort(params, settings.name))
        Releases(self._home.path, settings).fix_settings(params)
        return found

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
        log.info(f"Run {run_id}: {params.train.strategy} on {params.model.label}")
        return handlers_of(run)
