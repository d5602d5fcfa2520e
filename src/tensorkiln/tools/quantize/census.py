"""Finds every layer that has weights, whether or not it can be quantised, so that the report leaves none out."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass

import onnx
from onnx import helper

from tensorkiln.frontend.onnx.ordering import names_read
from tensorkiln.tools.quantize.layers import WEIGHTED, Layer
from tensorkiln.tools.quantize.source import FloatModel, is_constant, operator_of

_LAYERS = (*WEIGHTED, "DeformConv", "Einsum", "LSTM", "GRU", "RNN", "Gather")


@dataclass(frozen=True)
class WeightedNode:
    node: onnx.NodeProto
    is_nested: bool
    """It is in a branch or a loop."""

    @property
    def result(self) -> str:
        return str(next(filter(None, self.node.output)))

    @property
    def obstacle(self) -> str:
        """Why it is not quantised, if it is not."""
        if self.is_nested:
            return "nothing inside a branch or a loop is quantised"
        if operator_of(self.node) in WEIGHTED:
            return "the weights or the bias are not in a form that is quantised"
        return f"{self.node.op_type} is not quantised"


def weighted_nodes(model: FloatModel, layers: Iterable[Layer]) -> list[WeightedNode]:
    """In order. One of another domain than ONNX's own counts if it reads a constant float matrix."""
    matrices = {name for name, array in model.constants.items() if _is_matrix(array.dtype.name, array.ndim)}
    matrices.update(layer.node.input[1] for layer in layers)  # Such as one that is reshaped from a vector.
    return list(_weighted_among(model.nodes, model.constants.keys(), matrices, is_nested=False))


def _weighted_among(
    nodes: Iterable[onnx.NodeProto], outer_fixed: Set[str], outer_weights: Set[str], is_nested: bool
) -> Iterator[WeightedNode]:
    fixed, weights = set(outer_fixed), set(outer_weights)
    for node in nodes:
        if is_constant(node, fixed):
            fixed.update(node.output)
            if not weights.isdisjoint(names_read(node)) or any(_holds_matrix(each.t) for each in node.attribute):
                weights.update(filter(None, node.output))
            continue
        if operator_of(node) in ("", *_LAYERS) and not weights.isdisjoint(node.input):
            yield WeightedNode(node, is_nested)
        for body in (each.g for each in node.attribute if each.HasField("g")):
            own = {tensor.name: _holds_matrix(tensor) for tensor in body.initializer}
            yield from _weighted_among(body.node, fixed | own.keys(), weights | {*filter(own.get, own)}, is_nested=True)


def _holds_matrix(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.dims) and _is_matrix(helper.tensor_dtype_to_np_dtype(tensor.data_type).name, len(tensor.dims))


def _is_matrix(type_name: str, rank: int) -> bool:
    return "float" in type_name and rank > 1
