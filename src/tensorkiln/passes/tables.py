"""Functions of one byte, as tables of their 256 results."""

from __future__ import annotations

from itertools import islice

import numpy as np

from tensorkiln.core.dtypes import U8, Array
from tensorkiln.core.traversal import postorder
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Dimensions
from tensorkiln.ops.primitives.elementwise import Elementwise
from tensorkiln.ops.primitives.movement import Gather, is_table_lookup

_MOST_NODES = 48


def extend_table(value: Value) -> Value | None:
    """What depends only on a byte and on its entry in a table is another table, as `x * sigmoid(x)` is."""
    if value.dtype != U8 or not _is_pointwise(value):
        return None
    for table in (x for x in _nearest(value) if x is not value and is_table_lookup(x)):
        byte = table.operands[1]
        if (results := _results(value, byte)) is not None:
            return value.graph.add(Gather(0), value.graph.constant(results), byte)
    return None


def _is_pointwise(value: Value) -> bool:
    return isinstance(value.op, Elementwise) or is_table_lookup(value)


def _nearest(value: Value) -> list[Value]:
    found = [value]
    for each in islice(found, _MOST_NODES):
        found += [x for x in each.operands if _is_pointwise(x) and x not in found]
    return found


def _results(value: Value, byte: Value) -> Array | None:
    """For each byte, unless they depend on anything else."""
    arrays: dict[Value, Array] = {byte: np.arange(256, dtype=np.uint8)}

    def varying(x: Value) -> tuple[Value, ...]:
        return () if x is byte or not _is_pointwise(x) else x.operands[is_table_lookup(x) :]

    nodes = list(islice(postorder([value], varying), _MOST_NODES))
    if value not in nodes or not all(
        x is byte or _is_pointwise(x) or (x.data is not None and not x.rank) for x in nodes
    ):
        return None
    for x in (x for x in nodes if x.operands and x is not byte):
        operands = (arrays[each] if each.data is None else each.data for each in x.operands)
        with np.errstate(all="ignore"):
            arrays[x] = np.asarray(x.op.evaluate(Dimensions({}), *operands), x.dtype.numpy)
    return arrays[value]
