"""A backbone that does not come from timm: a chain of blocks."""

from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from fedlens.errors import ModelError
from fedlens.params import base
from fedlens.plugins import is_plugin

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
INPUT_SIZE = "img_size"
"""The option that has images resized for the backbone, as to a whole number of its patches."""
_LARGEST_INPUT = 8192


class Blueprint(NamedTuple):
    """All that building an architecture takes, with no hub and no other file."""

    name: str
    options: dict[str, Any]

    def input_size(self, image_size: int) -> int:
        size = image_size if is_plugin(self.name) else self.options.get(INPUT_SIZE, image_size)
        side, *others = size if isinstance(size, list) and size else [size]
        if not (isinstance(side, int) and 0 < side <= _LARGEST_INPUT and set(others) <= {side}):
            raise ModelError(f"{INPUT_SIZE} is {size}. Give the side of a square, in pixels.")
        return side


class Backbone(nn.Module):
    """A chain of blocks from images to features. Subclass it, and write `build`.

    Name your subclass in `model.backbone`, as `module:Class`. Freezing cuts between the blocks.

    Args:
        options: An instance of the class's `Options`, made from `model.options`.
        image_size: The side of the square images that it will get.

    Examples:
        >>> import fedlens
        >>> import torch
        >>> class Small(fedlens.Backbone):
        ...     def build(self, image_size):
        ...         yield torch.nn.Conv2d(3, 8, 3)
        ...         yield torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        >>> Small(Small.Options(), 32)(torch.zeros(5, 3, 32, 32)).shape
        torch.Size([5, 8])
    """

    Options: ClassVar[type[base.Options]] = base.Options
    pixel_mean: tuple[float, ...] = IMAGENET_MEAN
    pixel_std: tuple[float, ...] = IMAGENET_STD

    def __init__(self, options: Any, image_size: int) -> None:
        super().__init__()
        self.options = options
        self.blocks = nn.Sequential(*self.build(image_size))

    def build(self, image_size: int) -> Iterable[nn.Module]:
        """Modules that, run in turn, take (N, 3, size, size) to features (N, width)."""
        raise ModelError(f"{type(self).__name__} has no build method. Write one.")

    def load_pretrained(self) -> None:
        """Called for `weights: pretrained`."""
        raise ModelError(
            f"{type(self).__name__} has no pretrained weights. Set its weights to 'random' or to "
            "a file, or give it a load_pretrained method."
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.blocks(images)
