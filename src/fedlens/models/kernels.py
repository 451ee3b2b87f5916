"""Frozen layers on the CPU at the speed that it has, in float32.

PyTorch gives matrix products to MKL, which takes twice as long as oneDNN on AMD's processors. And
cores that each take a whole image wait less for memory, and for each other, than cores that share
each layer.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

MOST_WORKERS = 4
_HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
_FEWEST_WEIGHTS = 2**14
_PACKED = WeakIdKeyDictionary()


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return what `functional.linear` does."""
    if not _is_quicker(input, weight, bias):
        return functional.linear(input, weight, bias)
    return _FrozenLinear.apply(input, weight, bias)


def _is_quicker(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    own = [weight, *([] if bias is None else [bias])]
    return (
        _HAS_BOTH
        and input.ndim > 1
        and input.numel() > 0
        and weight.ndim == 2
        and weight.numel() >= _FEWEST_WEIGHTS
        and all(one.is_cpu and one.dtype == torch.float32 for one in (input, *own))
        and not (torch.is_grad_enabled() and any(one.requires_grad for one in own))
        and not torch.is_autocast_enabled("cpu")
    )


def _by_onednn(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    """Only its input gets a gradient, as in a saliency map."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _by_onednn(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradients[0], ctx.saved_tensors[0].T.contiguous()), None, None


def _packed_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Keep a layer's weights in oneDNN's own layout, for as long as they stay the same."""
    if not _is_quicker(input, weight, bias):
        return functional.linear(input, weight, bias)
    state = (weight._version, weight.data_ptr(), rows := input.numel() // input.shape[-1])
    if (known := _PACKED.get(weight)) is None or known[0] != state:
        known = _PACKED[weight] = (state, torch.ops.mkldnn._reorder_linear_weight(weight, rows))
    return _by_onednn(input, known[1], bias)


def _attention(*given: Any, **options: Any) -> Tensor:
    """Return `scaled_dot_product_attention` head by head, whose weights fit in a core's cache."""
    queries, keys, values, *more = given
    is_plain = all(
        (value is None or value is False or (name == "dropout_p" and not value))
        for name, value in options.items()
        if name != "scale"
    )
    is_usual = is_plain and not more and queries.ndim == 4 and queries.shape == keys.shape
    if not (is_usual and _is_quicker(queries, keys[0, 0])):
        return functional.scaled_dot_product_attention(*given, **options)
    scaled = queries * (options.get("scale") or queries.shape[-1] ** -0.5)
    heads = zip(*(one.flatten(0, 1).contiguous() for one in (scaled, keys, values.mT)), strict=True)
    mixed = [_by_onednn(_by_onednn(query, key).softmax(-1), value) for query, key, value in heads]
    return torch.stack(mixed).unflatten(0, queries.shape[:2])


class _Replacing(TorchFunctionMode):
    def __init__(self, kernels: dict[Callable[..., Any], Callable[..., Any]]) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._kernels.get(function, function)(*args, **kwargs or {})


def quick_linear_layers(device: torch.device) -> AbstractContextManager[Any]:
    """Within it, the linear layers of any network use `linear`."""
    return _Replacing({functional.linear: linear}) if device.type == "cpu" else nullcontext()


def run_frozen(
    layers: Callable[[Tensor], Sequence[Tensor]], images: Tensor, by_image: bool
) -> list[Tensor]:
    """Return what frozen layers give for a batch. `by_image` suits a ViT, and not a CNN."""
    if not (by_image and images.is_cpu) or torch.is_autocast_enabled("cpu"):
        with torch.no_grad(), quick_linear_layers(images.device):
            return list(layers(images))
    kernels: dict[Callable[..., Any], Callable[..., Any]] = {functional.linear: _packed_linear}
    kernels[functional.scaled_dot_product_attention] = _attention

    @torch.no_grad()
    def one(image: Tensor) -> Sequence[Tensor]:
        with _Replacing(kernels):
            return layers(image)

    threads = torch.get_num_threads()
    in_order = map if threads == 1 else _workers(os.getpid(), threads).map
    return [torch.cat(parts) for parts in zip(*in_order(one, images.split(1)), strict=True)]


@cache
def _workers(process: int, threads: int) -> ThreadPoolExecutor:
    """Return workers that share the cores. A forked process gets its own."""
    pool = ThreadPoolExecutor(count := min(threads, MOST_WORKERS))
    all_begun = threading.Barrier(count)

    def begin(_: int) -> None:
        torch.get_num_threads()  # A thread's first call sets it up, and would undo the next.
        torch.set_num_threads(threads // count)
        all_begun.wait()

    list(pool.map(begin, range(count)))
    torch.set_num_threads(threads)  # What threads that begin later will get.
    return pool
