"""The lowering of a reduction: how its accumulators are started, added to and folded."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensorkiln.core.indexing import flatten
from tensorkiln.core.symbolic import Size, highest, maximum, product
from tensorkiln.kernel.accumulators import PartialAccumulators
from tensorkiln.kernel.expr import Expr, Load
from tensorkiln.kernel.long_sums import Carry, Sweep, by_length
from tensorkiln.kernel.nest import Nest
from tensorkiln.kernel.point import LongSum, Point
from tensorkiln.kernel.schedule import Loop, ScheduleError
from tensorkiln.kernel.statements import LONGEST_UNROLL, STACK_BYTES, Block, LoopKind, Store, scoped


@dataclass(frozen=True)
class Accumulation:
    name: str
    lower: Callable[[Point, Sequence[Loop]], Block]
    """Builds these loops around the statement that the point writes."""

    def loops(self, point: Point, loops: Sequence[Loop]) -> Block:
        """Those from a stage's first reduction loop on: start each total, then update it."""
        reducer = point.stage.reducer
        assert reducer
        kept = [loop for loop in loops if not loop.is_reduction]
        if any(loop.has_partial_totals for loop in loops):
            if kept:
                raise ScheduleError(f"{kept[0].name} must be outside the reduction loops, which keep partial totals")
            return scoped(point.if_stored(self._in_parts(point, loops)))

        def start(at: Point) -> Block:
            return at.store(reducer.identity(at.stage.dtype))

        def update(at: Point) -> Block:
            element = at.element
            return at.store(_with_term(at, element.buffer.load(element.offset)))

        started = self.lower(replace(point, write=start, is_initializing=True), kept)
        point, widths = replace(point, write=update), [_width(point.nest, loop) for loop in kept]
        count = math.prod(widths)
        if count * point.stage.dtype.bytes > STACK_BYTES or any(loop.kind == LoopKind.THREAD for loop in kept):
            return *started, *self.lower(point, loops)  # A user's schedule that adds up in memory keeps its order.

        def sweep(outside: Point, rest: Sequence[Loop]) -> Sweep:
            return partial(self._sweep_tile, outside, rest, dict(zip(kept, widths, strict=True)))

        return *started, *self._add_terms(point, loops, count, sweep)

    def _in_parts(self, point: Point, loops: Sequence[Loop]) -> Block:
        parts = [loop for loop in loops if loop.has_partial_totals]
        widths = [min(_width(point.nest, loop), LONGEST_UNROLL) for loop in parts]
        totals = PartialAccumulators(self.name, point.stage, widths, parts[-1].lanes)

        def update(at: Point) -> Block:
            return (totals.add([at.nest.entered[loop] for loop in parts], partial(_with_term, at)),)

        fold, total = totals.fold()
        adding = self._add_terms(replace(point, write=update), loops, totals.count, lambda *_: totals.sweep)
        return (*totals.start(), *adding, *fold, *point.store(total))

    def _sweep_tile(
        self, point: Point, rest: Sequence[Loop], widths: Mapping[Loop, int], make: Callable[[Load, Size], Store]
    ) -> Block:
        def write(at: Point) -> Block:
            number = flatten([at.nest.entered[loop] for loop in widths], list(widths.values()))
            return at.if_stored((replace(make(at.element, number), may_overrun=at.may_overrun),))

        return self.lower(replace(point, write=write, is_initializing=True), [loop for loop in rest if loop in widths])

    def _add_terms(
        self, point: Point, loops: Sequence[Loop], count: int, sweep: Callable[[Point, Sequence[Loop]], Sweep]
    ) -> Block:
        """The loops that update `count` accumulators: in blocks, if theirs may be a long sum."""

        def in_blocks() -> Block:
            carry = Carry(self.name, count)
            return carry.around(self.lower(replace(point, long_sum=LongSum(carry, sweep)), loops), sweep(point, loops))

        assert point.stage.reducer
        plain = partial(self.lower, point, loops)
        return by_length(point.stage.reducer, point.body, terms_in(point.nest, loops), plain, in_blocks)


def terms_in(nest: Nest, loops: Sequence[Loop]) -> Size:
    """A positive bound on the terms that these loops give each accumulator."""
    return product(maximum(nest.most(loop), 1) for loop in loops if loop.is_reduction and not loop.has_partial_totals)


def _width(nest: Nest, loop: Loop) -> int:
    """How many accumulators a loop needs, if each iteration has its own."""
    return max(loop.lanes, highest(nest.most(loop)))


def _with_term(point: Point, total: Expr) -> Expr:
    reducer = point.stage.reducer
    assert reducer
    is_in_order = point.stage not in point.schedule.out_of_order
    return reducer.extend(total, point.value) if is_in_order else reducer.combine(total, point.value)
