"""Consumers: plain stages that read a reduction element for element, and in whose registers it is computed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Symbol, symbols_of
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Stage, Tensor, define, extent_of, reads, tensors_behind
from tensorkiln.kernel.copying import copied
from tensorkiln.kernel.expr import Expr, Guard, Read
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Fuse, Loop, Schedule, Split
from tensorkiln.kernel.statements import LoopKind
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import blocks, sized
from tensorkiln.schedules.cpu.microkernel import Tile, split_columns, split_rows
from tensorkiln.schedules.cpu.moves import unrolled_vectors
from tensorkiln.schedules.cpu.streaming import vector_total

_TILE_ROWS = 6
_WIDEST = 4
"""Vectors side by side. With 6 rows, two of them fill 16 registers and four fill 32."""


def with_consumers(output: Stage) -> tuple[Stage, dict[Stage, Stage]]:
    """The algorithm with a consumer for each reduction, and those. One that had to be added takes over its name."""

    def consumers_in(root: Stage) -> dict[Stage, Stage]:
        stages = [tensor for tensor in tensors_behind(root) if isinstance(tensor, Stage)]
        found: dict[Stage, Stage] = {}
        for total in (stage for stage in stages if stage.reducer):
            consumer, *others = (stage for stage in stages if total in stage.sources)
            is_free = not (others or consumer.reducer or consumer.updates or consumer in found.values())
            if is_free and consumer.shape == total.shape:
                found |= {total: consumer} if reads_of(total, consumer.body) == [total[consumer.axes]] else {}
        return found

    def wrap(original: Stage, copy: Stage) -> Stage:
        if not original.reducer or original in natural:
            return copy
        return define(copy.name, copy.axes, replace(copy, name=f"{copy.name}.total")[copy.axes])

    natural = consumers_in(output)
    result = copied(output, {}, wrap=wrap)
    return result, consumers_in(result)


def reads_of(tensor: Tensor, formula: Expr) -> list[Read]:
    return [read for read in reads(formula) if read.tensor is tensor]


class Loops:
    """Vectors run along the stage's last axis, or along the with_consumers reduction if memory does.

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


def runs_along_terms(total: Stage, column: int | None) -> bool:
    if column is None:
        return True

    def contiguous(axis: Symbol) -> int:
        return sum(stride_along(read.indices[-1], axis) == 1 for read in reads(total.body) if read.indices)

    def strided(axis: Symbol) -> int:
        return sum(axis in read.symbols for read in reads(total.body)) - contiguous(axis)

    terms, columns = total.reduced[-1], total.axes[column]
    return sized(extent_of(terms)) >= 8 and strided(terms) < strided(columns)


def follow_consumer(s: Schedule, total: Stage, consumer: Stage, keeps_loops: bool, lanes: int) -> None:
    """Compute a reduction around its consumer's unrolled and vector loops, in a tile of their shape.

    With `lanes`, the vectors run along its terms instead.
    """
    nest = s.loops(consumer)
    real = [loop for loop in nest if loop.kind in (LoopKind.SERIAL, LoopKind.PARALLEL, LoopKind.THREAD)]
    if at := real[-1] if real else s.placements[consumer]:
        s.compute_at(total, at)
    if keeps_loops:
        return
    if lanes:
        vector_total(s, total, lanes)
        return
    own = dict(zip(consumer.axes, s.loops(total), strict=False))
    tile = {_axis_of(loop): loop for loop in nest[nest.index(real[-1]) + 1 if real else 0 :]}
    inner: list[Loop] = []
    for axis, loop in tile.items() if all(isinstance(axis, Symbol) for axis in tile) else ():
        assert isinstance(axis, Symbol)
        if loop.kind == LoopKind.VECTOR:
            vectors = unrolled_vectors(s, own[axis], loop.lanes)
        else:
            s.round_up(own[axis])
            s.unroll(own[axis])
            inner.append(own[axis])
    if inner or any(loop.kind == LoopKind.VECTOR for loop in s.loops(total)):
        inner += vectors if any(loop.kind == LoopKind.VECTOR for loop in s.loops(total)) else ()
        s.reorder(*(loop for loop in s.loops(total) if loop not in inner), *inner)
        order = [
            *(a for a in own if a not in tile),
            *sorted((a for a in own if a in tile), key=lambda a: tile[a].lanes),
        ]
        s.store_as(total, Layout(tuple(map(consumer.axes.index, order))))


def _axis_of(loop: Loop) -> Symbol | Fuse:
    return _axis_of(loop.origin.parent) if isinstance(loop.origin, Split) else loop.origin
