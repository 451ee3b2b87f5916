"""The `ablation` and `tuning` sections. They say which runs to make, and change none of them."""

from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from fedlens.params.base import ClassName, Name, Section
from fedlens.plugins import name_of

VARIANT = "variant"
"""The axis that `ablation.variants` makes."""
EACH_SITE = "each"

_TUNABLE = ("train.", "model.", "data.image.", "data.augment.", "privacy.dp.clip")


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_as_json(item) for item in value]
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers.
        return value.tolist()
    return str(value) if isinstance(value, PurePath) else name_of(value)


Value = Annotated[JsonValue, BeforeValidator(_as_json)]
"""A value for any key. It is checked when it is put there."""


class Ablation(Section):
    name: Name = "ablation"
    """Names the study's folder and its parent run in MLflow."""
    axes: dict[Name, Value] = {}
    """Any params key to a list of values. Every combination is a cell."""
    variants: dict[Name, dict[Name, Value]] = {}
    """A name to the overrides that it stands for. Together they are one more axis, `variant`."""
    seeds: Annotated[tuple[int, ...], Field(min_length=1)] | None = None
    """Each cell runs with each of these in place of `seed`."""
    reference: dict[Name, Value] = {}
    """The values to compare with, at equal values of other axes; each axis's first if left out."""
    metric: ClassName = "auc"
    """What is compared on test data and ranked on validation data; by default `evaluate.metric`."""
    margin: float = Field(0.02, ge=0)
    """A cell is non-inferior if its 95% interval ends less than this below its reference."""
    log_models: Literal["winner", "all", "none"] = "winner"
    """Whose model and figures go to MLflow. Every run's folder has its model."""
    per_study: dict[Name, dict[Name, Value]] = {}
    """A study's name to overrides that apply when that study is laid over these params."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key, values in self.axes.items():
            if key.partition(".")[0] in ("ablation", "tuning", "tracking", "deployment"):
                raise ValueError(f"{key} changes no result, so it cannot be an axis")
            if (key, values) != ("data.hold_out", EACH_SITE) and not (
                isinstance(values, list) and values
            ):
                raise ValueError(f"the axis {key} needs a list of values, as in [2, 5]")
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise ValueError(
                "seeds names a seed twice; a repeat would narrow the intervals falsely"
            )
        if self.seeds and "seed" in self.axes:
            raise ValueError("seed is an axis, and seeds is set too; leave one out")
        return self


class Range(Section):
    low: float | None = None
    """The least value."""
    high: float | None = None
    """The greatest value."""
    log: bool = False
    """Search on a logarithmic scale."""
    integer: bool = False
    """Search whole numbers."""
    choices: Annotated[tuple[Value, ...], Field(min_length=1)] | None = None
    """Values in place of a range. A bare list means the same."""

    @model_validator(mode="before")
    @classmethod
    def _bare_list(cls, value: Any) -> Any:
        return {"choices": value} if isinstance(value, list | tuple) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.choices and self.low is None and self.high is None:
            return self
        if self.choices or self.low is None or self.high is None or self.low >= self.high:
            raise ValueError("give a low and a greater high, or a list of choices")
        if self.log and self.low <= 0:
            raise ValueError("a logarithmic range must start above 0")
        if self.integer and (self.low % 1 or self.high % 1):
            raise ValueError("an integer range needs whole numbers for low and high")
        return self


class Tuning(Section):
    name: Name = "tuning"
    """Names the search's folder and its parent run in MLflow."""
    space: dict[Name, Range] = {}
    """A key in `train`, `model`, `data.image` or `data.augment`, or DP's `clip`, to its values."""
    trials: int = Field(20, ge=1)
    """Trials in all. Raise it to go on with a finished search."""
    prune: bool = True
    """Stop a trial whose best round so far is below the median of earlier trials."""

    @field_validator("space")
    @classmethod
    def _same_validation_data(cls, space: dict[str, Range]) -> dict[str, Range]:
        for key in space:
            if not key.startswith(_TUNABLE) or key == "train.select_metric":
                raise ValueError(
                    f"{key} cannot be tuned, since trials must share their validation data, metric "
                    "and seed. Make it an axis of an ablation"
                )
        return space
