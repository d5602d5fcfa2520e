"""Index maps: reshape, transpose, slice, broadcast and the like are one primitive, and chains of them are one map."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import accumulate
from operator import mul

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import ModelError
from tensorkiln.core.indexing import evaluate_over, flatten, stride_along, unflatten
from tensorkiln.core.symbolic import (
    Quotient,
    Shape,
    Size,
    Substitution,
    at_most,
    maximum,
    minimum,
    product,
    symbols_of,
    terms_of,
)
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Stage, Tensor, axes_of, define
from tensorkiln.ops.primitives.primitive import Primitive

DEEPEST_NESTING = 8
"""Shuffles that do not cancel make formulas that double in size with each, and proofs about them as slow."""


@dataclass(frozen=True)
class Reindex(Primitive):
    """`result[i0, i1, ...] = x[indices]`."""

    computes = False
    shape: Shape = field(repr=False)
    indices: Shape
    inverse: Shape | None = field(default=None, repr=False)
    """Where `x[i0, i1, ...]` goes, if every element goes to exactly one place."""

    @property
    def sizes(self) -> Shape:
        axes = set(axes_of(self.shape))
        return tuple(symbol for at in self.indices for symbol in symbols_of(at) - axes)

    @property
    def nesting(self) -> int:
        """How deep the divisions, remainders and clamps in its indices go."""
        formulas = (at for at in self.indices if not isinstance(at, int))
        return max((at.depth - max(symbol.depth for symbol in at.symbols) for at in formulas), default=0)

    def source_of(self, position: Sequence[Size]) -> Shape:
        return tuple(map(Substitution(dict(zip(axes_of(self.shape), position, strict=True))), self.indices))

    def destination_of(self, position: Sequence[Size], source_shape: Shape) -> Shape:
        assert self.inverse is not None
        return tuple(map(Substitution(dict(zip(axes_of(source_shape), position, strict=True))), self.inverse))

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].dtype, self.shape)

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        (x,), shape, axes = operands, dimensions.shape(self.shape), axes_of(self.shape)
        indices = [dimensions.substitute(at) for at in self.indices]
        if 0 in shape:
            return np.empty(shape, x.dtype)
        # Weights are large, so give a view of them wherever strides can express the map.
        for source, position in ((x, indices), (None, [flatten(indices, x.shape)])) if x.dtype != object else ():
            slopes = [[stride_along(at, axis) for at in position] for axis in axes]
            if all(isinstance(slope, int) for row in slopes for slope in row):
                source = x.ravel() if source is None else source
                first = np.asarray(source[tuple(slice(terms_of(at).get((), 0), None) for at in position)])
                strides = [int(np.dot(np.array(row, np.int64), source.strides)) for row in slopes]
                opaque = first.view(f"V{x.itemsize}")  # `as_strided` cannot describe every type of `ml_dtypes`.
                return np.lib.stride_tricks.as_strided(opaque, shape, strides, writeable=False).view(x.dtype)
        grid = dict(zip(axes, np.indices(shape, sparse=True), strict=True))
        return np.broadcast_to(np.asarray(x[tuple(evaluate_over(at, grid) for at in indices)], x.dtype), shape)

    def evaluate_sizes(self, *operands: Array) -> Array | None:
        return None if self.sizes else self.evaluate(Dimensions({}), *operands)

    def algorithm(self, *operands: Tensor) -> Stage:
        return define("view", axes_of(self.shape), operands[0][self.indices])


def apply_map(x: Value, op: Reindex) -> Value:
    """Add an index map, merged with one that made `x` unless their formulas are too deep already."""
    if isinstance(x.op, Reindex) and x.op.nesting + op.nesting <= DEEPEST_NESTING:
        first, (source,) = x.op, x.operands
        inverse = None if first.inverse is None or op.inverse is None else op.destination_of(first.inverse, x.shape)
        x, op = source, Reindex(op.shape, first.source_of(op.indices), inverse)
    axes = axes_of(op.shape)
    if op.shape == x.shape and all(at is axis or axis.high == 0 for at, axis in zip(op.indices, axes, strict=True)):
        return x
    return x.graph.add(op, x)


def reindex(x: Value, shape: Sequence[Size], source_of: Callable[..., Sequence[Size]]) -> Value:
    """`result[i, j, ...] = x[source_of(i, j, ...)]`. Every index must be inside `x`."""
    return apply_map(x, Reindex(tuple(shape), tuple(source_of(*axes_of(shape)))))


def transpose(x: Value, order: Sequence[int]) -> Value:
    """Axis `n` of the result is axis `order[n]` of `x`."""
    if sorted(order) != list(range(x.rank)):
        raise ModelError(f"{list(order)} is not an order of the axes of {x.type}")
    shape = tuple(x.shape[axis] for axis in order)
    new, old = axes_of(shape), axes_of(x.shape)
    return apply_map(x, Reindex(shape, tuple(new[n] for n in inverse_order(order)), tuple(old[axis] for axis in order)))


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(destination % x.rank, order.pop(source))
    return transpose(x, order)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    new = tuple(shape)
    message = f"cannot reshape {x.type} to [{', '.join(map(str, new))}]"
    x.graph.require_equal(x.type.elements, product(new), message)
    if (rounded := _as_multiples(x.shape, new)) != x.shape:
        x = respell(x, rounded)
    return apply_map(x, Reindex(new, _same_position(new, x.shape), _same_position(x.shape, new)))


def _as_multiples(old: Shape, new: Shape) -> Shape:
    """The old shape with `k * (n // k)` for each `n` that the new one splits so, as `[h // 2, 2, w // 2, 2]` does.

    None is larger than before, so if their product is the same, each is. Positions then need no division by `n`.
    """
    if product(old) == product(new):
        return old
    parts = {size.left: size * size.right for size in new if isinstance(size, Quotient)}
    rounded = tuple(parts.get(size, size) for size in old)
    return rounded if product(rounded) == product(new) else old


def _same_position(shape: Shape, other: Shape) -> Shape:
    """The index into `other` with the same row-major position, worked out for each run of axes that the two share."""
    axes = axes_of(shape)
    ends, other_ends = (list(accumulate(s, mul)) for s in (shape, other))
    indices: list[Size] = []
    start = 0
    for stop, end in enumerate(ends, 1):
        if stop < len(shape) and end in other_ends[len(indices) : -1] and end != 0:
            run = other[len(indices) : other_ends.index(end, len(indices)) + 1]
            indices += unflatten(flatten(axes[start:stop], shape[start:stop]), run)
            start = stop
    return (*indices, *unflatten(flatten(axes[start:], shape[start:]), other[len(indices) :]))


def slice_axis(x: Value, axis: int, start: Size, length: Size, stride: int = 1) -> Value:
    """`length` elements from `start`, all of which must be inside `x`."""
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return reindex(x, shape, lambda *i: (*i[:axis], start + stride * i[axis], *i[axis + 1 :]))


def respell(x: Value, shape: Sequence[Size]) -> Value:
    """`x` with other formulas for its sizes, which the caller has required to be equal."""
    return apply_map(x, Reindex(tuple(shape), axes_of(shape), axes_of(x.shape)))


def with_shape(x: Value, shape: Shape, message: str) -> Value:
    """`x` respelled as a shape that it must have. Where that depends on the dimensions, prepare checks it."""
    x.graph.require_shape(x.shape, shape, message)
    return respell(x, shape)


def with_rank(x: Value, rank: int) -> Value:
    """`x` with leading axes of size 1."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape) if x.rank < rank else x


def broadcast_shapes(graph: Graph, *shapes: Shape) -> Shape:
    """The shape that these broadcast to. Where that depends on the dimensions, prepare checks it."""
    message = f"cannot broadcast {' with '.join(str(list(shape)) for shape in shapes)}"
    result: list[Size] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [size for size in dict.fromkeys(shape[axis] for shape in shapes if len(shape) >= -axis) if size != 1]
        # A size that cannot be 1 decides. Between several that can, the largest does.
        fixed = [size for size in sizes if size == 0 or at_most(2, size)]
        common = (
            next((size for size in fixed if isinstance(size, int)), fixed[0])
            if fixed
            else reduce(maximum, sizes or [1])
        )
        for size in (size for size in sizes if size is not common):
            graph.require(-minimum(_distance(size, common), _distance(size, 1)), message)
        result.append(common)
    return tuple(result)


def _distance(a: Size, b: Size) -> Size:
    return maximum(a - b, b - a)


def stretch(x: Value, shape: Shape) -> Value:
    """`x` at the rank of a shape that it broadcasts to, with each axis either as there or of size 1."""
    x = with_rank(x, len(shape))
    return _repeat_to(x, tuple(1 if own == 1 else size for own, size in zip(x.shape, shape, strict=True)))


def broadcast_to(x: Value, shape: Sequence[Size]) -> Value:
    """`x` broadcast with `shape`, in both directions."""
    common = broadcast_shapes(x.graph, x.shape, tuple(shape))
    return _repeat_to(with_rank(x, len(common)), common)


def _repeat_to(x: Value, shape: Shape) -> Value:
    def source(at: Size, own: Size, size: Size) -> Size:
        return at if own == size or at_most(2, own) else minimum(at, own - 1)

    return x if x.shape == shape else reindex(x, shape, lambda *i: list(map(source, i, x.shape, shape)))
