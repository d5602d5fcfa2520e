"""The weight pool: every constant that kernels read, in the layout they read it in."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from tensorkiln.core.dtypes import Array
from tensorkiln.core.mapped import have_same_bits
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import Op, TensorType
from tensorkiln.support.threads import Threads

ALIGNMENT = 64
"""A cache line, and the widest vector. Every buffer in the pool and in the arena starts on one."""
_WORTH_COMPARING_BYTES = 4096


class WeightPool:
    """Hands out offsets at once, and produces the bytes only when they have somewhere to go."""

    def __init__(self) -> None:
        self._offsets: dict[Hashable, int] = {}
        self._writers: list[tuple[int, int, Callable[[Array], None]]] = []
        self._end = 0
        self._originals: dict[Op, Op] = {}
        self._distinct: dict[Graph, dict[TensorType, list[Value]]] = defaultdict(lambda: defaultdict(list))

    @property
    def size(self) -> int:
        """In bytes. Kernels may read one vector past a weight's end, so one more follows the last."""
        return self._end + ALIGNMENT

    def first_alike(self, constant: Value) -> Op:
        """An equal constant of another graph, or else its own. Each side of a branch folds and packs for itself."""
        if constant.data is None or constant.data.nbytes < _WORTH_COMPARING_BYTES:
            return constant.op
        if constant.op not in self._originals:
            others = (own[constant.type] for graph, own in self._distinct.items() if graph is not constant.graph)
            original = next((x for alike in others for x in alike if _are_equal(x, constant)), constant)
            if original is constant:
                self._distinct[constant.graph][constant.type].append(constant)
            self._originals[constant.op] = original.op
        return self._originals[constant.op]

    def add(self, key: Hashable, size: int, write: Callable[[Array], None]) -> int:
        """The offset of the weight `key`. If it is new, `write` will fill its `size` zeroed bytes."""
        if key not in self._offsets:
            self._offsets[key] = self._end
            self._writers.append((self._end, size, write))
            self._end += -(-size // ALIGNMENT) * ALIGNMENT
        return self._offsets[key]

    def write_into(self, pool: Array) -> None:
        """Fill a zeroed uint8 array of `size` bytes."""
        # NumPy copies without the GIL, and two threads are enough to fill the memory bus.
        with Threads(2) as threads:
            jobs = [threads.submit(write, pool[offset : offset + size]) for offset, size, write in self._writers]
        for job in jobs:
            job.result()


def _are_equal(a: Value, b: Value) -> bool:
    return a.data is not None and b.data is not None and have_same_bits(a.data, b.data)
