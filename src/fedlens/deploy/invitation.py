"""What the coordinator gives each site: where to dial, and whom to believe. It is no secret."""

import re
import ssl
from pathlib import Path
from typing import NamedTuple

from fedlens.errors import FederationError, ParamsError, StorageError
from fedlens.storage.files import read_document, write_document

FORMAT_VERSION = 1
INVITATION = "invitation.json"
DEFAULT_PORT = 8443


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(r"(?:([A-Za-z0-9.-]+)|\[([0-9A-Fa-f:]+)\])(?::([0-9]{1,5}))?", text)
        if not (match and 0 < int(match[3] or DEFAULT_PORT) < 2**16):
            raise ParamsError(
                f"'{text}' is no address. Give a host name or IP address and a port, as in "
                f"study.example.org:{DEFAULT_PORT}."
            )
        return cls(match[1] or match[2], int(match[3] or DEFAULT_PORT))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Invitation(NamedTuple):
    address: Address | None
    """None where the coordinator works by files alone."""
    certificate: str

    @classmethod
    def read(cls, path: Path) -> "Invitation":
        try:
            content = read_document(path, FORMAT_VERSION)
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(
                cadata=content["certificate"]
            )
            return cls(
                content["address"] and Address.parse(content["address"]), content["certificate"]
            )
        except (StorageError, KeyError, TypeError, ValueError, ssl.SSLError) as error:
            raise FederationError(
                f"{path} is missing, or is no invitation that this fedlens reads. Ask the "
                f"coordinator for its {INVITATION}."
            ) from error

    def write(self, path: Path) -> None:
        content = {"address": self.address and str(self.address), "certificate": self.certificate}
        write_document(path, FORMAT_VERSION, content)
