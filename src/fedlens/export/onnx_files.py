"""The graph as ONNX. Float16 and int8 shrink the stored weights. It computes in float32."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from fedlens.export.graph import COVARIATES, FEW_WEIGHTS, INPUT, Graph
from fedlens.models.checkpoint import Arrays
from fedlens.params.export import Precision

_OPSET = 18


class Onnx:
    suffix, runtime = ".onnx", "onnxruntime"

    def __init__(self, graph: Graph, description: Mapping[str, Any]) -> None:
        program = torch.onnx.export(
            graph,
            tuple(graph.inputs.values()),
            input_names=list(graph.inputs),
            output_names=graph.outputs,
            opset_version=_OPSET,
            verbose=False,
        )
        assert program
        self._model = model = program.model_proto
        parts = model.graph
        for part in (parts, *parts.node, *parts.value_info, *parts.initializer):
            del part.metadata_props[:]  # They hold stack traces, with this machine's paths.
        helper.set_model_props(model, {"fedlens": json.dumps(description)})

    def write(self, path: Path, precision: Precision) -> None:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        if precision != "float32":
            _shrink(model.graph, precision)
        path.write_bytes(model.SerializeToString())

    @staticmethod
    def open(path: Path) -> Callable[..., Arrays]:
        """Return a function from a square of uint8 RGB, and any covariates, to each output."""
        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

        names = [output.name for output in session.get_outputs()]

        def outputs(square: np.ndarray, *covariates: np.ndarray) -> Arrays:
            pixels = square.transpose(2, 0, 1)[None].astype(np.float32)
            given = dict(zip((INPUT, COVARIATES), (pixels, *covariates), strict=False))
            return dict(zip(names, session.run(names, given), strict=True))

        return outputs


def _shrink(graph: onnx.GraphProto, precision: Precision) -> None:
    # A MatMul's weight has its outputs last. The others have them first.
    transposed = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
    stored, widening = [], []
    for tensor in graph.initializer:
        name, values = tensor.name, numpy_helper.to_array(tensor)
        if values.dtype != np.float32 or values.ndim < 2 or values.size < FEW_WEIGHTS:
            stored.append(numpy_helper.from_array(values, name))
        elif precision == "float16":
            stored.append(numpy_helper.from_array(values.astype(np.float16), f"{name}.small"))
            widening.append(_widen(f"{name}.small", name))
        else:
            output_axis = values.ndim - 1 if name in transposed else 0
            others = tuple(axis for axis in range(values.ndim) if axis != output_axis)
            step = np.abs(values).max(others, keepdims=True).clip(1e-30) / 127
            steps = np.rint(values / step).astype(np.int8)
            stored.append(numpy_helper.from_array(steps, f"{name}.small"))
            stored.append(numpy_helper.from_array(step, f"{name}.step"))
            # Not DequantizeLinear: these two are folded once, when the model is loaded.
            widening.append(_widen(f"{name}.small", f"{name}.steps"))
            widening.append(helper.make_node("Mul", [f"{name}.steps", f"{name}.step"], [name]))
    nodes = [*widening, *graph.node]
    del graph.initializer[:], graph.node[:]
    graph.initializer.extend(stored)
    graph.node.extend(nodes)


def _widen(source: str, target: str) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=onnx.TensorProto.FLOAT)
