"""Tied weights: an embedding table whose transpose is also a layer's weights is kept as one constant."""

from __future__ import annotations

from tensorkiln.core.dtypes import Array
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.reindex import move_axis


def gather_from_tied_weights(value: Value) -> Value | None:
    table = value.operands[0]
    if value.op != Gather(0) or table.data is None or table.rank != 2:
        return None
    for other in value.graph.constants:
        if other is not table and other.data is not None and _is_same_view(other.data, table.data.T):
            return move_axis(value.graph.add(Gather(1), other, value.operands[1]), 0, -1)
    return None


def _is_same_view(a: Array, b: Array) -> bool:
    """Folding a transpose copies nothing, so the two constants still share their memory."""
    return (a.shape, a.strides, a.dtype) == (b.shape, b.strides, b.dtype) and a.ctypes.data == b.ctypes.data
