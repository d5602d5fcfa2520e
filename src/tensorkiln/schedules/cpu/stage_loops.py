"""The inner loops that the automatic schedule gives one stage of a user's algorithm."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln.core.symbolic import symbols_of
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Stage, reads
from tensorkiln.kernel.expr import Guard, Read
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule
from tensorkiln.kernel.statements import LoopKind
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.consumers import runs_along_terms
from tensorkiln.schedules.costs import blocks, sized
from tensorkiln.schedules.cpu.microkernel import Tile, split_columns, split_rows

_TILE_ROWS = 6
_WIDEST = 4
"""Vectors side by side. With 6 rows, two of them fill 16 registers and four fill 32."""


class StageLoops:
    """Vectors run along the stage's last axis, or along the reduction that it consumes if memory does.

    A reduction in which one factor ignores the columns and another some other axis is a contraction, and gets a tile.
    """

    def __init__(self, target: Target, stage: Stage, consumers: Mapping[Stage, Stage]) -> None:
        self._stage = stage
        self._total = total = next((total for total, consumer in consumers.items() if consumer is stage), None)
        nodes = Access(total or stage).nodes
        lanes = min(16, target.lanes(stage.dtype), *(target.lanes(node.dtype) for node in nodes if node.dtype.is_float))
        long = [place for place, size in enumerate(stage.shape) if size != 1]
        self._column = long[-1] if long else None
        self._row = _shared_axis(total, long) if total and long else None
        self.row_lanes = lanes if total and self._row is None and runs_along_terms(total, self._column) else 0
        """If the vectors run along the reduction, their lanes."""
        vectors = (
            min(target.registers // (_TILE_ROWS + 1), _WIDEST) if self._row is not None else _WIDEST if total else 1
        )
        columns = sized(stage.shape[long[-1]]) if long else 1
        self._tile = Tile(1 if self._row is None else _TILE_ROWS, min(vectors, blocks(columns, lanes)), lanes)

    @property
    def width(self) -> int:
        """The elements along the last axis that are computed together."""
        return 1 if self.row_lanes else self._tile.columns

    def layout_for(self, read: Read) -> Layout | None:
        """Panels, if this read of a contraction's is of the operand that each row of tiles passes over."""
        if self._total is None or self._row is None or self._column is None:
            return None
        row, column = self._total.axes[self._row], self._total.axes[self._column]
        if row in read.symbols or [at for at in read.indices if column in symbols_of(at)] != [column]:
            return None
        panelled = read.indices.index(column)
        depth = [place for place, at in enumerate(read.indices) if not symbols_of(at).isdisjoint(self._total.reduced)]
        outer = [place for place in range(len(read.indices)) if place != panelled and place not in depth]
        return Layout((*outer, panelled, *depth), panelled, self._tile.columns)

    def schedule(self, s: Schedule, axes: Sequence[Loop], is_local: bool) -> None:
        if self._column is None or self.row_lanes:
            return
        stage, tile = self._stage, self._tile
        if self._total is None:
            inner = list(s.vectorize(axes[self._column], tile.lanes))
            if is_local and isinstance(stage.body, Guard) and stage not in s.layouts:
                s.partition(stage)
        else:
            panels, *inner = split_columns(s, axes[self._column], tile)
            if self._row is not None and axes[self._row].kind == LoopKind.SERIAL:
                row_tiles, row = split_rows(s, axes[self._row], stage.shape[self._row], tile)
                inner = [row_tiles, row, *inner]
            inner.insert(0, panels)
        s.reorder(*(loop for loop in s.loops(stage) if loop not in inner), *inner)


def _shared_axis(total: Stage, long: Sequence[int]) -> int | None:
    """The nearest axis along which a vector that the reduction loads stays the same."""
    loaded = [read for read in reads(total.body) if total.axes[long[-1]] in read.symbols]
    shared = (place for place in reversed(long[:-1]) if all(total.axes[place] not in x.symbols for x in loaded))
    return next(shared, None) if loaded else None
