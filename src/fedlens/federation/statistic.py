"""What a site computes and sends, with what that reveals and its private form."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic_core import to_json

from fedlens.errors import FederationError
from fedlens.models.checkpoint import Arrays, all_finite
from fedlens.params import Params

if TYPE_CHECKING:
    from fedlens.federation.sites import Holdings

Report = dict[str, int | float | str]
Shapes = Mapping[str, tuple[int, ...]]


def _held_out(split: str) -> str:
    if split == "train":
        raise FederationError("That task is for held-out images. Name such a split.")
    return split


HeldOutSplit = Annotated[str, AfterValidator(_held_out)]

WEIGHT = "weight"
"""The array in which a site adds the weight that it has applied to its other arrays."""
REMEMBERS = "remembers"
"""In a report: the site has kept something of this round, which a resume will need."""
IN_HEADERS = frozenset(
    ("version", "params", "study", "peers", "run", "classes", "frozen", "ticket", "nonce", "roster")
)
"""The keys of a message that are the transport's, and no statistic's."""


class Reads(StrEnum):
    NOTHING = "No image"
    MANIFEST = "The manifest"
    TRAINING = "Training images"
    HELD_OUT = "Held-out images"


class Cost(StrEnum):
    """What becomes of a statistic under differential privacy."""

    FREE = "Free"
    CHARGED = "Charged"
    REFUSED = "Refused"
    HELD_OUT = "Noisy, within epsilon"
    OUTSIDE = "Outside the guarantee"
    BY_POLICY = "Only if `policy.baseline` allows it"


class Size(StrEnum):
    """How a reply's numbers compare with the patients behind them."""

    FEW = "Counts and figures"
    NOISY = "Noisy"
    WIDE = "Exact, as wide as the model"
    GRAM = "Gram matrix"


@dataclass(frozen=True)
class Task:
    """A request for a statistic, as it travels."""

    name: str
    arrays: Arrays = field(default_factory=dict)
    config: Report = field(default_factory=dict)
    expects: Shapes | None = None
    high_precision: bool = False

    def __str__(self) -> str:
        number = self.config.get("round")
        return f"'{self.name}'" + ("" if number is None else f" in round {number}")

    @property
    def digest(self) -> str:
        return digest_of(self.arrays, [self.name, self.config])


@dataclass(frozen=True)
class Reply:
    arrays: Arrays = field(default_factory=dict)
    report: Report = field(default_factory=dict)
    """Figures that the coordinator sees for this site alone."""


class ChargedReply(Reply):
    """A noisy reply that the site's ledger has paid for."""


Handlers = Mapping[str, Callable[[Arrays, Report], Reply]]
"""What a site answers, by the statistic's name."""

STATISTICS: dict[str, type["Statistic"]] = {}
"""Each one that has been defined, by name."""


class Statistic(BaseModel):
    """Something that a site computes and sends, with what that reveals and its private form.

    Subclass it, state `reveals`, and write `compute`. Any fields that you declare go to the site
    with the request. docs/extending.md has the rest.

    Args:
        model: The arrays of the model that the site is to use. `Federation.sum` fills it in.

    Examples:
        >>> import fedlens
        >>> class ClassSizes(fedlens.Statistic):
        ...     reveals = "Its training images of each class"
        ...     def compute(self, site):
        ...         return {"sizes": site.training_data(self.model).targets.sum(axis=0)}
        >>> str(ClassSizes.cost)
        'Refused'
    """

    model_config = ConfigDict(arbitrary_types_allowed=True, frozen=True, extra="forbid")

    name: ClassVar[str]
    """By default, it is made from those of the module and the class."""
    reveals: ClassVar[str]
    """What the reply tells of the site, for its staff. Only a base class has none."""
    reveals_under_dp: ClassVar[str | None] = None
    """The same for a run under DP, where that is less."""
    reads: ClassVar[Reads] = Reads.TRAINING
    reads_masks: ClassVar[bool] = False
    size: ClassVar[Size] = Size.WIDE
    cost: ClassVar[Cost] = Cost.REFUSED
    """By default, it is charged if it has a `private` form."""
    summed: ClassVar[bool] = True
    """Whether its reply has arrays, which secure aggregation masks."""
    high_precision: ClassVar[bool] = False
    """Whether a secure sum spends twice the bytes on twice the digits, as a variance needs."""
    message_type: ClassVar[str]
    """Flower's."""

    model: Arrays = Field(default_factory=dict, exclude=True)
    position: int = Field(default=0, exclude=True)
    """The site's place among the members, which seeds its draws."""

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        declared = vars(cls)
        if taken := IN_HEADERS & cls.model_fields.keys():
            raise TypeError(f"Every message has a '{min(taken)}'. Rename that field.")
        if "private" in declared and cls.cost is Cost.REFUSED:
            cls.cost = Cost.CHARGED
        if "name" not in declared:
            cls.name = re.sub(r"\W", "_", f"{cls.__module__}_{cls.__name__}")
        if "message_type" not in declared:
            cls.message_type = f"query.{cls.name}"
        if hasattr(cls, "reveals"):
            STATISTICS[cls.name] = cls

    def compute(self, site: Any) -> Arrays | Reply:
        """Return the site's part of the sum, or a reply that has a report too."""
        raise FederationError(f"No site answers '{self.name}' in this kind of run.")

    def private(self, site: Any) -> Arrays | Reply:
        """Return what the site sends under differential privacy, and charge it."""
        raise FederationError(
            f"Site '{site.name}' refuses '{self.name}': the answer would leave with no noise. Use "
            "a method that does not ask for it, or turn privacy.dp off."
        )

    @property
    def expects(self) -> Shapes | None:
        """Return the shape of each array in a reply, if the coordinator must know it before."""
        return None

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("fedlens.")

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        """Return whether a run with these params may ask for it."""
        return True

    @classmethod
    def parts_from(cls, holdings: "Holdings") -> Collection[str]:
        """Name the parts of a sum over training images that such a site really adds to."""
        return ("masks",) * holdings.has_masks if cls.reads_masks else holdings.classes

    def answer(self, site: Any) -> Reply:
        """Compute the reply at a site, in the form that the run's privacy calls for."""
        is_exact = not site.is_private or self.cost in (Cost.FREE, Cost.OUTSIDE, Cost.BY_POLICY)
        if is_exact:
            return self._checked(self.compute(site), site.name)
        reply = self.private(site)
        if self.cost is Cost.CHARGED and not isinstance(reply, ChargedReply):
            raise FederationError(
                f"Site '{site.name}' refuses '{self.name}': its private form is not charged to the "
                "budget. Have `private` return what site.noisy_sum gives, unchanged."
            )
        return self._checked(reply, site.name)

    def _checked(self, computed: Arrays | Reply, site: str) -> Reply:
        reply = computed if isinstance(computed, Reply) else Reply(computed)
        if not isinstance(reply.arrays, Mapping) or any(
            np.asarray(values).dtype.kind not in "biuf" for values in reply.arrays.values()
        ):
            raise FederationError(
                f"'{self.name}' has no numbers to add. Have it return a dict of arrays."
            )
        if reply.arrays and not self.summed:
            raise FederationError(f"'{self.name}' sends arrays, so its `summed` must be true.")
        arrays = {key: np.asarray(values) for key, values in reply.arrays.items()}
        if not (self.is_built_in() or all_finite(arrays)):
            raise FederationError(
                f"'{self.name}' gives NaN or infinity at site '{site}'. Check what it divides by."
            )
        return Reply(require_finite(arrays, site), reply.report)

    def task(self) -> Task:
        """Encode the request."""
        arrays, config = dict(self.model), Report()
        for key, value in self:
            if value is None or type(self).model_fields[key].exclude:
                continue
            if isinstance(value, np.ndarray):
                arrays[f"field/{key}"] = value
            elif isinstance(value, int | float | str):
                config[key] = value
            else:
                config[f"{key}/json"] = to_json(value).decode()
        return Task(self.name, arrays, config, self.expects, self.high_precision)

    @classmethod
    def received(cls, arrays: Arrays, config: Report) -> Self:
        """Decode a request. Keys of the transport are passed over."""
        model, values = dict(arrays), dict[str, Any]()
        for key in cls.model_fields:
            if f"field/{key}" in model:
                values[key] = model.pop(f"field/{key}")
            elif f"{key}/json" in config:
                values[key] = json.loads(str(config[f"{key}/json"]))
            elif key in config:
                values[key] = config[key]
        return cls(**values | {"model": model})

    @classmethod
    def handle(cls, site: Any, arrays: Arrays, config: Report) -> Reply:
        return cls.received(arrays, config).answer(site)


def handlers_for(site: object, statistics: Iterable[type[Statistic]]) -> Handlers:
    return {one.name: partial(one.handle, site) for one in statistics}


def require_finite(arrays: Arrays, site: str) -> Arrays:
    if not all_finite(arrays):
        raise FederationError(
            f"Training diverged at site '{site}': the model gives NaN or infinity. Lower train.lr."
        )
    return arrays


def name_in(message_type: str) -> str:
    """Return the name of the statistic that a message asks for."""
    return "validate" if message_type == "evaluate" else message_type.removeprefix("query.")


def digest_of(arrays: Arrays, facts: object = None) -> str:
    """Return a name that is the same for the same arrays and facts."""
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for key in sorted(arrays):
        digest.update(f"{key} {arrays[key].shape}".encode())
        digest.update(arrays[key].tobytes())
    return digest.hexdigest()[:32]
