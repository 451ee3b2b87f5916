"""A method fits a model from what the sites send. Steps before it prepare the features."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from fedlens.errors import FederationError, ParamsError
from fedlens.federation.sites import Sites, Total
from fedlens.federation.statistic import Cost, Reads, Reply, Report, Size, Statistic, require_finite
from fedlens.metrics.intervals import exact_values
from fedlens.metrics.validation_counts import validation_counts
from fedlens.models.checkpoint import FEATURE_MEAN, Arrays, Checkpoint, head_arrays, under
from fedlens.params import Params, base
from fedlens.params.messages import validated
from fedlens.params.schedule import Levels
from fedlens.params.train import Train
from fedlens.targets.metric import Cases, Criterion
from fedlens.targets.target import Target

if TYPE_CHECKING:
    from fedlens.experiments.run import Run
    from fedlens.federation.private_site import PrivateSite
    from fedlens.federation.site import Site
    from fedlens.models.network import Network


@dataclass(frozen=True)
class Start:
    """What the coordinator knows of the model before the first round."""

    untrained: dict[Levels, Checkpoint]
    """For each stage's cut, the arrays that travel."""
    frozen_columns: list[slice]
    """The features of each branch that is fully frozen at first."""
    features: Arrays
    """For each of `model.features`, which of the head's inputs are of that kind."""
    lesion_channels: dict[str, int]
    frozen_digest: str
    personal: bool
    """Whether each site has layers or buffers of its own."""
    shared: bool
    """Whether training ends with a model that serves any site."""
    notes: list[str]
    covariates: int = 0
    """How many of the head's inputs, at their end, are covariates."""
    inherited: Arrays = field(default_factory=dict)
    """What `train.start_from` has trained."""


@dataclass
class Selection:
    """Which round's model is kept, and when to stop. Only validation metrics reach it."""

    checkpoint: Checkpoint
    round: int = 0
    best_round: int = 0
    best_rank: tuple[float, float] = (-math.inf, -math.inf)
    blind: bool = False
    """Whether the metric that finds the best round is undefined."""

    def offer(
        self,
        checkpoint: Checkpoint,
        number: int,
        validation: Mapping[str, float],
        metric: Criterion,
        settings: Train,
    ) -> None:
        value = validation.get(metric.key, math.nan)
        self.blind = math.isnan(value)
        if self.blind:
            self.best_round = number
        elif (rank := (metric.sign * value, -validation["loss"])) > self.best_rank:
            self.best_rank, self.best_round = rank, number
        if settings.select == "last" or self.best_round == number:
            self.checkpoint, self.round = checkpoint, number

    def out_of_patience(self, number: int, settings: Train) -> bool:
        """Return whether to stop. Earlier stages do not count, or it could stop still frozen."""
        waited = number - max(self.best_round, settings.last_stage_from - 1)
        return settings.patience is not None and waited >= settings.patience


class Federation:
    """The sites that fit one model together, and that model so far.

    Attributes:
        sites, validators: Those with training images, and those with validation images.
        target, classes: What is predicted, and the names of a head's columns.
        model: The arrays that travel.
        notes: What a reader of the run's metrics should know.
    """

    def __init__(
        self, sites: Sites, target: Target, start: Start, owner: str | None = None
    ) -> None:
        """Start from the untrained model. `owner` is the site, if one trains alone."""
        self.sites = sites.where(lambda member: member.train_images)
        self.validators = sites.where(lambda member: member.val_images)
        self.target, self.classes, self.start, self.owner = target, target.classes, start, owner
        first = next(iter(start.untrained.values()))
        self.model = Checkpoint({}, {}, start.inherited).in_stage(first)
        self.kept, self.round = Selection(self.model), 0
        self.sent_along: Arrays = {}
        self.notes: list[str] = []
        self.reports: dict[str, Report] = {}
        """Each site's figures of this round, for the history."""
        self.on_last_request: Callable[[Checkpoint], None] = lambda model: None
        """A method that knows the model before its last request calls this with it."""

    @property
    def arrays(self) -> Arrays:
        """The model, with all that goes to the sites beside it."""
        return self.model.arrays | self.sent_along

    @property
    def width(self) -> int:
        """The number of features that the head sees."""
        return len(self.model.constants[FEATURE_MEAN])

    def sum(self, request: Statistic) -> Arrays:
        """Return the total of a statistic over the training sites, at the model so far."""
        if isinstance(request, type):
            raise FederationError(f"Ask for an instance: federation.sum({request.__name__}()).")
        total = self.sites.sum(request.model_copy(update={"model": self.arrays}))
        self.reports = total.reports
        return total.arrays

    @property
    def answered(self) -> Sites:
        """The sites that took part in the last `sum`."""
        return self.sites.where(lambda member: member.name in self.reports)

    def with_head(self, head: np.ndarray) -> Checkpoint:
        """Return the model with a head of the shape (width + 1, classes), whose bias is last."""
        if np.shape(head) != (shape := (self.width + 1, len(self.classes))):
            raise FederationError(f"A head needs the shape {shape}, and not {np.shape(head)}.")
        if not np.isfinite(head).all():
            raise FederationError("The head has NaN or infinity. Check what the method divides by.")
        return replace(self.model, parameters=self.model.parameters | head_arrays(head))

    def with_constants(self, constants: Arrays) -> Checkpoint:
        return replace(self.model, constants=self.model.constants | constants)


class Step:
    """One part of fitting a model."""

    statistics: Sequence[type[Statistic]] = ()
    """All that it may ask the sites for. They answer nothing else."""

    def __init_subclass__(cls) -> None:
        if not isinstance(cls.statistics, Sequence) or not all(
            isinstance(one, type) and issubclass(one, Statistic) and hasattr(one, "reveals")
            for one in cls.statistics
        ):
            raise ParamsError(
                f"The statistics of {cls.__name__} must be a tuple, such as (MySums,), of "
                "subclasses of fedlens.Statistic that state what each `reveals`."
            )

    def __init__(self, params: Params) -> None:
        self.params = params

    def fit(self, federation: Federation) -> Checkpoint:
        """Return the federation's model, with this part fitted."""
        raise NotImplementedError(f"Give {type(self).__name__} a method `fit`.")

    def announce(self, federation: Federation) -> None:
        """Before any step is fitted, announce the requests that need none of them."""
        return

    def describe(self, run: "Run", sites: int) -> str:
        """Return its sentences in the methods paragraph of a run that this many sites trained."""
        return ""


class Method(Step):
    """A way to fit a model from the sites' statistics.

    Name your subclass in `train.method`, as `module:Class`. List its `statistics`, and write `fit`.
    docs/extending.md has the rest.

    Args:
        params: Those of the run. `train.options` fills the class's `Options`.

    Examples:
        >>> import fedlens, numpy as np
        >>> class Undecided(fedlens.Method):
        ...     def fit(self, federation):
        ...         return federation.with_head(np.zeros((federation.width + 1, 2)))
        >>> list(Undecided(fedlens.example_params()).rounds)
        [1]
    """

    Options: ClassVar[type[base.Options]] = base.Options

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.state: Arrays = {}
        """It is saved with each checkpoint. Each single number in it becomes a metric."""

    @cached_property
    def options(self) -> Any:
        return validated(self.Options, self.params.train.options, "train.options")

    def describe(self, run: "Run", sites: int) -> str:
        return f"The head was fitted by the method {self.params.train.method}."

    @property
    def trains_alone(self) -> bool:
        """Whether each site is a federation of its own."""
        return self.params.train.trains_alone

    @property
    def pools_data(self) -> bool:
        """Whether one site holds every training image."""
        return self.params.train.pools_data

    @property
    def personalizes(self) -> bool:
        """Whether each site ends with a model of its own, beside the shared one."""
        return False

    def check(self, network: "Network") -> list[str]:
        """Refuse the network before training, or return notes on it."""
        return []

    def kept_at_site(self, network: "Network") -> set[str]:
        """Return the keys of the state dict that each site trains for itself, and never sends."""
        return set()

    def figures(self, history: pd.DataFrame) -> dict[str, float]:
        """Return what it has chosen, as metrics."""
        return {f"closed_form/{k}": float(v) for k, v in self.state.items() if not np.ndim(v)}

    def for_later_sites(self) -> Arrays:
        """Return what `adapt` can borrow from."""
        return {}

    # Only a method that works in rounds overrides the rest. `fit` is then one round.

    @property
    def rounds(self) -> range:
        return range(1, 2)

    def is_finished(self, federation: Federation) -> bool:
        """Return whether training has stopped, before a round."""
        return False

    def validate(self, federation: Federation) -> Total:
        """Score the model on the validation images, and offer it for keeping."""
        request = self.validation(federation, federation.model)
        federation.kept = Selection(federation.model, federation.round)
        return federation.validators.sum(request) if request else Total({}, {})

    def validation(self, federation: Federation, model: Checkpoint) -> Statistic | None:
        """Return the request that scores this model, if anything is to score it."""
        if not (federation.validators.members and Validate.is_needed(self.params)):
            return None
        return Validate(model=model.arrays, round=federation.round)

    def closing_notes(self, federation: Federation) -> list[str]:
        return []

    def snapshot(self) -> tuple[dict[str, Arrays], dict[str, Any]]:
        """Return the arrays and facts that the next round depends on."""
        return {"closed_form": self.state}, {}

    def restore(self, arrays: Arrays, facts: dict[str, Any]) -> None:
        self.state = under("closed_form", arrays)


class Validate(Statistic):
    name, message_type = "validate", "evaluate"
    reads, size, cost = Reads.HELD_OUT, Size.FEW, Cost.OUTSIDE
    reveals = (
        "A confusion matrix, a loss sum and a histogram of scores, with findings for each; for a "
        "number or masks, sums of its errors. Beside the sum: its own validation metrics"
    )

    round: int

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        # That has one round with nothing to choose, and its own models have no noise.
        return not params.borrows_privately

    def compute(self, site: "Site") -> Reply:
        site.load(self.model | site.own_layers(self.round), self.round)
        cases = validation_cases(site)
        scoring, groups = (site.target, site.params.evaluate), site.split("val")["group"].to_numpy()
        report = followed(exact_values(cases, *scoring), site.target, site.params)
        return Reply(validation_counts(cases, *scoring, groups, site.min_count), dict(report))


def validation_cases(site: "Site") -> Cases:
    """Score a site's validation images with the model that is in its engine."""
    scores = site.engine.scores(rows := site.split("val"), site.target)
    return site.target.scored(site.target.encode(rows), require_finite({"": scores}, site.name)[""])


def selecting(target: Target, params: Params) -> Criterion:
    """Return the metric that finds the best round, or a search's best trial."""
    return target.criterion(params.evaluate, params.train.select_metric)


def followed(metrics: Mapping[str, float], target: Target, params: Params) -> dict[str, float]:
    """Pick those that the history holds."""
    chosen = (selecting(target, params).key, target.criterion(params.evaluate).key)
    return {name: metrics.get(name, math.nan) for name in (*target.round_metrics, *chosen)}


def validation_total(federation: Federation, number: int) -> Total:
    if not federation.validators.members:
        return Total({}, {})
    return federation.validators.sum(Validate(model=federation.model.arrays, round=number))


class Budget(Statistic):
    name = "budget"
    reads, size, cost, summed = Reads.NOTHING, Size.FEW, Cost.FREE, False
    reveals = "Under DP, whether it can pay for a round, its noise multiplier and its training size"

    round: int

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        return params.privacy.dp is not None

    def compute(self, site: "PrivateSite") -> Reply:
        can = self.round in site.paid_rounds or site.affords(site.round_charge(self.round))
        noise = site.spending.epoch.noise_multiplier
        return Reply(
            {}, {"can_train": int(can), "noise_multiplier": noise, "units": len(site.units)}
        )
