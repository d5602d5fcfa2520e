"""Where lowering is in a stage's loops, and the element that is computed there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tensorkiln.core.symbolic import Size, Substitution, Symbol, symbols_of
from tensorkiln.kernel.algorithm import Stage, Tensor, extent_of
from tensorkiln.kernel.expr import Case, Expr, Load, Read, substitute, transform, walk
from tensorkiln.kernel.long_sums import Carry, Sweep
from tensorkiln.kernel.nest import Nest
from tensorkiln.kernel.schedule import Loop, PrefetchRule, Schedule, Split
from tensorkiln.kernel.sliding import Slide
from tensorkiln.kernel.spans import Region, Span
from tensorkiln.kernel.statements import Block, LoopKind, Store, when
from tensorkiln.kernel.storage import Storage
from tensorkiln.kernel.updates import Decision, Update, owner_of


@dataclass(frozen=True)
class LongSum:
    carry: Carry
    sweep: Callable[[Point, Sequence[Loop]], Sweep]
    """Over the accumulators that these loops, the rest from a point, add to."""


@dataclass(frozen=True)
class Point:
    """In which stage, how far into its loops, and what storage is in scope."""

    schedule: Schedule
    stage: Stage
    body: Expr
    nest: Nest
    storage: Mapping[Tensor, Storage]
    scratch_used: Size = 0
    limits: Mapping[Tensor, Region] = field(default_factory=dict)
    """The regions inferred at the enclosing loops."""
    prefetches: tuple[PrefetchRule, ...] = ()
    """Those whose cursor is in scope."""
    write: Callable[[Point], Block] | None = None
    """Makes the innermost statement. None until it is known whether that starts, updates or stores a value."""
    is_initializing: bool = False
    decisions: tuple[Decision, ...] = ()
    """Those that an update has still to make."""
    long_sum: LongSum | None = None
    """The one whose reduction loops this is in."""
    slide: Slide | None = None
    """The loop just entered, if this copy of its body follows an iteration of the same copy."""

    @property
    def spans(self) -> dict[Symbol, Span]:
        """What each axis covers from here inwards."""
        loops = self.schedule.axis_loops(self.stage)
        return dict(zip(self.stage.axes + self.stage.reduced, map(self.nest.axis_span, loops), strict=True))

    @property
    def value(self) -> Expr:
        def load(node: Expr) -> Expr:
            return self.storage[node.tensor].load(node.indices) if isinstance(node, Read) else node

        return transform(substitute(self.body, {axis: span.start for axis, span in self.spans.items()}), load)

    @property
    def position(self) -> dict[Symbol, Size]:
        """The element being stored. On a rounded-up axis it may lie past the one being computed."""
        loops = zip(self.stage.axes, self.schedule.axis_loops(self.stage), strict=False)
        return {axis: self.nest.region[axis].start + self.nest.span(loop).start for axis, loop in loops}

    @property
    def element(self) -> Load:
        position, scatter, stored = self.position, self.stage.scatter, self.storage[self.stage]
        offset = Substitution(position)(scatter.offset) if scatter else stored.offset(list(position.values()))
        return Load(self.stage.dtype, stored.buffer, offset)

    @property
    def may_overrun(self) -> bool:
        """Whether a short vector can only be the last of a padded row."""
        stage, owner = self.stage, owner_of(self.stage)
        stored = self.storage[owner]
        if (padded := stored.padded_axis) is None or stage in self.schedule.partitioned:
            return False
        loop = vector = self.schedule.loops(stage)[-1]
        while isinstance(split := loop.origin, Split) and loop is split.inner and split.factor % vector.lanes == 0:
            loop = split.parent
        if vector.kind != LoopKind.VECTOR:
            return False
        if not isinstance(stage, Update):
            return loop.origin is stage.axes[padded]
        axis, is_padded = stage.slicing_axes[padded], stored.shape[padded] % vector.lanes == 0
        return is_padded and loop.origin is axis and extent_of(axis) == owner.shape[padded]

    def store(self, value: Expr) -> Block:
        element = self.element
        return self.if_stored((Store(element.buffer, element.offset, value, self.may_overrun),))

    def if_stored(self, block: Block) -> Block:
        if (scatter := self.stage.scatter) is None:
            return block
        return when(list(map(Substitution(self.position), scatter.margins)), block, is_guard=True)

    def assign(self) -> Block:
        """The statement of an update."""
        update = self.stage
        assert isinstance(update, Update)
        stored, target = self.storage[update.owner], map(Substitution(self.position), update.target)
        expanded = [loop for loop in self.schedule.loops(update) if decides_a_case(loop, self.body)]
        spares_loads = bool(expanded) and not any(loop.is_reduction for loop in expanded)
        offset = stored.offset(list(target))
        return (Store(stored.buffer, offset, self.value, self.may_overrun, spares_loads=spares_loads),)


def decides_a_case(loop: Loop, body: Expr) -> bool:
    """Other loops stay symbolic until the C compiler unrolls them. Lowering expands these, so that cases fold."""
    if loop.kind != LoopKind.UNROLLED or not isinstance(loop.origin, Symbol):
        return False
    return any(isinstance(node, Case) and loop.origin in symbols_of(node.position) for node in walk(body))
