"""The operators that work element by element."""

import math
from collections.abc import Callable

import torch
from torch import fx

from tensorkiln.core.dtypes import BOOL, F32, I32, I64, U8
from tensorkiln.frontend.torch.registry import Node, translates
from tensorkiln.frontend.torch.scalars import Operand, as_value, floor_divide, truncate
from tensorkiln.frontend.torch.tensors import element_type
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import activations, arithmetic, transcendental
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.conversions import widened
from tensorkiln.ops.primitives.reindex import reshape


def _number(x: Value) -> Value:
    """PyTorch adds, multiplies and orders booleans too."""
    return ew.cast(x, U8) if x.dtype == BOOL else x


def _promoting(function: Callable[..., Value], *names: str) -> None:
    @translates(*names)
    def translate(*operands: Operand, node: Node) -> Value:
        return function(*(_number(node.promoted(x)) for x in operands))


def _rounding(function: Callable[[Value], Value], name: str) -> None:
    _promoting(lambda x: function(x) if x.dtype.is_float else x, name)


def _comparing(function: Callable[[Value, Value], Value], name: str) -> None:
    @translates(f"{name}.Tensor", f"{name}.Scalar")
    def translate(a: Value, b: Operand, *, node: Node) -> Value:
        common = element_type(torch.result_type(*map(_stand_in, node.source.args)))
        return function(*(_number(widened(as_value(node.graph, x, common))) for x in (a, b)))


def _stand_in(argument: object) -> torch.Tensor:
    """Something that type promotion treats as it does this argument."""
    example = argument.meta["val"] if isinstance(argument, fx.Node) else argument
    if isinstance(example, torch.Tensor):
        return torch.empty((0,) * min(example.dim(), 1), dtype=example.dtype, device="cpu")
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(example), example)  # type: ignore


def _logical(function: Callable[..., Value], name: str) -> None:
    @translates(name)
    def translate(*operands: Value) -> Value:
        return function(*(ew.cast(x, BOOL) for x in operands))


def _bitwise(function: Callable[[Value, Value], Value], *names: str) -> None:
    _promoting(function, *(f"{name}.{overload}" for name in names for overload in ("Tensor", "Scalar")))


def _is_negative(x: Value) -> Value:
    """The sign bit, which tells the two zeros apart."""
    return ew.less(ew.bitcast(x, I32 if x.dtype == F32 else I64) if x.dtype.is_float else _number(x), 0)


def _with_sign_of(x: Value, sign: Value) -> Value:
    return ew.where(_is_negative(sign), ew.negate(ew.absolute(x)), ew.absolute(x))


def atan2(y: Value, x: Value) -> Value:
    rise, run = ew.absolute(y), ew.absolute(x)
    # Two zeros or two infinities have no quotient.
    slope = ew.where(ew.equal(rise, 0), ew.minimum(run, 0), ew.where(ew.equal(rise, run), 1, ew.divide(rise, run)))
    angle = transcendental.atan(slope)
    return _with_sign_of(ew.where(_is_negative(x), ew.subtract(math.pi, angle), angle), y)


_promoting(ew.absolute, "abs")
_promoting(ew.negate, "neg")
_promoting(lambda x: ew.where(ew.equal(x, x), arithmetic.sign(x), 0), "sign")
_promoting(lambda x: ew.divide(1, x), "reciprocal")
_promoting(ew.sqrt, "sqrt")
_promoting(lambda x: ew.divide(1, ew.sqrt(x)), "rsqrt")
_rounding(ew.floor, "floor")
_rounding(ew.ceil, "ceil")
_rounding(ew.round_even, "round")
_rounding(truncate, "trunc")

_promoting(ew.exp, "exp")
_promoting(lambda x: ew.power(2, x), "exp2")
_promoting(transcendental.expm1, "expm1")
_promoting(ew.log, "log")
_promoting(lambda x: ew.divide(ew.log(x), math.log(2)), "log2")
_promoting(lambda x: ew.divide(ew.log(x), math.log(10)), "log10")
_promoting(transcendental.log1p, "log1p")
_promoting(ew.erf, "erf")
_promoting(transcendental.erfc, "erfc")
_promoting(ew.sin, "sin")
_promoting(ew.cos, "cos")
_promoting(ew.tanh, "tanh")
for _name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"):
    _promoting(getattr(transcendental, _name), _name)
_promoting(atan2, "atan2")

_promoting(activations.relu, "relu")
_promoting(lambda x: activations.clip(x, 0, 6), "relu6")
_promoting(activations.clip, "hardtanh")
_promoting(activations.leaky_relu, "leaky_relu")
_promoting(ew.sigmoid, "sigmoid")
_promoting(activations.swish, "silu")
_promoting(activations.mish, "mish")
_promoting(ew.hard_swish, "hardswish")
_promoting(lambda x: activations.hard_sigmoid(x, 1 / 6, 0.5), "hardsigmoid")

_promoting(ew.multiply, "mul.Tensor", "mul.Scalar")
_promoting(ew.divide, "div.Tensor", "div.Scalar")
_promoting(floor_divide, "floor_divide", "floor_divide.Scalar")
_promoting(arithmetic.modulo, "remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
_promoting(arithmetic.remainder, "fmod.Tensor", "fmod.Scalar")
_promoting(arithmetic.power, "pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar")
_promoting(ew.maximum, "maximum")
_promoting(ew.minimum, "minimum")
_promoting(lambda a, b: ew.where(ew.bit_or(ew.less(b, a), ew.bit_not(ew.equal(b, b))), a, b), "fmax")
_promoting(lambda a, b: ew.where(ew.bit_or(ew.less(a, b), ew.bit_not(ew.equal(b, b))), a, b), "fmin")
_promoting(_with_sign_of, "copysign.Tensor", "copysign.Scalar")

_comparing(ew.equal, "eq")
_comparing(lambda a, b: ew.bit_not(ew.equal(a, b)), "ne")
_comparing(ew.less, "lt")
_comparing(ew.less_equal, "le")
_comparing(lambda a, b: ew.less(b, a), "gt")
_comparing(lambda a, b: ew.less_equal(b, a), "ge")

_logical(ew.bit_not, "logical_not")
_logical(ew.bit_and, "logical_and")
_logical(ew.bit_or, "logical_or")
_logical(ew.bit_xor, "logical_xor")
_bitwise(ew.bit_and, "bitwise_and")
_bitwise(ew.bit_or, "bitwise_or")
_bitwise(ew.bit_xor, "bitwise_xor")
_bitwise(arithmetic.shift_left, "__lshift__", "bitwise_left_shift")
_bitwise(arithmetic.shift_right, "__rshift__", "bitwise_right_shift")
translates("bitwise_not")(lambda x: ew.bit_not(x))
translates("_neg_view")(lambda x: ew.negate(x))
translates("signbit")(_is_negative)
translates("isnan")(lambda x: ew.is_nan(x if x.dtype.is_float else ew.cast(x, F32)))
translates("isinf")(lambda x: ew.equal(ew.absolute(x if x.dtype.is_float else ew.cast(x, F32)), math.inf))


def scaled(x: Value, factor: Operand) -> Value:
    return x if factor == 1 else ew.multiply(x, as_value(x.graph, factor, x.dtype))


@translates("add.Tensor", "add.Scalar")
def add(a: Operand, b: Operand, alpha: Operand = 1, *, node: Node) -> Value:
    return ew.add(_number(node.promoted(a)), scaled(_number(node.promoted(b)), alpha))


@translates("sub.Tensor", "sub.Scalar")
def subtract(a: Operand, b: Operand, alpha: Operand = 1, *, node: Node) -> Value:
    return ew.subtract(node.promoted(a), scaled(node.promoted(b), alpha))


@translates("div.Tensor_mode", "div.Scalar_mode")
def divide_and_round(a: Operand, b: Operand, *, rounding_mode: str | None, node: Node) -> Value:
    a, b = node.promoted(a), node.promoted(b)
    if rounding_mode == "floor":
        return floor_divide(a, b)
    return truncate(ew.divide(a, b)) if rounding_mode else ew.divide(a, b)


@translates("round.decimals")
def round_to_decimals(x: Value, *, decimals: int) -> Value:
    there, back = (ew.multiply, ew.divide) if decimals >= 0 else (ew.divide, ew.multiply)
    return back(ew.round_even(there(x, 10 ** abs(decimals))), 10 ** abs(decimals))


@translates("clamp", "clamp.Tensor")
def clamp(x: Value, low: Operand | None, high: Operand | None, *, node: Node) -> Value:
    bounds = (None if bound is None else node.promoted(bound) for bound in (low, high))
    return activations.clip(node.promoted(x), *bounds)


@translates("where.self")
def where(condition: Value, a: Operand, b: Operand, *, node: Node) -> Value:
    return ew.where(ew.cast(condition, BOOL), node.promoted(a), node.promoted(b))


@translates("gelu")
def gelu(x: Value, *, approximate: str) -> Value:
    return ew.gelu(x) if approximate == "none" else ew.gelu_tanh(x)


@translates("elu")
def elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    negative = ew.multiply(transcendental.expm1(scaled(x, input_scale)), alpha)
    return scaled(ew.where(ew.less(x, 0), negative, x), scale)


@translates("prelu")
def prelu(x: Value, slopes: Value) -> Value:
    shape = (slopes.type.elements, *[1] * (x.rank - 2)) if x.rank > 1 else ()
    return activations.leaky_relu(x, reshape(slopes, shape))
