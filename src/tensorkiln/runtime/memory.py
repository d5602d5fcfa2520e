"""Large blocks of memory: on huge pages, and reused once their arrays are gone."""

import weakref
from collections import deque
from typing import Any

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.support.system import system

_HUGE_PAGE = 2 << 20


def allocate_pages(size: int) -> Array:
    """Zeroed bytes that start on a page boundary. From half a huge page up, they ask for huge pages."""
    huge = size >= _HUGE_PAGE // 2
    # Room to start on a huge page, and for the last one to be whole.
    padded = (-(-size // _HUGE_PAGE) + 1) * _HUGE_PAGE if huge else max(size, 1)
    try:
        mapping = system.map_pages(padded)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size} bytes") from None
    block = np.frombuffer(mapping, np.uint8)
    if not huge:
        return block[:size]
    system.prefer_huge_pages(mapping)
    start = -block.ctypes.data % _HUGE_PAGE
    return block[start : start + size]


def with_room_to_grow(size: int, earlier: int) -> int:
    """What has grown a little, as a cache does, will grow again. Pages cost nothing until they are touched."""
    return size + size // 2 if earlier < size < 2 * earlier else size


class Recycler:
    """Makes arrays whose memory comes back when they and all their views are gone.

    Fresh memory costs a page fault and a clearing for each page, which for a large output can rival the run itself.
    """

    WORTHWHILE_BYTES = 256 << 10
    """Below this, malloc reuses memory by itself."""

    def __init__(self) -> None:
        # `y = model(x)` in a loop alternates between two blocks.
        self._spares: deque[Array] = deque(maxlen=2)
        self._lent: dict[int, tuple[weakref.ref[Array], Array]] = {}
        self._last_size = 0

    def take(self, count: int, dtype: np.dtype[Any]) -> Array:
        """A vector with arbitrary content."""
        size = count * dtype.itemsize
        try:
            block: Array | None = self._spares.pop()
        except IndexError:
            block = None
        if block is None or not size <= block.size <= 2 * size:
            block = allocate_pages(with_room_to_grow(size, self._last_size))
        self._last_size = size
        # NumPy makes views refer to the first array over a foreign buffer, so the lease outlives them all.
        lease = np.frombuffer(block.data, dtype, count)
        watch = weakref.ref(lease, self._take_back)  # weakref.finalize would add a tenth to a copy of this size.
        self._lent[id(watch)] = watch, block
        return lease

    def _take_back(self, watch: "weakref.ref[Array]") -> None:
        self._spares.append(self._lent.pop(id(watch))[1])
