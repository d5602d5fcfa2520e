"""Where lowering is in a stage's loops, and the element that is computed there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tensorkiln.core.symbolic import Size, Substitution, Symbol
from tensorkiln.kernel.algorithm import Stage, Tensor
from tensorkiln.kernel.expr import Expr, Load, Read, substitute, transform
from tensorkiln.kernel.long_sums import Carry, Sweep
from tensorkiln.kernel.nest import Nest
from tensorkiln.kernel.schedule import Loop, PrefetchRule, Schedule, Split
from tensorkiln.kernel.sliding import Slide
from tensorkiln.kernel.spans import Region, Span
from tensorkiln.kernel.statements import Block, LoopKind, Store, when
from tensorkiln.kernel.storage import Storage
from tensorkiln.kernel.updates import Decision, Update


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
        padded = self.storage[self.stage].padded_axis
        if padded is None or self.stage in self.schedule.partitioned:
            return False
        loop = vector = self.schedule.loops(self.stage)[-1]
        while isinstance(split := loop.origin, Split) and loop is split.inner and split.factor % vector.lanes == 0:
            loop = split.parent
        return vector.kind == LoopKind.VECTOR and loop.origin is self.stage.axes[padded]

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
        return (Store(stored.buffer, stored.offset(list(target)), self.value),)
