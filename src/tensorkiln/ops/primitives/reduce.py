"""Reductions, and the two row-wise primitives that are built around them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import BOOL, F32, Array, dtype_of
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.symbolic import Shape, Size, maximum, minimum, product
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel import maths
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, axes_of, compute
from tensorkiln.kernel.expr import Expr, Index, Opcode, apply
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
