"""How a constant gets into the weight pool: in its kernel's layout, a part at a time, and maybe as float16."""

from __future__ import annotations

import numpy as np

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import Array, DType
from tensorkiln.core.indexing import static_shape
from tensorkiln.core.mapped import release
from tensorkiln.core.symbolic import symbol
from tensorkiln.fusion.group import Group
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.types import TensorType
from tensorkiln.kernel.layout import Layout
from tensorkiln.ops.primitives.conversions import widened

_PART_BYTES = 32 << 20
_FEWEST_HALVED = 1024
"""Smaller weights, such as most biases, keep their precision. They are a tiny share of a file."""
_ROUNDS_TO_INFINITY = 65520

HALVES = symbol("halves", 0, LARGEST_DIMENSION, 1 << 20)
"""How many elements the widening kernel converts."""


def widening_group() -> Group:
    """The kernel that turns any weight back into float32 when the model is opened."""
    return Group(None, (), (widened(Graph().add_input("halves", TensorType(DType.F16, (HALVES,)))),))


def can_be_halved(data: Array, layout: Layout) -> bool:
    """Infinities and NaNs, as in a mask, survive. A finite number must stay finite."""
    if data.dtype != np.float32 or data.size < _FEWEST_HALVED:
        return False
    (count,), fits = static_shape([layout.size(data.shape)]), True
    for _, part in _parts(data, 1)[1]:
        fits &= bool(np.abs(part).max(initial=0, where=np.isfinite(part)) < _ROUNDS_TO_INFINITY)
        release(part)
    return fits and count <= LARGEST_DIMENSION


def store(data: Array, layout: Layout, dtype: np.dtype[np.generic], into: Array) -> None:
    """Fill zeroed bytes. A weight in a mapped file is never resident as a whole."""
    if data.nbytes <= _PART_BYTES:
        layout.pack(data, into.view(dtype))
        release(data)
        return
    stored = into.view(dtype).reshape(static_shape(layout.stored_shape(data.shape)))
    axis, parts = _parts(data, layout.panel_width)
    for start, part in parts:
        packed = np.zeros(static_shape(layout.stored_shape(part.shape)), dtype)
        layout.pack(part, packed.reshape(-1))
        release(part)
        place, first = layout.order.index(axis), start // layout.panel_width if axis == layout.panel_axis else start
        stored[(*[slice(None)] * place, slice(first, first + packed.shape[place]))] = packed


def _parts(data: Array, multiple: int) -> tuple[int, list[tuple[int, Array]]]:
    """The axis that is outermost in memory, and slices along it with their starts, which are multiples."""
    axis = max(range(data.ndim), key=lambda axis: abs(data.strides[axis]) * (data.shape[axis] > 1))
    length = max(data.shape[axis] * _PART_BYTES // data.nbytes // multiple, 1) * multiple
    starts = range(0, data.shape[axis], length)
    return axis, [(start, data[(*[slice(None)] * axis, slice(start, start + length))]) for start in starts]
