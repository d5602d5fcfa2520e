"""The operators that add to a cache, and the pairs of an input and an output that share its buffer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.symbolic import Shape, Size, Symbol
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Dimensions, Op, TensorType
from tensorkiln.kernel.algorithm import Stage, Tensor, alias, axes_of
from tensorkiln.kernel.expr import Expr, Index, constant, guard, lookup, select
from tensorkiln.kernel.updates import add_update
from tensorkiln.ops.primitives.control import Branch, Result
from tensorkiln.ops.primitives.movement import Concat


@dataclass(frozen=True)
class Append(Op):
    """The first operand, with the second written into it from `start` on. Its result must share the first's memory."""

    axis: int
    start: Size

    @property
    def sizes(self) -> Shape:
        return (self.start,)

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        result, new, start = operands[0].copy(), operands[1], dimensions.size(self.start)
        result.swapaxes(0, self.axis)[start : start + new.shape[self.axis]] = new.swapaxes(0, self.axis)
        return result


@dataclass(frozen=True)
class Grow(Append):
    """A concatenation in the memory of its first operand, a loop's state, which the plan gives room to spare.

    The axes before `axis` have size 1, so no element moves.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        return Concat(self.axis).infer(*operands)

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)


@dataclass(frozen=True)
class Extend(Op):
    """For each sequence `n`, the first `filled[n]` entries of a cache, then the new ones, then zeros up to `length`.

    The operands are `cache` and `new`, as `[batch, heads, entries, size]`, and `filled`. It has no kernel: before the
    passes it becomes a `RaggedAppend` if the cache is state, and else a gather.
    """

    length: Size

    @property
    def sizes(self) -> Shape:
        return (self.length,)

    def infer(self, *operands: TensorType) -> TensorType:
        batch, heads, _, size = operands[1].shape
        return TensorType(operands[1].dtype, (batch, heads, self.length, size))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        cache, new, filled = operands
        length = dimensions.size(self.length)
        result = np.zeros((*new.shape[:2], length, new.shape[3]), new.dtype)
        result[:, :, : cache.shape[2]] = cache[:, :, :length]
        return _written(result, new, filled, length)


@dataclass(frozen=True)
class RaggedAppend(Append):
    """`Extend` in place, in a buffer whose longest sequence may have `start` entries before and `length` after."""

    length: Size

    @property
    def sizes(self) -> Shape:
        return self.start, self.length

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        buffer, new, filled = operands
        return _written(buffer.copy(), new, filled, dimensions.size(self.length))

    def algorithm(self, buffer: Tensor, new: Tensor, filled: Tensor) -> Stage:
        batch, heads, count, size = new.shape
        axes = sequence, position, head, channel = axes_of((batch, self.length, heads, size))
        offset, zero = Index(position) - filled[sequence], constant(new.dtype, 0)
        entry: Expr = zero
        if count != 0:
            found = lookup("entry", offset, count, lambda at: new[sequence, head, at, channel])
            entry = guard([count - 1], select(offset < Index(count), found, zero), zero)
        result = alias("appended", buffer)
        result.is_in_place = True
        is_new = filled[sequence] <= Index(position)
        add_update(result, axes, (sequence, head, position, channel), lambda _: entry, axes, {position: is_new})
        return result


def _written(cache: Array, new: Array, filled: Array, length: int) -> Array:
    for entries, added, start in zip(cache, new, filled.clip(0, length), strict=True):
        rest = entries[:, start:length]
        rest[...] = 0
        rest[:, : added.shape[1]] = added[:, : rest.shape[1]]
    return cache


@dataclass(frozen=True)
class Growth:
    """The buffer has `room` positions on the axis. A call finds `before` of them filled, and leaves `after`."""

    axis: int
    room: Symbol
    before: Symbol
    after: Size


@dataclass(frozen=True)
class StatePair:
    input: str
    output: str
    growth: Growth | None


def is_filled_buffer(value: Value) -> bool:
    """Whether it is a state's buffer after an `Append`, which may be inside a branch."""
    if isinstance(value.op, Result) and isinstance(branch := value.operands[0].op, Branch):
        return is_filled_buffer(branch.then.outputs[str(value.op.number)])
    return isinstance(value.op, Append) and not isinstance(value.op, Grow)


def is_grown(value: Value) -> bool:
    """Whether it is a loop's state after a `Grow`, which may be inside a branch."""
    if isinstance(value.op, Result) and isinstance(branch := value.operands[0].op, Branch):
        return is_grown(branch.then.outputs[str(value.op.number)])
    return isinstance(value.op, Grow)
