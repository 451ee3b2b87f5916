"""The coordinator's folder: its certificates, and the public keys of the sites that may join."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedlens.deploy import keys
from fedlens.deploy.invitation import INVITATION, Address, Invitation
from fedlens.deploy.processes import LOOPBACK, is_held
from fedlens.errors import FederationError, suggest
from fedlens.federation.secure.keys import PrivateKey, public_key
from fedlens.storage.files import read_document, staged, write_document, writing

if TYPE_CHECKING:
    from fedlens.deploy.flower.link import Link

FORMAT_VERSION = 1
SETTINGS, AUTHORITY, CERTIFICATE, KEY = "coordinator.json", "ca.crt", "server.crt", "server.key"


@dataclass(frozen=True)
class CoordinatorFolder:
    path: Path

    @classmethod
    def create(
        cls, path: Path, address: Address | None, listen: Address | None
    ) -> "CoordinatorFolder":
        if path.exists():
            raise FederationError(
                f"{path} exists, and new certificates would lock its sites out. Go on with it, or "
                "name another with --folder."
            )
        certificates = keys.new_certificates(address.host if address else LOOPBACK)
        if address:
            listen = listen or Address("::" if ":" in address.host else "0.0.0.0", address.port)
        with writing(path), staged(path) as scratch:
            scratch.mkdir(mode=0o700)
            (scratch / AUTHORITY).write_bytes(certificates.authority)
            (scratch / CERTIFICATE).write_bytes(certificates.server)
            keys.write_secret(scratch / KEY, certificates.server_key)
            Invitation(address, certificates.authority.decode()).write(scratch / INVITATION)
            write_document(
                scratch / SETTINGS, FORMAT_VERSION, {"listen": listen and str(listen), "sites": {}}
            )
        return cls.open(path)

    @classmethod
    def open(cls, path: Path) -> "CoordinatorFolder":
        if not (path / SETTINGS).exists():
            raise FederationError(
                f"There is no coordinator in {path}. Make one with fedlens coordinator init, or "
                "name its folder with --folder."
            )
        return cls(path.absolute())

    @property
    def invitation(self) -> Invitation:
        return Invitation.read(self.path / INVITATION)

    @property
    def listen(self) -> Address:
        self.require_address()
        return Address.parse(self._read(SETTINGS)["listen"])

    @property
    def key(self) -> PrivateKey:
        return keys.read_coordinator_key(self.path / KEY)

    def require_address(self) -> None:
        if self.invitation.address is None:
            raise FederationError(
                "This coordinator has no address, and works by files. Name their folder, as in "
                "fedlens coordinator run study.yaml --files exchange."
            )

    @property
    def sites(self) -> dict[str, str]:
        """Name to public key."""
        return dict(sorted(self._read(SETTINGS)["sites"].items()))

    def add(self, name: str, key: str) -> None:
        sites = self.sites
        if sites.get(name) == key:
            return
        if taken := [n for n, k in sites.items() if n.casefold() == name.casefold() or k == key]:
            raise FederationError(
                f"Site '{taken[0]}' has this name or key already. To replace it, run fedlens "
                "coordinator remove first."
            )
        self._write(SETTINGS, self._read(SETTINGS) | {"sites": sites | {name: key}})
        if self.is_serving:
            self.link().register(name, public_key(key))

    def remove(self, name: str) -> None:
        if name not in (sites := self.sites):
            raise FederationError(f"There is no site '{name}'. {suggest(name, sites)}")
        del sites[name]
        self._write(SETTINGS, self._read(SETTINGS) | {"sites": sites})
        if self.is_serving:
            self.link().unregister(name)

    def lock(self, job: str) -> Path:
        """Held by the process that does the job: `service` or `run`."""
        return self.path / f"{job}.lock"

    def note(self, job: str, content: dict[str, Any] | None) -> None:
        if content is None:
            (self.path / f"{job}.json").unlink(missing_ok=True)
        else:
            self._write(f"{job}.json", content)

    def noted(self, job: str) -> dict[str, Any]:
        """Return what the job's process has noted, if there is such a process."""
        is_there = is_held(self.lock(job)) and (self.path / f"{job}.json").exists()
        return self._read(f"{job}.json") if is_there else {}

    @property
    def is_serving(self) -> bool:
        return "port" in self.noted("service")

    def link(self) -> "Link":
        from fedlens.deploy.flower.link import Link

        self.require_address()
        if not self.is_serving:
            raise FederationError(
                "The coordinator's service is not up. Run fedlens coordinator start in another "
                "terminal, and wait until it says that it listens."
            )
        service = self.noted("service")
        return Link(service["port"], service["secret"], (self.path / AUTHORITY).read_bytes())

    def _read(self, name: str) -> dict[str, Any]:
        return read_document(self.path / name, FORMAT_VERSION)

    def _write(self, name: str, content: dict[str, Any]) -> None:
        with writing(self.path):
            write_document(self.path / name, FORMAT_VERSION, content)
