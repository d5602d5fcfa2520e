"""Elementwise primitives. Calling one broadcasts its operands, among which may be Python numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from tensorkiln.core import symbolic
from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import BOOL, F32, I32, I64, NATIVE_TYPES, U8, Array, DType
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.indexing import is_static
from tensorkiln.core.symbolic import Shape, Size, at_most
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel import algorithm, double_maths, expr, maths
from tensorkiln.kernel.algorithm import Stage, Tensor, compute
from tensorkiln.kernel.expr import Expr, Opcode
from tensorkiln.ops.primitives.primitive import Primitive
from tensorkiln.ops.primitives.reindex import broadcast_shapes, stretch

STORABLE = frozenset(DType)
ANY = frozenset(NATIVE_TYPES)
NUMBERS = ANY - {BOOL}
FLOATS = frozenset(dtype for dtype in ANY if dtype.is_float)
INTEGERS = NUMBERS - FLOATS
BITS = ANY - FLOATS
_MOST_UNDECIDED_COMPARISONS = 8
"""Enough for a shape. More are a mask, which one vector comparison makes faster than a formula for each element."""


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """Operands are scalars, or have one rank and on each axis the common size or 1."""
    columns = zip(*(shape for shape in shapes if shape), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def read_broadcast(operand: Tensor, position: Sequence[Size]) -> Expr:
    return operand[[0 if size == 1 else at for at, size in zip(position, operand.shape, strict=False)]]


@dataclass(frozen=True, eq=False)
class Elementwise(Primitive):
    label: str
    meaning: Callable[..., Array]
    formula: Callable[..., Expr]
    accepts: frozenset[DType] = NUMBERS
    result: DType | None = None
    """None: that of the operands."""
    on_sizes: Callable[..., Size | None] | None = None
    conditions: int = field(default=0, kw_only=True)
    """How many leading operands are boolean, whatever the others are."""

    @property
    def name(self) -> str:
        return self.label

    def __str__(self) -> str:
        return self.label

    __repr__ = __str__

    def __call__(self, *operands: Value | float) -> Value:
        values = [operand for operand in operands if isinstance(operand, Value)]
        graph = values[0].graph
        shape = broadcast_shapes(graph, *(value.shape for value in values))
        dtype = next((x.dtype for x in operands[self.conditions :] if isinstance(x, Value)), None)

        def fitted(x: Value | float) -> Value:
            if not isinstance(x, Value):
                return graph.constant(x, dtype)
            if (
                x.data is not None
                and x.data.size == 1
                and any(v.rank == len(shape) and v.scalar is None for v in values)
            ):
                return graph.constant(x.data.reshape(()))
            return stretch(x, shape) if x.rank else x

        return graph.add(self, *map(fitted, operands))

    def infer(self, *operands: TensorType) -> TensorType:
        dtype = operands[-1].dtype
        if any(operand.dtype != (BOOL if n < self.conditions else dtype) for n, operand in enumerate(operands)):
            raise ModelError(f"{self.label} cannot take {' and '.join(map(str, operands))}")
        if dtype not in self.accepts:
            raise UnsupportedError(f"{self.label} is not implemented for {dtype.value}")
        return TensorType(self.result or dtype, common_shape([operand.shape for operand in operands]))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        return self.meaning(*operands)

    def evaluate_sizes(self, *operands: Array) -> Array | None:
        if self.on_sizes is None:
            return None
        result = np.array(np.frompyfunc(self.on_sizes, len(operands), 1)(*operands), object)
        elements = result.ravel().tolist()
        is_mask = self.result == BOOL and result.size > _MOST_UNDECIDED_COMPARISONS and not is_static(elements)
        return None if None in elements or is_mask else result

    def algorithm(self, *operands: Tensor) -> Stage:
        shape = common_shape([operand.shape for operand in operands])
        return compute(self.label, shape, lambda *i: self.formula(*(read_broadcast(x, i) for x in operands)))


@dataclass(frozen=True, eq=False, repr=False)
class Mixed(Elementwise):
    """Each operand has a type of its own, which whoever makes the node has checked."""

    def infer(self, *operands: TensorType) -> TensorType:
        assert self.result
        return TensorType(self.result, common_shape([operand.shape for operand in operands]))


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(a / b)
    return np.asarray((a - np.fmod(a, b)) // b)


def _size_below(a: Size, b: Size) -> Size:
    """Among sizes, a boolean is 0 or 1."""
    return symbolic.minimum(symbolic.maximum(b - a, 0), 1)


def _sizes_differ(a: Size, b: Size) -> Size:
    return symbolic.maximum(_size_below(a, b), _size_below(b, a))


def _divide_sizes(a: Size, b: Size) -> Size | None:
    """Towards zero."""
    if b == 0 or not (at_most(0, b) or at_most(b, 0)):
        return None
    if not at_most(0, b):
        return _divide_sizes(-a, -b)
    return symbolic.floor_div(symbolic.maximum(a, 0), b) - symbolic.floor_div(symbolic.maximum(-a, 0), b)


def _choose_size(condition: Size, a: Size, b: Size) -> Size | None:
    """A number that stands for "to the end" would overflow the formula."""
    has_huge_number = any(isinstance(size, int) and abs(size) >= LARGEST_DIMENSION for size in (a, b))
    return None if has_huge_number and not isinstance(condition, int) else b + condition * (a - b)


def _on_flags(operation: Callable[..., Size]) -> Callable[..., Size | None]:
    """A bitwise operation, on sizes that are 0 or 1."""
    return lambda *sizes: operation(*sizes) if all(at_most(0, x) and at_most(x, 1) for x in sizes) else None


def _in_double(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x.astype(np.float64)).astype(x.dtype)


def _either(single: Callable[..., Expr], double: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *operands: (single if operands[0].dtype == F32 else double)(*operands)


def _erf(x: Array) -> Array:
    return np.asarray(np.vectorize(math.erf, [float])(x))


def _hard_swish(x: Expr) -> Expr:
    return x * expr.apply(Opcode.MIN, 1, expr.apply(Opcode.MAX, 0, expr.fma(x, 1 / 6, 0.5)))


add = Elementwise("add", np.add, operator.add, on_sizes=operator.add)
subtract = Elementwise("subtract", np.subtract, operator.sub, on_sizes=operator.sub)
multiply = Elementwise("multiply", np.multiply, operator.mul, on_sizes=operator.mul)
divide = Elementwise("divide", _divide, operator.truediv, on_sizes=_divide_sizes)
negate = Elementwise("negate", np.negative, operator.neg, on_sizes=operator.neg)
absolute = Elementwise("absolute", np.abs, maths.absolute, on_sizes=lambda size: symbolic.maximum(size, -size))
maximum = Elementwise("maximum", np.maximum, algorithm.greater, on_sizes=symbolic.maximum)
minimum = Elementwise("minimum", np.minimum, algorithm.lesser, on_sizes=symbolic.minimum)

equal = Elementwise("equal", np.equal, expr.equal, ANY, BOOL, lambda a, b: 1 - _sizes_differ(a, b))
less = Elementwise("less", np.less, operator.lt, NUMBERS, BOOL, _size_below)
less_equal = Elementwise("less_equal", np.less_equal, operator.le, NUMBERS, BOOL, lambda a, b: _size_below(a, b + 1))
is_nan = Elementwise("is_nan", np.isnan, lambda x: expr.not_equal(x, x), FLOATS, BOOL)
where = Elementwise("where", np.where, expr.select, STORABLE, on_sizes=_choose_size, conditions=1)

bit_and = Elementwise("and", np.bitwise_and, operator.and_, BITS, on_sizes=_on_flags(symbolic.minimum))
bit_or = Elementwise("or", np.bitwise_or, operator.or_, BITS, on_sizes=_on_flags(symbolic.maximum))
bit_xor = Elementwise("xor", np.bitwise_xor, operator.xor, BITS, on_sizes=_on_flags(_sizes_differ))
bit_not = Elementwise("not", np.invert, operator.invert, BITS, on_sizes=lambda size: -1 - size)

floor = Elementwise("floor", np.floor, maths.floor, FLOATS)
ceil = Elementwise("ceil", np.ceil, maths.ceil, FLOATS)
round_even = Elementwise("round_even", np.rint, maths.round_even, FLOATS)
sqrt = Elementwise("sqrt", np.sqrt, lambda x: expr.apply(Opcode.SQRT, x), FLOATS)

exp = Elementwise("exp", _in_double(np.exp), _either(maths.exp, double_maths.exp), FLOATS)
log = Elementwise("log", _in_double(np.log), _either(maths.log, double_maths.log), FLOATS)
power = Elementwise("power", np.power, _either(maths.power, double_maths.power), FLOATS)
sin = Elementwise("sin", _in_double(np.sin), _either(maths.sin, double_maths.sin), FLOATS)
cos = Elementwise("cos", _in_double(np.cos), _either(maths.cos, double_maths.cos), FLOATS)
atan2 = Elementwise("atan2", np.arctan2, maths.atan2, FLOATS)
tanh = Elementwise("tanh", _in_double(np.tanh), _either(maths.tanh, double_maths.tanh), FLOATS)
erf = Elementwise("erf", _in_double(_erf), _either(maths.erf, double_maths.erf), FLOATS)
sigmoid = Elementwise(
    "sigmoid", _in_double(lambda x: 1 / (1 + np.exp(-x))), _either(maths.sigmoid, double_maths.sigmoid), FLOATS
)
gelu = Elementwise(
    "gelu", _in_double(lambda x: x * (1 + _erf(x / 2**0.5)) / 2), _either(maths.gelu, double_maths.gelu), FLOATS
)
gelu_tanh = Elementwise(
    "gelu_tanh",
    _in_double(lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2),
    _either(maths.gelu_tanh, double_maths.gelu_tanh),
    FLOATS,
)
hard_swish = Elementwise("hard_swish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1), _hard_swish, FLOATS)


@cache
def cast_to(dtype: DType) -> Elementwise:
    def keep(size: Size) -> Size | None:
        if dtype == BOOL:
            return _sizes_differ(size, 0)
        # Shapes pass through int32 in many exports, and no single dimension is too large for it.
        return size if dtype in (I32, I64) else None

    return Elementwise(f"to_{dtype}", lambda x: x.astype(dtype.numpy), lambda x: x.cast(dtype), ANY, dtype, keep)


def cast(x: Value, dtype: DType) -> Value:
    """Between native types. `conversions.convert` takes the narrow ones too."""
    if x.dtype != dtype and dtype.is_narrow:
        raise UnsupportedError(f"computing in {dtype.value} is not implemented")
    return x if x.dtype == dtype else cast_to(dtype)(x)


@cache
def _bitcast_to(dtype: DType) -> Elementwise:
    return Elementwise(f"as_{dtype}", lambda x: x.view(dtype.numpy), lambda x: x.bitcast(dtype), STORABLE, dtype)


def bitcast(x: Value, dtype: DType) -> Value:
    if x.dtype.bits != dtype.bits:
        raise ModelError(f"cannot read the bits of {x.type} as {dtype}, which has another width")
    if dtype == BOOL:
        return cast(x if x.dtype == BOOL else bitcast(x, U8), BOOL)  # A stored boolean is 0 or 1.
    x = cast(x, U8) if x.dtype == BOOL else x
    return x if x.dtype == dtype else _bitcast_to(dtype)(x)


def copy(x: Value) -> Value:
    """A value that is equal to `x` but never merged with it, nor folded."""
    return x.graph.add_unfolded(Elementwise("copy", np.array, lambda x: x, STORABLE), x)


def is_copy(value: Value) -> bool:
    return isinstance(value.op, Elementwise) and value.op.label == "copy"
