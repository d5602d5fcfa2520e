"""The microkernel of every contraction: a tile of accumulators that stays in registers for a whole reduction.

For each term, it loads a few vectors of the right operand's columns, and multiplies them by one broadcast scalar from
each row of the left. With a single row, it is a GEMV's. Where blocks of terms have scales, the tile holds one block's
sums, and is then flushed to float32 accumulators.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from tensorkiln.core.dtypes import F16
from tensorkiln.core.symbolic import Size
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, define, extent_of
from tensorkiln.kernel.expr import Accumulating, transform, walk
from tensorkiln.kernel.instructions import DotProduct, Instruction, MultiplyAdd, multiply_add_for
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule, Tail
from tensorkiln.schedules.costs import L2_BYTES_PER_CYCLE, blocks, sized, whole_and_rest
from tensorkiln.schedules.vectors import unrolled_vectors

_BLOCK_SUMS = "block_sums"
MOST_ROWS = 12
"""Each row may need a pointer, and x86-64 has 15 general registers."""
_TILES_CONSIDERED = 3
_TILE_CYCLES = 18
"""Zeroing the accumulators, the loop's mispredicted end, and the last products' latency."""
_PANEL_WASTE, _ODD_PANEL_WASTE = 0.25, 0.75
"""The panels that symbolic columns leave idle. They are often a multiple of a power of two, which other widths miss."""
_PEEL_WHEN_WASTE = 0.01
"""A short last tile gets code of its own if computing it whole would waste this share."""


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int
    by_lane: int = 0
    loads_first: bool = False
    slots: float = 1
    """Those of its instruction."""
    holds_all_levels: bool = False
    """Its outer sums are in registers too, which takes a constant number of rows."""
    is_half_width: bool = False

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def peels_rows(self, rows: Size) -> bool:
        return self.holds_all_levels or (isinstance(rows, int) and -rows % self.rows > _PEEL_WHEN_WASTE * rows)

    @lru_cache(4096)  # noqa: B019 (tiles are small values, and every blocking of one asks the same)
    def cycles(self, target: Target, rows: Size, columns: Size, depth: int, epilogue: int) -> float:
        """For a whole `rows` by `columns` product whose operands are in cache."""
        target = target.at_half_width if self.is_half_width else target

        def one(height: int, width: int) -> float:
            products = height * width * self.slots / target.fma_units
            loads = (height / (self.by_lane or 1) + width) / target.loads_per_cycle
            term_bytes = (width + height / self.lanes) * target.vector_bytes
            if depth * term_bytes > target.l1_bytes * 0.75:
                loads = max(loads, term_bytes / L2_BYTES_PER_CYCLE)
            # Loads that nearly fill their ports, or sums that barely cover the latency, cost a little as well.
            each_term = math.pow(products**8 + (1.1 * loads) ** 8 + (0.9 * target.fma_latency) ** 8, 1 / 8)
            # Of two tiles that both fill the FMA units, the one with fewer loads measures faster.
            each_term += 0.04 * loads
            return depth * each_term + _TILE_CYCLES + height * width * (1 + epilogue / target.fma_units)

        tall, short = whole_and_rest(rows, self.rows)
        wide, narrow = divmod(blocks(sized(columns), self.lanes), self.vectors)
        waste = _PANEL_WASTE if self.columns.bit_count() == 1 else _ODD_PANEL_WASTE
        widths = ((self.vectors, wide if isinstance(columns, int) else wide + waste), (narrow, narrow > 0))
        heights = ((self.rows, tall), (short if self.peels_rows(rows) else self.rows, short > 0))
        return sum(m * n * one(h, w) for h, m in heights for w, n in widths if m * n)


def tiles(
    target: Target, lanes: int, rows: Size, columns: Size, instruction: Instruction | None = None, levels: int = 1
) -> Iterator[Tile]:
    """Those whose accumulators, one vector for each column, and one broadcast fit in the registers.

    With two `levels`, so do the accumulators that they are flushed to.
    """
    instruction = instruction or multiply_add_for(target)
    spare = target.registers - 1 - instruction.temporaries
    by_lane = target.by_lane if isinstance(instruction, MultiplyAdd) else instruction.by_lane
    # Sums in float16 are flushed so often that all their levels stay in registers, and the last takes two.
    holds_all_levels = isinstance(instruction, DotProduct) and instruction.accumulator == F16
    each_sum = 4 if holds_all_levels else levels
    # A scalar CPU's pointers share the registers, and a wide single row would spill them.
    widest = min(spare // 2, 8) if target.is_scalar else 8
    for vectors in range(1, min(blocks(sized(columns), lanes), widest) + 1):
        # With a single row, each column vector is used once and needs no register.
        rows_hold_registers = bool(by_lane or target.loads_first)
        fitting = (spare + rows_hold_registers - vectors) // (each_sum * vectors + rows_hold_registers)
        tallest = min(max(fitting, 1), MOST_ROWS, sized(rows))
        for height in range(max(tallest - 2, 1), tallest + 1):
            yield Tile(height, vectors, lanes, by_lane, target.loads_first, instruction.slots, holds_all_levels)


def leading_tiles(
    target: Target,
    lanes: int,
    columns: Size,
    fitting: Callable[[Target, int], Iterable[Tile]],
    cycles: Callable[[Tile], float],
) -> list[Tile]:
    """The cheapest few of those `fitting` a target and its lanes, and one of half the width if that wastes less."""
    best = sorted(fitting(target, lanes), key=cycles)[:_TILES_CONSIDERED]
    if target.splits_vectors and isinstance(columns, int) and 0 < columns % lanes <= lanes // 2:
        # Only with an odd number of vectors, since a tile is named by its rows and columns.
        halves = (replace(x, is_half_width=True) for x in fitting(target.at_half_width, lanes // 2) if x.vectors % 2)
        best.append(min(halves, key=cycles))
    return best


def split_rows(s: Schedule, loop: Loop, extent: Size, tile: Tile) -> tuple[Loop, Loop]:
    outer, inner = s.split(loop, tile.rows, Tail.PEEL if tile.peels_rows(extent) else Tail.SHORTEN)
    s.unroll(inner)
    return outer, inner


def split_columns(s: Schedule, loop: Loop, tile: Tile) -> tuple[Loop, Loop, Loop]:
    """The loops over panels, over a panel's vectors and over lanes."""
    panels, within = s.split(loop, tile.columns, Tail.PEEL)
    return panels, *unrolled_vectors(s, within, tile.lanes)


def in_two_levels(sums: Stage) -> Stage:
    """If a term is an instruction's products times scales: those summed by themselves, and scaled once for each block.

    The last reduced axis is the one inside a block. The products are summed in the instruction's own type.
    Where they are the operand of another instruction, that is a further level, over the axis before.
    """
    products = next((node for node in walk(sums.body) if isinstance(node, Accumulating)), sums.body)
    if products is sums.body:
        return sums
    *outer, term = sums.reduced
    inner = define(_BLOCK_SUMS, (*outer, *sums.axes), Reduction(Reducer.SUM, (term,), products))
    body = transform(sums.body, lambda node: inner[inner.axes] if node is products else node)
    assert term not in body.symbols, "a scale varies inside a block"
    return in_two_levels(define(sums.name, sums.axes, Reduction(Reducer.SUM, tuple(outer), body)))


def inner_sums(sums: Stage) -> Stage | None:
    """Those of a result of `in_two_levels`."""
    return next((x for x in sums.sources if isinstance(x, Stage) and x.name == _BLOCK_SUMS), None)


def terms_in(sums: Stage) -> int:
    """How many instructions add to each accumulator, on all its levels."""
    inner = inner_sums(sums)
    return math.prod(sized(extent_of(axis)) for axis in sums.reduced) * (terms_in(inner) if inner else 1)


def accumulate(
    s: Schedule, sums: Stage, at: Loop, tile: Tile, row_axis: int = -2, column_axis: int = -1, most_terms: int = 4
) -> tuple[Loop, int]:
    """Make a reduction a microkernel. Returns its innermost real loop, and the terms that each pass adds."""
    loops = s.axis_loops(sums)
    kept, reduced = loops[: len(sums.axes)], loops[len(sums.axes) :]
    row, column = kept[row_axis], kept[column_axis]
    s.compute_at(sums, at)
    s.unroll(row)
    s.store_as(sums, Layout(tuple(sorted(range(len(kept)), key=lambda n: (kept[n] is column, kept[n] is row)))))
    others = [loop for loop in kept if loop not in (row, column)]
    if inner := inner_sums(sums):
        s.reorder(*others, *reduced, row, *unrolled_vectors(s, column, tile.lanes))
        return accumulate(s, inner, reduced[-1], tile, row_axis, column_axis, most_terms)
    s.round_up(row)  # Only the innermost sums: a flush of surplus rows would index the registers by a variable.
    depth = extent_of(sums.reduced[-1])
    # Four terms a pass hide the loop's own instructions; more would only lengthen the compile.
    may_unroll = isinstance(depth, int) and not tile.loads_first
    unroll = next(n for n in (max(most_terms, tile.by_lane), 4, 3, 2, 1) if depth % n == 0) if may_unroll else 1
    passes, term = s.split(reduced[-1], unroll)
    (s.share_loads if unroll == tile.by_lane else s.sequence)(term)
    s.reorder(*others, *reduced[:-1], passes, term, row, *unrolled_vectors(s, column, tile.lanes))
    return passes, unroll
