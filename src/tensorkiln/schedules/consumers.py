"""Consumers: plain stages that read a reduction element for element, and in whose registers it is computed."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Symbol
from tensorkiln.kernel.algorithm import Stage, Tensor, define, extent_of, reads, tensors_behind
from tensorkiln.kernel.copying import copied
from tensorkiln.kernel.expr import Expr, Read
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule
from tensorkiln.kernel.statements import LoopKind
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.vectors import unrolled_vectors, vector_total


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


def schedule_with_consumers(output: Stage) -> tuple[Schedule, dict[Stage, Stage]]:
    """A schedule of `with_consumers(output)` in which each consumer is stored, and the consumers."""
    out, consumers = with_consumers(output)
    s = Schedule(out)
    for consumer in consumers.values():
        s.compute_root(consumer)
    return s, consumers


def reads_of(tensor: Tensor, formula: Expr) -> list[Read]:
    return [read for read in reads(formula) if read.tensor is tensor]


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
    tile = {loop.axis: loop for loop in nest[nest.index(real[-1]) + 1 if real else 0 :]}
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
