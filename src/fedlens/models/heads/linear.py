"""One linear layer."""

import torch
from torch import Tensor, nn

from fedlens.models.heads.base import Head


class LinearHead(Head):
    name, wording, has_closed_form = "linear", "a linear head", True

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        # A random start is noise that a few rounds on a few images never unlearn.
        self.weight = nn.Parameter(torch.zeros(classes, width))
        self.bias = nn.Parameter(torch.zeros(classes))

    def classify(self, standardized: Tensor) -> Tensor:
        return nn.functional.linear(standardized, self.weight, self.bias)

    def class_weights(self) -> Tensor:
        return self.weight / self.feature_scale
