"""Partial accumulators of a reduction: one for each lane and each factored iteration, folded in halves at the end."""

from collections.abc import Callable, Iterator, Sequence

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
        self._count = 1 << (highest(product(widths)) - 1).bit_length()
        self._buffer = Buffer(f"{name}.totals", dtype, self._count, is_padded=True)

    def start(self) -> Block:
        identity = self._reducer.identity(self._buffer.dtype)
        return (Allocate(self._buffer, None), *self._assign(self._count, lambda _: identity))

    def add(self, positions: Sequence[Size], term: Expr) -> Store:
        offset = flatten(positions, self._widths)
        return Store(self._buffer, offset, self._reducer.combine(self._at(offset), term))

    def fold(self) -> tuple[Block, Expr]:
        """The statements that combine the totals, and the result after them."""
        block: list[Statement] = []
        half = self._count
        while half := half // 2:
            block += self._assign(half, lambda at: self._reducer.combine(self._at(at), self._at(at + half)))
        return tuple(block), self._at(0)

    def _at(self, offset: Size) -> Expr:
        return Load(self._buffer.dtype, self._buffer, offset)

    def _assign(self, length: int, value: Callable[[Size], Expr]) -> Iterator[Statement]:
        lanes = min(length, self._lanes)
        lane = index(f"{self._buffer.name}.lane", lanes)
        for first in range(0, length, lanes):
            if lanes == 1:
                yield Store(self._buffer, first, value(first))
            else:
                store = Store(self._buffer, first + lane, value(first + lane))
                yield For(lane, lanes, LoopKind.VECTOR, lanes, (store,))
