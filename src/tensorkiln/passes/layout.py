"""Layout: keep each value in the order that its producer wrote it.

Importers put a transpose on each side of every convolution. One sweep moves each transpose past
the operators that do not care about order, until it meets its inverse and the two vanish.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Substitution, symbols_of, typical
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import axes_of
from tensorkiln.ops.primitives.elementwise import Elementwise
from tensorkiln.ops.primitives.movement import Concat, Gather, Pad, concat, pad
from tensorkiln.ops.primitives.reduce import Reduce
from tensorkiln.ops.primitives.reindex import Reindex, apply_map, inverse_order, transpose


def merge_index_maps(value: Value) -> Value | None:
    return apply_map(value.operands[0], value.op) if isinstance(value.op, Reindex) else None


def follow_producers_order(value: Value) -> Value | None:
    op = value.op
    if isinstance(op, Gather):
        return _gather_in_producers_order(op, *value.operands)
    if not isinstance(op, Elementwise | Concat | Pad | Reduce):
        return None
    full = [x for x in value.operands if x.operands and (x.shape == value.shape or not isinstance(op, Elementwise))]
    order = next(filter(None, map(_order_in_memory, full)), None)
    if order is None:
        return None
    operands = [transpose(x, order) if x.rank else x for x in value.operands]
    match op:
        case Elementwise():
            moved = op(*operands)
        case Concat():
            moved = concat(operands, order.index(op.axis))
        case Pad():
            moved = pad(operands[0], [op.padding[axis] for axis in order], operands[1])
        case Reduce():
            moved = value.graph.add(replace(op, axes=tuple(sorted(map(order.index, op.axes)))), operands[0])
    return transpose(moved, inverse_order(order))


def _gather_in_producers_order(op: Gather, table: Value, positions: Value) -> Value | None:
    """As an interpolating resize does. It then picks whole pixels, and not single elements."""
    order = _order_in_memory(table)
    if order is None or positions.rank != 1 or order[-1] == op.axis:
        return None
    moved = table.graph.add(Gather(order.index(op.axis)), transpose(table, order), positions)
    return transpose(moved, inverse_order(order))


def _order_in_memory(value: Value) -> tuple[int, ...] | None:
    """A view's axes from slowest to fastest in its source, unless that is their own order."""
    if not isinstance(value.op, Reindex):
        return None
    axes, speeds = axes_of(value.shape), {}
    # If the channels are last already, a pixel shuffle's axes count as those of the image, and not as its phases.
    ends_contiguously = bool(axes and value.op.indices) and stride_along(value.op.indices[-1], axes[-1]) == 1
    for place, axis in enumerate(axes):
        moved = [number for number, at in enumerate(value.op.indices) if axis in symbols_of(at)]
        if moved and ends_contiguously:
            moved = moved[:1]
        if moved:
            start, end = (
                Substitution(dict.fromkeys(axes, 0) | {axis: at})(value.op.indices[moved[-1]]) for at in (0, axis.high)
            )
            # Of the axes that one source axis was split into, any of size 1 stays in front.
            span = typical(axis.high)
            speeds[place] = (moved[-1], -abs(typical(end - start)) / span if span > 0 else -math.inf)
    ranked = iter(sorted(speeds, key=speeds.__getitem__))
    order = tuple(next(ranked) if place in speeds else place for place in range(value.rank))
    return None if order == tuple(range(value.rank)) else order
