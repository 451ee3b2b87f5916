"""What a training step minimises for each case: the target's own loss, or the user's."""

from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor

from fedlens.errors import ParamsError
from fedlens.params.train import Train
from fedlens.plugins import find_class
from fedlens.targets.target import Target

CaseLosses: TypeAlias = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""From logits, labels and any class weights, to each case's loss."""


class Loss:
    """The loss of each case, for any strategy that trains in rounds.

    Name your subclass in `train.loss`, as `module:Class`. docs/extending.md has the rest.

    Examples:
        >>> import fedlens, torch
        >>> class Focal(fedlens.Loss):
        ...     def __call__(self, logits, labels):
        ...         loss = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        ...         return (1 - torch.exp(-loss)) ** 2 * loss
        >>> round(float(Focal()(torch.zeros(1, 2), torch.tensor([0]))), 3)
        0.173
    """

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return a loss for each of `labels`, in their shape."""
        raise ParamsError(f"Give {type(self).__name__} a method `__call__`.")


def case_losses(target: Target, settings: Train) -> CaseLosses:
    """Return the run's loss. A finding that is unknown adds nothing to it."""
    of_labels = find_class(settings.loss, Loss)() if settings.loss else target.loss

    def losses(logits: Tensor, labels: Tensor, class_weights: Tensor | None) -> Tensor:
        each = of_labels(logits, labels.nan_to_num())
        if getattr(each, "shape", None) != labels.shape:
            raise ParamsError(
                f"{settings.loss} must give a loss for each label, in the shape "
                f"{tuple(labels.shape)}. Use reduction='none'."
            )
        if labels.ndim > 1:
            return (each * ~labels.isnan()).flatten(1).mean(dim=1)
        return each if class_weights is None else each * class_weights[labels]

    return losses
