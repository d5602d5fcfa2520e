"""Where the elements of a tensor pass a test, as far as that follows from their positions.

It sees through comparisons of positions, constant bands and triangles, and whatever views, selections and arithmetic
with scalars an exporter puts around those.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensorkiln.core.dtypes import BOOL, I32, I64, Array, DType
from tensorkiln.core.symbolic import Shape, Size, at_most
from tensorkiln.graph.graph import Value
from tensorkiln.graph.leaves import KnownSizes
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.elementwise import Elementwise
from tensorkiln.ops.primitives.movement import Iota
from tensorkiln.ops.primitives.reindex import Reindex

Test: TypeAlias = Callable[[Array], Array]

_DEEPEST = 16
"""Nodes behind the tensor. Selections fork the search, so it has to end."""


@dataclass(frozen=True)
class Places:
    """Positions at which no margin is negative: all of those if it is exact, and else some."""

    margins: tuple[Size, ...] = ()
    is_exact: bool = True

    def __and__(self, other: Places) -> Places:
        if _NOWHERE in (self, other):
            return _NOWHERE
        return Places(tuple(dict.fromkeys(self.margins + other.margins)), self.is_exact and other.is_exact)

    def __or__(self, other: Places) -> Places:
        if _NOWHERE in (self, other):
            return other if self == _NOWHERE else self
        return Places(tuple(margin for margin in self.margins if margin in other.margins), is_exact=False)


_NOWHERE, _UNKNOWN = Places((-1,)), Places(is_exact=False)


def broadcast_position(operand: Value, at: Shape) -> Shape:
    return tuple(0 if size == 1 else place for place, size in zip(at, operand.shape, strict=False))


def uniform_value(x: Value) -> Array | None:
    """The one number that fills a constant, or a view of one."""
    data = (x.operands[0] if isinstance(x.op, Reindex) else x).data
    if data is None or not data.size or not (data == data.flat[0]).all():
        return None
    return np.asarray(data.flat[0])


def places_where(x: Value, at: Shape, test: Test, depth: int = _DEEPEST) -> Places:
    """The margins are in terms of the symbols in `at`, which is a position in `x`."""
    if x.data is not None:
        with np.errstate(all="ignore"):
            return _band(np.asarray(test(x.data)), at)
    if isinstance(x.op, Reindex) and depth:
        return places_where(x.operands[0], x.op.source_of(at), test, depth - 1)
    if not isinstance(op := x.op, Elementwise) or not depth:
        return _UNKNOWN

    def behind(operand: Value, inner: Test) -> Places:
        return places_where(operand, broadcast_position(operand, at), inner, depth - 1)

    if op in (ew.less, ew.less_equal):
        left, right = (_formula(each, broadcast_position(each, at), depth) for each in x.operands)
        if left is not None and right is not None:
            margin = right - left - (op is ew.less)
            return _by_truth(test, BOOL, _not_negative(margin), _not_negative(-1 - margin))
    numbers = [uniform_value(operand) for operand in x.operands]
    varying = [operand for operand, number in zip(x.operands, numbers, strict=True) if number is None]
    if len(varying) == 1:
        return behind(varying[0], lambda values: test(op.meaning(*(values if n is None else n for n in numbers))))
    if op is ew.where:
        condition, yes, no = x.operands
        sides = ((behind(yes, test), np.asarray), (behind(no, test), np.logical_not))
        taken, other = (side if side == _NOWHERE else side & behind(condition, truth) for side, truth in sides)
        return taken | other
    if op in (ew.bit_and, ew.bit_or) and _holds_flags(x, depth):
        unanimous = op is ew.bit_and
        first, second = (behind(operand, lambda values: values == unanimous) for operand in x.operands)
        true, false = (first & second, _UNKNOWN) if unanimous else (_UNKNOWN, first & second)
        return _by_truth(test, x.dtype, true, false)
    return _UNKNOWN


def _holds_flags(x: Value, depth: int) -> bool:
    """Zeros and ones. PyTorch's bitwise operators take booleans as bytes."""
    if x.dtype == BOOL or x.scalar in (0, 1):
        return True
    keeps_flags = isinstance(x.op, Reindex) or x.op in (ew.bit_and, ew.bit_or, ew.cast_to(x.dtype))
    return keeps_flags and depth > 0 and all(_holds_flags(operand, depth - 1) for operand in x.operands)


def _by_truth(test: Test, dtype: DType, true: Places, false: Places) -> Places:
    with np.errstate(all="ignore"):
        if_true, if_false = test(np.array([True, False], dtype.numpy))
    return Places() if if_true and if_false else true if if_true else false if if_false else _NOWHERE


def _not_negative(margin: Size) -> Places:
    return Places() if at_most(0, margin) else _NOWHERE if at_most(margin, -1) else Places((margin,))


def _band(passes: Array, at: Shape) -> Places:
    """Of a constant whose matrices all pass on the same run of diagonals, and nowhere else."""
    if passes.all() or not passes.any():
        return Places() if passes.all() else _NOWHERE
    if passes.ndim < 2:
        return _UNKNOWN
    rows, columns = passes.shape[-2:]
    diagonals = np.arange(columns, dtype=np.int32) - np.arange(rows, dtype=np.int32)[:, None]
    passing = np.broadcast_to(diagonals, passes.shape)[passes]
    first, last, diagonal = int(passing.min()), int(passing.max()), at[-1] - at[-2]
    if not (passes == ((first <= diagonals) & (diagonals <= last))).all():
        return _UNKNOWN
    below = _not_negative(diagonal - first) if first > 1 - rows else Places()
    return below & (_not_negative(last - diagonal) if last < columns - 1 else Places())


def _formula(x: Value, at: Shape, depth: int) -> Size | None:
    """An integer element as a formula in its position and the dimensions."""
    if x.dtype not in (I32, I64) or not depth:
        return None
    if x.data is not None:
        return _progression(x.data, at)
    match op := x.op:
        case Iota():
            return at[0]
        case KnownSizes(elements=(only,)):
            return only
        case Reindex():
            return _formula(x.operands[0], op.source_of(at), depth - 1)
        case Elementwise() if op.on_sizes:
            operands = [_formula(each, broadcast_position(each, at), depth - 1) for each in x.operands]
            return None if None in operands else op.on_sizes(*operands)
    return None


def _progression(data: Array, at: Shape) -> Size | None:
    """Of a constant that changes by a steady step along each axis, as folded positions do."""
    if not data.size:
        return None
    formula: Size = int(data.flat[0])
    for axis, place in enumerate(at):
        steps: Array = np.diff(data.astype(np.int64), axis=axis)
        if steps.size:
            if (steps != steps.flat[0]).any():
                return None
            formula += int(steps.flat[0]) * place
    return formula
