"""A mask for each image: which of its pixels have which label."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedlens.errors import listed
from fedlens.params.segmentation import DICE_OF_ALL
from fedlens.targets.classification import defined_mean, ratio
from fedlens.targets.findings import NO_FINDING, findings_text, split_findings
from fedlens.targets.metric import DISTANCES, FAULTS, Cases, Metric
from fedlens.targets.rule import DecisionRule
from fedlens.targets.target import DECISION, Target

if TYPE_CHECKING:
    from torch import Tensor

OVERLAP = ("true", "drawn", "both", "distance", "in_mm", "lesions", "missed", "false", "loss")
"""What scoring gives for each case and label, in place of logits."""
AGREEMENT = ("dice", "iou", *DISTANCES)
MEASURES = (*AGREEMENT, "lesions", "lesions_missed", "false_outlines")
"""A prediction's columns. With several labels, each also has its own, as in `dice_liver`."""
METRICS = (*AGREEMENT, DICE_OF_ALL, *FAULTS)


def is_measure(column: str) -> bool:
    """Return whether a prediction may have a column of this name."""
    return f"{column}_".startswith(tuple(f"{name}_" for name in (*MEASURES, "loss")))


class Overlap(Metric):
    """Each metric is the sum of its name's term, divided by that of `of <name>`."""

    name = "overlap"

    def __init__(self, target: "Masks") -> None:
        self._target = target

    def terms(self, cases: Cases) -> Mapping[str, Any]:
        scores, is_empty = cases.predicted, cases.labels == 0
        outlined = scores["false_outlines"] > 0
        pairs = {"loss": (scores["loss"], 1), "empty_outlined": (outlined & is_empty, is_empty)}
        pairs[DICE_OF_ALL] = np.where(is_empty, ~outlined, scores["dice"]), 1
        for end in self._target.endings:
            means = {name + end: scores[name + end] for name in AGREEMENT}
            pairs |= {name: (np.nan_to_num(a), ~np.isnan(a)) for name, a in means.items()}
            pairs[f"lesions_missed{end}"] = scores[f"lesions_missed{end}"], scores[f"lesions{end}"]
            pairs[f"false_outlines{end}"] = scores[f"false_outlines{end}"] > 0, 1
        counts = {f"of {name}": count for name, (_, count) in pairs.items()}
        return {name: terms for name, (terms, _) in pairs.items()} | counts

    def values(self, total: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        return {name: total[name] / total[f"of {name}"] for name in total if f"of {name}" in total}


@dataclass(frozen=True)
class Masks(Target):
    """A case's `label` lists the labels that its mask has, as that of findings does."""

    kind, noun, logit_scale = "mask", "label", 1.0

    @property
    def description(self) -> str:
        return f"masks of {listed(self.classes, 20)}"

    @property
    def endings(self) -> list[str]:
        """Those of a measure's columns: for the whole mask, and for each of several labels."""
        return ["", *(f"_{name}" for name in self.classes if len(self.classes) > 1)]

    @property
    def own_terms(self) -> tuple[Metric, ...]:
        return (Overlap(self),)

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        """Return a 1 for each label that a row's mask has."""
        present = [split_findings(text)[0] for text in rows["label"]]
        marks = [[name in names for name in self.classes] for names in present]
        return np.array(marks, np.float32).reshape(len(rows), len(self.classes))

    def as_outputs(self, labels: np.ndarray) -> np.ndarray:
        return labels.astype(float)

    def loss(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        """Return cross-entropy plus soft Dice. `labels` are each place's shares of the labels."""
        from torch.nn.functional import pad  # Reading data needs no PyTorch.

        # The ground's logit is 0.
        logs = pad(logits.float(), (0, 0, 0, 0, 1, 0)).log_softmax(dim=1)
        entropy = -(labels * logs[:, 1:]).sum(1) - (1 - labels.sum(1)) * logs[:, 0]
        drawn = logs[:, 1:].exp()
        dice = (2 * (drawn * labels).sum((2, 3)) + 1) / ((drawn + labels).sum((2, 3)) + 1)
        return entropy[:, None] + 1 - dice[:, :, None, None]

    @property
    def answer_columns(self) -> list[str]:
        return [DECISION, *(f"share_{name}" for name in self.classes)]

    def scored(self, labels: np.ndarray, logits: np.ndarray) -> Cases:
        return self.cases(self.with_scores(pd.DataFrame(index=range(len(logits))), logits))

    def with_scores(self, rows: pd.DataFrame, logits: np.ndarray) -> pd.DataFrame:
        """Add the `MEASURES`, from `OVERLAP`. A label that the mask lacks has no Dice."""
        by_label = logits.reshape(len(rows), len(self.classes), len(OVERLAP))
        true, drawn, both, distance, in_mm, *counts, loss = np.moveaxis(by_label, 2, 0)
        size = np.where(true > 0, true + drawn, np.nan)
        distance = np.where(true * drawn > 0, distance, np.nan)
        distances = (np.where(in_mm == unit, distance, np.nan) for unit in (1, 0))
        measures = (2 * both / size, ratio(both, size - both), *distances, *counts)
        columns = {}
        for name, values in zip(MEASURES, measures, strict=True):
            columns[name] = defined_mean(values, axis=1) if name in AGREEMENT else values.sum(1)
            columns |= {
                name + end: own for end, own in zip(self.endings[1:], values.T, strict=False)
            }
        said = pd.Series([self.in_words(sizes) for sizes in drawn], rows.index, "str")
        scores = pd.DataFrame({DECISION: said, **columns, "loss": loss.mean(axis=1)}, rows.index)
        return rows.drop(columns=scores.columns, errors="ignore").join(scores)

    def in_words(self, sizes: np.ndarray) -> str:
        """Name the labels that have a size."""
        return findings_text(np.array(self.classes)[sizes > 0])

    def calibrated(self, rows: pd.DataFrame, rule: DecisionRule) -> pd.DataFrame:
        return rows

    def decided(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows

    def cases(self, rows: pd.DataFrame) -> Cases:
        columns = ["loss", *(name + end for name in MEASURES for end in self.endings)]
        scores = rows[columns].to_records(index=False)
        return Cases((scores["lesions"] > 0).astype(int), np.zeros((len(rows), 0)), scores, None)

    def groups_by_class(self, rows: pd.DataFrame) -> pd.Series:
        counts = [rows["group"][has > 0].nunique() for has in self.encode(rows).T]
        return pd.Series(counts, self.classes).loc[lambda count: count > 0]

    @property
    def metric_keys(self) -> tuple[str, ...]:
        return (*self.headline_metrics, DICE_OF_ALL, "empty_outlined", "loss")

    @property
    def headline_metrics(self) -> tuple[str, ...]:
        return ("dice", "iou", "lesions_missed", "false_outlines", *DISTANCES)

    @property
    def round_metrics(self) -> tuple[str, ...]:
        return ("dice", "lesions_missed", "false_outlines", "loss")

    def parts(self, rows: pd.DataFrame) -> list[bool]:
        return [bool(has.any()) for has in self.encode(rows).T]

    @classmethod
    def reportable(cls, rows: pd.DataFrame, least: int) -> pd.DataFrame:
        """Leave out the cases with a label, or an empty mask, that too few groups share."""
        each = rows.assign(label=rows["label"].str.split("|")).explode("label")
        is_rare = each.groupby(["split", "label"])["group"].transform("nunique") < least
        return cls.reportable(rows.drop(each.index[is_rare]), least) if is_rare.any() else rows

    def knows(self, rows: pd.DataFrame) -> pd.Series:
        known = {NO_FINDING, *self.classes}
        return rows["label"].map(lambda text: set(text.split("|")) <= known).astype(bool)
