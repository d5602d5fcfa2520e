"""An algorithm and its schedule to loop nests.

Each root stage becomes one function, and each of its updates another. A nest is built from the outside
in, and a producer's region is inferred on reaching the loop that it is computed in. So each peeled
copy of a loop body gets producers of exactly its own size, with no simplification afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tensorkiln.core.indexing import flatten, stride_along, unflatten
from tensorkiln.core.symbolic import (
    Size,
    Substitution,
    Symbol,
    at_most,
    highest,
    index,
    largest,
    maximum,
    minimum,
    product,
    round_up,
    sorted_symbols,
    symbols_of,
)
from tensorkiln.kernel.accumulators import PartialAccumulators
from tensorkiln.kernel.algorithm import Stage, Tensor
from tensorkiln.kernel.block_program import Formulas
from tensorkiln.kernel.expr import Case, Expr, Load, Read, substitute, transform, walk
from tensorkiln.kernel.interior import in_whole_vectors
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.long_sums import Blocks, Carry, Sweep, by_length
from tensorkiln.kernel.nest import Nest
from tensorkiln.kernel.partition import boxes
from tensorkiln.kernel.placement import Placement, update_region
from tensorkiln.kernel.products_first import products_first
from tensorkiln.kernel.schedule import Loop, PrefetchRule, Schedule, ScheduleError, Split, Tail
from tensorkiln.kernel.sliding import Slide
from tensorkiln.kernel.spans import Region, Span
from tensorkiln.kernel.specialize import specialized
from tensorkiln.kernel.statements import (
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
    when,
)
from tensorkiln.kernel.storage import Storage
from tensorkiln.kernel.updates import Decision, Update, owner_of
from tensorkiln.kernel.verify import verified

STACK_BYTES = 4096
"""Local buffers up to this size go on the stack, from where the C compiler can move them to registers."""
LONGEST_UNROLL = 256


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
        return replace(function, threads=program.threads)

    arguments = {storage[tensor].buffer: tensor for tensor in inputs}
    layouts = {storage[tensor].buffer: storage[tensor].layout for tensor in inputs}
    return Kernel(tuple(verified(build(stage)) for stage in roots if not stage.is_in_place), arguments, layouts)


def _function(
    stage: Stage, storage: Mapping[Tensor, Storage], task: Symbol, tasks: Size, scratch_bytes: Size, body: Block
) -> Function:
    output, loaded = storage[owner_of(stage)].buffer, read_buffers(body)
    inputs = (each.buffer for each in storage.values() if each.buffer in loaded and each.buffer is not output)
    sizes = sorted_symbols(free_symbols(body) - {task})
    tasks *= minimum(product(stage.shape), 1)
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


@dataclass(frozen=True)
class _Point:
    """Where lowering is: in which stage, how far into its loops, and what storage is in scope."""

    stage: Stage
    body: Expr
    nest: Nest
    storage: Mapping[Tensor, Storage]
    scratch_used: Size = 0
    limits: Mapping[Tensor, Region] = field(default_factory=dict)
    """The regions inferred at the enclosing loops."""
    prefetches: tuple[PrefetchRule, ...] = ()
    """Those whose cursor is in scope."""
    write: Callable[[_Point], Block] | None = None
    """Makes the innermost statement. None until it is known whether that starts, updates or stores a value."""
    is_initializing: bool = False
    decisions: tuple[Decision, ...] = ()
    """Those that an update has still to make."""
    long_sum: _LongSum | None = None
    """The one whose reduction loops this is in."""
    slide: Slide | None = None
    """The loop just entered, if this copy of its body follows an iteration of the same copy."""


@dataclass(frozen=True)
class _LongSum:
    carry: Carry
    sweep: Callable[[_Point, Sequence[Loop]], Sweep]
    """Over the accumulators that these loops, the rest from a point, add to."""


class _FunctionBuilder:
    def __init__(self, schedule: Schedule, placement: Placement, names: Mapping[Tensor, str]) -> None:
        self._schedule, self._placement, self._names = schedule, placement, names
        self._variables: set[Symbol] = set()
        self._loop_names: dict[Loop, str] = {}
        self._scratch_ends: dict[Size, None] = {0: None}

    def build(self, stage: Stage, storage: Mapping[Tensor, Storage]) -> Function:
        region = tuple(map(Span.whole, stage.shape))
        point = _Point(stage, self._placement.bodies[stage], self._nest(stage, region), storage)
        if isinstance(stage, Update):
            point = replace(point, write=self._assign, decisions=stage.decisions)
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

    def _inside(self, point: _Point, entered: Sequence[Loop], rest: Sequence[Loop]) -> Block:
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

    def _peel(self, point: _Point, split: Split, build: Callable[[_Point], Block]) -> Block:
        whole, block = point.nest.extent(split.parent), point.nest.value(split.outer)
        assert block is not None
        margin = whole - (block + 1) * split.factor
        full, tail = (replace(point, nest=point.nest.peeling(split, n)) for n in (split.factor, whole % split.factor))
        if at_most(0, margin):
            return build(full)
        return build(tail) if at_most(margin, -1) else (If((margin,), build(full), build(tail)),)

    def _can_decide(self, point: _Point) -> bool:
        outside = self._schedule.axis_loops(point.stage)[: point.decisions[0].depth]
        return None not in map(point.nest.value, outside)

    def _decide(self, point: _Point, build: Callable[[_Point], Block]) -> Block:
        decision, inside = point.decisions[0], build(replace(point, decisions=point.decisions[1:]))
        fetch = Fetch(decision.variable, self._value(replace(point, body=self._placement.expand(decision.value))))
        if decision.is_condition:
            return fetch, If((decision.variable - 1,), inside)
        return when([decision.variable.high], (fetch, *inside))  # An empty axis has nothing to clamp to.

    def _assign(self, point: _Point) -> Block:
        update = point.stage
        assert isinstance(update, Update)
        stored, target = point.storage[update.owner], map(Substitution(self._position(point)), update.target)
        return (Store(stored.buffer, stored.offset(list(target)), self._value(point)),)

    def _prepare_iteration(self, point: _Point, loop: Loop, block: list[Statement]) -> _Point:
        """Add the prefetches and producers that an iteration starts with."""
        producers = self._placement.computed_at(loop)
        rules = [rule for rule in self._schedule.prefetches if rule.after is loop and rule.start is None]
        regions: Mapping[Tensor, Region] = {}
        if wanted := {*producers, *(rule.tensor for rule in rules)}:
            regions = self._placement.regions(
                loop, point.body, self._spans(point), wanted, self._variables, point.limits
            )
            rules = [rule for rule in rules if rule.tensor in regions]
            point = replace(point, limits={**point.limits, **regions}, prefetches=(*point.prefetches, *rules))
        for rule in rules:
            stored, last = point.storage[rule.tensor], [span.stop - 1 for span in regions[rule.tensor]]
            block.append(StartPrefetch(stored.buffer, stored.offset(last) + 1 + rule.lead))
        for rule in (rule for rule in self._schedule.prefetches if rule.after is loop):
            if rule.start is not None:
                start = Substitution({axis: span.start for axis, span in self._spans(point).items()})(rule.start)
                block.append(StartPrefetch(point.storage[rule.tensor].buffer, start, rule.cursor))
                point = replace(point, prefetches=(*point.prefetches, rule))
        for rule in (rule for rule in point.prefetches if rule.during is loop):
            block.append(Prefetch(point.storage[rule.tensor].buffer, rule.stride_bytes, rule.cursor))
        return self._produce_all(point, loop, {stage: regions[stage] for stage in producers if stage in regions}, block)

    def _produce_all(
        self, point: _Point, loop: Loop, regions: Mapping[Stage, Region], block: list[Statement]
    ) -> _Point:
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

    def _produce(self, point: _Point, stage: Stage, region: Region) -> Block:
        body, block = self._placement.bodies[stage], list[Statement]()
        is_cut = stage in self._schedule.partitioned and not stage.reducer
        for box, side in boxes(stage.axes, region, body) if is_cut else [(region, body)]:
            start = replace(point, stage=stage, body=side, nest=self._nest(stage, box), write=None, long_sum=None)
            block += _scoped(self._inside(start, (), self._schedule.loops(stage)))
        for update in stage.updates:
            nest, body = self._nest(update, update_region(update, region)), self._placement.bodies[update]
            start = _Point(update, body, nest, point.storage, write=self._assign, decisions=update.decisions)
            block += _scoped(self._inside(start, (), self._schedule.loops(update)))
        # A rounded-up axis repeats its last element, so it needs one.
        axes = zip(region, self._schedule.axis_loops(stage), strict=False)
        return when([span.extent - 1 for span, loop in axes if loop.is_rounded_up], tuple(block))

    def _spans(self, point: _Point) -> dict[Symbol, Span]:
        loops = self._schedule.axis_loops(point.stage)
        return dict(zip(point.stage.axes + point.stage.reduced, map(point.nest.axis_span, loops), strict=True))

    def _allocate(
        self, point: _Point, stage: Stage, region: Region, block: list[Statement], folded: int | None = None
    ) -> _Point:
        layout, loops = _layout(self._schedule, stage), self._schedule.loops(stage)
        lanes = max((loop.lanes for loop in loops if not loop.is_reduction), default=1)
        if stage.axes and _is_shifted(loops[-1]) and loops[-1].axis is not stage.axes[layout.order[-1]]:
            lanes = 1  # Vectors along a row of pixels need no room after each pixel's channels.
        stored = Storage.local(stage, self._names[stage], layout, region, lanes, folded)
        size = stored.buffer.size * stage.dtype.bytes
        on_stack = isinstance(size, int) and size <= STACK_BYTES
        block.append(Allocate(stored.buffer, None if on_stack else point.scratch_used))
        used = point.scratch_used + (0 if on_stack else round_up(size, WIDEST_VECTOR_BYTES) + WIDEST_VECTOR_BYTES)
        self._scratch_ends[used] = None
        return replace(point, storage={**point.storage, stage: stored}, scratch_used=used)

    def _loops(self, point: _Point, loops: Sequence[Loop]) -> Block:
        if point.write is None and (not loops or loops[0].is_reduction):
            return self._reduce(point, loops) if point.stage.reducer else self._store(point, self._value(point))
        if not loops:
            assert point.write
            return point.write(point)
        loop, rest = loops[0], loops[1:]
        if loop.kind == LoopKind.PARALLEL:
            raise ScheduleError(f"{loop.name} is parallel, but {point.stage.name} is computed inside another loop")
        if loop.kind == LoopKind.VECTOR and rest:
            raise ScheduleError(f"the vector loop {loop.name} of {point.stage.name} must be innermost")

        def iteration(at: _Point, position: Size) -> Block:
            return self._inside(replace(at, nest=at.nest.entering(loop, position)), [loop], rest)

        def repeat(at: _Point, extent: Size) -> Block:
            is_trivial = extent == 0 or (extent == 1 and loop.kind != LoopKind.THREAD)
            if is_trivial or (isinstance(extent, int) and self._decides_a_case(loop)):
                assert isinstance(extent, int)
                return tuple(statement for position in range(extent) for statement in _scoped(iteration(at, position)))
            variable = self._variable(loop, extent)
            is_divisible = loop.is_reduction and loop.kind == LoopKind.SERIAL
            if at.long_sum and is_divisible and (blocks := Blocks.of(variable, _terms(at.nest, rest))):
                self._variables |= {blocks.block, blocks.step}
                return at.long_sum.carry.loops(blocks, iteration(at, blocks.position), at.long_sum.sweep(at, rest))
            slide = Slide(loop, variable)
            body = iteration(replace(at, slide=slide), variable)
            return _scoped((*slide.allocations, *self._for(loop, variable, extent, at.nest.most(loop), body)))

        if (vectors := self._in_whole_vectors(point, loops)) is not None:
            return vectors
        split = loop.origin
        if isinstance(split, Split) and loop is split.outer and point.nest.wants_peel(split):
            whole = point.nest.extent(split.parent)
            count, rest_extent = whole // split.factor, whole % split.factor
            full, tail = (replace(point, nest=point.nest.peeling(split, n)) for n in (split.factor, rest_extent))
            return (*repeat(full, count), *when([rest_extent - 1], _scoped(iteration(tail, count))))
        return repeat(point, point.nest.extent(loop))

    def _in_whole_vectors(self, point: _Point, loops: Sequence[Loop]) -> Block | None:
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
        position = self._spans(point)[lane.axis].start if isinstance(lane.axis, Symbol) else variable
        origin = position - variable if stride_along(position, variable) == 1 else 0
        return in_whole_vectors(variable, origin, lane.lanes, self._inside(point, (), loops[1:-1]))

    def _decides_a_case(self, loop: Loop) -> bool:
        """Other loops stay symbolic until the C compiler unrolls them. These are expanded here, so that cases fold."""
        if loop.kind != LoopKind.UNROLLED or not isinstance(loop.origin, Symbol):
            return False
        nodes = walk(self._placement.bodies[loop.stage])
        return any(isinstance(node, Case) and loop.origin in symbols_of(node.position) for node in nodes)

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
        return (For(variable, extent, loop.kind if loop.kind == LoopKind.THREAD else LoopKind.SERIAL, 1, body),)

    def _reduce(self, point: _Point, loops: Sequence[Loop]) -> Block:
        """The loops from a stage's first reduction loop on: start each total, then update it."""
        reducer = point.stage.reducer
        assert reducer
        kept = [loop for loop in loops if not loop.is_reduction]
        if any(loop.has_partial_totals for loop in loops):
            if kept:
                raise ScheduleError(f"{kept[0].name} must be outside the reduction loops, which keep partial totals")
            return _scoped(self._if_stored(point, self._reduce_in_parts(point, loops)))

        def start(at: _Point) -> Block:
            return self._store(at, reducer.identity(at.stage.dtype))

        def update(at: _Point) -> Block:
            return self._store(at, self._with_term(at, at.storage[at.stage].buffer.load(self._offset(at))))

        started = self._inside(replace(point, write=start, is_initializing=True), (), kept)
        point, widths = replace(point, write=update), [_width(point.nest, loop) for loop in kept]
        count = math.prod(widths)
        if count * point.stage.dtype.bytes > STACK_BYTES or any(loop.kind == LoopKind.THREAD for loop in kept):
            return *started, *self._loops(point, loops)  # A user's schedule that adds up in memory keeps its order.

        def sweep(outside: _Point, rest: Sequence[Loop]) -> Sweep:
            return partial(self._sweep_tile, outside, rest, dict(zip(kept, widths, strict=True)))

        return *started, *self._add_terms(point, loops, count, sweep)

    def _sweep_tile(
        self, point: _Point, rest: Sequence[Loop], widths: Mapping[Loop, int], make: Callable[[Load, Size], Store]
    ) -> Block:
        def write(at: _Point) -> Block:
            number = flatten([at.nest.entered[loop] for loop in widths], list(widths.values()))
            may_overrun = self._may_overrun(at.stage, at.storage[at.stage])
            return self._if_stored(at, (replace(make(self._accumulator(at), number), may_overrun=may_overrun),))

        kept = [loop for loop in rest if loop in widths]
        return self._inside(replace(point, write=write, is_initializing=True), (), kept)

    def _add_terms(
        self, point: _Point, loops: Sequence[Loop], count: int, sweep: Callable[[_Point, Sequence[Loop]], Sweep]
    ) -> Block:
        """The loops that update `count` accumulators: in blocks, if theirs may be a long sum."""

        def in_blocks() -> Block:
            carry = Carry(self._names[point.stage], count)
            adding = self._loops(replace(point, long_sum=_LongSum(carry, sweep)), loops)
            return carry.around(adding, sweep(point, loops))

        assert point.stage.reducer
        plain = partial(self._loops, point, loops)
        return by_length(point.stage.reducer, point.body, _terms(point.nest, loops), plain, in_blocks)

    def _reduce_in_parts(self, point: _Point, loops: Sequence[Loop]) -> Block:
        parts = [loop for loop in loops if loop.has_partial_totals]
        widths = [min(_width(point.nest, loop), LONGEST_UNROLL) for loop in parts]
        totals = PartialAccumulators(self._names[point.stage], point.stage, widths, parts[-1].lanes)

        def update(at: _Point) -> Block:
            return (totals.add([at.nest.entered[loop] for loop in parts], partial(self._with_term, at)),)

        fold, total = totals.fold()
        adding = self._add_terms(replace(point, write=update), loops, totals.count, lambda *_: totals.sweep)
        return (*totals.start(), *adding, *fold, *self._store(point, total))

    def _with_term(self, point: _Point, total: Expr) -> Expr:
        reducer, term = point.stage.reducer, self._value(point)
        assert reducer
        is_in_order = point.stage not in self._schedule.out_of_order
        return reducer.extend(total, term) if is_in_order else reducer.combine(total, term)

    def _accumulator(self, point: _Point) -> Load:
        return Load(point.stage.dtype, point.storage[point.stage].buffer, self._offset(point))

    def _value(self, point: _Point) -> Expr:
        def load(node: Expr) -> Expr:
            return point.storage[node.tensor].load(node.indices) if isinstance(node, Read) else node

        return transform(substitute(point.body, {axis: span.start for axis, span in self._spans(point).items()}), load)

    def _position(self, point: _Point) -> dict[Symbol, Size]:
        """The element being stored. On a rounded-up axis it may lie past the one being computed."""
        loops = self._schedule.axis_loops(point.stage)
        return {
            a: point.nest.region[a].start + point.nest.span(loop).start
            for a, loop in zip(point.stage.axes, loops, strict=False)
        }

    def _offset(self, point: _Point) -> Size:
        position, scatter = self._position(point), point.stage.scatter
        return (
            Substitution(position)(scatter.offset)
            if scatter
            else point.storage[point.stage].offset(list(position.values()))
        )

    def _store(self, point: _Point, value: Expr) -> Block:
        stored = point.storage[point.stage]
        store = Store(stored.buffer, self._offset(point), value, self._may_overrun(point.stage, stored))
        return self._if_stored(point, (store,))

    def _if_stored(self, point: _Point, block: Block) -> Block:
        if (scatter := point.stage.scatter) is None:
            return block
        return when(list(map(Substitution(self._position(point)), scatter.margins)), block, is_guard=True)

    def _may_overrun(self, stage: Stage, stored: Storage) -> bool:
        """Whether a short vector can only be the last of a padded row."""
        if stored.padded_axis is None or stage in self._schedule.partitioned:
            return False
        loop = vector = self._schedule.loops(stage)[-1]
        while isinstance(split := loop.origin, Split) and loop is split.inner and split.factor % vector.lanes == 0:
            loop = split.parent
        return vector.kind == LoopKind.VECTOR and loop.origin is stage.axes[stored.padded_axis]


def _is_shifted(lane: Loop) -> bool:
    return lane.kind == LoopKind.VECTOR and isinstance(lane.origin, Split) and lane.origin.tail == Tail.SHIFT


def _width(nest: Nest, loop: Loop) -> int:
    """How many accumulators a loop needs, if each iteration has its own."""
    return max(loop.lanes, highest(nest.most(loop)))


def _terms(nest: Nest, loops: Sequence[Loop]) -> Size:
    """A positive bound on the terms that these loops give each accumulator."""
    return product(maximum(nest.most(loop), 1) for loop in loops if loop.is_reduction and not loop.has_partial_totals)


def _scoped(block: Block) -> Block:
    """Keep a block's declarations from clashing with those of its copies."""
    return (If((), block),) if any(isinstance(s, Allocate | StartPrefetch | Fetch | Let) for s in block) else block
