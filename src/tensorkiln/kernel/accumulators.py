"""Partial accumulators of a reduction: one for each lane and each factored iteration, folded in halves at the end."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tensorkiln.core.dtypes import DType
from tensorkiln.core.indexing import flatten
from tensorkiln.core.symbolic import Size, highest, index, product
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.kernel.expr import Expr, Load
from tensorkiln.kernel.statements import Allocate, Block, Buffer, For, LoopKind, Statement, Store


class PartialAccumulators:
    def __init__(self, name: str, reducer: Reducer, dtype: DType, widths: Sequence[int], lanes: int) -> None:
        """`widths` bound the loops that keep totals apart. The last of them has `lanes` lanes."""
        self._reducer, self._widths, self._lanes = reducer, widths, lanes
        self.count = 1 << (highest(product(widths)) - 1).bit_length()
        self._buffer = Buffer(f"{name}.totals", dtype, self.count, is_padded=True)

    def start(self) -> Block:
        identity = self._reducer.identity(self._buffer.dtype)
        return (Allocate(self._buffer, None), *self.sweep(lambda own, _: Store(own.buffer, own.offset, identity)))

    def add(self, positions: Sequence[Size], term: Expr) -> Store:
        offset = flatten(positions, self._widths)
        return Store(self._buffer, offset, self._reducer.combine(self._at(offset), term))

    def fold(self) -> tuple[Block, Expr]:
        """The statements that combine the totals, and the result after them."""
        block: list[Statement] = []
        half = self.count
        while half := half // 2:
            block += self._first(half, partial(self._join, half))
        return tuple(block), self._at(0)

    def sweep(self, store: Callable[[Load, Size], Store]) -> Block:
        """A store for each accumulator, given that and its number."""
        return tuple(self._first(self.count, lambda at: store(self._at(at), at)))

    def _join(self, distance: int, at: Size) -> Store:
        return Store(self._buffer, at, self._reducer.combine(self._at(at), self._at(at + distance)))

    def _at(self, offset: Size) -> Load:
        return Load(self._buffer.dtype, self._buffer, offset)

    def _first(self, length: int, store: Callable[[Size], Store]) -> Iterator[Statement]:
        lanes = min(length, self._lanes)
        lane = index(f"{self._buffer.name}.lane", lanes)
        for first in range(0, length, lanes):
            if lanes == 1:
                yield store(first)
            else:
                yield For(lane, lanes, LoopKind.VECTOR, lanes, (store(first + lane),))
