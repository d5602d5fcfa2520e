"""Contractions with an instruction that multiplies two rows at once, such as ARM's `smmla`.

A lane of its accumulator holds one column's sums for both rows, so the microkernel is the usual one on half as many
rows. It takes the two rows' words from one register. Each task therefore copies its rows in pairs, word by word, and
for a convolution tap by tap, as im2col does.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tensorkiln.core.dtypes import I32
from tensorkiln.core.symbolic import ceil_div, index, minimum
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, define, extent_of
from tensorkiln.kernel.expr import Index, substitute
from tensorkiln.kernel.instructions import Dot, RowPair
from tensorkiln.kernel.schedule import Loop, Schedule
from tensorkiln.schedules.costs import blocks, sized
from tensorkiln.schedules.cpu.contraction import Blocking, Contraction, Staging
from tensorkiln.schedules.cpu.microkernel import MOST_ROWS, Tile
from tensorkiln.schedules.family import Specialization

_WORD_CYCLES, _RUN_CYCLES = 1, 6
"""Of the copy: for each word, and for the address and the padding of each row's tap."""


class _Stages(NamedTuple):
    pairs: Stage
    """`[..., pair, *taps, word, row in the pair]`."""
    sums: Stage
    unpaired: Stage


@dataclass(frozen=True, kw_only=True)
class RowPairContraction(Contraction):
    """`sums` has a `Dot` of one row's word for its term, and `right` is the weights as they are stored."""

    name = "row_pairs"
    one_row: Contraction
    """The same layer with an instruction on single rows."""

    @cached_property
    def _stages(self) -> _Stages:
        (*outer, row, column), reduced, dot = self.sums.axes, self.sums.reduced, self.sums.body
        assert isinstance(dot, Dot)
        pair, member = index("pair", ceil_div(extent_of(row), 2)), index("member", 2)
        # An odd last row is its own partner.
        word = substitute(dot.left, {row: minimum(2 * pair + member, row.high)})
        pairs = define("pairs", (*outer, pair, *reduced, member), word)
        both = RowPair(word.dtype, tuple(pairs[*outer, pair, *reduced, n] for n in range(2)))
        products = Reduction(Reducer.SUM, reduced, self.instruction(both, dot.right))
        sums = define(self.sums.name, (*outer, pair, column), products)
        own = sums[*outer, row // 2, column] >> Index(I32.bits * (row % 2))
        return _Stages(pairs, sums, define("unpaired", self.sums.axes, own.cast(I32)))

    @property
    def _has_taps(self) -> bool:
        """Then the padded image is stored first, so that each of its words is made only once."""
        return self.one_row.halo.reach != (1, 1)

    @property
    def _left_length(self) -> int:
        return self._extents[-1]

    def _tiles(self, target: Target, lanes: int) -> Iterator[Tile]:
        """A vector of columns is two registers wide, both for its sums in a pair of rows and for its weights."""
        *_, rows, columns, _ = self._extents
        spare, lanes = target.registers - 1 - self.instruction.temporaries, 2 * lanes
        for vectors in range(1, min(blocks(sized(columns), lanes), 4) + 1):
            most = min(spare // (2 * vectors) - 1, MOST_ROWS // 2, blocks(sized(rows), 2))
            for pairs in range(max(most - 1, 1), most + 1):
                # Two shuffles for each vector bring the weights' words together.
                yield Tile(2 * pairs, vectors, lanes, slots=self.instruction.slots * (1 + 1 / pairs))

    def _tile_cycles(self, tile: Tile) -> float:
        batch, height, rows, columns, depth = self._extents
        whole_pairs = rows + rows % 2 if isinstance(rows, int) else rows
        return batch * height * tile.cycles(self.target, whole_pairs, columns, depth, self.epilogue.operations + 1)

    def configs(self) -> Iterator[Blocking]:
        return (config for config in super().configs() if config.staging == Staging.TASK)

    def _staging_cycles(self, config: Blocking, bytes_in_blocks: int, column_blocks: int) -> float:
        words, run = bytes_in_blocks / self.left.dtype.bytes, sized(extent_of(self.sums.reduced[-1]))
        if self._has_taps:
            rows = min(config.row_tiles * config.tile.rows, sized(self.sums.shape[-2]))
            words *= 1 + self.one_row.halo.positions(1, rows) * run / (rows * self._left_length)
        return column_blocks * words * (_WORD_CYCLES + _RUN_CYCLES / run)

    def _accumulated(self) -> tuple[Stage, Stage]:
        return self._stages.sums, self._stages.unpaired

    def _stage_left(self, s: Schedule, task: Loop | None, tile: Tile) -> None:
        assert task
        pairs = self._stages.pairs
        loops, kept = s.loops(pairs), len(self.sums.axes) - 1
        *taps, word, member = loops[kept:]
        s.reorder(*loops[:kept], member, *taps, word)
        s.vectorize(word, self.lanes(pairs.dtype))
        s.compute_at(pairs, task)
        if self._has_taps:
            super()._stage_left(s, task, tile)

    def specialization(self, config: Blocking) -> Specialization | None:
        staging = Staging.IN_PLACE if self.one_row.left_is_view else config.staging
        return self.one_row.specialization(replace(config, staging=staging))


def in_row_pairs(layer: Contraction, weights: Tensor, one_row: Contraction) -> RowPairContraction:
    parts = layer.target, layer.epilogue, layer.instruction, layer.sums, layer.position, layer.left
    return RowPairContraction(*parts, left_is_view=False, right=weights, one_row=one_row)
