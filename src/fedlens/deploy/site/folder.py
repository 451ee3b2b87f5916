"""A site's folder: its settings, its key, its ledger, and its side of each run."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import Field, PositiveFloat

from fedlens.deploy import keys
from fedlens.deploy.invitation import INVITATION, Invitation
from fedlens.errors import FederationError, ParamsError
from fedlens.federation.secure.keys import PrivateKey
from fedlens.params.base import AbsolutePath, Name, Section
from fedlens.params.messages import validated
from fedlens.params.privacy import MIN_COUNT, SITE_EPSILON, Unit
from fedlens.params.schema import Runtime
from fedlens.params.source import Source
from fedlens.params.yaml_text import read_yaml
from fedlens.storage.files import require_version, staged, writing

SETTINGS_VERSION = 2
_POLICY_OF_VERSION_1: dict[str, Any] = {
    "require_dp": False,
    "epsilon_ceiling": None,
    "approval": False,
    "baseline": None,
    "describes": [],
    "feature_sums": None,
}
"""What a site of that version meant by leaving a key out."""


class Policy(Section):
    min_count: int = Field(MIN_COUNT, ge=2)
    """The fewest patients, or groups, behind any figure that leaves."""
    require_secure_aggregation: bool = True
    """Refuse a run in which the coordinator would see this site's own update."""
    require_dp: bool = True
    """Refuse a run without differential privacy. To opt out, set this to false."""
    epsilon_ceiling: PositiveFloat | Literal["auto"] | None = "auto"
    """The most epsilon over all runs: `auto` is 4 while DP is required. A number requires DP."""
    delta: float = Field(1e-5, ge=1e-10, le=0.1)
    """The delta at which the ceiling is reckoned."""
    unit: Unit = "group"
    """What DP must hide, where it is required."""
    approval: bool = True
    """Online, answer a study only after a person has run `fedlens site approve`."""
    baseline: bool | None = True
    """Report test figures of its own models without noise. If null: unless DP is required."""
    describes: tuple[Name, ...] = ("classes", "images", "age", "sex", "device")
    """What it tells in rounded figures, to compare the sites, for Table 1 and for subgroups."""
    gram_matrices: bool = False
    """Send exact Gram matrices even of few patients, which gives them and their labels away."""
    exact_updates: bool = False
    """Train in rounds without DP even with few patients, whom the updates can then give away."""
    warm_up: bool = False
    """Send BatchNorm statistics of the validation images, which can tell whose those are."""
    feature_sums: bool | None = True
    """Send a noisy sum of features, to tell unfamiliar images. If null: unless DP is required."""
    later_sites: bool = False
    """Let the coordinator store the sum of the sites' heads, for hospitals that come later."""
    columns: tuple[Name, ...] = ()
    """The columns of its label sheet that a study may predict, or use as covariates or cases."""
    own_classes: tuple[Name, ...] = ()
    """Your own methods, statistics, metrics and the like, as `module:Class`, that may run here."""

    @property
    def demands_dp(self) -> bool:
        return self.require_dp or self.ceiling is not None

    @property
    def ceiling(self) -> float | None:
        if self.epsilon_ceiling == "auto":
            return SITE_EPSILON if self.require_dp else None
        return self.epsilon_ceiling

    @property
    def sends_feature_sums(self) -> bool:
        return not self.demands_dp if self.feature_sums is None else self.feature_sums

    @property
    def trains_alone(self) -> bool:
        return not self.demands_dp if self.baseline is None else self.baseline


class SiteSettings(Section):
    format_version: int = SETTINGS_VERSION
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
LOCK = "service.lock"
BUSY = "Another process is at work for this site. One serves a folder at a time: end the other."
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
        if isinstance(version := tree.get("format_version", 1), int):
            require_version(file, version, SETTINGS_VERSION)
        if str(version) == "1" and isinstance(policy := tree.get("policy") or {}, dict):
            tree["policy"] = _POLICY_OF_VERSION_1 | policy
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

    @property
    def key(self) -> PrivateKey:
        return keys.read_private_key(self.path / PRIVATE_KEY)

    def study(self, study_id: str) -> Path:
        """Where it keeps what was approved of a study, and its replies by files."""
        if not re.fullmatch(r"[0-9a-f]{32}", study_id):
            raise FederationError("The study has no id. Install one version of fedlens everywhere.")
        return self.path / "studies" / study_id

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
        {"format_version": SETTINGS_VERSION} | tree, sort_keys=False, allow_unicode=True
    )
    text += "policy:\n"
    for key, value in settings.policy.model_dump(mode="json").items():
        entry = yaml.safe_dump({key: value}).strip().replace("\n", "\n  ")
        text += f"  # {Policy.model_fields[key].description}\n  {entry}\n"
    return text
