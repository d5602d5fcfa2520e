"""Activations, whether they are operators or fused into one, and the other functions of one element."""

import math
from collections.abc import Callable
from functools import partial

from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.frontend.tflite.registry import WITHIN_A_STEP, Node, on_levels, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import activations, arithmetic, statistics
from tensorkiln.ops.composites.quantized import activations as quantized
from tensorkiln.ops.composites.quantized import softmax as quantized_softmax
from tensorkiln.ops.composites.quantized.tensors import Encoding, Quantized
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives import reduce

_CLAMPS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def activated(x: Value, function: str) -> Value:
    if function == "TANH":
        return ew.tanh(x)
    low, high = (bound if math.isfinite(bound) else None for bound in _bounds(function))
    return activations.clip(x, low, high)


def clamped(node: Node) -> Encoding:
    """That of the node's result, with the bounds of its fused activation."""
    return node.encoding.within(*_bounds(node.operator.options.get("fused_activation_function", "NONE")))


def _bounds(function: str) -> tuple[float, float]:
    if function != "NONE" and function not in _CLAMPS:
        raise UnsupportedError(f"the fused activation {function} is not implemented")
    return _CLAMPS.get(function, (-math.inf, math.inf))


@translates(*_CLAMPS)
def clamp(x: Value, *, node: Node) -> Value:
    return activated(x, node.operator.kind)


@on_levels(*_CLAMPS)
def clamp_levels(x: Quantized, *, node: Node) -> Value:
    return quantized.clamp(x, node.encoding.within(*_CLAMPS[node.operator.kind]))


def _function(
    name: str, of_values: Callable[[Value], Value], of_levels: Callable[[Quantized, Encoding], Value] | None = None
) -> None:
    """Unless it has a formula of its own on levels, it is a table there."""

    @translates(name)
    def translate(x: Value) -> Value:
        return of_values(x)

    @on_levels(name)
    def translate_levels(x: Quantized, *, node: Node) -> Value:
        return (of_levels or partial(quantized.real_function, of_values))(x, node.encoding)


_function("ABS", ew.absolute, quantized.absolute)
_function("CEIL", ew.ceil)
_function("COS", ew.cos)
_function("ELU", partial(activations.elu, alpha=1))
_function("EXP", ew.exp)
_function("FLOOR", ew.floor)
_function("HARD_SWISH", ew.hard_swish, quantized.hard_swish)
_function("LOG", ew.log, quantized.logarithm)
_function("LOGISTIC", ew.sigmoid, quantized.sigmoid)
_function("NEG", ew.negate)
_function("ROUND", ew.round_even)
_function("RSQRT", lambda x: ew.divide(1, ew.sqrt(x)), quantized.inverse_root)
_function("SIGN", arithmetic.sign)
_function("SIN", ew.sin)
_function("SQRT", ew.sqrt, quantized.square_root)
_function("SQUARE", lambda x: ew.multiply(x, x))
_function("TANH", ew.tanh, quantized.tanh)


@translates("GELU")
def gelu(x: Value, *, approximate: bool = False) -> Value:
    return ew.gelu_tanh(x) if approximate else ew.gelu(x)


@on_levels("GELU")
def gelu_levels(x: Quantized, *, node: Node, approximate: bool = False) -> Value:
    return quantized.real_function(partial(gelu, approximate=approximate), x, node.encoding)


@translates("LEAKY_RELU")
def leaky_relu(x: Value, *, alpha: float = 0) -> Value:
    return activations.leaky_relu(x, alpha)


@on_levels("LEAKY_RELU")
def leaky_relu_levels(x: Quantized, *, node: Node, alpha: float = 0) -> Value:
    return quantized.leaky_relu(x, alpha, node.encoding)


@translates("PRELU")
def prelu(x: Value, slopes: Value) -> Value:
    return activations.leaky_relu(x, slopes)


@on_levels("PRELU")
def prelu_levels(x: Quantized, slopes: Quantized, *, node: Node) -> Value:
    return quantized.parametric_relu(x, slopes, node.encoding)


def last_axis(x: Value) -> int:
    if not x.rank:
        raise ModelError("it cannot take a scalar")
    return x.rank - 1


@translates("SOFTMAX")
def softmax(x: Value, *, beta: float = 0) -> Value:
    return reduce.softmax(x if beta == 1 else ew.multiply(x, beta), last_axis(x))


@on_levels("SOFTMAX")
def softmax_levels(x: Quantized, *, node: Node, beta: float = 0) -> Value:
    last_axis(x.levels)
    return quantized_softmax.softmax(x, beta, node.encoding)


@translates("LOG_SOFTMAX", limits=WITHIN_A_STEP)
def log_softmax(x: Value) -> Value:
    return statistics.log_softmax(x, last_axis(x))
