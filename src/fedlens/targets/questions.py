"""Yes-or-no questions that one model answers: a finding, or a cut of the grades.

Each has the columns `p_<name>` and `prediction_<name>`, and a calibration and threshold of its own.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy.special import softmax

from fedlens.targets.classes import THRESHOLD, Classes
from fedlens.targets.rule import DecisionRule
from fedlens.targets.target import DECISION

YES_OR_NO = Classes(("no", "yes"), "yes")
_KEPT = ["image_id", "group", "split", "site", "client", "patient", "Fold"]


def question_columns(names: Iterable[str]) -> list[str]:
    return [f"{part}_{name}" for name in names for part in ("p", DECISION)]


def with_calibrated_questions(rows: pd.DataFrame, rule: DecisionRule) -> pd.DataFrame:
    columns: dict[str, object] = {}
    for name, own in rule.questions.items():
        if own.rescales:
            sides = np.column_stack([1 - rows[f"p_{name}"], rows[f"p_{name}"]]).clip(1e-300)
            columns[f"p_{name}"] = softmax(own.logits(np.log(sides)), axis=1)[:, 1]
        if own.threshold is not None:
            columns[f"{THRESHOLD}_{name}"] = own.threshold
    return rows.assign(**columns)


def with_decided_questions(rows: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Say 1 from each question's threshold on or, without one, above even odds."""
    columns = {}
    for name in names:
        score, threshold = rows[f"p_{name}"], _threshold(rows, name)
        columns[f"{DECISION}_{name}"] = np.where(threshold.isna(), score > 0.5, score >= threshold)
    return rows.assign(**{column: said.astype(int) for column, said in columns.items()})


def as_question(rows: pd.DataFrame, name: str, truth: pd.Series) -> pd.DataFrame:
    """Recast the rows with the classes of `YES_OR_NO`. `truth` is 1, 0, or NaN to leave one out."""
    score, threshold = rows[f"p_{name}"], _threshold(rows, name)
    columns = {"label": np.where(truth == 1, "yes", "no"), "p_no": 1 - score, "p_yes": score}
    recast = rows.filter(_KEPT).assign(**columns, **{THRESHOLD: threshold})
    return YES_OR_NO.decided(recast[truth.notna().to_numpy()])


def _threshold(rows: pd.DataFrame, name: str) -> pd.Series:
    return rows.get(f"{THRESHOLD}_{name}", pd.Series(np.nan, rows.index))
