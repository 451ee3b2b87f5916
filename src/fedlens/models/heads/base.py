"""What the rest of fedlens may know of a head."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn


class Head(nn.Module, ABC):
    """From the branches' features to logits. Its parameters train, and travel, by their names."""

    name: ClassVar[str]
    """In a bundle."""
    wording: ClassVar[str]
    """In the methods paragraph."""
    has_closed_form: ClassVar[bool] = False
    """Whether `strategies/closed_form.py` can solve for it."""

    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.classes = classes
        self.register_buffer("feature_mean", torch.zeros(width))
        self.register_buffer("feature_scale", torch.ones(width))

    def forward(self, features: Tensor) -> Tensor:
        return self.classify((features - self.feature_mean) / self.feature_scale)

    @abstractmethod
    def classify(self, standardized: Tensor) -> Tensor:
        """(N, width) to (N, classes)."""

    def class_weights(self) -> Tensor | None:
        """(classes, width): what each feature adds to each logit, if that is the same everywhere.

        With them, a saliency map needs only its own branch, and an export no backward pass.
        """
        return None
