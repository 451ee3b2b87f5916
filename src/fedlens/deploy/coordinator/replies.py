"""The folder of a study by files: whose it is, and the replies that have arrived in it."""

from collections.abc import Collection
from pathlib import Path

from fedlens.deploy.coordinator.folder import CoordinatorFolder
from fedlens.deploy.coordinator.study import Study
from fedlens.deploy.envelope import Envelope, envelopes, put
from fedlens.errors import FederationError, listed, suggest
from fedlens.federation.secure.keys import public_key
from fedlens.progress import log
from fedlens.storage.files import writing


def study_in(home: CoordinatorFolder, exchange: Path, key: str) -> Study:
    """Return the study that a command means, with the replies in its folder read.

    Nothing is changed unless all of them are sound.
    """
    if exchange.exists() and not exchange.is_dir():
        raise FederationError(f"{exchange} is a file. Name a folder for the study's files.")
    here = [one for one in Study.all(home) if _has_files_in(one, exchange)]
    finished = [one for one in here if one.key == key and one.run]
    study = Study.unfinished_or_new(home, key)
    if finished and not study.requests:
        return finished[-1]
    others = [one for one in here if one.id != study.id]
    for other in (one for one in others if one.due and one.turn > 1):
        raise FederationError(
            f"{exchange} belongs to the unfinished study {other.id[:8]}, which has other params "
            "or sites. Repeat that study's command, or name another folder for a new study."
        )
    known = {one.id: one for one in others}
    arrived = [
        (one, content)
        for one in envelopes(exchange, "reply")
        if (content := _checked(home, one, study, known.get(one.label.study)))
    ]
    for other in (one for one in others if one.due):  # It has not got past its survey.
        _withdraw(other, exchange)
    for envelope, _ in arrived:
        study.read[envelope.path.name] = envelope.label.request
    study.exchange = exchange.resolve()
    study.save()
    for envelope, content in arrived:
        kept = study.reply_file(envelope.label.request)
        put(kept.parent, kept.name, content)
        log.info(f"Read {envelope.path.name}")
    return study


def leave_out(study: Study, names: Collection[str]) -> None:
    """Give up on silent sites. It is saved only if the study can go on without them."""
    awaited = [request.site for request in study.awaited]
    for name in (name for name in names if name not in study.left_out):
        if name not in awaited:
            remedy = suggest(name, awaited) if awaited else "Leave --without out."
            raise FederationError(f"No reply of '{name}' is awaited. {remedy}")
        study.left_out[name] = study.turn
        study.withdrawn = list(dict.fromkeys(study.withdrawn + study.due))


def _has_files_in(study: Study, exchange: Path) -> bool:
    names = (label.file_name for one in study.requests.values() for label in (one, one.reply))
    return any((exchange / name).exists() for name in names)


def _checked(
    home: CoordinatorFolder, reply: Envelope, study: Study, earlier: Study | None
) -> bytes | None:
    """Return a reply's content if it is new, or None if it is known and may stay."""
    label, name = reply.label, reply.path.name
    if earlier and (name == label.file_name or earlier.read.get(name) == label.request):
        return None
    if label.site not in home.sites:
        reply.reject(f"is from '{label.site}', which is no site here", "Remove it")
    content = reply.open(public_key(home.sites[label.site]), home.key)
    if label.study != study.id:
        reply.reject(
            f"is of the study {label.study[:8]}, and this command means {study.id[:8]}",
            "Remove it, or use the params and sites of that study",
        )
    if label.request not in study.requests:
        reply.reject("answers a request that this study has not made")
    if not study.reply_file(label.request).exists():
        if label.request in study.withdrawn:
            log.warning(f"{name} answers a request that was withdrawn, and is not read.")
            return None
        return content
    if name != label.file_name and study.read.get(name) != label.request:
        awaited = [f"reply {one.number} of {one.site}" for one in study.awaited]
        reply.reject(
            f"repeats reply {label.number} of {label.site}, which was read before",
            "Remove it" + f". The study awaits {listed(awaited)}" * bool(awaited),
        )
    return None


def _withdraw(study: Study, exchange: Path) -> None:
    with writing(exchange):
        for request in study.requests.values():
            (exchange / request.file_name).unlink(missing_ok=True)
    study.key, study.due = "", []
    study.save()
    log.info(f"The study {study.id[:8]} had other params or sites, and is withdrawn.")
