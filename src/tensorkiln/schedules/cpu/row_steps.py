"""The families for sequential work that treats each row by itself, such as sorts and Fourier transforms.

A task takes its rows through every stage of the algorithm, in its own scratch.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Symbol, ceil_div, symbols_of
from tensorkiln.kernel.algorithm import Stage, Tensor, reads, tensors_behind
from tensorkiln.kernel.expr import Case, Lookup, walk
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule, Tail
from tensorkiln.kernel.updates import Update
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.cpu.moves import spread
from tensorkiln.schedules.family import Streaming
from tensorkiln.schedules.vectors import vector_total

_CYCLES_AN_ELEMENT = 4
"""Of the longest stage. It only has to give tasks a reasonable length."""
_LONGEST_UNROLLED = 8


@dataclass(frozen=True)
class RowSteps(Streaming):
    """One row at a time, with vectors along it wherever its steps are independent."""

    name = "row_steps"
    row_axes: int
    operands: tuple[Tensor, ...]

    @property
    def stored(self) -> list[Stage]:
        """Every stage of the operator itself, but for a last one that only reads the others."""
        given = set(tensors_behind(*self.operands))
        own = (stage for stage in tensors_behind(self.core) if isinstance(stage, Stage) and stage not in given)
        return [stage for stage in own if stage is not self.core or stage.updates]

    @property
    def row_cycles(self) -> float:
        return _CYCLES_AN_ELEMENT * max(math.prod(map(sized, stage.shape[self.row_axes :])) for stage in self.stored)

    def schedule(self, config: float) -> Schedule:
        out = self.epilogue.after(self.core)
        s = Schedule(out)
        at = spread(s, list(zip(s.loops(out), out.shape[: self.row_axes], strict=False)), self.row_cycles / config)
        assert at
        if not any(isinstance(node, Lookup) for node in walk(self.core.body)):
            s.vectorize(s.loops(out)[-1], self.lanes(self.core.dtype))
        for stage in self.stored:
            s.compute_at(stage, at)
            for part in (stage, *stage.updates):
                self._along_row(s, part)
        return s

    def _along_row(self, s: Schedule, stage: Stage) -> None:
        loops, lanes = s.loops(stage)[self.row_axes :], self.lanes(stage.dtype)
        if stage.reducer:
            if all(stride_along(read.indices[-1], stage.reduced[-1]) == 1 for read in reads(stage.body)):
                vector_total(s, stage, lanes)
            else:
                s.reorder(loops[-1], loops[-2])
                s.vectorize(loops[-2], lanes)
        elif loops and not loops[-1].is_reduction:
            s.vectorize(loops[-1], lanes)
        elif loops:
            _unroll_inner_loops(s, stage, loops)


@dataclass(frozen=True)
class RowsInLanes(RowSteps):
    """Each lane of a vector is a row. The rows are transposed as they come in, and again as they go out."""

    name = "rows_in_lanes"

    def schedule(self, config: float) -> Schedule:
        out, across = self.epilogue.after(self.core), self.row_axes - 1
        s, lanes = Schedule(out), min(self.lanes(stage.dtype) for stage in self.stored)
        assert out.scatter
        *outer, rows, along = s.loops(out)
        if stride_along(out.scatter.offset, out.axes[-1]) == 1:
            blocks, row = s.transpose(rows, lanes)
            vectors, lane = s.vectorize(along, lanes, Tail.SHORTEN)
            s.reorder(vectors, row, lane)
        else:
            blocks, lane = s.vectorize(rows, lanes, Tail.SHORTEN)
            s.reorder(along, lane)
        extents = (*out.shape[:across], ceil_div(out.shape[across], lanes))
        at = spread(s, list(zip((*outer, blocks), extents, strict=True)), self.row_cycles / config)
        assert at
        for stage in self.stored:
            s.compute_at(stage, at)
            s.store_as(stage, Layout((*range(across), *range(self.row_axes, len(stage.shape)), across)))
            for part in (stage, *stage.updates):
                self._across_rows(s, part, lanes)
        return s

    def _across_rows(self, s: Schedule, stage: Stage, lanes: int) -> None:
        rows, *inner = s.loops(stage)[self.row_axes - 1 :]
        s.reorder(*inner, rows)
        vectors, lane = s.vectorize(rows, lanes, Tail.SHORTEN)
        s.reorder(vectors, *inner, lane)
        is_copy = not inner[-1].is_reduction and not _decides_a_case(stage, inner[-1])
        if is_copy and any(read.tensor in self.operands for read in reads(stage.body)):
            s.transpose(inner[-1], lanes)
        else:
            _unroll_inner_loops(s, stage, inner)


def _decides_a_case(stage: Stage, loop: Loop) -> bool:
    return any(isinstance(node, Case) and loop.origin in symbols_of(node.position) for node in walk(stage.body))


def _unroll_inner_loops(s: Schedule, stage: Stage, loops: list[Loop]) -> None:
    """The innermost if it picks cases, and an update's short ones, so that what they index can stay in registers."""
    for loop in reversed(loops):
        assert isinstance(loop.origin, Symbol)
        is_short = isinstance(stage, Update) and isinstance(last := loop.origin.high, int) and last < _LONGEST_UNROLLED
        if not (_decides_a_case(stage, loop) or (is_short and loop.is_reduction and loop in loops[1:])):
            return
        s.unroll(loop)
