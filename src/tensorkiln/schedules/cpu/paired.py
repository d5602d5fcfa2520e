"""Paired layers: the contraction's blocks and panels, after a pass that brings each row to its unit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.kernel.algorithm import Stage
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule
from tensorkiln.schedules import costs
from tensorkiln.schedules.costs import blocks, sized
from tensorkiln.schedules.cpu.contraction import Blocking, Contraction, Staging
from tensorkiln.schedules.cpu.microkernel import Tile, accumulate
from tensorkiln.schedules.cpu.moves import spread, stage_copy
from tensorkiln.schedules.cpu.streaming import vector_total

_PREPARING_CYCLES = 10
"""For a vector of terms: widening and squaring it, scaling it, and its share of the excess."""
_CACHE_LINE_ELEMENTS = 16


@dataclass(frozen=True)
class PairedTile(Tile):
    slots = 2 / 3


@dataclass(frozen=True, kw_only=True)
class Paired(Contraction):
    """`sums` is reduced over the steps of a third, and over the two halves of a step: the pair, and the lone term."""

    name = "paired"
    terms: Stage
    terms_are_view: bool
    squares: Stage
    unit: Stage
    reciprocal: Stage
    excess: Stage
    result: Stage

    @property
    def _depth(self) -> int:
        return 3 * sized(self.left.shape[-1])

    @property
    def _left_length(self) -> int:
        return self._depth

    def arithmetic_share(self, config: Blocking) -> float:
        return PairedTile.slots

    def _tiles(self) -> Iterator[Tile]:
        """Beside the sums: two vectors of weights for each column, two broadcasts, and the two factors."""
        *_, rows, columns, _ = self._extents
        lanes = self.lanes(self.sums.dtype)
        for vectors in range(1, min(blocks(sized(columns), lanes), 4) + 1):
            tallest = min((self.target.registers - 4) // vectors - 2, 10, sized(rows))
            yield from (PairedTile(height, vectors, lanes) for height in range(max(tallest - 1, 1), tallest + 1))

    def _staging_cycles(self, staging: Staging, bytes_in_blocks: int, column_blocks: int) -> float:
        *_, rows, _, depth = self._extents
        once = sized(rows) * (
            depth / self.lanes(self.sums.dtype) * (_PREPARING_CYCLES + 3 * (not self.terms_are_view)) + 80
        )
        if staging == Staging.TASK:
            return once * column_blocks
        moved = 2 * sized(rows) * depth * self.sums.dtype.bytes
        return once + 3 * costs.STEP_CYCLES + moved / costs.SHARED_BYTES_PER_CYCLE

    def _is_plain_layer(self, config: Blocking) -> bool:
        return len(self.terms.axes) == 2

    def _output(self) -> Stage:
        return self.epilogue.after(self.result, self.position)

    def _accumulate(self, s: Schedule, at: Loop, tile: Tile) -> tuple[Loop, int]:
        passes, steps = accumulate(s, self.sums, at, tile, most_terms=1, cases=1)
        return passes, 3 * steps

    def _stage_left(self, s: Schedule, at: Loop | None, lanes: int) -> None:
        steps = sized(self.left.shape[-1])
        if not self.terms_are_view:
            stage_copy(s, self.terms, at, lanes)
        s.vectorize(s.loops(self.left)[-1], lanes)
        # An odd number of cache lines from third to third, so that a tile's streams fall into different sets.
        gap = (blocks(steps, _CACHE_LINE_ELEMENTS) | 1) * _CACHE_LINE_ELEMENTS - steps
        s.store_as(self.left, Layout((0, 1, 2), skew=(1, gap)))
        for stage, inside, vectors in (
            (self.unit, self.squares, 12),
            (self.left, self.reciprocal, 9),
            (self.excess, None, 2),
        ):
            row: Loop | None = s.loops(stage)[0]
            if at is None:
                s.compute_root(stage)
                row = spread(s, [(s.loops(stage)[0], stage.shape[0])], 30 + vectors * steps / lanes)
            else:
                s.compute_at(stage, at)
            if inside and row:
                s.compute_at(inside, row)
        vector_total(s, self.squares, lanes // 2)
        vector_total(s, self.excess, lanes)

    def _lay_out_right(self, s: Schedule, tile: Tile) -> None:
        s.store_as(self.right, Layout((2, 1, 0), 2, tile.columns))
