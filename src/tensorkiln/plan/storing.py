"""How a constant gets into the weight pool: in its kernel's layout, and a part at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.indexing import static_shape
from tensorkiln.core.mapped import release
from tensorkiln.kernel.layout import Layout

_PART_BYTES = 32 << 20

Where: TypeAlias = tuple[slice, ...]
"""The index of a part in its weight. Only the last slice is not whole."""


def store(
    data: Array, layout: Layout, dtype: np.dtype[np.generic], into: Array, divisors: Sequence[Array] = ()
) -> None:
    """Fill zeroed bytes. The divisors have the weight's rank, and broadcast to it."""
    if data.nbytes <= _PART_BYTES:
        layout.pack(divided(data, divisors, ()), into.view(dtype))
        release(data)
        return
    stored = into.view(dtype).reshape(static_shape(layout.stored_shape(data.shape)))
    for where, part in parts(data, layout.panel_width):
        packed = np.zeros(static_shape(layout.stored_shape(part.shape)), dtype)
        layout.pack(divided(part, divisors, where), packed.reshape(-1))
        axis, start = len(where) - 1, where[-1].start
        place, first = layout.order.index(axis), start // layout.panel_width if axis == layout.panel_axis else start
        stored[(*[slice(None)] * place, slice(first, first + packed.shape[place]))] = packed


def parts(data: Array, multiple: int = 1) -> Iterator[tuple[Where, Array]]:
    """Slices along the axis that is outermost in memory, so that a weight in a mapped file is never resident whole."""
    axis = max(range(data.ndim), key=lambda axis: abs(data.strides[axis]) * (data.shape[axis] > 1))
    length = max(data.shape[axis] * _PART_BYTES // data.nbytes // multiple, 1) * multiple
    for start in range(0, data.shape[axis], length):
        where = (*[slice(None)] * axis, slice(start, start + length))
        yield where, data[where]
        release(data[where])


def beside(array: Array, where: Where) -> Array:
    """Of an array that broadcasts to a weight, the view that broadcasts to a part of it."""
    return array[where] if where and array.shape[len(where) - 1] > 1 else array


def divided(part: Array, divisors: Sequence[Array], where: Where) -> Array:
    for divisor in divisors:
        part = part / beside(divisor, where)
    return part
