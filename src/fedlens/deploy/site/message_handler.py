"""Where each of the coordinator's messages is checked, answered and recorded."""

import json
import re
import traceback
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from flwr.app import Message

from fedlens.data.cohort import Cohort, prepare_alone
from fedlens.deploy.site.approval import approved_lines, ask_for_approval
from fedlens.deploy.site.folder import SiteFolder, SiteSettings
from fedlens.deploy.site.own_models import OwnModels
from fedlens.deploy.site.plan import (
    AFTER_TRAINING_STATISTICS,
    planned_statistics,
    require_enough_patients,
)
from fedlens.deploy.site.policy import local_params
from fedlens.deploy.site.releases import DisclosureLog
from fedlens.deploy.site.sent import record
from fedlens.deploy.site.site_run import SiteRun
from fedlens.deploy.site.survey import Survey, admit, as_surveyed, note_surveyed
from fedlens.deploy.site.terms import Terms, foreseen, terms_of
from fedlens.deploy.wire import AWAITS_APPROVAL, ERROR, Part, unwrapped, wrapped
from fedlens.errors import DataError, FederationError, FedlensError, ModelError
from fedlens.experiments.evidence import SiteFacts
from fedlens.federation.local import answer
from fedlens.federation.secure.site import MaskingSite
from fedlens.federation.statistic import (
    IN_HEADERS,
    Handlers,
    Reads,
    Reply,
    Report,
    Statistic,
    digest_of,
    name_in,
)
from fedlens.methods.gradient.updates import Update
from fedlens.models.checkpoint import Arrays
from fedlens.params import Params
from fedlens.progress import log
from fedlens.storage.files import signature

_OF_A_STUDY = ("version", "params", "study", "peers")
_OF_A_RUN = (*_OF_A_STUDY, "run", "classes", "frozen")
_CAUSES: dict[type, str] = {
    DataError: "Its data cannot be used",
    ModelError: "It cannot build the model",
}


class MessageHandler:
    def __init__(self, home: SiteFolder) -> None:
        self._home = home
        self._surveyed: tuple[object, Cohort] | None = None
        self._current: tuple[object, Handlers] | None = None
        self._asked: tuple[object, Terms] | None = None

    def answer(self, message: Message) -> Message:
        """Answer and record a message that has come online. Its first error ends it."""
        requests, replies = unwrapped(message), list[Part]()
        if name_in(requests[0].kind) == Survey.name:
            self._surveyed = None  # Its data may have changed since the last study.
        try:
            if self._awaits_approval(requests[0]):
                return Part.error(AWAITS_APPROVAL).in_reply_to(message)
            replies.extend(map(self.reply_to, requests))
        except Exception as error:
            replies.append(Part.error(_reason(error)))
        record(self._home, requests, replies)
        if len(replies) == 1 and replies[0].kind == ERROR:
            return replies[0].in_reply_to(message)
        return Message(wrapped(replies, {}), reply_to=message)

    def reply_to(self, request: Part) -> Part:
        """Compute the reply to one task, if the site's policy allows it."""
        name, config, settings = name_in(request.kind), request.scalars, self._home.settings
        if name == Survey.name:
            facts = self._survey(local_params(config, settings, surveyed=True), config)
            return Part(request.kind, {}, {"facts": facts.model_dump_json()})
        key = (settings, [config[part] for part in _OF_A_RUN])
        if not (self._current and self._current[0] == key):
            self._current = None  # One model at a time in memory.
            self._current = (key, self._open(config, settings))
        reply = answer(self._current[1], name, request.arrays, config)
        return Part(request.kind, reply.arrays, reply.report)

    def terms(self, request: Part, tasks: Collection[str] | None = None) -> Terms:
        """Describe a request's study, or only these tasks of it. Nothing is changed or spent."""
        config, settings = request.scalars, self._home.settings
        if name_in(request.kind) != Survey.name:
            return terms_of(self._home, local_params(config, settings), config, tasks=tasks)
        facts = self._admitted(params := local_params(config, settings, surveyed=True))[1]
        given = list(Survey.received({}, config).given)
        return terms_of(self._home, foreseen(params, given, settings, facts), config, facts)

    def _awaits_approval(self, request: Part) -> bool:
        if not (settings := self._home.settings).policy.approval:
            return False
        config, is_survey = request.scalars, name_in(request.kind) == Survey.name
        study = self._home.study(str(config["study"]))
        # A study that goes on is surveyed again, when its budget may be spent.
        survey = signature([config[part] for part in _OF_A_STUDY])
        if is_survey and survey in approved_lines(study):
            return False
        if not (self._asked and self._asked[0] == (settings, is_survey, survey)):
            terms = replace(self.terms(request), survey_key=survey * is_survey)
            self._asked = ((settings, is_survey, survey), terms)
            if not terms.lines <= approved_lines(study):
                ask_for_approval(study, terms)
                log.warning("A study awaits approval. To read it, run fedlens site approve.")
        return not self._asked[1].lines <= approved_lines(study)

    def _survey(self, params: Params, config: Report) -> SiteFacts:
        settings, (cohort, facts) = self._home.settings, self._admitted(params)
        note_surveyed(self._home.study(str(config["study"])), cohort)
        if not settings.policy.approval:  # Where a person approves each, a study can be mended.
            DisclosureLog(self._home.path, settings).fix_settings(params)
        return facts

    def _admitted(self, params: Params) -> tuple[Cohort, SiteFacts]:
        settings = self._home.settings
        return admit(self._home, settings, params, lambda: self._cohort(params, settings.name))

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
        if run.engine.frozen_digest != config["frozen"]:
            raise FederationError(
                "It differs from the coordinator in its weights. Give both the same backbone."
            )
        study = self._home.study(str(config["study"]))
        run.begin(lambda: as_surveyed(study, self._admitted(params)[0]))
        DisclosureLog(self._home.path, settings).fix_settings(params)
        log.info(f"Run {run_id}: {params.train.label} on {params.model.label}")
        return handlers_of(run, json.loads(str(config["peers"])).values())


def _reason(error: Exception) -> str:
    """Return what the coordinator is told of an error, whose own text may hold an id."""
    if isinstance(error, FederationError):
        log.warning(f"Refused: {error}")
        return str(error)
    log.warning(str(error) if isinstance(error, FedlensError) else traceback.format_exc())
    cause = _CAUSES.get(type(error), f"It met a {type(error).__name__}")
    return f"{cause}. The details stay there: ask its operator for the site's output."


def handlers_of(run: SiteRun, peers: Collection[str]) -> Handlers:
    """Return the run's statistics by name, each behind the site's checks."""
    models, trains = OwnModels(run), bool((run.rows["split"] == "train").any())
    planned = planned_statistics(run.params, run.settings.policy, trains)
    require_enough_patients(planned, run.site.released, run.params, run.engine, run.settings)
    noted: set[tuple[Reads, bool]] = set()
    trained: dict[str, Reply] = {}

    def checked(statistic: type[Statistic], arrays: Arrays, config: Report) -> Reply:
        if (kind := (statistic.reads, statistic.reads_masks)) not in noted:
            _note_images(run, *kind)
            noted.add(kind)
        site = models if statistic in AFTER_TRAINING_STATISTICS else run.site
        if statistic is not Update:
            return statistic.handle(site, arrays, config)
        # After a cut link or a dropout the same round is asked for again, and may take an hour.
        own = {key: value for key, value in config.items() if key not in IN_HEADERS}
        if (request := digest_of(arrays, own)) not in trained:
            trained.clear()
            trained[request] = statistic.handle(site, arrays, config)
            log.info(f"Trained round {config['round']}")
        return trained[request]

    name, insists = run.settings.name, run.settings.policy.require_secure_aggregation
    masking = MaskingSite(name, run.home.key, run.params, run.folder, peers, insists)
    return masking.in_front_of({one.name: partial(checked, one) for one in planned})


def _note_images(run: SiteRun, reads: Reads, with_masks: bool) -> None:
    """Record the images, before the first reply that depends on them."""
    rows, releases = run.site.released, DisclosureLog(run.home.path, run.settings)
    if reads is Reads.TRAINING and run.params.privacy.dp:
        run.ledger.note_trained(run.rows)
    elif with_masks:
        releases.note(run.inventory, run.site.with_masks.assign(label=""), of_masks=True)
    elif reads in (Reads.TRAINING, Reads.HELD_OUT):
        releases.note(run.inventory, rows[(rows["split"] == "train") == (reads is Reads.TRAINING)])
