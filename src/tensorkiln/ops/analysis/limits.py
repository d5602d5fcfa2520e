"""Bounds on integers that the model itself computes, so that an index which cannot be out of range needs no check."""

from __future__ import annotations

from tensorkiln.core.dtypes import I64
from tensorkiln.core.symbolic import Size, at_most
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import Gather, Iota, part_at
from tensorkiln.ops.primitives.reindex import Reindex

_DEEPEST_FORMULA = 6


def as_positions(x: Value, length: Size) -> Value:
    """Notes that each element is a position on an axis of this length."""
    x.largest = length - 1
    return x


def are_positions(x: Value, length: Size) -> bool:
    """Whether each element is surely from 0 up to `length`."""
    largest = _largest(x, _DEEPEST_FORMULA)
    return largest is not None and at_most(largest + 1, length)


def _largest(x: Value, depth: int) -> Size | None:
    """None also if an element may be negative."""
    if x.dtype != I64 or not depth:
        return None
    if x.largest is not None:
        return x.largest
    if x.data is not None:
        return int(x.data.max()) if x.data.size and x.data.min() >= 0 else None
    if isinstance(x.op, Iota):
        return x.shape[0] - 1
    if isinstance(x.op, Gather):
        return _largest(x.operands[0], depth - 1)
    if isinstance(x.op, Reindex):
        found = part_at(x.operands[0], x.op.indices)
        return _largest(found[0] if found else x.operands[0], depth - 1)
    if x.op in (ew.add, ew.multiply):
        a, b = (_largest(operand, depth - 1) for operand in x.operands)
        return None if a is None or b is None else a + b if x.op is ew.add else a * b
    return None
