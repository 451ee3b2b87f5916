"""A measurement, such as an age or a volume."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedlens.targets.metric import Cases, Metric
from fedlens.targets.rule import DecisionRule
from fedlens.targets.target import DECISION, Target

if TYPE_CHECKING:
    from torch import Tensor

OUTPUT = "number"
_REACH = 4.0


class _Errors(Metric):
    """Sums of the errors and of the values, in deviations from the usual value."""

    name = "errors"

    def __init__(self, target: "Number") -> None:
        self._target = target

    def terms(self, cases: Cases) -> Mapping[str, Any]:
        true, said = map(self._target.standardized, (cases.labels, cases.predicted))
        products = {"true_squared": true**2, "said_squared": said**2, "product": true * said}
        sizes = {"error": np.abs(said - true), "distance": np.abs(true)}
        return {"cases": 1, "true": true, "said": said, **products, **sizes}

    def values(self, total: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        mean, unit = {k: v / total["cases"] for k, v in total.items()}, self._target.deviation
        squared = np.maximum(mean["true_squared"] + mean["said_squared"] - 2 * mean["product"], 0)
        variances = [mean[f"{side}_squared"] - mean[side] ** 2 for side in ("true", "said")]
        spread = np.where(np.minimum(*variances) > 1e-12, np.prod(variances, axis=0), np.nan) ** 0.5
        return {
            "mae": unit * mean["error"],
            "rmse": unit * squared**0.5,
            "correlation": ((mean["product"] - mean["true"] * mean["said"]) / spread).clip(-1, 1),
            "bias": unit * (mean["said"] - mean["true"]),
            "mae_of_guessing": unit * mean["distance"],
            "loss": squared,
        }


@dataclass(frozen=True)
class Number(Target):
    """The head's one output counts deviations from the mean, so no setting depends on the unit."""

    mean: float = 0.0
    deviation: float = 1.0

    kind, noun, logit_scale = "number", "measurement", 1.0

    @property
    def description(self) -> str:
        return "a number"

    @property
    def own_terms(self) -> tuple[Metric, ...]:
        return (_Errors(self),)

    def standardized(self, values: np.ndarray) -> np.ndarray:
        return (values - self.mean) / self.deviation

    def in_units(self, standardized: np.ndarray) -> np.ndarray:
        return self.mean + self.deviation * standardized.astype(float)

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        return self.standardized(rows["label"].to_numpy(float)).astype(np.float32)

    def as_outputs(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, None].astype(float)

    def loss(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        """Return Huber's loss, under which a mistyped label cannot rule a step."""
        error = (logits[:, 0] - labels).abs()
        near = error.clamp(max=1)
        return near * (error - near / 2)

    @property
    def answer_columns(self) -> list[str]:
        return [DECISION]

    def scored(self, labels: np.ndarray, logits: np.ndarray) -> Cases:
        return Cases(self.in_units(labels), logits[:, :0], self.in_units(logits[:, 0]), None)

    def with_scores(self, rows: pd.DataFrame, logits: np.ndarray) -> pd.DataFrame:
        return rows.assign(**{DECISION: self.in_units(logits[:, 0])})

    def calibrated(self, rows: pd.DataFrame, rule: DecisionRule) -> pd.DataFrame:
        if not rule.rescales:
            return rows
        outputs = self.standardized(rows[[DECISION]].to_numpy(float))
        return self.with_scores(rows, rule.logits(outputs))

    def decided(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows

    def deciding_outputs(self, answer: pd.Series) -> np.ndarray:
        return np.sign([answer[DECISION] - self.mean])

    def on_a_line(self, rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's true and predicted value, as the head counts them."""
        true, said = self.standardized(rows[["label", DECISION]].to_numpy(float)).T
        return true, said

    @property
    def span(self) -> tuple[float, float]:
        return -_REACH, _REACH

    def cases(self, rows: pd.DataFrame) -> Cases:
        true, said = rows[["label", DECISION]].to_numpy(float).T
        return Cases(true, np.zeros((len(rows), 0)), said, None)

    def groups_by_class(self, rows: pd.DataFrame) -> pd.Series:
        return pd.Series({OUTPUT: rows["group"].nunique()}).loc[lambda count: count > 0]

    def marks(self, rows: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"cases": 1}, rows.index)

    @property
    def metric_keys(self) -> tuple[str, ...]:
        return ("mae", "rmse", "correlation", "bias", "mae_of_guessing", "loss")

    @property
    def round_metrics(self) -> tuple[str, ...]:
        return ("mae", "rmse", "correlation", "loss")

    def parts(self, rows: pd.DataFrame) -> list[bool]:
        return [not rows.empty]

    @classmethod
    def reportable(cls, rows: pd.DataFrame, least: int) -> pd.DataFrame:
        return rows[rows.groupby("split")["group"].transform("nunique") >= least]
