"""Reductions, and the two row-wise primitives that are built around them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import BOOL, F32, I32, I64, Array, DType, dtype_of
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.symbolic import Shape, Size, at_most, maximum, minimum, product
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel import maths
from tensorkiln.kernel.algorithm import (
    Reducer,
    Reduction,
    Stage,
    Tensor,
    TupleReducer,
    Values,
    axes_of,
    compute,
    define,
)
from tensorkiln.kernel.expr import Expr, Index, Opcode, apply, constant, equal, select
from tensorkiln.kernel.tuples import integer_like, tuple_of
from tensorkiln.ops.primitives.elementwise import cast, divide, exp, subtract
from tensorkiln.ops.primitives.primitive import Primitive

_ON_SIZES: dict[Reducer, Callable[[Size, Size], Size]] = {
    Reducer.SUM: operator.add,
    Reducer.PRODUCT: operator.mul,
    Reducer.MAX: maximum,
    Reducer.MIN: minimum,
}
UFUNCS: dict[Reducer, np.ufunc] = {
    Reducer.SUM: np.add,
    Reducer.PRODUCT: np.multiply,
    Reducer.MAX: np.maximum,
    Reducer.MIN: np.minimum,
    Reducer.MAX_NUMBER: np.fmax,
}


@dataclass(frozen=True)
class Reduce(Primitive):
    """The reduced axes stay, with size 1."""

    reducer: Reducer
    axes: tuple[int, ...]

    def __str__(self) -> str:
        return f"reduce_{self.reducer.value}<axes={self.axes}>"

    def _shape(self, shape: Shape) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if x.dtype == BOOL and self.reducer in (Reducer.SUM, Reducer.PRODUCT):
            raise UnsupportedError(f"a {self.reducer.value} of booleans is not defined")
        return TensorType(x.dtype, self._shape(x.shape))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        (x,) = operands
        identity = self.reducer.identity(dtype_of(x)).value
        wide = np.float64 if x.dtype.kind == "f" else x.dtype
        return np.asarray(UFUNCS[self.reducer].reduce(x, self.axes, wide, keepdims=True, initial=identity))

    def evaluate_sizes(self, *operands: Array) -> Array | None:
        (x,) = operands
        if self.reducer not in _ON_SIZES or not x.size:
            return None
        for axis in self.axes:
            x = np.frompyfunc(_ON_SIZES[self.reducer], 2, 1).reduce(x, axis, keepdims=True)
        return x

    def algorithm(self, *operands: Tensor) -> Stage:
        (x,) = operands
        inner = dict(zip(self.axes, axes_of([x.shape[axis] for axis in self.axes], "r"), strict=True))

        def element(*i: Size) -> Reduction:
            return Reduction(self.reducer, tuple(inner.values()), x[[inner.get(n, at) for n, at in enumerate(i)]])

        return compute("total", self._shape(x.shape), element)


def reduce(reducer: Reducer, x: Value, axes: Iterable[int]) -> Value:
    needed = tuple(sorted({axis for axis in axes if x.shape[axis] != 1}))
    return x.graph.add(Reduce(reducer, needed), x) if needed else x


@dataclass(frozen=True)
class Peak(TupleReducer):
    """The maximum of values that are not NaN, and its first or last position."""

    last: bool
    dtype: DType
    position_dtype: DType

    @property
    def identities(self) -> Values:
        """If no term exceeds this value then all tie with it, so the first of them is at position 0."""
        return Reducer.MAX.identity(self.dtype), constant(self.position_dtype, 0)

    def combine_values(self, totals: Values, terms: Values) -> Values:
        (best, best_at), (value, at) = totals, terms
        wins_tie = at > best_at if self.last else at < best_at
        wins = (value > best) | (equal(value, best) & wins_tie)
        return apply(Opcode.MAX, value, best), select(wins, at, best_at)

    def extend_values(self, totals: Values, terms: Values) -> Values:
        (best, best_at), (value, at) = totals, terms
        return apply(Opcode.MAX, value, best), select(value >= best if self.last else value > best, at, best_at)


def _rank(x: Expr, extreme: Reducer) -> Expr:
    """An integer of at least 32 bits that grows towards the extreme. The zeros tie, and so do all NaNs, at the top.

    With NaN dealt with here, each step of a search waits only for an integer maximum.
    """
    if not x.dtype.is_float:
        wide = x if x.dtype.bytes >= I32.bytes else x.cast(I32)
        return wide if extreme == Reducer.MAX else ~wide
    bits = integer_like(x.dtype)
    least_nan = np.array(np.inf, x.dtype.numpy).view(bits.numpy).item() + 1
    magnitude = apply(Opcode.MIN, x.bitcast(bits) & bits.limits[1], least_nan)
    return select(x < 0 if extreme == Reducer.MAX else x > 0, -magnitude, magnitude)


@dataclass(frozen=True)
class ArgReduce(Reduce):
    """Where on its one axis the maximum or the minimum first occurs, or last. As in NumPy, NaN beats every number."""

    last: bool

    def __str__(self) -> str:
        return f"arg_{self.reducer.value}<axis={self.axes[0]}{', last' * self.last}>"

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(I64, self._shape(operands[0].shape))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        (x,), (axis,) = operands, self.axes
        find = np.argmax if self.reducer == Reducer.MAX else np.argmin
        found = find(np.flip(x, axis) if self.last else x, axis, keepdims=True)
        return np.asarray(x.shape[axis] - 1 - found if self.last else found, np.int64)

    def evaluate_sizes(self, *operands: Array) -> Array | None:
        return None

    def algorithm(self, *operands: Tensor) -> Stage:
        (x,), (axis,) = operands, self.axes
        (along,) = axes_of([x.shape[axis]], "r")
        kept = axes_of(self._shape(x.shape))
        rank = _rank(x[*kept[:axis], along, *kept[axis + 1 :]], self.reducer)
        # Ranks and positions of one width fill the same lanes, so one mask serves both.
        fits_32_bits = rank.dtype.bytes == I32.bytes and at_most(along, int(I32.limits[1]))
        peak = Peak(self.last, rank.dtype, I32 if fits_32_bits else I64)
        best = define("best", kept, Reduction(peak, (along,), tuple_of(rank, Index(along).cast(peak.position_dtype))))
        _, position = peak.values(best[kept])
        return define("position", kept, position.cast(I64))


def mean(x: Value, axes: Iterable[int]) -> Value:
    chosen = set(axes)
    count = x.graph.sizes(product(x.shape[axis] for axis in chosen))
    return divide(reduce(Reducer.SUM, x, chosen), cast(count, x.dtype))


def _over_row(name: str, reducer: Reducer, shape: Shape, term: Callable[..., Expr]) -> Stage:
    along = axes_of(shape[-1:], "r")
    return compute(name, shape[:-1], lambda *row: Reduction(reducer, along, term(*row, *along)))


def softmax_parts(x: Tensor) -> tuple[Stage, Stage]:
    """The numerators of a softmax over the last axis, and what to multiply each row of them by."""
    peak = _over_row("peak", Reducer.MAX_NUMBER, x.shape, lambda *i: x[i])
    weight = compute("weight", x.shape, lambda *i: maths.exp_nonpositive(x[i] - peak[i[:-1]]))
    total = _over_row("total", Reducer.SUM, x.shape, lambda *i: weight[i])
    return weight, compute("scale", total.shape, lambda *row: 1 / total[row])


def numpy_softmax(x: Array) -> Array:
    weights = np.exp(x.astype(np.float64) - x.max(-1, keepdims=True, initial=-np.inf))
    return np.asarray(weights / weights.sum(-1, keepdims=True), x.dtype)


@dataclass(frozen=True)
class Softmax(Primitive):
    """Over the last axis, in float32."""

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        return numpy_softmax(operands[0])

    def algorithm(self, *operands: Tensor) -> Stage:
        weight, scale = softmax_parts(operands[0])
        return compute("softmax", weight.shape, lambda *i: weight[i] * scale[i[:-1]])


def softmax(x: Value, axis: int) -> Value:
    if axis == x.rank - 1 and x.dtype == F32:
        return x.graph.add(Softmax(), x)
    weights = exp(subtract(x, reduce(Reducer.MAX_NUMBER, x, [axis])))
    return divide(weights, reduce(Reducer.SUM, weights, [axis]))


@dataclass(frozen=True)
class LogSoftmax(Primitive):
    """Over the last axis, in float32."""

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        shifted = operands[0].astype(np.float64) - operands[0].max(-1, keepdims=True, initial=-np.inf)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))

    def algorithm(self, *operands: Tensor) -> Stage:
        (x,) = operands
        peak = _over_row("peak", Reducer.MAX_NUMBER, x.shape, lambda *i: x[i])
        total = _over_row("total", Reducer.SUM, x.shape, lambda *i: maths.exp_nonpositive(x[i] - peak[i[:-1]]))
        excess = compute("excess", total.shape, lambda *row: maths.log(total[row]))
        return compute("log_softmax", x.shape, lambda *i: x[i] - peak[i[:-1]] - excess[i[:-1]])


@dataclass(frozen=True)
class Normalize(Primitive):
    """Divides each row by its root mean square, after taking off its mean if `centered`.

    Importers spell norms out, and a pass finds those over the last axis.
    """

    centered: bool
    epsilon: float

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        x = operands[0].astype(np.float64)
        x = x - x.sum(-1, keepdims=True) / x.shape[-1] if self.centered else x
        return np.asarray(x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + self.epsilon))

    def algorithm(self, *operands: Tensor) -> Stage:
        (x,) = operands
        count = Index(x.shape[-1]).cast(x.dtype)
        total = _over_row("total", Reducer.SUM, x.shape, lambda *i: x[i])
        center = compute("center", total.shape, lambda *row: total[row] / count)

        def deviation(*i: Size) -> Expr:
            return x[i] - center[i[:-1]] if self.centered else x[i]

        # A second pass over a row that is in L1 costs little, and E[x²] - E[x]² would cancel.
        squares = _over_row("squares", Reducer.SUM, x.shape, lambda *i: deviation(*i) * deviation(*i))
        scale = compute("scale", total.shape, lambda *row: 1 / apply(Opcode.SQRT, squares[row] / count + self.epsilon))
        return compute("normalized", x.shape, lambda *i: deviation(*i) * scale[i[:-1]])
