"""A `DecisionRule` in tensors, for each kind of target, and covariates as the head takes them."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fedlens.data.encoding import FARTHEST, category_of, number_of
from fedlens.params.target import Encoding
from fedlens.targets.grades import Grades
from fedlens.targets.number import Number
from fedlens.targets.rule import DecisionRule
from fedlens.targets.target import Target

PROBABILITIES, DECISION, VALUE = "probabilities", "decision", "value"
CUT_PROBABILITIES, CUT_DECISIONS = "cut_probabilities", "cut_decisions"
_LEFT_OUT = 1e4


class Answer(nn.Module):
    """From logits to the tensors of `names`."""

    names: tuple[str, ...] = (PROBABILITIES, DECISION)
    offsets: Tensor

    def __init__(self, target: Target, rule: DecisionRule) -> None:
        super().__init__()
        self._temperature = rule.temperature
        self.register_buffer("offsets", torch.tensor(rule.offsets or (0.0,) * len(target.classes)))

    def _scaled(self, logits: Tensor) -> Tensor:
        return logits / self._temperature + self.offsets


class _Class(Answer):
    """The probabilities, and a 1 for the predicted class."""

    weights: Tensor
    by_threshold: Tensor

    def __init__(self, target: Target, rule: DecisionRule) -> None:
        super().__init__(target, rule)
        self._threshold, classes = rule.threshold or 0.0, len(target.classes)
        priors, by_threshold = torch.tensor(rule.priors or (1.0,) * classes), torch.zeros(classes)
        if target.column is not None and rule.threshold is not None:
            by_threshold[target.column] = 1
        self.register_buffer("weights", priors.min() / priors * (1 - by_threshold))
        self.register_buffer("by_threshold", by_threshold)

    def forward(self, logits: Tensor) -> tuple[Tensor, ...]:
        probabilities = self._scaled(logits).softmax(dim=1)
        # The other classes score from 0 to 1, and the positive one 2 or -1.
        positive = (3 * (probabilities >= self._threshold).float() - 1) * self.by_threshold
        scores = probabilities * self.weights + positive
        return probabilities, (scores >= scores.amax(1, keepdim=True)).float()


class _Questions(Answer):
    """From each question's log odds to its probability, and a 1 for a yes."""

    line: Tensor

    def __init__(self, target: Target, rule: DecisionRule) -> None:
        super().__init__(target, rule)
        rules = map(rule.of_question, target.questions)
        rows = [
            (1 / one.temperature, yes - no, 0.5 if one.threshold is None else one.threshold)
            for one in rules
            for no, yes in [one.offsets or (0.0, 0.0)]
        ]
        self.register_buffer("line", torch.tensor(rows).T.contiguous())

    def forward(self, odds: Tensor) -> tuple[Tensor, ...]:
        probabilities = (odds * self.line[0] + self.line[1]).sigmoid()
        return probabilities, (probabilities >= self.line[2]).float()


class _Grade(Answer):
    grades: Tensor
    points: Tensor
    above: Tensor

    def __init__(self, target: Grades, rule: DecisionRule) -> None:
        super().__init__(target, rule)
        self.register_buffer("grades", grades := torch.arange(float(len(target.classes))))
        self.register_buffer("points", torch.tensor(target.cut_points(rule)).float())
        lowest = torch.tensor([*map(target.lowest_of, target.questions)])
        self.register_buffer("above", (grades[:, None] >= lowest).float())
        self.cuts = _Questions(target, rule) if target.questions else None
        self.names += (CUT_PROBABILITIES, CUT_DECISIONS) if self.cuts else ()

    def forward(self, logits: Tensor) -> tuple[Tensor, ...]:
        probabilities = self._scaled(logits).softmax(dim=1)
        expected = (probabilities * self.grades).sum(1, keepdim=True)
        grade = (expected >= self.points).float().sum(1, keepdim=True)
        decision = ((self.grades - grade).abs() < 0.5).float()
        if self.cuts is None:
            return probabilities, decision
        # In logits, since a small probability is 0 in float16.
        yes, no = (
            (logits[:, :, None] - _LEFT_OUT * others).logsumexp(1)
            for others in (1 - self.above, self.above)
        )
        return probabilities, decision, *self.cuts(yes - no)


class _Value(Answer):
    names = (VALUE,)

    def __init__(self, target: Number, rule: DecisionRule) -> None:
        super().__init__(target, rule)
        self._target = target

    def forward(self, logits: Tensor) -> tuple[Tensor, ...]:
        return (self._target.mean + self._target.deviation * self._scaled(logits),)


def answer_module(target: Target, rule: DecisionRule) -> Answer:
    if isinstance(target, Grades):
        return _Grade(target, rule)
    if isinstance(target, Number):
        return _Value(target, rule)
    return (_Class if target.is_exclusive else _Questions)(target, rule)


def encoded_covariates(given: Tensor, encodings: Mapping[str, Encoding]) -> Tensor:
    """Do what `data.encoding` does. Each is a number or a category's place, or NaN if missing."""
    parts = []
    for column, encoding in zip(given.split(1, dim=1), encodings.values(), strict=True):
        is_missing = column.isnan()
        if encoding.mean is None or encoding.deviation is None:
            parts.append((column == torch.arange(float(len(encoding.categories)))).float())
        else:
            deviations = (
                torch.where(is_missing, encoding.mean, column) - encoding.mean
            ) / encoding.deviation
            parts += [deviations.clamp(-FARTHEST, FARTHEST), is_missing.float()]
    return torch.cat(parts, dim=1)


def as_given(cell: str | None, name: str, encoding: Encoding) -> float:
    """Return what `encoded_covariates` takes for a cell of a sheet."""
    if encoding.categories:
        return math.nan if (place := category_of(cell, encoding)) is None else place
    return math.nan if cell is None else number_of(cell, name)
