"""From a warp's accumulators, through the elementwise work that follows, to memory."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce

from tensorkiln.core.symbolic import Size, index, minimum
from tensorkiln.kernel.algorithm import Stage, extent_of
from tensorkiln.kernel.block_program import WIDEST_ACCESS_BYTES, Formulas, with_values
from tensorkiln.kernel.expr import Expr
from tensorkiln.kernel.statements import Barrier
from tensorkiln.schedules.gpu.exchange import preloaded
from tensorkiln.schedules.gpu.fragments import Accumulators
from tensorkiln.schedules.gpu.products import Roles, extent
from tensorkiln.schedules.gpu.staging import Pipeline

_MOST_HELD = 32
"""Up to this many of a thread's results, what they need of memory waits in registers while the products are made."""
_MOST_PRELOADED = 64


@dataclass(frozen=True)
class Corner:
    """Where a warp's tile starts in the result."""

    batch: Size
    row: Size
    column: Size


class TileWriter:
    """Stores `out`, which reads `total` element for element. That is the sum of the `slices` warps with one corner.

    Those warps are equally far apart in the block, and share the work of finishing their tile.
    """

    def __init__(
        self, formulas: Formulas, out: Stage, total: Stage, roles: Roles, sums: Accumulators, at: Corner, slices: int
    ) -> None:
        self._program, self._total, self._sums, self._slices = sums.warp.program, total, sums, slices
        self._team = self._program.threads // slices
        last_axis = extent_of(roles.columns[-1]) if roles.columns else 1
        self._lanes = lanes = next(n for n in (16, 8, 4, 2, 1) if n <= sums.run and last_axis % n == 0)
        self._across = sums.own_columns // lanes
        self._vectors = sums.own_rows * self._across
        self._turn, self._lane = index("result", -(-self._vectors // slices)), index("result.lane", lanes)
        self._vector = self._turn * slices + self._program.thread // self._team
        row = at.row + sums.row_of(self._vector // self._across)
        vector_in_row = (at.column + sums.column_of(self._vector % self._across * lanes)) // lanes
        last_row, last_vector = extent(roles.rows) - 1, extent(roles.columns) // lanes - 1
        self._margins = self._vectors - 1 - self._vector, last_row - row, last_vector - vector_in_row
        # Past an edge it reads the last element, so that its loads need no branch.
        position = roles.position(
            at.batch, minimum(row, last_row), minimum(vector_in_row, last_vector) * lanes + self._lane
        )
        self._value, self._place = formulas.resolve(out.at(position)), formulas.destination(out, position)

    def preload(self, most: int = _MOST_HELD) -> None:
        if (self._turn.highest + 1) * self._lanes <= most:
            (self._value,) = preloaded(self._program, [self._value], (self._turn, self._lane))

    def write(self, pipeline: Pipeline) -> None:
        program, sums, vector = self._program, self._sums, self._vector
        self.preload(_MOST_PRELOADED)
        total: Expr
        if self._slices == 1:
            total = sums.own(vector // self._across, vector % self._across * self._lanes + self._lane)
        else:
            pipeline.release()
            total = self._sum_of_slices()
        with program.unrolled(self._turn), program.when(*self._margins):
            program.store(self._place, with_values(self._value, {self._total: total}), self._lane)

    def _sum_of_slices(self) -> Expr:
        program, sums, lanes, lane = self._program, self._sums, self._lanes, self._lane
        dtype, vector = sums.instruction.accumulator, index("posted", self._vectors)
        together = min(lanes, WIDEST_ACCESS_BYTES // dtype.bytes)
        posted = program.shared("slices", dtype, self._vectors, lanes // together, program.threads, together)
        piece, within = index("piece", lanes // together), index("piece.lane", together)
        with program.unrolled(vector, piece):
            own = sums.own(vector // self._across, vector % self._across * lanes + piece * together + within)
            program.store(posted[vector, piece, program.thread, within], own, within)
        program.emit(Barrier())
        totals = program.registers("totals", dtype, self._turn.highest + 1, lanes)
        threads = (program.thread % self._team + n * self._team for n in range(self._slices))
        parts: list[Expr] = [posted[minimum(self._vector, vector.high), piece, thread, within] for thread in threads]
        with program.unrolled(self._turn, piece):
            program.store(totals[self._turn, piece * together + within], reduce(operator.add, parts), within)
        return totals[self._turn, lane]
