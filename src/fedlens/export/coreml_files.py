"""The graph as a Core ML package."""

import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
import torch
from coremltools.optimize import coreml as optimize
from PIL import Image
from torch.overrides import TorchFunctionMode

from fedlens.export.coreml_replay import Replay
from fedlens.export.graph import FEW_WEIGHTS, INPUT, Graph
from fedlens.models.checkpoint import Arrays
from fedlens.params.export import Precision

_ON_MACOS = sys.platform == "darwin"


class _FixedSizes(TorchFunctionMode):
    """A trace records each size as an operation, and nothing computed from one could be folded."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        return torch.Size(map(int, result)) if isinstance(result, torch.Size) else result


class CoreMl:
    suffix, runtime = ".mlpackage", "Core ML" if _ON_MACOS else None

    def __init__(self, graph: Graph, description: Mapping[str, Any]) -> None:
        self._graph, self._description = graph, description
        # Freezing folds what does not depend on the image, such as a resized position embedding.
        with _FixedSizes():
            traced = torch.jit.trace(graph, graph.example, check_trace=False)
        self._traced = torch.jit.freeze(traced, optimize_numerics=False)

    def write(self, path: Path, precision: Precision) -> None:
        """Float16 also computes in float16, which is what the Neural Engine takes."""
        model = ct.convert(
            self._traced,
            inputs=[ct.ImageType(INPUT, tuple(self._graph.example.shape))],
            outputs=[ct.TensorType(name, dtype=np.float32) for name in self._graph.outputs],
            minimum_deployment_target=ct.target.iOS16,
            compute_precision=ct.precision("float16" if precision == "float16" else "float32"),
            skip_model_load=True,
        )
        if precision == "int8":
            each = optimize.OpLinearQuantizerConfig(weight_threshold=FEW_WEIGHTS)
            model = optimize.linear_quantize_weights(model, optimize.OptimizationConfig(each))
        model.short_description = "For research. This is not a diagnosis."
        model.user_defined_metadata["fedlens"] = json.dumps(self._description)
        model.save(str(path))

    @staticmethod
    def open(path: Path) -> Callable[[np.ndarray], Arrays]:
        """Return a function from a square of uint8 RGB to each output."""
        if not _ON_MACOS:
            return Replay(path)
        model = ct.models.MLModel(str(path))
        return lambda square: model.predict({INPUT: Image.fromarray(square)})
