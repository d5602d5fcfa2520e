"""Gives a long reduction with few results some parallelism."""

from __future__ import annotations

from tensorkiln.core.symbolic import product, typical
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives.reduce import Reduce, reduce

_WORTH_A_STEP_BYTES = 128 << 10
_ENOUGH_ROWS = 8


def reduce_in_two_steps(value: Value) -> Value | None:
    """Keep the outermost reduced axis at first, as in a global pool: each thread then reads the rows that it wrote."""
    op = value.op
    if not isinstance(op, Reduce) or len(op.axes) < 2:
        return None
    (x,) = value.operands
    if typical(x.type.bytes) < _WORTH_A_STEP_BYTES or typical(product(x.shape[: op.axes[0]])) >= _ENOUGH_ROWS:
        return None
    return reduce(op.reducer, reduce(op.reducer, x, op.axes[1:]), op.axes[:1])
