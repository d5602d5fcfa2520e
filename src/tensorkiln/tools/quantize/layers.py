"""The nodes that have weights to quantise, and the per-channel arithmetic that folds into them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx
from onnx import helper

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import ModelError
from tensorkiln.frontend.onnx.ordering import describe
from tensorkiln.tools.quantize.source import attribute, operator_of

CONVOLUTIONS = ("Conv", "ConvTranspose")
WEIGHTED = (*CONVOLUTIONS, "Gemm", "MatMul")
FOLDABLE = ("BatchNormalization", "Add", "Sub", "Mul", "Div")


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution or product with constant float32 weights. The arrays here replace those that the node names."""

    node: onnx.NodeProto
    weights: Array
    bias: Array | None
    result: str

    @property
    def axis(self) -> int:
        """That of the weights along which their scales lie."""
        if self._is_transposed:
            return 0 if self.weights.shape[:2] == (self._groups, 1) else 1
        return 0 if self.node.op_type == "Conv" or attribute(self.node, "transB", 0) else 1

    @property
    def scale_count(self) -> int:
        """One for each channel, except that the groups of a transposed convolution have one axis for theirs."""
        return int(self.weights.shape[self.axis])

    @property
    def channels(self) -> int:
        return self._groups * int(self.weights.shape[1]) if self._is_transposed else self.scale_count

    @property
    def _is_transposed(self) -> bool:
        return self.node.op_type == "ConvTranspose"

    @property
    def _groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def input_axis(self) -> int:
        """That of the channels in the input."""
        return 1 if self.node.op_type in CONVOLUTIONS else 0 if attribute(self.node, "transA", 0) else -1

    @property
    def may_give_floats(self) -> bool:
        """Other runtimes run a Conv in integers only if its result is rounded. No other layer gains by that."""
        return self.node.op_type != "Conv"

    def along_channels(self, numbers: Array) -> Array:
        """One for each output channel, shaped to broadcast with the weights."""
        if self._is_transposed:
            for_each_input = np.repeat(numbers.reshape(self._groups, -1), len(self.weights) // self._groups, axis=0)
            return np.expand_dims(for_each_input, tuple(range(2, self.weights.ndim)))
        return numbers.reshape([-1 if axis == self.axis else 1 for axis in range(self.weights.ndim)])

    def by_channel(self, weights: Array) -> Array:
        """An array like the weights, as `[output channels, inputs of each, taps]`."""
        if self._is_transposed:
            grouped = weights.reshape(self._groups, -1, *weights.shape[1:])
            return np.asarray(grouped.swapaxes(1, 2).reshape(self.channels, grouped.shape[1], -1))
        return np.asarray(np.moveaxis(weights, self.axis, 0).reshape(self.channels, weights.shape[1 - self.axis], -1))

    def response(self, weights: Array, levels: Array) -> Array:
        """What other weights give, away from the padding, where each input channel stays at its level."""
        gains = self.by_channel(weights).sum(axis=-1).reshape(self._groups, self.channels // self._groups, -1)
        # A transposed convolution shares each input's taps out among this many outputs.
        phases = math.prod(attribute(self.node, "strides", ())) if self._is_transposed else 1
        return np.asarray(np.einsum("goi,gi->go", gains, levels.reshape(self._groups, -1)) / phases).ravel()

    def followed_by(self, node: onnx.NodeProto, constants: Mapping[str, Array]) -> Self | None:
        """This layer and its only reader as one, if that scales and shifts each channel."""
        with np.errstate(all="ignore"):
            if (affine := self._affine(node, constants)) is None:
                return None
            factor, shift = affine
            scaled = (factor != 1).any()
            weights = (self.weights * self.along_channels(factor)).astype(np.float32) if scaled else self.weights
            bias = (shift if self.bias is None else self.bias * factor + shift).astype(np.float32)
        if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
            return None
        return replace(self, weights=weights, bias=bias if bias.any() else None, result=node.output[0])

    def _affine(self, node: onnx.NodeProto, constants: Mapping[str, Array]) -> tuple[Array, Array] | None:
        operator, others = operator_of(node), [name for name in node.input if name != self.result]
        if operator not in FOLDABLE or len(others) != len(node.input) - 1 or not all(n in constants for n in others):
            return None
        operands, is_first = [constants[name].astype(np.float64) for name in others], node.input[0] == self.result
        if operator == "BatchNormalization":
            # The channels of a MatMul are its last axis, and need not be the second.
            if (
                not is_first
                or self.node.op_type == "MatMul"
                or len(node.output) > 1
                or attribute(node, "training_mode", 0)
            ):
                return None
            gain, shift, mean, variance = operands
            factor = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
            return factor, shift - mean * factor
        if (numbers := self.per_channel(operands[0])) is None or (operator == "Div" and not is_first):
            return None
        ones, zeros = np.ones(self.channels), np.zeros(self.channels)
        if operator == "Sub":
            return (ones, -numbers) if is_first else (-ones, numbers)
        return (ones, numbers) if operator == "Add" else (numbers if operator == "Mul" else 1 / numbers, zeros)

    def per_channel(self, operand: Array) -> Array | None:
        """The operand as a vector, if it broadcasts to the result and varies only along the channels."""
        rank, axis = (1, 0) if self.node.op_type == "MatMul" else (self.weights.ndim, 1)
        shape = (1,) * (rank - operand.ndim) + operand.shape
        if len(shape) > rank or operand.size != shape[axis] or operand.size not in (1, self.channels):
            return None
        return np.broadcast_to(operand.ravel(), self.channels)


def as_layer(node: onnx.NodeProto, constants: Mapping[str, Array]) -> Layer | None:
    if operator_of(node) not in WEIGHTED or node.input[0] in constants:
        return None
    names = [name for name in node.input[1:] if name]
    if not all(name in constants for name in names):
        return None
    weights, *biases = (constants[name] for name in names)
    if weights.dtype != np.float32 or not weights.size or (node.op_type not in CONVOLUTIONS and weights.ndim != 2):
        return None
    if not all(np.isfinite(array).all() for array in (weights, *biases)):
        raise ModelError(f"the weights of {describe(node)} hold NaN or infinity")
    layer = Layer(node, weights, biases[0] if biases else None, node.output[0])
    return _plain_gemm(layer) if node.op_type == "Gemm" else layer


def _plain_gemm(layer: Layer) -> Layer | None:
    """Runtimes have integer kernels only for an alpha and beta of 1, and a bias that is a vector."""
    alpha, beta = (np.float32(attribute(layer.node, name, 1)) for name in ("alpha", "beta"))
    bias = None if layer.bias is None else layer.per_channel(layer.bias * beta)
    if bias is None and layer.bias is not None:
        return None
    node = helper.make_node("Gemm", layer.node.input, layer.node.output, layer.node.name)
    node.attribute.extend(each for each in layer.node.attribute if each.name not in ("alpha", "beta"))
    return Layer(node, layer.weights if alpha == 1 else layer.weights * alpha, bias, layer.result)
