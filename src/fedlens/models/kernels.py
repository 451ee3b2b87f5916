"""Matrix products on the CPU by oneDNN, in float32.

PyTorch gives them to MKL, which takes twice as long on AMD's processors.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
_FEWEST_WEIGHTS = 2**14


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return what `functional.linear` does."""
    given = [input, weight, *([] if bias is None else [bias])]
    fits = _HAS_BOTH and input.ndim > 1 and weight.ndim == 2 and weight.numel() >= _FEWEST_WEIGHTS
    if (
        not (fits and input.numel() and all(t.is_cpu and t.dtype == torch.float32 for t in given))
        or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given[1:]))
        or torch.is_autocast_enabled("cpu")
    ):
        return functional.linear(input, weight, bias)
    return _FrozenLinear.apply(input, weight, bias)


class _FrozenLinear(torch.autograd.Function):
    """Only its input gets a gradient, as in a saliency map."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradients[0], ctx.saved_tensors[0].T.contiguous()), None, None


class _Linear(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (linear if function is functional.linear else function)(*args, **kwargs or {})


def quick_linear_layers(device: torch.device) -> AbstractContextManager[Any]:
    """Within it, the linear layers of any network use `linear`."""
    return _Linear() if device.type == "cpu" else nullcontext()
