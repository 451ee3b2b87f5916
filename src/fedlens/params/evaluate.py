"""The `evaluate` section: how a trained model is scored, calibrated and explained."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from fedlens.errors import ParamsError
from fedlens.params.base import ClassName, Name, Section, added
from fedlens.plugins import is_plugin

DEFAULT_SENSITIVITY, DEFAULT_SPECIFICITY = 0.85, 0.9


class Aim(NamedTuple):
    metric: Literal["sensitivity", "specificity"]
    value: float
    by_group: bool = False
    """Whether the margin of safety counts groups and not images, as for a new site."""

    def __str__(self) -> str:
        return f"a {self.metric} of {self.value:g}"


class Calibration(Section):
    warm_up: Literal["auto", "always", "never"] = "never"
    """Redo BatchNorm's statistics, which tell whose images gave them; `auto` only if it helps."""
    temperature: bool = True
    """Scale and shift the logits so that the probabilities fit the labels of left-out images."""
    data: Literal["auto", "calibration", "val"] = "auto"
    """What both are fitted on; `auto` takes a source with `role: calibration` if there is one."""
    scope: Literal["global", "site"] = "global"
    """Whether each site also gets a calibration of its own, from its own left-out images."""
    sensitivity: float | None = Field(None, gt=0, le=1)
    """The sensitivity that the threshold aims at; 0.85 unless this or `specificity` is set."""
    specificity: float | None = added(None, gt=0, le=1)
    """The specificity that the threshold aims at, in place of a sensitivity."""
    operating_point: bool = added(True)
    """If false and no aim is set, the model keeps the most probable class of its training."""

    @property
    def aim(self) -> Aim | None:
        """What the operating point aims at, where there is a positive class."""
        if self.specificity:
            return Aim("specificity", self.specificity)
        if self.sensitivity or self.operating_point:
            return Aim("sensitivity", self.sensitivity or DEFAULT_SENSITIVITY)
        return None

    @model_validator(mode="before")
    @classmethod
    def _yes_and_no(cls, value: object) -> object:
        if isinstance(value, dict) and isinstance(wanted := value.get("warm_up"), bool):
            return value | {"warm_up": "always" if wanted else "never"}
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.sensitivity and self.specificity:
            raise ValueError("one threshold has one aim; set sensitivity or specificity to null")
        if (self.scope, self.data) == ("site", "calibration"):
            raise ValueError(
                "a calibration set belongs to no site; use data: val, or scope: global"
            )
        return self

    def require_positive(self, has_positive: object) -> None:
        """Refuse an aim that was asked for where no class is positive."""
        if not has_positive and (self.sensitivity or self.specificity):
            raise ParamsError(
                f"evaluate.calibration asks for {self.aim}, which needs a positive class. Train "
                "with data.positive or, for grades, with data.target.cuts."
            )


class Abstention(Section):
    level: float | None = Field(0.1, gt=0, le=0.5)
    """The largest share of a class that may get a sure, wrong answer; null never says unsure."""
    unfamiliar: float | None = Field(0.02, gt=0, le=0.5)
    """At most about this share of the sites' own new images is unfamiliar; null calls none so."""
    tolerance: float = added(0.13, ge=0, le=1)
    """An image's likeness may fall this far below 1, as another scanner's does, and be familiar."""


class Evaluate(Section):
    metric: ClassName | None = added(None)
    """What selects models, and what gains are in: a name or `module:Class`. Else the target's."""
    baselines: tuple[Literal["standalone", "centralized"], ...] = ("standalone", "centralized")
    """What `fedlens.compare`, and so the training notebook, trains beside the run."""
    resamples: int = Field(1000, ge=100, le=100_000)
    """Bootstrap resamples, by group, behind each 95% interval."""
    unit: Literal["image", "patient"] = "image"
    """What the kept model's metrics count. Rounds are always judged by image."""
    pooling: Literal["mean", "max"] = "mean"
    """A patient's probabilities: the mean of their images', or those of the most suspicious."""
    prevalence: float | None = Field(None, gt=0, lt=1)
    """The positive class's share where the model will be used, for PPV and NPV."""
    subgroups: tuple[Name, ...] | None = None
    """Columns of the label sheet to report by; if left out, all that have few values or numbers."""
    bands: dict[Name, Annotated[tuple[float, ...], Field(min_length=1)]] = added({})
    """A column of numbers to the values at which its subgroups begin, as in `{age: [50, 70]}`."""
    metrics: tuple[ClassName, ...] = added(())
    """Your own metrics, each as `module:Class`, to report beside the others."""
    at_specificity: float = added(DEFAULT_SPECIFICITY, gt=0, lt=1)
    """The specificity of the metric `sensitivity_at_specificity`."""
    calibration: Calibration = Calibration()
    abstention: Abstention = added(Abstention())
    explained_images: int = Field(40, ge=2)
    """Held-out images whose saliency maps are scored. Each costs some five forward passes."""
    perturbed_images: int | None = added(None, ge=2)
    """How many of those also get deletion, insertion and scrambled models, at some 50 passes each.
    If left out, as many as take about half a minute without a GPU."""
    learning_curve: bool = added(False)
    """Have the report train each site with fewer patients, to show what joining is worth."""
    report_images: bool = False
    """Put the galleries, which show patients' images, in the report."""

    @property
    def own_metrics(self) -> tuple[str, ...]:
        chosen = [self.metric] if self.metric and is_plugin(self.metric) else []
        return tuple(dict.fromkeys([*self.metrics, *chosen]))


AFTER_TRAINING = ("evaluate", "export")


def is_after_training(key: str) -> bool:
    return key.partition(".")[0] in AFTER_TRAINING
