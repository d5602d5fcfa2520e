"""The operators that work element by element."""

from collections.abc import Callable
from functools import reduce
from typing import Literal

import numpy as np

from tensorkiln.core.dtypes import I32, I64, DType
from tensorkiln.frontend.onnx.registry import OLDEST_OPSET, register, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.analysis.float_sizes import truncated_sizes
from tensorkiln.ops.composites import activations, arithmetic, transcendental
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.conversions import Rounding, convert

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def _unary(name: str, function: Callable[[Value], Value], since: int = OLDEST_OPSET) -> None:
    def translate(x: Value) -> Value:
        return function(x)

    register(name, translate, since)


def _binary(name: str, function: Callable[[Value, Value], Value], since: int = OLDEST_OPSET) -> None:
    def translate(a: Value, b: Value) -> Value:
        return function(a, b)

    register(name, translate, since)


def _variadic(name: str, function: Callable[[Value, Value], Value]) -> None:
    def translate(*operands: Value) -> Value:
        return reduce(function, operands)

    register(name, translate)


_unary("Abs", ew.absolute)
_unary("Neg", ew.negate)
_unary("Sign", arithmetic.sign, 9)
_unary("Reciprocal", lambda x: ew.divide(1, x))
_unary("Sqrt", ew.sqrt)
_unary("Floor", ew.floor)
_unary("Ceil", ew.ceil)
_unary("Round", ew.round_even, 11)
_unary("IsNaN", ew.is_nan, 9)
_unary("Not", ew.bit_not)
_unary("BitwiseNot", ew.bit_not, 18)

_unary("Exp", ew.exp)
_unary("Expm1", transcendental.expm1, 29)
_unary("Log", ew.log)
_unary("Log1p", transcendental.log1p, 29)
_unary("Erf", ew.erf, 9)
_unary("Sin", ew.sin)
_unary("Cos", ew.cos)
_unary("Tan", transcendental.tan)
_unary("Asin", transcendental.asin)
_unary("Acos", transcendental.acos)
_unary("Atan", transcendental.atan)
_unary("Sinh", transcendental.sinh, 9)
_unary("Cosh", transcendental.cosh, 9)
_unary("Tanh", ew.tanh)
_unary("Asinh", transcendental.asinh, 9)
_unary("Acosh", transcendental.acosh, 9)
_unary("Atanh", transcendental.atanh, 9)

_unary("Relu", activations.relu)
_unary("Sigmoid", ew.sigmoid)
_unary("HardSwish", ew.hard_swish, 14)
_unary("Softplus", activations.softplus)
_unary("Softsign", activations.softsign)
_unary("Mish", activations.mish, 18)
_binary("PRelu", activations.leaky_relu)

_binary("Add", ew.add)
_binary("Sub", ew.subtract)
_binary("Mul", ew.multiply)
_binary("Div", ew.divide)
_binary("Pow", arithmetic.power)
_binary("Equal", ew.equal)
_binary("Less", ew.less)
_binary("LessOrEqual", ew.less_equal, 12)
_binary("Greater", lambda a, b: ew.less(b, a))
_binary("GreaterOrEqual", lambda a, b: ew.less_equal(b, a), 12)
_binary("And", ew.bit_and)
_binary("Or", ew.bit_or)
_binary("Xor", ew.bit_xor)
_binary("BitwiseAnd", ew.bit_and, 18)
_binary("BitwiseOr", ew.bit_or, 18)
_binary("BitwiseXor", ew.bit_xor, 18)

_variadic("Sum", ew.add)
_variadic("Max", ew.maximum)
_variadic("Min", ew.minimum)


@translates("Mean")
def mean(*operands: Value) -> Value:
    return ew.divide(reduce(ew.add, operands), len(operands))


@translates("Mod", 10)
def mod(a: Value, b: Value, *, fmod: Literal[0, 1] = 0) -> Value:
    return arithmetic.remainder(a, b) if fmod else arithmetic.modulo(a, b)


@translates("BitShift", 11)
def bit_shift(x: Value, count: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return arithmetic.shift_left(x, count) if direction == "LEFT" else arithmetic.shift_right(x, count)


@translates("IsInf", 10)
def is_inf(x: Value, *, detect_negative: bool = True, detect_positive: bool = True) -> Value:
    if detect_negative and detect_positive:
        return ew.equal(ew.absolute(x), np.inf)
    return ew.equal(x, np.inf if detect_positive else -np.inf if detect_negative else np.nan)


@translates("Where", 9)
def where(condition: Value, a: Value, b: Value) -> Value:
    return ew.where(condition, a, b)


@translates("Cast")
def cast(x: Value, *, to: DType, saturate: bool = True, round_mode: Rounding = "up") -> Value:
    sizes = truncated_sizes(x, to) if x.dtype.is_float and x.data is None and to in (I32, I64) else None
    return sizes or convert(x, to, saturate and to.bits == 8, round_mode)


@translates("BitCast", 26)
def bit_cast(x: Value, *, to: DType) -> Value:
    return ew.bitcast(x, to)


@translates("CastLike", 15)
def cast_like(x: Value, like: Value, *, saturate: bool = True, round_mode: Rounding = "up") -> Value:
    return cast(x, to=like.dtype, saturate=saturate, round_mode=round_mode)


@translates("Clip")
def clip_by_attributes(x: Value, *, min: float = -_LARGEST_FLOAT, max: float = _LARGEST_FLOAT) -> Value:
    return activations.clip(x, min, max)


@translates("Clip", 11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    return activations.clip(x, low, high)


@translates("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@translates("ThresholdedRelu", 10)
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ew.where(ew.less(alpha, x), x, 0)


@translates("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.elu(x, alpha)


@translates("Selu")
def selu(x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return ew.multiply(activations.elu(x, alpha), gamma)


@translates("Celu", 12)
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.celu(x, alpha)


@translates("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activations.hard_sigmoid(x, alpha, beta)


@translates("Gelu", 20)
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return ew.gelu(x) if approximate == "none" else ew.gelu_tanh(x)


@translates("Swish", 24)
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.swish(x, alpha)


@translates("Shrink", 9)
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return activations.shrink(x, lambd, bias)
