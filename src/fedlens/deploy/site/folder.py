"""A site's folder: its settings, its key, its ledger, and its side of each run."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field

from fedlens.deploy import keys
from fedlens.deploy.invitation import INVITATION, Invitation
from fedlens.errors import FederationError, ParamsError
from fedlens.params.base import AbsolutePath, Name, Section
from fedlens.params.messages import validated
from fedlens.params.privacy import Unit
from fedlens.params.schema import Runtime
from fedlens.params.source import Source
from fedlens.params.yaml_text import read_yaml
from fedlens.storage.files import require_version, staged, writing


class Policy(Section):
    min_count: int = Field(5, ge=2)
    """The fewest patients, or groups, behind any figure that leaves."""
    require_secure_aggregation: bool = True
    """Refuse a run in which the coordinator would see this site's own update."""
    require_dp: bool = False
    """Refuse a run without differential privacy."""
    epsilon_ceiling: float | None = Field(None, gt=0)
    """The most epsilon over all runs together. It implies `require_dp`."""
    delta: float = Field(1e-5, ge=1e-10, le=0.1)
    """The delta at which the ceiling is reckoned."""
    unit: Unit = "group"
    """What DP must hide, where it is required."""
    baseline: bool | None = None
    """Train a model alone, without DP, and report its test AUC. If null: unless DP is required."""
    gram_matrices: bool = False
    """Send exact Gram matrices even of few patients, which gives them and their labels away."""
    exact_updates: bool = False
    """Train in rounds without DP even with few patients, whom the updates can then give away."""
    warm_up: bool = False
    """Send BatchNorm statistics of the validation images, which can tell whose those are."""
    feature_sums: bool | None = None
    """Send a noisy sum of features, to tell unfamiliar images. If null: unless DP is required."""
    later_sites: bool = False
    """Let the coordinator store the sum of the sites' heads, for hospitals that come later."""
    columns: tuple[Name, ...] = ()
    """The columns of its label sheet that a study may predict, or use as covariates or cases."""
    own_classes: tuple[Name, ...] = ()
    """Your own methods, statistics, metrics and the like, as `module:Class`, that may run here."""

    @property
    def demands_dp(self) -> bool:
        return self.require_dp or self.epsilon_ceiling is not None

    @property
    def sends_feature_sums(self) -> bool:
        return not self.demands_dp if self.feature_sums is None else self.feature_sums

    @property
    def trains_alone(self) -> bool:
        return not self.demands_dp if self.baseline is None else self.baseline


class SiteSettings(Section):
    format_version: int = 1
    name: Name
    data: Source
    """As an entry of `data.sites`."""
    pin: AbsolutePath | None = None
    """As `data.split.pin`."""
    weights: dict[Name, AbsolutePath] = Field(default_factory=dict)
    """Backbone name to its file or folder here, in place of the hub."""
    runtime: Runtime = Runtime()
    policy: Policy = Policy()


FORMAT_VERSION = 1
SETTINGS, PRIVATE_KEY, PUBLIC_KEY, SENT = "site.yaml", "site.key", "site.pub", "sent.jsonl"
INVENTORY = "inventory.json"
"""In the folder of each run."""


@dataclass(frozen=True)
class SiteFolder:
    path: Path

    @classmethod
    def create(cls, path: Path, tree: dict[str, Any], invitation: Invitation) -> "SiteFolder":
        if path.exists():
            raise FederationError(
                f"{path} exists, and may hold a key and a privacy ledger. Edit its {SETTINGS}, or "
                "name another folder with --folder."
            )
        settings = validated(SiteSettings, tree)
        if not settings.name.isprintable():
            raise ParamsError("A site's name is one line of printable text. Choose another.")
        private, public = keys.new_site_key(settings.name)
        with writing(path), staged(path) as scratch:
            scratch.mkdir(mode=0o700)
            keys.write_secret(scratch / PRIVATE_KEY, private)
            (scratch / PUBLIC_KEY).write_text(public, encoding="utf-8")
            (scratch / SETTINGS).write_text(_as_text(settings), encoding="utf-8")
            invitation.write(scratch / INVITATION)
        return cls.open(path)

    @classmethod
    def open(cls, path: Path) -> "SiteFolder":
        if not (path / SETTINGS).exists():
            raise FederationError(
                f"There is no site in {path}. Make one with fedlens site init, or name its folder "
                "with --folder."
            )
        return cls(path.absolute())

    @property
    def settings(self) -> SiteSettings:
        """Read anew each time, so that a stricter policy holds from the next message on."""
        file = self.path / SETTINGS
        tree = read_yaml(file)
        if isinstance(version := tree.get("format_version"), int):
            require_version(file, version, FORMAT_VERSION)
        try:
            return validated(SiteSettings, tree)
        except ParamsError as error:
            raise ParamsError(f"In {file}: {error}") from None

    @property
    def invitation(self) -> Invitation:
        return Invitation.read(self.path / INVITATION)

    @property
    def ledger(self) -> Path:
        return self.path / "ledger"

    @property
    def weights(self) -> Path:
        """Where its copies of models find the frozen weights that they share."""
        return self.path / "weights"

    def run(self, run_id: str) -> Path:
        return self.path / "runs" / run_id

    def secret(self, *purpose: str) -> str:
        """Known here alone, and the same after a restart."""
        key = (self.path / PRIVATE_KEY).read_bytes()
        return hashlib.sha256(key + "\n".join(purpose).encode()).hexdigest()


def _as_text(settings: SiteSettings) -> str:
    """Return the settings as YAML, with every key of the policy and its meaning."""
    tree = settings.model_dump(mode="json", exclude_unset=True, exclude={"policy"})
    text = yaml.safe_dump(
        {"format_version": FORMAT_VERSION} | tree, sort_keys=False, allow_unicode=True
    )
    text += "policy:\n"
    for key, value in settings.policy.model_dump(mode="json").items():
        entry = yaml.safe_dump({key: value}).strip().replace("\n", "\n  ")
        text += f"  # {Policy.model_fields[key].description}\n  {entry}\n"
    return text
