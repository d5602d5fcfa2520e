"""Contractions on a GPU: a block stages tiles of both operands in shared memory, and each thread sums a few elements.

Rows, columns and terms are each flattened into one axis and cut into whole tiles, with zeros past the edges. So a
convolution is a matrix product whose left operand is gathered on the way into shared memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.core.indexing import flatten, stride_along, unflatten
from tensorkiln.core.symbolic import Shape, Size, Symbol, ceil_div, minimum, product
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, axes_of, compute, define, extent_of, reads
from tensorkiln.kernel.expr import Expr, Opcode, Operation, guard, substitute, transform
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule, Tail
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import sized

VECTOR = 4
"""Floats in the widest load."""
_SIDE = 16
"""Threads along each side of a block, and terms in a tile. Both tiles then take at most 20 KiB."""
_TALL = 2048
"""From this many rows there are blocks enough for a thread to take eight, which halves its loads of the right tile."""

Finish: TypeAlias = Callable[[Stage, Shape, Shape], Stage]
"""Makes the kernel's output from a regrouped stage, its position in the result, and the margins where it counts."""


@dataclass(frozen=True)
class Factors:
    """A sum of products in which the right factor alone has the last axis."""

    left: Expr
    right: Expr
    batch: Sequence[Symbol]
    rows: Sequence[Symbol]
    columns: Sequence[Symbol]


def factors_of(total: Stage) -> Factors | None:
    term, long = total.body, [axis for axis in total.axes if axis.high != 0]
    if total.reducer != Reducer.SUM or not long or not (isinstance(term, Operation) and term.opcode == Opcode.MUL):
        return None
    left, right = sorted(term.operands, key=lambda factor: long[-1] in factor.symbols)
    columns = [axis for axis in long if axis in right.symbols - left.symbols]
    rows = [axis for axis in total.axes if axis not in right.symbols or axis.high == 0]
    is_coalesced = any(read.indices and stride_along(read.indices[-1], long[-1]) == 1 for read in reads(right))
    if long[-1] not in columns or not (is_coalesced or sized(product(map(extent_of, rows))) >= VECTOR):
        return None
    return Factors(left, right, [axis for axis in long if axis not in (*rows, *columns)], rows, columns)


class TiledContraction:
    """`result` stands for the host. Only if there is a `finish` is it the stage that is stored."""

    def __init__(self, host: Stage, total: Stage, factors: Factors, finish: Finish | None) -> None:
        height, width, depth = (
            product(map(extent_of, axes)) for axes in (factors.rows, factors.columns, total.reduced)
        )
        down = min(_power_of_two(sized(height)), _SIDE)
        across = min(_power_of_two(-(-sized(width) // VECTOR)), _SIDE * min(_SIDE // down, 4))
        each = 2 * VECTOR if sized(height) >= _TALL else min(-(-sized(height) // down), VECTOR)
        tall, wide = each * down, across * VECTOR
        self._is_aligned = extent_of(factors.columns[-1]) % VECTOR == 0

        def at(axes: Sequence[Symbol], flat: Size) -> dict[Symbol, Size]:
            return dict(zip(axes, unflatten(flat, [extent_of(axis) for axis in axes]), strict=True))

        def left(*i: Size) -> Expr:
            row, term = i[-4] * tall + i[-2], i[-3] * _SIDE + i[-1]
            moved = dict(zip(factors.batch, i, strict=False)) | at(factors.rows, row) | at(total.reduced, term)
            return guard([height - 1 - row, depth - 1 - term], substitute(factors.left, moved), 0)

        def right(*i: Size) -> Expr:
            column, term = i[-4] * wide + i[-1], i[-3] * _SIDE + i[-2]
            moved = dict(zip(factors.batch, i, strict=False)) | at(factors.columns, column) | at(total.reduced, term)
            return guard([width - 1 - column, depth - 1 - term], substitute(factors.right, moved), 0)

        batch, steps = [extent_of(axis) for axis in factors.batch], ceil_div(depth, _SIDE)
        self._left = compute("left", (*batch, ceil_div(height, tall), steps, tall, _SIDE), left)
        self._right = compute("right", (*batch, ceil_div(width, wide), steps, _SIDE, wide), right)
        shape = (*batch, ceil_div(height, tall), each, down, ceil_div(width, wide), across, VECTOR)
        *outer, band, row, y, panel, x, lane = axes = axes_of(shape, "t")
        step, term = terms = axes_of((steps, _SIDE), "k")
        products = (
            self._left[*outer, band, step, row * down + y, term]
            * self._right[*outer, panel, step, term, x * VECTOR + lane]
        )
        self._sums = define("sums", axes, Reduction(Reducer.SUM, terms, products))

        def regrouped(flat_row: Size, flat_column: Size) -> tuple[Stage, Shape]:
            moved = (
                dict(zip(factors.batch, outer, strict=True))
                | at(factors.rows, flat_row)
                | at(factors.columns, flat_column)
            )
            position = tuple(moved[axis] for axis in total.axes)
            element = total[position]
            return define(
                host.name,
                axes,
                transform(host.at(position), lambda node: self._sums[axes] if node is element else node),
            ), position

        flat_row, flat_column = band * tall + row * down + y, panel * wide + x * VECTOR + lane
        if finish:
            last = width // VECTOR - 1 - flat_column // VECTOR if self._is_aligned else width - 1 - flat_column
            self.result = self._stored = finish(*regrouped(flat_row, flat_column), (height - 1 - flat_row, last))
            return
        self._stored, _ = regrouped(minimum(flat_row, height - 1), minimum(flat_column, width - 1))
        flat_row, flat_column = (flatten(some, [*map(extent_of, some)]) for some in (factors.rows, factors.columns))
        place = (*unflatten(flat_row, shape[-6:-3]), *unflatten(flat_column, shape[-3:]))
        self.result = define(host.name, total.axes, self._stored[*factors.batch, *place])

    def schedule(self, s: Schedule) -> set[Stage]:
        """Returns the stages that it has dealt with."""
        *batch, band, row, y, panel, x, lane = s.loops(self._stored)
        s.compute_root(self._stored)
        s.reorder(*batch, band, panel, y, x, row, lane)
        s.parallel(*batch, band, panel)
        s.bind(s.fuse(y, x))
        s.unroll(row, s.vectorize(lane, VECTOR)[0] if self._is_aligned else lane)

        *batch, band, row, y, own_panel, x, lane, step, term = s.loops(self._sums)
        s.compute_at(self._sums, panel)
        s.reorder(*batch, band, own_panel, step, y, x, term, row, lane)
        s.bind(s.fuse(y, x))
        s.unroll(term, row, s.vectorize(lane, VECTOR)[0])
        rank = len(self._sums.axes)
        s.store_as(self._sums, Layout(tuple(range(rank)), distributed=(rank - 4, rank - 2)))
        for tile in (self._left, self._right):
            _load_together(s, tile, step)
        return {self._stored, self._sums, self._left, self._right}


def _load_together(s: Schedule, tile: Stage, at: Loop) -> None:
    """Neighbouring threads read neighbouring vectors, along whichever axis memory runs."""
    *_, slow, fast = s.loops(tile)
    extent = tile.shape[-1]
    if Access(tile).contiguous_axis() == len(tile.axes) - 2:
        slow, fast, extent = fast, slow, tile.shape[-2]
        s.reorder(slow, fast)
    s.bind(s.fuse(slow, s.vectorize(fast, VECTOR, Tail.SHORTEN)[0] if extent % VECTOR == 0 else fast))
    s.compute_at(tile, at)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
