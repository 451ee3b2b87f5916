"""The files that a study is carried in: a label of one line, encrypted content, and a signature.

The content is encrypted for its recipient with HPKE (RFC 9180), and the sender signs all of the
file with ECDSA. Nothing but the first line is read before that signature is checked.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes, hpke
from cryptography.hazmat.primitives.asymmetric import ec, utils
from pydantic import BaseModel, Field, ValidationError

from fedlens import __version__
from fedlens.errors import FederationError
from fedlens.federation.secure.keys import PrivateKey, PublicKey
from fedlens.storage.files import signature, staged, writing

SUFFIX = ".fedlens"
MOST_BYTES = 2**30
_FORMAT, _START, _LONGEST_LINE = 1, b'{"fedlens_file":', 16_384
_SUITE = hpke.Suite(hpke.KEM.P384, hpke.KDF.HKDF_SHA384, hpke.AEAD.AES_256_GCM)
_SCHEME, _HALF_SIGNATURE = ec.ECDSA(hashes.SHA384()), 48
_USUAL_NAME = re.compile(rf"(request|reply)-\d+-(?:to|from)-(.*)-[0-9a-f]{{6}}\{SUFFIX}")
_HEX = r"^[0-9a-f]{32}$"


class Label(BaseModel, frozen=True):
    """The first line of a file, which anyone can read."""

    fedlens_file: int = _FORMAT
    version: str = __version__
    kind: Literal["request", "reply"]
    site: str = Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]+$")
    study: str = Field(pattern=_HEX)
    number: int = Field(ge=1)
    """It counts the requests that the study has made of this site."""
    request: str = Field(pattern=_HEX)
    """The digest of the request's content."""
    previous: str | None = Field(None, pattern=_HEX)
    """That of the request that the site must have answered before."""
    certificate: str | None = None
    """In a request: the coordinator's, which the site checks against its invitation."""

    @property
    def file_name(self) -> str:
        way, tag = "to" if self.kind == "request" else "from", signature(self.study, self.site)[:6]
        return f"{self.kind}-{self.number}-{way}-{_in_a_name(self.site)}-{tag}{SUFFIX}"

    @property
    def reply(self) -> "Label":
        """The label of the reply to this request."""
        return self.model_copy(update={"kind": "reply", "previous": None, "certificate": None})

    def seal(self, content: bytes, sender: PrivateKey, recipient: PublicKey) -> bytes:
        if len(content) > MOST_BYTES - _LONGEST_LINE:
            raise FederationError(
                f"A file of a study holds at most {MOST_BYTES >> 20:,} MB, and this {self.kind} "
                "has more. Train fewer layers, or run the study online."
            )
        line = self.model_dump_json(exclude_none=True).encode() + b"\n"
        signed = line + _SUITE.encrypt(content, recipient, info=line)
        halves = utils.decode_dss_signature(sender.sign(signed, _SCHEME))
        return signed + b"".join(half.to_bytes(_HALF_SIGNATURE) for half in halves)


@dataclass(frozen=True)
class Envelope:
    path: Path
    label: Label

    @classmethod
    def at(cls, path: Path) -> "Envelope":
        try:
            if path.stat().st_size > MOST_BYTES:
                _reject(path, f"is larger than the {MOST_BYTES >> 20:,} MB that such a file can be")
            with path.open("rb") as file:
                return cls(path, Label.model_validate_json(file.readline(_LONGEST_LINE)))
        except ValidationError:
            _reject(path, "is damaged, or is no file of a study that this fedlens reads")
        except OSError as error:
            _reject(path, f"cannot be read: {error.strerror}")

    def open(self, sender: PublicKey, recipient: PrivateKey) -> bytes:
        """Return the content, if the file is as this sender made it for this recipient."""
        data, size = self.path.read_bytes(), 2 * _HALF_SIGNATURE
        signed, halves = data[:-size], (data[-size:-_HALF_SIGNATURE], data[-_HALF_SIGNATURE:])
        try:
            sender.verify(utils.encode_dss_signature(*map(int.from_bytes, halves)), signed, _SCHEME)
        except InvalidSignature:
            self.reject("is damaged or altered, or has another sender: its signature is wrong")
        if (self.label.fedlens_file, version := self.label.version) != (_FORMAT, __version__):
            self.reject(
                f"was made by fedlens {version!a}, and this is {__version__}",
                "Install one version everywhere, and have the file made again",
            )
        line, _, encrypted = signed.partition(b"\n")
        try:
            return _SUITE.decrypt(encrypted, recipient, info=line + b"\n")
        except (InvalidTag, ValueError):
            self.reject("was encrypted for another key", "Compare the keys' fingerprints")

    def reject(self, cause: str, remedy: str | None = None) -> NoReturn:
        _reject(self.path, cause, remedy)


def envelopes(folder: Path, kind: str, site: str | None = None) -> Iterator[Envelope]:
    """Yield the requests or replies in a folder, under whatever name they have arrived."""
    for path in sorted(folder.glob("[!.]*")):
        # A file that is meant for someone else is theirs to check.
        usual = _USUAL_NAME.fullmatch(path.name)
        if usual and (usual[1] != kind or (site and usual[2] != _in_a_name(site))):
            continue
        if path.is_file() and (path.suffix.lower() == SUFFIX or _begins_as_ours(path)):
            label = (envelope := Envelope.at(path)).label
            if label.kind == kind and site in (None, label.site):
                yield envelope
            elif usual:
                envelope.reject(f"holds a {label.kind} of '{label.site}', unlike its name")


def put(folder: Path, name: str, data: bytes) -> Path:
    """Write a file whole, unless it is there already."""
    with writing(folder):
        if not ((path := folder / name).is_file() and path.read_bytes() == data):
            with staged(path) as scratch:
                scratch.write_bytes(data)
    return path


def _begins_as_ours(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_START)) == _START
    except OSError:
        return False


def _in_a_name(site: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", site)[:40]


def _reject(path: Path, cause: str, remedy: str | None = None) -> NoReturn:
    remedy = remedy or "Remove it, and have it sent again"
    raise FederationError(f"{path} {cause}. Nothing was changed. {remedy}.")
