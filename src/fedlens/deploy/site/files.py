"""A site's side of a study by files: check a request, ask a person, and write one reply."""

from collections.abc import Callable
from pathlib import Path

from fedlens.deploy import keys
from fedlens.deploy.envelope import SUFFIX, Envelope, envelopes, put
from fedlens.deploy.processes import alone_with
from fedlens.deploy.site.folder import BUSY, LOCK, SiteFolder
from fedlens.errors import FederationError, listed
from fedlens.federation.secure.keys import PublicKey
from fedlens.storage.files import make_durable, writing

Ask = Callable[[str], bool]
"""It shows a person some text, and returns whether they agree."""


def answer_request(home: SiteFolder, exchange: Path, ask: Ask) -> str:
    """Answer the newest request to this site in a folder, and say what was done."""
    if not exchange.is_dir():
        raise FederationError(f"{exchange} is no folder. Name the one that holds the request.")
    with alone_with(home.path / LOCK, BUSY):
        # All are checked before any is answered.
        requests = list(envelopes(exchange, "request", home.settings.name))
        for request in requests:
            request.open(_coordinator_key(home, request), home.key)
        request = _next_request(home, exchange, requests)
        if (kept := _kept_reply(home, request)).exists():
            note = (
                "This request was answered before. The reply is the same, and costs nothing more."
            )
        elif _answer(home, request, ask):
            note = "The reply is signed, and encrypted for the coordinator."
        else:
            return "Nothing was written, and nothing was spent."
        reply = put(exchange, Envelope.at(kept).label.file_name, kept.read_bytes())
    return f"{note}\nSend {reply} ({reply.stat().st_size / 1000:,.0f} kB) to the coordinator."


def _next_request(home: SiteFolder, exchange: Path, requests: list[Envelope]) -> Envelope:
    """Return the request that is due or, if all are answered, the one that was answered last."""
    if not requests:
        raise FederationError(
            f"{exchange} holds no request to '{home.settings.name}'. Copy the coordinator's "
            f"request-...{SUFFIX} file into it."
        )
    if not (new := [one for one in requests if not _kept_reply(home, one).exists()]):
        return max(requests, key=lambda one: _kept_reply(home, one).stat().st_mtime_ns)
    newest = max(new, key=lambda one: one.label.number)
    if len({one.label.study for one in new}) > 1:
        raise FederationError(
            f"{listed([one.path.name for one in new])} are requests of different studies. Nothing "
            "was changed. Ask the coordinator which holds, and remove the others."
        )
    label, study = newest.label, home.study(newest.label.study)
    answered = {
        one.request: one.number for one in (Envelope.at(p).label for p in study.glob(f"*{SUFFIX}"))
    }
    if label.number <= max(answered.values(), default=0):
        # The coordinator has withdrawn it, and a later one is answered.
        if later := [one for one in requests if one.label.request in answered]:
            return _next_request(home, exchange, later)
        newest.reject(f"is request {label.number}, and a later one is answered", "Remove it")
    if label.previous and label.previous not in answered:
        newest.reject(
            f"is request {label.number} of a study whose earlier one this site has not answered",
            "Answer that one first, from the same site folder",
        )
    return newest


def _answer(home: SiteFolder, request: Envelope, ask: Ask) -> bool:
    """Compute, record and keep the reply, if the policy allows it and a person agrees."""
    from fedlens.deploy.site.message_handler import MessageHandler  # It is slow to import.
    from fedlens.deploy.site.sent import record
    from fedlens.deploy.wire import from_bytes, to_bytes
    from fedlens.federation.statistic import name_in

    label, coordinator = request.label, _coordinator_key(home, request)
    header, *parts = from_bytes(request.open(coordinator, home.key))
    tasks, handler = [part.with_header(header.scalars) for part in parts], MessageHandler(home)
    title = (
        f"Request {label.number} of study {label.study[:8]}.\nIt is from the coordinator with the "
        f"fingerprint {keys.fingerprint(home.invitation.certificate)}."
    )
    try:
        if not ask(f"{title}\n{handler.terms(tasks[0], [name_in(task.kind) for task in tasks])}"):
            return False
        replies = [handler.reply_to(task) for task in tasks]
    except FederationError as error:
        raise FederationError(
            f"This site refuses, and has written no reply. Tell the coordinator: {error}"
        ) from error
    sealed = label.reply.seal(to_bytes(replies), home.key, coordinator)
    record(home, tasks, replies, label.reply.file_name)
    kept = _kept_reply(home, request)
    with writing(kept.parent):
        make_durable(put(kept.parent, kept.name, sealed))
    return True


def _kept_reply(home: SiteFolder, request: Envelope) -> Path:
    return home.study(request.label.study) / f"{request.label.request}{SUFFIX}"


def _coordinator_key(home: SiteFolder, request: Envelope) -> PublicKey:
    key = keys.certified_key(request.label.certificate or "", home.invitation.certificate)
    if key is None:
        request.reject("is damaged, or is not from the coordinator of this site's invitation")
    return key
