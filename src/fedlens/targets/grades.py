"""Classes with an order, where a near miss is better than a far one."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedlens.errors import listed
from fedlens.targets.classes import Classes
from fedlens.targets.questions import (
    as_question,
    question_columns,
    with_calibrated_questions,
    with_decided_questions,
)
from fedlens.targets.rule import DecisionRule
from fedlens.targets.target import DECISION


@dataclass(frozen=True)
class Grades(Classes):
    """The head has an output for each grade, and the expected grade decides."""

    cuts: tuple[tuple[str, str], ...] = ()
    """Each question's name, and the lowest grade that is a yes."""

    kind, noun, is_ordered = "ordinal", "grade", True

    @property
    def description(self) -> str:
        return f"grades {listed(self.classes, 20)}"

    @property
    def questions(self) -> tuple[str, ...]:
        return tuple(dict(self.cuts))

    def lowest_of(self, question: str) -> int:
        return self.classes.index(dict(self.cuts)[question])

    def cut_points(self, rule: DecisionRule) -> np.ndarray:
        return np.array(rule.cut_points or self._halfway)

    @property
    def answer_columns(self) -> list[str]:
        return [*super().answer_columns, *question_columns(self.questions)]

    def with_scores(self, rows: pd.DataFrame, logits: np.ndarray) -> pd.DataFrame:
        probabilities = self.probabilities(rows := super().with_scores(rows, logits))
        above = {name: probabilities[:, self.lowest_of(name) :] for name in self.questions}
        return rows.assign(**{f"p_{name}": p.sum(axis=1).clip(0, 1) for name, p in above.items()})

    def calibrated(self, rows: pd.DataFrame, rule: DecisionRule) -> pd.DataFrame:
        rows = with_calibrated_questions(super().calibrated(rows, rule), rule)
        return rows.assign(**dict(zip(self._cut_columns, rule.cut_points, strict=False)))

    def decided(self, rows: pd.DataFrame) -> pd.DataFrame:
        points = rows.reindex(columns=self._cut_columns).to_numpy(float)
        points = np.where(np.isnan(points), self._halfway, points)
        grades = (self._expected(self.probabilities(rows))[:, None] >= points).sum(axis=1)
        rows = rows.assign(**{DECISION: np.array(self.classes)[grades]})
        return with_decided_questions(rows, self.questions)

    def deciding_outputs(self, answer: pd.Series) -> np.ndarray:
        """Favour the higher grades: the image that shows the worst sets a case's grade."""
        return np.linspace(-1, 1, len(self.classes))

    def on_a_line(self, rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's true and expected grade."""
        return self.encode(rows).astype(float), self._expected(self.probabilities(rows))

    def yes_or_no(self, rows: pd.DataFrame, question: str) -> pd.DataFrame:
        if question not in self.questions:
            return super().yes_or_no(rows, question)
        is_so = rows["label"].isin(self.classes[self.lowest_of(question) :])
        return as_question(rows, question, is_so.astype(float))

    @property
    def metric_keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.headline_metrics, *super().metric_keys]))

    @property
    def headline_metrics(self) -> tuple[str, ...]:
        return ("kappa", "mae", "auc", "accuracy", "balanced_accuracy")

    @property
    def round_metrics(self) -> tuple[str, ...]:
        return ("kappa", *super().round_metrics)

    def _undecided(self, probabilities: np.ndarray) -> np.ndarray:
        return (self._expected(probabilities)[:, None] >= self._halfway).sum(axis=1)

    def _expected(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities @ np.arange(len(self.classes))

    @property
    def _halfway(self) -> list[float]:
        return [grade + 0.5 for grade in range(len(self.classes) - 1)]

    @property
    def _cut_columns(self) -> list[str]:
        return [f"From_{name}" for name in self.classes[1:]]
