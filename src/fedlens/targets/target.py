"""What the rest of fedlens may know of a label. Each kind of outcome is a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pandas as pd

from fedlens.errors import ParamsError, suggest
from fedlens.params.evaluate import Evaluate
from fedlens.params.target import DEFAULT_METRICS, Kind
from fedlens.plugins import is_plugin
from fedlens.targets.metric import NO_CRITERIA, Cases, Criterion, Metric, custom_metrics
from fedlens.targets.rule import DecisionRule

if TYPE_CHECKING:
    from torch import Tensor

DECISION = "prediction"
"""The column of what is predicted."""


@dataclass(frozen=True)
class Target(ABC):
    classes: tuple[str, ...]
    """The names of the head's outputs: classes, grades, findings, a mask's labels or a number."""
    positive: str | None = None

    kind: ClassVar[Kind]
    noun: ClassVar[str]
    """What messages call one of `classes`."""
    is_ordered: ClassVar[bool] = False
    logit_scale: ClassVar[float | None] = None
    """What turns a regression on `as_outputs` into logits. None where it has to be fitted."""

    @property
    def is_exclusive(self) -> bool:
        """Whether each case has exactly one of the classes."""
        return self.logit_scale is None

    @property
    def column(self) -> int | None:
        """The positive class's number, if there is one."""
        return None if self.positive is None else self.classes.index(self.positive)

    @property
    def questions(self) -> tuple[str, ...]:
        """The yes-or-no questions that the model answers, each at a threshold of its own."""
        return ()

    @property
    @abstractmethod
    def description(self) -> str: ...

    # Labels, for training.

    @abstractmethod
    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        """Return the rows' labels as numbers."""

    def is_known(self, labels: np.ndarray) -> np.ndarray:
        """Mark the cases that have something to learn from."""
        return ~np.isnan(labels.reshape(len(labels), len(self.classes))).all(axis=1)

    @abstractmethod
    def as_outputs(self, labels: np.ndarray) -> np.ndarray:
        """Return what a regression is to give for each label; NaN where that is unknown."""

    @abstractmethod
    def loss(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        """Return the loss of each case or, with several findings, of each case's findings."""

    # From logits to an answer.

    @property
    @abstractmethod
    def answer_columns(self) -> list[str]:
        """The columns of a prediction, the decision first."""

    @abstractmethod
    def scored(self, labels: np.ndarray, logits: np.ndarray) -> Cases:
        """Return the cases as the model decides them before it is calibrated."""

    @abstractmethod
    def with_scores(self, rows: pd.DataFrame, logits: np.ndarray) -> pd.DataFrame:
        """Return the rows with the model's scores in columns. A mask's come from its overlap."""

    @abstractmethod
    def calibrated(self, rows: pd.DataFrame, rule: DecisionRule) -> pd.DataFrame:
        """Return the rows with calibrated scores, and the rule in columns for `decided`.

        Such columns begin with a capital, unlike all of a label sheet's.
        """

    @abstractmethod
    def decided(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Predict each row, by the rule that its columns hold."""

    def answers(self, logits: np.ndarray, rule: DecisionRule) -> pd.DataFrame:
        """Return the `answer_columns` that a rule makes of some logits."""
        rows = self.with_scores(pd.DataFrame(index=range(len(logits))), logits)
        return self.decided(self.calibrated(rows, rule))[self.answer_columns]

    def deciding_outputs(self, answer: pd.Series) -> np.ndarray:
        """Return how much each of the head's outputs speaks for one of `answers`."""
        is_said = np.array(self.classes) == answer[DECISION]
        return is_said - is_said.mean()

    # Scored rows, for metrics.

    @abstractmethod
    def cases(self, rows: pd.DataFrame) -> Cases: ...

    def on_a_line(self, rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the true and the expected values, where those have an order."""
        raise ParamsError(f"There is no order among {self.description}.")

    @property
    def span(self) -> tuple[float, float]:
        """What nearly all values of `on_a_line` lie within."""
        return -0.5, len(self.classes) - 0.5

    def problems(self, cases: Cases) -> list[tuple[np.ndarray, Cases]]:
        """Return each problem that a metric is averaged over, and which of the cases it has."""
        return [(np.ones(len(cases.labels), bool), cases)]

    def yes_or_no(self, rows: pd.DataFrame, question: str) -> pd.DataFrame:
        """Recast scored rows as one of the `questions`, with the classes of `YES_OR_NO`."""
        raise ParamsError(f"'{question}' is no finding or cut. {suggest(question, self.questions)}")

    @abstractmethod
    def groups_by_class(self, rows: pd.DataFrame) -> pd.Series:
        """Count the groups behind each of the classes that these rows have."""

    def marks(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return a column for each class, which is 1 in the rows that have it."""
        return pd.DataFrame(self.as_outputs(self.encode(rows)) > 0, rows.index, self.classes, int)

    def judged_on(self, rows: pd.DataFrame, classes: Collection[str]) -> pd.DataFrame:
        """Return the rows as they count if only these classes do."""
        return rows

    @property
    @abstractmethod
    def metric_keys(self) -> tuple[str, ...]:
        """Its metrics, the most telling first."""

    @property
    def own_terms(self) -> tuple[Metric, ...]:
        """Those of its metrics that are sums of terms, as a user's are."""
        return ()

    def term_metrics(self, settings: Evaluate) -> tuple[Metric, ...]:
        return (*self.own_terms, *custom_metrics(settings.own_metrics))

    def settings_of_a_question(self, settings: Evaluate) -> Evaluate:
        """Keep the user's metrics for a finding, and not for a cut, where they were of grades."""
        own = () if self.is_exclusive else settings.own_metrics
        return settings.model_copy(update={"metric": None, "metrics": own})

    @property
    def headline_metrics(self) -> tuple[str, ...]:
        """Those that a narrow table shows."""
        return self.metric_keys[:5]

    @property
    @abstractmethod
    def round_metrics(self) -> tuple[str, ...]:
        """Those that are followed from round to round."""

    def averages_classes(self, metric: str) -> bool:
        """Return whether a metric counts each class alike, so that a rare one can spoil it."""
        return False

    def criterion(self, settings: Evaluate, name: str | None = None) -> Criterion:
        """Return the metric of this name, or else `evaluate.metric`."""
        name = name or settings.metric or DEFAULT_METRICS[self.kind]
        own = dict(zip(settings.own_metrics, custom_metrics(settings.own_metrics), strict=True))
        for named, metric in own.items():
            if name in (named, metric.name):
                return Criterion.of(metric)
        if is_plugin(name):
            raise ParamsError(f"{name} is not measured. Name it in evaluate.metric too.")
        if name not in (keys := [key for key in self.metric_keys if key not in NO_CRITERIA]):
            raise ParamsError(
                f"There is no metric '{name}' to judge {self.description} by. {suggest(name, keys)}"
            )
        return Criterion.built_in(name)

    # What a real site may say.

    @abstractmethod
    def parts(self, rows: pd.DataFrame) -> list[bool]:
        """Return, for each class, whether these rows add to its part of a sum."""

    @classmethod
    @abstractmethod
    def reportable(cls, rows: pd.DataFrame, least: int) -> pd.DataFrame:
        """Withhold the labels that fewer than `least` groups of a split share."""

    def knows(self, rows: pd.DataFrame) -> pd.Series:
        """Mark the rows whose label is one of this target's."""
        return pd.Series(True, rows.index)
