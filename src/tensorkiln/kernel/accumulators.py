"""Partial accumulators of a reduction: one for each lane and each factored iteration, folded in halves at the end."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tensorkiln.core.indexing import flatten
from tensorkiln.core.symbolic import Size, highest, index, product
from tensorkiln.kernel.algorithm import Stage
from tensorkiln.kernel.expr import Expr, Load
from tensorkiln.kernel.statements import Allocate, Block, Buffer, For, LoopKind, Statement, Store


class PartialAccumulators:
    def __init__(self, name: str, stage: Stage, widths: Sequence[int], lanes: int) -> None:
        """`widths` bound the loops that keep totals apart. The last of them has `lanes` lanes."""
        assert stage.reducer
        self._reducer, self._widths, self._lanes = stage.reducer, widths, lanes
        self.count = 1 << (highest(product(widths)) - 1).bit_length()
        self._buffer = Buffer(
            f"{name}.totals", stage.dtype, stage.planes * self.count, is_padded=True, planes=stage.planes
        )

    def start(self) -> Block:
        identity = self._reducer.identity(self._buffer.dtype)
        return (Allocate(self._buffer, None), *self.sweep(lambda own, _: Store(own.buffer, own.offset, identity)))

    def add(self, positions: Sequence[Size], added_to: Callable[[Expr], Expr]) -> Store:
        offset = flatten(positions, self._widths)
        return Store(self._buffer, offset, added_to(self._buffer.load(offset)))

    def fold(self) -> tuple[Block, Expr]:
        """The statements that combine the totals, and the result after them."""
        block: list[Statement] = []
        half = self.count
        while half := half // 2:
            block += self._first(half, partial(self._join, half))
        return tuple(block), self._buffer.load(0)

    def sweep(self, store: Callable[[Load, Size], Store]) -> Block:
        """A store for each accumulator, given that and its number."""
        return tuple(self._first(self.count, lambda at: store(Load(self._buffer.dtype, self._buffer, at), at)))

    def _join(self, distance: int, at: Size) -> Store:
        return Store(self._buffer, at, self._reducer.combine(self._buffer.load(at), self._buffer.load(at + distance)))

    def _first(self, length: int, store: Callable[[Size], Store]) -> Iterator[Statement]:
        lanes = min(length, self._lanes)
        lane = index(f"{self._buffer.name}.lane", lanes)
        for first in range(0, length, lanes):
            if lanes == 1:
                yield store(first)
            else:
                yield For(lane, lanes, LoopKind.VECTOR, lanes, (store(first + lane),))
