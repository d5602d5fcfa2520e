"""Tied weights: an embedding table whose transpose is also a layer's weights is kept as one constant."""

from __future__ import annotations

from tensorkiln.core.mapped import have_same_bits
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.reindex import move_axis


def gather_from_tied_weights(value: Value) -> Value | None:
    """The layer may be in another branch, and an exporter may have written its weights out as a copy."""
    graph, table = value.graph, value.operands[0]
    if value.op != Gather(0) or table.data is None or table.rank != 2:
        return None
    model = graph
    while model.parent:
        model = model.parent
    for other in (constant for each in (graph, *model.family()) for constant in each.constants):
        if other.op != table.op and other.data is not None and have_same_bits(other.data.T, table.data):
            return move_axis(graph.add(Gather(1), graph.adopt(other), value.operands[1]), 0, -1)
    return None
