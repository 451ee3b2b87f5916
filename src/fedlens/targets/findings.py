"""Several findings, each of which a case has, lacks, or was not judged on."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import expit

from fedlens.errors import listed
from fedlens.targets.classes import RANKING_METRICS, probability_columns
from fedlens.targets.metric import Cases
from fedlens.targets.questions import (
    as_question,
    question_columns,
    with_calibrated_questions,
    with_decided_questions,
)
from fedlens.targets.rule import DecisionRule
from fedlens.targets.target import DECISION, Target

if TYPE_CHECKING:
    from torch import Tensor

NO_FINDING, UNKNOWN_MARK = "none", "?"
LABEL_OF = "label_"
"""Before a finding's name, the column that holds its 1, 0 or NaN."""


def findings_text(present: Iterable[str], unknown: Iterable[str] = ()) -> str:
    """Spell a case's findings as its `label`, as in `cataract|glaucoma|myopia?`."""
    return "|".join([*present, *(name + UNKNOWN_MARK for name in unknown)]) or NO_FINDING


def split_findings(text: str) -> tuple[list[str], list[str]]:
    """Undo `findings_text`."""
    parts = [name for part in text.split("|") if (name := part.strip()) not in ("", NO_FINDING)]
    unknown = [name[:-1] for name in parts if name.endswith(UNKNOWN_MARK)]
    return [name for name in parts if not name.endswith(UNKNOWN_MARK)], unknown


def any_of(labels: Iterable[str]) -> str:
    """Join labels: a finding is there if any has it, and else unknown if any does not know."""
    sides = [split_findings(text) for text in labels]
    present, unknown = ({name for side in sides for name in side[at]} for at in (0, 1))
    return findings_text(sorted(present), sorted(unknown - present))


@dataclass(frozen=True)
class Findings(Target):
    kind, noun = "multilabel", "finding"
    logit_scale = 4.0  # Near one half, a probability moves by a quarter of its logit.

    @property
    def description(self) -> str:
        return f"findings {listed(self.classes, 20)}"

    @property
    def questions(self) -> tuple[str, ...]:
        return self.classes

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        """Return 1, 0 or NaN for each finding. One that a site's sheet never names is unknown."""
        return rows.reindex(columns=[LABEL_OF + n for n in self.classes]).to_numpy(np.float32)

    def as_outputs(self, labels: np.ndarray) -> np.ndarray:
        return labels.astype(float) - 0.5

    def loss(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        from torch.nn.functional import softplus  # Reading data needs no PyTorch.

        return softplus(logits) - labels * logits

    @property
    def answer_columns(self) -> list[str]:
        return [DECISION, *question_columns(self.classes)]

    def scored(self, labels: np.ndarray, logits: np.ndarray) -> Cases:
        return Cases(labels, expit(logits), (logits > 0).astype(int), None)

    def with_scores(self, rows: pd.DataFrame, logits: np.ndarray) -> pd.DataFrame:
        return rows.assign(**probability_columns(expit(logits), self.classes))

    def calibrated(self, rows: pd.DataFrame, rule: DecisionRule) -> pd.DataFrame:
        return with_calibrated_questions(rows, rule)

    def decided(self, rows: pd.DataFrame) -> pd.DataFrame:
        rows, names = with_decided_questions(rows, self.classes), np.array(self.classes)
        said = [findings_text(names[marks > 0]) for marks in self._columns(rows, DECISION)]
        return rows.assign(**{DECISION: pd.Series(said, rows.index, "str")})

    def deciding_outputs(self, answer: pd.Series) -> np.ndarray:
        """Mark the findings that are predicted or, if none is, all."""
        said = answer[[f"{DECISION}_{name}" for name in self.classes]].to_numpy(float)
        return said if said.any() else 1 - said

    def cases(self, rows: pd.DataFrame) -> Cases:
        predicted = self._columns(with_decided_questions(rows, self.classes), DECISION)
        return Cases(self.encode(rows), self._columns(rows, "p"), predicted, None)

    def problems(self, cases: Cases) -> list[tuple[np.ndarray, Cases]]:
        problems = []
        for truth, score, said in zip(*(values.T for values in cases[:3]), strict=True):
            known, sides = ~np.isnan(truth), np.column_stack([1 - score, score])
            problems.append((known, Cases(truth[known].astype(int), sides[known], said[known], 1)))
        return problems

    def yes_or_no(self, rows: pd.DataFrame, question: str) -> pd.DataFrame:
        if question not in self.classes:
            return super().yes_or_no(rows, question)
        truth = self.encode(rows)[:, self.classes.index(question)]
        return as_question(rows, question, pd.Series(truth, rows.index))

    def groups_by_class(self, rows: pd.DataFrame) -> pd.Series:
        """Count, for each finding, the groups that have it or, if fewer, those that lack it."""
        groups, labels = rows["group"].to_numpy(), self.encode(rows).T
        counts = [min(len(set(groups[truth == side])) for side in (0, 1)) for truth in labels]
        return pd.Series(counts, self.classes).loc[lambda count: count > 0]

    def judged_on(self, rows: pd.DataFrame, classes: Collection[str]) -> pd.DataFrame:
        return rows.assign(**{LABEL_OF + n: np.nan for n in self.classes if n not in classes})

    @property
    def metric_keys(self) -> tuple[str, ...]:
        rest = (RANKING_METRICS[2], "ppv", "npv", "balanced_accuracy", "accuracy", "loss")
        return (*RANKING_METRICS[:2], "sensitivity", "specificity", "f1", *rest)

    @property
    def round_metrics(self) -> tuple[str, ...]:
        return ("auc", "average_precision", "loss")

    def averages_classes(self, metric: str) -> bool:
        return True

    def parts(self, rows: pd.DataFrame) -> list[bool]:
        return (self.encode(rows) == 1).any(axis=0).tolist()

    @classmethod
    def reportable(cls, rows: pd.DataFrame, least: int) -> pd.DataFrame:
        rows = rows[rows.groupby("split")["group"].transform("nunique") >= least].copy()
        for column in (name for name in rows if name.startswith(LABEL_OF)):
            alike = rows.groupby(["split", column], dropna=False)["group"].transform("nunique")
            rows[column] = rows[column].where(alike >= least)
        return rows

    def _columns(self, rows: pd.DataFrame, part: str) -> np.ndarray:
        return rows[[f"{part}_{name}" for name in self.classes]].to_numpy()
