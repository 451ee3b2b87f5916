"""Runs a saved Core ML package where Apple's runtime is not to be had.

It reads the program and weights back from disk. coremltools computes most operations itself, as it
would for constants, and PyTorch the rest. Each result is rounded to the type that the program says.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
import torch
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import types
from torch import Tensor
from torch.nn import functional

from fedlens.errors import ModelError


class Replay:
    def __init__(self, package: Path) -> None:
        model = ct.models.MLModel(str(package), skip_model_load=True)
        spec = model.get_spec()
        self._main = load(spec, spec.specificationVersion, model.weights_dir).functions["main"]
        self._steps = []
        for op in self._main.operations:
            if op.op_type.startswith("constexpr"):
                _give(op.outputs[0], op.materialized_val_inference())
            elif op.op_type != "const":
                self._steps.append(op)

    def __call__(self, square: np.ndarray) -> dict[str, np.ndarray]:
        [image] = self._main.inputs.values()
        _give(image, square.transpose(2, 0, 1)[None])
        for op in self._steps:
            results = _compute(op)
            several = results if isinstance(results, list | tuple) else [results]
            for output, result in zip(op.outputs, several, strict=True):
                _give(output, result)
        return {output.name: output.val for output in self._main.outputs}


def _give(variable: Any, value: Any) -> None:
    variable._sym_val = holder = variable.sym_type()
    holder._val = np.asarray(value, types.nptype_from_builtin(variable.dtype))


def _compute(op: Any) -> Any:
    if operation := _BY_PYTORCH.get(op.op_type):
        return operation(op, _tensor(op.x)).numpy()
    try:
        result = op.value_inference()
    except NotImplementedError:
        result = None
    if result is None:
        raise ModelError(f"Its operation '{op.op_type}' cannot be checked here. Export on macOS.")
    return result


def _tensor(variable: Any) -> Any:
    return None if variable is None else torch.tensor(variable.val).float()


def _padded(op: Any, x: Tensor, kernel: Any, value: float = 0) -> Tensor:
    if op.pad_type.val == "valid":
        return x
    if op.pad_type.val == "custom":
        top, bottom, left, right = op.pad.val.tolist()
    else:
        sizes = zip(x.shape[2:], op.strides.val, kernel, strict=True)
        high, wide = (max(int(k - 1 - (n - 1) % stride), 0) for n, stride, k in sizes)
        top, bottom, left, right = high // 2, high - high // 2, wide // 2, wide - wide // 2
    return functional.pad(x, (left, right, top, bottom), value=value)


def _conv(op: Any, x: Tensor) -> Tensor:
    weight, spacing = _tensor(op.weight), op.dilations.val
    x = _padded(op, x, (np.array(weight.shape[2:]) - 1) * spacing + 1)
    layout = (op.strides.val.tolist(), 0, spacing.tolist(), int(op.groups.val))
    return functional.conv2d(x, weight, _tensor(op.bias), *layout)


def _max_pool(op: Any, x: Tensor) -> Tensor:
    kernel, strides = op.kernel_sizes.val.tolist(), op.strides.val.tolist()
    x = _padded(op, x, kernel, -np.inf)
    return functional.max_pool2d(x, kernel, strides, ceil_mode=bool(op.ceil_mode.val))


def _avg_pool(op: Any, x: Tensor) -> Tensor:
    kernel, strides = op.kernel_sizes.val.tolist(), op.strides.val.tolist()
    total, share = (
        functional.avg_pool2d(_padded(op, y, kernel), kernel, strides, 0, bool(op.ceil_mode.val))
        for y in (x, torch.ones_like(x))
    )
    return total / share if op.exclude_padding_from_average.val else total


def _batch_norm(op: Any, x: Tensor) -> Tensor:
    parts = map(_tensor, (op.mean, op.variance, op.gamma, op.beta))
    return functional.batch_norm(x, *parts, eps=float(op.epsilon.val))  # type: ignore[misc]


def _matmul(op: Any, x: Tensor) -> Tensor:
    y = _tensor(op.y)
    return (x.mT if op.transpose_x.val else x) @ (y.mT if op.transpose_y.val else y)


def _reduction(function: Callable[..., Tensor]) -> Callable[[Any, Tensor], Tensor]:
    def reduce(op: Any, x: Tensor) -> Tensor:
        axes = range(x.ndim) if op.axes is None else op.axes.val.tolist()
        return function(x, tuple(axes), bool(op.keep_dims.val))

    return reduce


_BY_PYTORCH: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "conv": _conv,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "batch_norm": _batch_norm,
    "matmul": _matmul,
    "reduce_min": _reduction(torch.amin),
    "reduce_max": _reduction(torch.amax),
    "reduce_mean": _reduction(torch.mean),
    "reduce_sum": _reduction(torch.sum),
    "reduce_log_sum_exp": _reduction(torch.logsumexp),
    "upsample_bilinear": lambda op, x: functional.interpolate(
        x, op.outputs[0].shape[2:], mode="bilinear", align_corners=bool(op.align_corners.val)
    ),
    "pixel_shuffle": lambda op, x: functional.pixel_shuffle(x, int(op.upscale_factor.val)),
    "softmax": lambda op, x: x.softmax(int(op.axis.val)),
    "linear": lambda op, x: functional.linear(x, _tensor(op.weight), _tensor(op.bias)),
    "relu6": lambda op, x: functional.relu6(x),
    "silu": lambda op, x: functional.silu(x),
    "gelu": lambda op, x: functional.gelu(
        x, approximate="none" if op.mode.val == "EXACT" else "tanh"
    ),
}
