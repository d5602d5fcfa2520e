"""An algorithm and its schedule to loop nests.

Each root stage becomes one function, and each of its updates another. A nest is built from the outside
in, and a producer's region is inferred on reaching the loop that it is computed in. So each peeled
copy of a loop body gets producers of exactly its own size, with no simplification afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorkiln.core.indexing import stride_along, unflatten
from tensorkiln.core.symbolic import (
    Size,
    Substitution,
    Symbol,
    at_most,
    highest,
    index,
    largest,
    minimum,
    product,
    round_up,
    sorted_symbols,
    symbols_of,
)
from tensorkiln.kernel.accumulation import Accumulation, terms_in
from tensorkiln.kernel.algorithm import Stage, Tensor
from tensorkiln.kernel.block_program import Formulas
from tensorkiln.kernel.interior import in_segments, in_whole_vectors
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.long_sums import Blocks
from tensorkiln.kernel.nest import Nest
from tensorkiln.kernel.partition import boxes
from tensorkiln.kernel.placement import Placement, update_region
from tensorkiln.kernel.point import Point, decides_a_case
from tensorkiln.kernel.products_first import products_first
from tensorkiln.kernel.schedule import Fuse, Loop, Schedule, ScheduleError, Split, Tail
from tensorkiln.kernel.sliding import Slide
from tensorkiln.kernel.spans import Region, Span
from tensorkiln.kernel.specialize import specialized
from tensorkiln.kernel.statements import (
    LONGEST_UNROLL,
    STACK_BYTES,
    WIDEST_VECTOR_BYTES,
    Allocate,
    Block,
    Buffer,
    Fetch,
    For,
    Function,
    If,
    Let,
    LoopKind,
    Prefetch,
    StartPrefetch,
    Statement,
    Store,
    free_symbols,
    read_buffers,
    scoped,
    when,
)
from tensorkiln.kernel.storage import Storage
from tensorkiln.kernel.updates import Update, owner_of
from tensorkiln.kernel.verify import verified


@dataclass(frozen=True)
class Kernel:
    """Functions to run in order. The last one writes the output. Each other one writes that or a temporary."""

    functions: tuple[Function, ...]
    arguments: Mapping[Buffer, Tensor]
    """The input that each buffer holds."""
    layouts: Mapping[Buffer, Layout]
    """The layout that each input is expected in."""


def lower(schedule: Schedule) -> Kernel:
    if schedule.output.planes > 1:
        raise ScheduleError(f"{schedule.output.name} has several values, so it cannot be a kernel's output")
    placement = Placement(schedule)
    roots = placement.roots()
    inputs = [tensor for tensor in schedule.tensors if not isinstance(tensor, Stage)]
    names = _unique_names([*schedule.tensors, *(stage for stage in placement.bodies if isinstance(stage, Update))])
    stored = dict.fromkeys((*inputs, *map(owner_of, roots)))
    storage = {tensor: Storage.whole(tensor, names[tensor], _layout(schedule, tensor)) for tensor in stored}

    def build(stage: Stage) -> Function:
        if stage not in schedule.programs:
            return _FunctionBuilder(schedule, placement, names).build(stage, storage)
        program = schedule.programs[stage](Formulas(placement.expand, storage))
        function = _function(stage, storage, program.task, program.tasks, program.shared_bytes, program.body)
        return replace(function, threads=program.threads, bindings=program.bindings)

    arguments = {storage[tensor].buffer: tensor for tensor in inputs}
    layouts = {storage[tensor].buffer: storage[tensor].layout for tensor in inputs}
    return Kernel(tuple(verified(build(stage)) for stage in roots if not stage.is_in_place), arguments, layouts)


def _function(
    stage: Stage, storage: Mapping[Tensor, Storage], task: Symbol, tasks: Size, scratch_bytes: Size, body: Block
) -> Function:
    output, loaded = storage[owner_of(stage)].buffer, read_buffers(body)
    inputs = (each.buffer for each in storage.values() if each.buffer in loaded and each.buffer is not output)
    sizes = sorted_symbols(free_symbols(body) - {task})
    fetched = stage.fetched if isinstance(stage, Update) else frozenset()
    tasks *= minimum(product(size for size in stage.shape if fetched.isdisjoint(symbols_of(size))), 1)
    return Function((*inputs, output), sizes, task, tasks, scratch_bytes, body)


def _layout(schedule: Schedule, tensor: Tensor) -> Layout:
    return schedule.layouts.get(tensor) or Layout.row_major(len(tensor.shape))


def _unique_names(tensors: Sequence[Tensor]) -> dict[Tensor, str]:
    counts: dict[str, int] = {}
    names = {}
    for tensor in tensors:
        counts[tensor.name] = count = counts.get(tensor.name, 0) + 1
        names[tensor] = tensor.name if count == 1 else f"{tensor.name}.{count}"
    return names


class _FunctionBuilder:
    def __init__(self, schedule: Schedule, placement: Placement, names: Mapping[Tensor, str]) -> None:
        self._schedule, self._placement, self._names = schedule, placement, names
        self._variables: set[Symbol] = set()
        self._loop_names: dict[Loop, str] = {}
        self._scratch_ends: dict[Size, None] = {0: None}

    def build(self, stage: Stage, storage: Mapping[Tensor, Storage]) -> Function:
        region = tuple(map(Span.whole, stage.shape))
        point = Point(self._schedule, stage, self._placement.bodies[stage], self._nest(stage, region), storage)
        if isinstance(stage, Update):
            point = replace(point, write=Point.assign, decisions=stage.decisions)
        loops = self._schedule.loops(stage)
        parallel = [loop for loop in loops if loop.kind == LoopKind.PARALLEL]
        if parallel != loops[: len(parallel)]:
            raise ScheduleError(f"the parallel loops of {stage.name} must be its outermost")
        extents = [point.nest.extent(loop) for loop in parallel]
        task = index("task", product(extents))
        lets = []
        for loop, extent, position in zip(parallel, extents, unflatten(task, extents), strict=True):
            variable = 0 if extent == 1 else self._variable(loop, extent)
            lets += [Let(variable, position)] if isinstance(variable, Symbol) else []
            point = replace(point, nest=point.nest.entering(loop, variable))
        body = (*lets, *products_first(self._inside(point, parallel, loops[len(parallel) :])))
        return _function(stage, storage, task, product(extents), largest(self._scratch_ends), body)

    def _nest(self, stage: Stage, region: Region) -> Nest:
        return Nest(self._placement.axis_spans(stage, region, self._variables))

    def _variable(self, loop: Loop, extent: Size) -> Symbol:
        if loop not in self._loop_names:
            # Symbols with one name and one extent are one symbol, and axes of different extents may share a name.
            name = f"{self._names[loop.stage]}.{loop.name}"
            self._loop_names[loop] = f"{name}.{len(self._loop_names)}" if name in self._loop_names.values() else name
        variable = index(self._loop_names[loop], extent)
        self._variables.add(variable)
        return variable

    def _rest(self, point: Point, loops: Sequence[Loop]) -> Block:
        return self._inside(point, (), loops)

    def _inside(self, point: Point, entered: Sequence[Loop], rest: Sequence[Loop]) -> Block:
        """The body of the loops just entered: peeled copies, then producers, then the remaining loops."""
        if split := next(filter(None, map(point.nest.pending_peel, rest)), None):
            return self._peel(replace(point, slide=None), split, lambda peeled: self._inside(peeled, entered, rest))
        if point.decisions and self._can_decide(point):
            return self._decide(point, lambda decided: self._inside(decided, entered, rest))
        block: list[Statement] = []
        for loop in () if point.is_initializing else entered:
            point = self._prepare_iteration(point, loop, block)
        block += self._loops(point, rest)
        chosen = [self._schedule.specialized[loop] for loop in entered if loop in self._schedule.specialized]
        if chosen and not point.is_initializing:
            return specialized(tuple(block), self._variables, clamps=any(chosen))
        return tuple(block)

    def _peel(self, point: Point, split: Split, build: Callable[[Point], Block]) -> Block:
        whole, block = point.nest.extent(split.parent), point.nest.value(split.outer)
        assert block is not None
        margin = whole - (block + 1) * split.factor
        full, tail = (replace(point, nest=point.nest.peeling(split, n)) for n in (split.factor, whole % split.factor))
        if at_most(0, margin):
            return build(full)
        return build(tail) if at_most(margin, -1) else (If((margin,), build(full), build(tail)),)

    def _can_decide(self, point: Point) -> bool:
        """An axis that the schedule has moved into the lanes need not be waited for, if all of them decide alike."""
        decision, lane = point.decisions[0], self._schedule.loops(point.stage)[-1:]
        alike = {loop.axis for loop in lane if loop.kind == LoopKind.VECTOR} - decision.value.symbols
        outside = self._schedule.axis_loops(point.stage)[: decision.depth]
        return all(loop.axis in alike or point.nest.value(loop) is not None for loop in outside)

    def _decide(self, point: Point, build: Callable[[Point], Block]) -> Block:
        decision, inside = point.decisions[0], build(replace(point, decisions=point.decisions[1:]))
        fetch = Fetch(decision.variable, replace(point, body=self._placement.expand(decision.value)).value)
        if decision.is_condition:
            return fetch, If((decision.variable - 1,), inside)
        return when([decision.variable.high], (fetch, *inside))  # An empty axis has nothing to clamp to.

    def _prepare_iteration(self, point: Point, loop: Loop, block: list[Statement]) -> Point:
        """Add the prefetches and producers that an iteration starts with."""
        producers = self._placement.computed_at(loop)
        rules = [rule for rule in self._schedule.prefetches if rule.after is loop and rule.start is None]
        regions: Mapping[Tensor, Region] = {}
        if wanted := {*producers, *(rule.tensor for rule in rules)}:
            regions = self._placement.regions(loop, point.body, point.spans, wanted, self._variables, point.limits)
            rules = [rule for rule in rules if rule.tensor in regions]
            point = replace(point, limits={**point.limits, **regions}, prefetches=(*point.prefetches, *rules))
        for rule in rules:
            stored, last = point.storage[rule.tensor], [span.stop - 1 for span in regions[rule.tensor]]
            block.append(StartPrefetch(stored.buffer, stored.offset(last) + 1 + rule.lead))
        for rule in (rule for rule in self._schedule.prefetches if rule.after is loop):
            if rule.start is not None:
                start = Substitution({axis: span.start for axis, span in point.spans.items()})(rule.start)
                block.append(StartPrefetch(point.storage[rule.tensor].buffer, start, rule.cursor))
                point = replace(point, prefetches=(*point.prefetches, rule))
        for rule in (rule for rule in point.prefetches if rule.during is loop):
            block.append(Prefetch(point.storage[rule.tensor].buffer, rule.stride_bytes, rule.cursor))
        return self._produce_all(point, loop, {stage: regions[stage] for stage in producers if stage in regions}, block)

    def _produce_all(self, point: Point, loop: Loop, regions: Mapping[Stage, Region], block: list[Statement]) -> Point:
        slide, point = point.slide, replace(point, slide=None)
        parts: dict[Stage, tuple[tuple[Let, ...], Region]] = {}
        # Windows come first in the scratch, where no other stage's temporaries reach them.
        for stage in filter(self._schedule.windows.__contains__, regions):
            if slide and slide.loop is loop and (axis := slide.axis(stage, regions[stage])) is not None:
                point = self._allocate(point, stage, regions[stage], slide.allocations, axis)
                parts[stage] = slide.new_part(self._names[stage], stage, regions[stage], axis)
                self._variables.update(let.variable for let in parts[stage][0])
        for stage, region in regions.items():
            if stage not in parts:
                point = self._allocate(point, stage, region, block)
            lets, part = parts.get(stage, ((), region))
            block += (*lets, *self._produce(point, stage, part))
        return point

    def _produce(self, point: Point, stage: Stage, region: Region) -> Block:
        body, block = self._placement.bodies[stage], list[Statement]()
        is_cut = stage in self._schedule.partitioned and not stage.reducer
        for box, side in boxes(stage.axes, region, body) if is_cut else [(region, body)] * (not stage.is_in_place):
            start = replace(point, stage=stage, body=side, nest=self._nest(stage, box), write=None, long_sum=None)
            block += scoped(self._rest(start, self._schedule.loops(stage)))
        for update in stage.updates:
            nest, body = self._nest(update, update_region(update, region)), self._placement.bodies[update]
            start = Point(
                self._schedule, update, body, nest, point.storage, write=Point.assign, decisions=update.decisions
            )
            # A scope of its own, in which the loads that its stores share end.
            block.append(If((), self._rest(start, self._schedule.loops(update))))
        # A rounded-up axis repeats its last element, so it needs one.
        axes = zip(region, self._schedule.axis_loops(stage), strict=False)
        return when([span.extent - 1 for span, loop in axes if loop.is_rounded_up], tuple(block))

    def _allocate(
        self, point: Point, stage: Stage, region: Region, block: list[Statement], folded: int | None = None
    ) -> Point:
        layout, loops = _layout(self._schedule, stage), self._schedule.loops(stage)
        lanes = max((loop.lanes for loop in loops if not loop.is_reduction), default=1)
        spans_pixels = stage.axes and (_is_shifted(loops[-1]) or isinstance(loops[-1].axis, Fuse))
        if spans_pixels and loops[-1].axis is not stage.axes[layout.order[-1]]:
            lanes = 1  # Vectors along a row of pixels need no room after each pixel's channels.
        stored = Storage.local(stage, self._names[stage], layout, region, lanes, folded)
        size = stored.buffer.size * stage.dtype.bytes
        on_stack = isinstance(size, int) and size <= STACK_BYTES
        block.append(Allocate(stored.buffer, None if on_stack else point.scratch_used))
        used = point.scratch_used + (0 if on_stack else round_up(size, WIDEST_VECTOR_BYTES) + WIDEST_VECTOR_BYTES)
        self._scratch_ends[used] = None
        return replace(point, storage={**point.storage, stage: stored}, scratch_used=used)

    def _loops(self, point: Point, loops: Sequence[Loop]) -> Block:
        if point.write is None and (not loops or loops[0].is_reduction):
            if not point.stage.reducer:
                return point.store(point.value)
            return Accumulation(self._names[point.stage], self._rest).loops(point, loops)
        if not loops:
            assert point.write
            return point.write(point)
        loop, rest = loops[0], loops[1:]
        if loop.kind == LoopKind.PARALLEL:
            raise ScheduleError(f"{loop.name} is parallel, but {point.stage.name} is computed inside another loop")
        if loop.kind == LoopKind.VECTOR and rest:
            raise ScheduleError(f"the vector loop {loop.name} of {point.stage.name} must be innermost")

        def iteration(at: Point, position: Size) -> Block:
            return self._inside(replace(at, nest=at.nest.entering(loop, position)), [loop], rest)

        def repeat(at: Point, extent: Size) -> Block:
            is_trivial = extent == 0 or (extent == 1 and loop.kind != LoopKind.THREAD)
            if is_trivial or (isinstance(extent, int) and decides_a_case(loop, self._placement.bodies[loop.stage])):
                assert isinstance(extent, int)
                return tuple(statement for position in range(extent) for statement in scoped(iteration(at, position)))
            variable = self._variable(loop, extent)
            is_divisible = loop.is_reduction and loop.kind == LoopKind.SERIAL
            if at.long_sum and is_divisible and (blocks := Blocks.of(variable, terms_in(at.nest, rest))):
                self._variables |= {blocks.block, blocks.step}
                return at.long_sum.carry.loops(blocks, iteration(at, blocks.position), at.long_sum.sweep(at, rest))
            slide = Slide(loop, variable)
            body = iteration(replace(at, slide=slide), variable)
            return scoped((*slide.allocations, *self._for(loop, variable, extent, at.nest.most(loop), body)))

        if (vectors := self._in_whole_vectors(point, loops)) is not None:
            return vectors
        split = loop.origin
        if isinstance(split, Split) and loop is split.outer and point.nest.wants_peel(split):
            whole = point.nest.extent(split.parent)
            count, rest_extent = whole // split.factor, whole % split.factor
            full, tail = (replace(point, nest=point.nest.peeling(split, n)) for n in (split.factor, rest_extent))
            return (*repeat(full, count), *when([rest_extent - 1], scoped(iteration(tail, count))))
        return repeat(point, point.nest.extent(loop))

    def _in_whole_vectors(self, point: Point, loops: Sequence[Loop]) -> Block | None:
        """The loops from that over a stage's vectors inwards, if they can have a shifted tail."""
        stage, split, lane = point.stage, loops[0].origin, loops[-1]
        is_plain = point.write is None and not stage.reducer and lane.lanes > 1
        if not (is_plain and isinstance(split, Split) and lane is split.inner and _is_shifted(lane)):
            return None
        if [loop.kind for loop in loops[:-1]] != [LoopKind.SERIAL, *[LoopKind.UNROLLED] * (len(loops) - 2)]:
            return None
        is_busy = any(self._placement.computed_at(loop) for loop in loops)
        if is_busy or any(rule.during in loops or rule.after in loops for rule in self._schedule.prefetches):
            return None
        if (extent := point.nest.extent(split.parent)) in (0, 1):
            return None
        variable = self._variable(split.parent, extent)
        point = replace(point, nest=point.nest.peeling(split, extent).entering(split.outer, 0).entering(lane, variable))
        position = point.spans[lane.axis].start if isinstance(lane.axis, Symbol) else variable
        origin = position - variable if stride_along(position, variable) == 1 else 0
        body = self._rest(point, loops[1:-1])
        vectorize = in_segments if stage in self._schedule.partitioned else in_whole_vectors
        return vectorize(variable, origin, lane.lanes, body)

    def _for(self, loop: Loop, variable: Symbol, extent: Size, most: Size, body: Block) -> Block:
        if loop.kind.is_unrolled:
            width = min(highest(extent), highest(most))
            if width > LONGEST_UNROLL:  # Intervals lose what the terms of a difference have in common.
                width = next((n for n in range(1, LONGEST_UNROLL + 1) if at_most(extent, n)), width)
            if width > LONGEST_UNROLL:
                raise ScheduleError(f"cannot unroll {loop.name} of {loop.stage.name}: its extent is {extent}")
            return (For(variable, extent, loop.kind, width, body),)
        if loop.kind == LoopKind.VECTOR:
            match body:
                case (Store(),):
                    return (For(variable, extent, loop.kind, loop.lanes, body),)
                case (If(margins, then, ()) as branch,) if all(
                    variable not in symbols_of(margin) for margin in margins
                ):
                    return (replace(branch, then=self._for(loop, variable, extent, most, then)),)
        kind = loop.kind if loop.kind in (LoopKind.THREAD, LoopKind.TRANSPOSED) else LoopKind.SERIAL
        return (For(variable, extent, kind, 1, body),)


def _is_shifted(lane: Loop) -> bool:
    return lane.kind == LoopKind.VECTOR and isinstance(lane.origin, Split) and lane.origin.tail == Tail.SHIFT
