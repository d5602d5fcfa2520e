"""Python's arithmetic on the numbers of a program.

Integers that follow from the dimensions stay `Size`s, and comparisons of them `Condition`s, so that prepare works them
out. Any other number that is not known is a tensor of rank 0.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from tensorkiln.core.dtypes import BOOL, F64, I64, DType
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.symbolic import Polynomial, Size, at_most, maximum, minimum, product
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.analysis.float_sizes import truncated_sizes
from tensorkiln.ops.analysis.measured import measured_sizes
from tensorkiln.ops.composites import arithmetic
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.conversions import convert


@dataclass(frozen=True)
class Condition:
    """True where the margin is at least zero."""

    margin: Size


Operand: TypeAlias = Value | Size | float | Condition


def as_value(graph: Graph, x: Operand, dtype: DType) -> Value:
    if isinstance(x, Condition):
        x = ew.less_equal(0, graph.sizes(x.margin))
    elif isinstance(x, Polynomial):
        x = graph.sizes(x)
    elif isinstance(x, complex):
        raise UnsupportedError("a complex number is not implemented here")
    elif not isinstance(x, Value):
        x = graph.constant(np.asarray(x))
    return convert(x, dtype)


def as_tensor(graph: Graph, x: Operand) -> Value:
    """A number gets the type that Python has it in."""
    dtype = BOOL if isinstance(x, bool | Condition) else F64 if isinstance(x, float) else I64
    return x if isinstance(x, Value) else as_value(graph, x, dtype)


def as_size(x: Value | Size) -> Size:
    return measured_sizes(x, "size")[0] if isinstance(x, Value) else x


def require(graph: Graph, condition: Operand, message: str) -> None:
    if isinstance(condition, Condition):
        graph.require(condition.margin, message)
    else:
        graph.add_check(as_value(graph, condition, BOOL), message)


def truncate(x: Value) -> Value:
    return ew.where(ew.less(x, 0), ew.ceil(x), ew.floor(x)) if x.dtype.is_float else x


def floor_divide(a: Value, b: Value) -> Value:
    """As in Python, where 1 // 0.1 is 9 although the quotient rounds to 10."""
    quotient = ew.divide(ew.subtract(a, arithmetic.modulo(a, b)), b)
    if not a.dtype.is_float:
        return quotient
    return ew.where(ew.equal(b, 0), ew.divide(a, b), ew.round_even(quotient))


def _whole(rounding: Callable[[Value], Value]) -> Callable[[Value], Value]:
    def to_integer(x: Value) -> Value:
        return (truncated_sizes(rounding(x), I64) or ew.cast(rounding(x), I64)) if x.dtype.is_float else x

    return to_integer


def _if_positive(divide: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size | None]:
    return lambda a, b: divide(a, b) if at_most(0, b) and b != 0 else None


_ON_SIZES: dict[object, Callable[..., Size | Condition | None]] = {
    **{same: same for same in (operator.add, operator.sub, operator.mul, operator.neg)},
    **dict.fromkeys((operator.pos, math.floor, math.ceil, math.trunc, round, torch.sym_int), lambda a: a),
    operator.floordiv: _if_positive(operator.floordiv),
    operator.mod: _if_positive(operator.mod),
    operator.pow: lambda a, b: product([a] * b) if isinstance(b, int) and b >= 0 else None,
    operator.abs: lambda a: maximum(a, -a),
    torch.sym_max: maximum,
    torch.sym_min: minimum,
    operator.ge: lambda a, b: Condition(a - b),
    operator.gt: lambda a, b: Condition(a - b - 1),
    operator.le: lambda a, b: Condition(b - a),
    operator.lt: lambda a, b: Condition(b - a - 1),
    operator.eq: lambda a, b: Condition(minimum(a - b, b - a)),
    operator.ne: lambda a, b: Condition(maximum(a - b, b - a) - 1),
}
_ON_MARGINS: dict[object, Callable[..., Size]] = {
    operator.and_: minimum,
    operator.or_: maximum,
    torch.sym_not: lambda margin: -margin - 1,
}
_ON_VALUES: dict[object, Callable[..., Value]] = {
    operator.add: ew.add,
    operator.sub: ew.subtract,
    operator.mul: ew.multiply,
    operator.neg: ew.negate,
    operator.pos: lambda a: a,
    operator.abs: ew.absolute,
    operator.truediv: lambda a, b: ew.divide(ew.cast(a, F64), ew.cast(b, F64)),
    operator.floordiv: floor_divide,
    operator.mod: arithmetic.modulo,
    operator.pow: arithmetic.power,
    operator.ge: lambda a, b: ew.less_equal(b, a),
    operator.gt: lambda a, b: ew.less(b, a),
    operator.le: ew.less_equal,
    operator.lt: ew.less,
    operator.eq: ew.equal,
    operator.ne: lambda a, b: ew.bit_not(ew.equal(a, b)),
    operator.and_: ew.bit_and,
    operator.or_: ew.bit_or,
    math.floor: _whole(ew.floor),
    math.ceil: _whole(ew.ceil),
    math.trunc: _whole(lambda a: a),
    round: _whole(ew.round_even),
    torch.sym_int: _whole(lambda a: a),
    torch.sym_float: lambda a: ew.cast(a, F64),
    torch.sym_max: ew.maximum,
    torch.sym_min: ew.minimum,
    torch.sym_not: lambda a: ew.equal(a, 0),
    torch.sym_ite: lambda condition, a, b: ew.where(ew.cast(condition, BOOL), a, b),
    torch.sym_sqrt: lambda a: ew.sqrt(ew.cast(a, F64)),
}


def is_arithmetic(function: object) -> bool:
    return function in _ON_VALUES or function is torch.sym_sum


def calculate(graph: Graph, function: object, *operands: Any) -> Any:
    """`function` is one of Python's or PyTorch's on numbers."""
    if function is torch.sym_sum:
        total = 0
        for term in operands[0] if isinstance(operands[0], list | tuple) else operands:
            total = calculate(graph, operator.add, total, term)
        return total
    if function in _ON_MARGINS and all(isinstance(x, Condition) for x in operands):
        return Condition(_ON_MARGINS[function](*(x.margin for x in operands)))
    are_sizes = function in _ON_SIZES and all(isinstance(x, Size) for x in operands)
    if are_sizes and (size := _ON_SIZES[function](*operands)) is not None:
        return size
    is_real = any(x.dtype.is_float if isinstance(x, Value) else isinstance(x, float) for x in operands)
    result = _ON_VALUES[function](*(as_value(graph, x, F64 if is_real else I64) for x in operands))
    if result.scalar is not None:
        return result.scalar
    return result if (known := result.known_sizes) is None else known.item()
