"""`site.yaml`: where a site's data is, and what it is willing to do with it."""

from pydantic import Field

from fedlens.params.base import AbsolutePath, Name, Section
from fedlens.params.privacy import Unit
from fedlens.params.schema import Runtime
from fedlens.params.source import Source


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
