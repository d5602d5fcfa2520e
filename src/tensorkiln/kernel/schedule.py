"""Schedules: the order, storage and threading of an algorithm.

A schedule never changes what is computed, except that reordering or vectorising a reduction
changes the order in which its terms are rounded.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from tensorkiln.core.errors import TensorkilnError
from tensorkiln.core.symbolic import Size, Symbol
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Stage, Tensor, tensors_behind
from tensorkiln.kernel.block_program import ProgramMaker
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.statements import LoopKind
from tensorkiln.kernel.updates import Update

MOST_LANES = 64


class ScheduleError(TensorkilnError):
    """A schedule asks for something that cannot be done."""


class Tail(Enum):
    """What a split does when its factor does not divide the extent."""

    SHORTEN = "shorten"
    """The inner loop runs fewer times in the last block. One copy of the code."""
    PEEL = "peel"
    """The last block gets its own copy of the code, so that the others have a constant extent."""
    SHIFT = "shift"
    """For vectors: the last is shifted inwards, and boundary conditions are left to scalar code at the edges.

    It needs a plain stage with nothing but unrolled loops inside the vectors' own, and means `PEEL` in any other.
    """


@dataclass(eq=False)
class Loop:
    """A handle on one loop of a stage. It stays valid as a name for its range after it is split or fused."""

    stage: Stage = field(repr=False)
    name: str
    is_reduction: bool
    """Each iteration builds on the one before: it is over a reduced axis, or an update's that is not independent."""
    origin: Symbol | Split | Fuse = field(repr=False)
    successor: Split | Fuse | None = field(default=None, repr=False)
    kind: LoopKind = LoopKind.SERIAL
    lanes: int = 1
    is_rounded_up: bool = False
    has_partial_totals: bool = False

    @property
    def axis(self) -> Symbol | Fuse:
        """What it runs along a part of, before any split."""
        return self.origin.parent.axis if isinstance(self.origin, Split) else self.origin


@dataclass(eq=False)
class Split:
    parent: Loop
    factor: int
    tail: Tail
    outer: Loop = field(init=False)
    inner: Loop = field(init=False)


@dataclass(eq=False)
class Fuse:
    outer: Loop
    inner: Loop
    fused: Loop = field(init=False)


@dataclass(frozen=True)
class PrefetchRule:
    tensor: Tensor
    after: Loop
    during: Loop
    stride_bytes: int
    lead: int = 0
    start: Size | None = None
    cursor: int = 0
    """Tells apart the rules for one tensor."""


class Schedule:
    """The choices for one algorithm.

    Left alone, a reduction or a stage with updates is computed whole beforehand, and all else is inlined.
    An update has loops of its own, which keep their order unless they run over separate slices.
    """

    def __init__(self, output: Stage) -> None:
        self.output = output
        self.tensors = tensors_behind(output)
        self.stages = [part for s in self.tensors if isinstance(s, Stage) for part in (s, *s.updates)]
        self.placements: dict[Stage, Loop | None] = {
            s: None for s in self.stages if s.reducer or s.updates or isinstance(s, Update) or s is output
        }
        """The stages that are stored, each with the loop that it is computed in; None is the root."""
        self.windows: dict[Stage, Loop | None] = {}
        """The stages that slide, each with the loop that it is stored in; None is the root."""
        self.layouts: dict[Tensor, Layout] = {}
        self.prefetches: list[PrefetchRule] = []
        self.specialized: dict[Loop, bool] = {}
        self.partitioned: set[Stage] = set()
        self.out_of_order: set[Stage] = set()
        """The reductions whose accumulators may not get their terms in the order of the reduced axes."""
        self.bounds: dict[Stage, dict[Symbol, tuple[Size, Size]]] = {}
        self.programs: dict[Stage, ProgramMaker] = {}
        self.inside_programs: set[Stage] = set()
        self._axis_loops = {
            stage: [Loop(stage, axis.name, _is_ordered(stage, axis), axis) for axis in stage.axes + stage.reduced]
            for stage in self.stages
        }
        self._nests = {stage: list(loops) for stage, loops in self._axis_loops.items()}

    def axis_loops(self, stage: Stage) -> list[Loop]:
        """A loop for each axis, as before any move: the kept axes, then the reduced ones."""
        return list(self._axis_loops[stage])

    def loops(self, stage: Stage) -> list[Loop]:
        """The stage's loops as they are now, outermost first."""
        return list(self._nests[stage])

    def split(self, loop: Loop, factor: int, tail: Tail = Tail.SHORTEN) -> tuple[Loop, Loop]:
        """Replace a loop by one over blocks of `factor` and one inside a block."""
        if factor < 1:
            raise ScheduleError(f"cannot split {loop.name} by {factor}")
        nest, place = self._find_plain(loop)
        split = loop.successor = Split(loop, factor, tail)
        split.outer, split.inner = (Loop(loop.stage, f"{loop.name}_{end}", loop.is_reduction, split) for end in "oi")
        nest[place : place + 1] = split.outer, split.inner
        return split.outer, split.inner

    def fuse(self, outer: Loop, inner: Loop) -> Loop:
        """Replace two adjacent loops by one over both."""
        _refuse_for_update(outer.stage, "fused")
        nest, place = self._find_plain(outer)
        if self._find_plain(inner) != (nest, place + 1) or outer.is_reduction != inner.is_reduction:
            raise ScheduleError(f"cannot fuse {outer.name} and {inner.name}: they must be adjacent and of one kind")
        fuse = outer.successor = inner.successor = Fuse(outer, inner)
        fuse.fused = Loop(outer.stage, f"{outer.name}_{inner.name}", outer.is_reduction, fuse)
        nest[place : place + 2] = [fuse.fused]
        return fuse.fused

    def reorder(self, *loops: Loop) -> None:
        """Put these loops in this order, outermost first, in the places that they hold between them."""
        if len(set(loops)) != len(loops) or len({loop.stage for loop in loops}) > 1:
            raise ScheduleError("reorder takes different loops of one stage")
        if not loops:
            return
        stage, places = loops[0].stage, sorted(self._find(loop)[1] for loop in loops)
        nest = list(self._nests[stage])
        reducing = [loop for loop in nest if loop.is_reduction]
        for loop, place in zip(loops, places, strict=True):
            nest[place] = loop
        if isinstance(stage, Update):
            _check_order(stage, self._nests[stage], nest)
        self._nests[stage] = nest
        if reducing != [loop for loop in nest if loop.is_reduction]:
            self.out_of_order.add(stage)

    def parallel(self, *loops: Loop) -> None:
        """Make each iteration a task. These must end up as the outermost loops of a root stage."""
        for loop in loops:
            if isinstance(loop.stage, Update) and loop.axis not in (*loop.stage.task_axes, *loop.stage.free_axes):
                raise ScheduleError(f"{loop.name} is ordered, or inside an ordered axis or a condition")
            if loop.is_reduction:
                raise ScheduleError(f"{loop.name} is a reduction, so its iterations cannot run in parallel")
            self._find_plain(loop)
            loop.kind = LoopKind.PARALLEL

    def bind(self, loop: Loop) -> None:
        """On a GPU, where a task is a block: share the iterations among the block's threads."""
        if loop.is_reduction:
            raise ScheduleError(f"{loop.name} is a reduction, so its iterations cannot be threads")
        self._find_plain(loop)
        loop.kind = LoopKind.THREAD

    def unroll(self, *loops: Loop) -> None:
        """Repeat the body in place of each loop, whose extent must have a constant bound."""
        for loop in loops:
            self._find_plain(loop)
            loop.kind = LoopKind.UNROLLED

    def sequence(self, loop: Loop) -> None:
        """Unroll, and keep the iterations apart: a load shared or started early would need a register to wait in."""
        self.unroll(loop)
        loop.kind = LoopKind.SEQUENCED

    def share_loads(self, loop: Loop) -> None:
        """Unroll, and take each iteration's scalars from the lanes of a vector that holds those of all of them."""
        self.unroll(loop)
        loop.kind = LoopKind.BY_LANE

    def transpose(self, loop: Loop, lanes: int) -> tuple[Loop, Loop]:
        """Split by `lanes`. The inner loop must end up just outside a vector loop of as many lanes.

        Reads that are contiguous along it, and not along the vector, are then made a square tile at a time.
        """
        tiles, inner = self.split(loop, lanes, Tail.PEEL)
        inner.kind = LoopKind.TRANSPOSED
        return tiles, inner

    def vectorize(self, loop: Loop, lanes: int, tail: Tail = Tail.PEEL) -> tuple[Loop, Loop]:
        """Split by `lanes`, and do the inner loop, which must end up innermost, as one vector operation."""
        if lanes & (lanes - 1) or lanes > MOST_LANES:
            raise ScheduleError(f"cannot vectorize {loop.name}: {lanes} is not a power of two up to {MOST_LANES}")
        if loop.is_reduction:
            _refuse_for_update(loop.stage, "vectorized unless they are independent")
        vectors, lane = self.split(loop, lanes, tail)
        lane.kind, lane.lanes, lane.has_partial_totals = LoopKind.VECTOR, lanes, loop.is_reduction
        return vectors, lane

    def rfactor(self, loop: Loop) -> None:
        """Unroll a reduction loop with a partial total for each iteration, so that they do not wait for each other."""
        if not loop.is_reduction:
            raise ScheduleError(f"rfactor needs a reduction loop, and {loop.name} is not one")
        _refuse_for_update(loop.stage, "factored")
        self.unroll(loop)
        loop.has_partial_totals = True

    def round_up(self, loop: Loop) -> None:
        """On this axis of a stage computed in a loop, always compute the largest extent that is ever needed.

        A register tile then has one shape. Its surplus elements are never read.
        """
        if not isinstance(loop.origin, Symbol) or loop.is_reduction:
            raise ScheduleError(f"round_up needs the loop of a kept axis, and {loop.name} is not one")
        _refuse_for_update(loop.stage, "rounded up")
        loop.is_rounded_up = True

    def bound(self, stage: Stage, start: Size, stop: Size, axis: int = 0) -> None:
        """Run one of a reduction's reduced axes only from `start` to `stop`, which are formulas in its kept axes.

        The caller vouches that the other terms change nothing. Elements that are computed together visit all the terms
        that any of them needs, and producers compute no more than those.
        """
        if not stage.reduced:
            raise ScheduleError(f"bound needs a reduction, and {stage.name} is not one")
        self.bounds.setdefault(stage, {})[stage.reduced[axis]] = start, stop

    def compute_root(self, stage: Stage) -> None:
        """Compute and store all of a stage in a step of its own."""
        self.placements |= dict.fromkeys((stage, *stage.updates))

    def compute_at(self, stage: Stage, loop: Loop) -> None:
        """In each iteration of a consumer's loop, compute and store the part of a stage that it needs.

        The stage's updates go with it. They run on that part alone, so it is whole on each axis that they move along.
        """
        self._find(loop)
        _refuse_for_update(loop.stage, "given a stage to compute")
        _refuse_for_update(stage, "placed apart from its stage")
        if self.stages.index(loop.stage) <= self.stages.index(stage):
            raise ScheduleError(f"{stage.name} cannot be computed inside {loop.stage.name}, which does not use it")
        self.placements |= dict.fromkeys((stage, *stage.updates), loop)

    def store_at(self, stage: Stage, loop: Loop | None) -> None:
        """Keep a stage from one iteration to the next of the serial loop that computes it, which is inside this one.

        Each iteration then computes only the part that is new, into storage that is folded to the size of its window.
        """
        _refuse_for_update(stage, "placed apart from its stage")
        self.windows[stage] = loop

    def compute_by(self, stage: Stage, program: ProgramMaker, inside: Collection[Stage]) -> None:
        """On a GPU: a block program computes a root stage in place of its loops, and holds those `inside` itself."""
        self.placements |= dict.fromkeys((stage, *inside))
        self.programs[stage] = program
        self.inside_programs.update(inside)

    def store_as(self, tensor: Tensor, layout: Layout) -> None:
        """Choose the layout of a constant or of an intermediate stage."""
        if tensor is self.output or not (tensor.is_constant or isinstance(tensor, Stage)):
            raise ScheduleError(f"the caller decides the layout of {tensor.name}")
        if sorted(layout.order) != list(range(len(tensor.shape))):
            raise ScheduleError(f"{layout.order} is not an order of the axes of {tensor.name}")
        if layout.panel_axis not in (None, *layout.order) or layout.panel_width < 1:
            raise ScheduleError(f"{tensor.name} has no panels of {layout.panel_width} on axis {layout.panel_axis}")
        self.layouts[tensor] = layout

    def prefetch(self, tensor: Tensor, after: Loop, during: Loop, stride_bytes: int, lead: int = 0) -> None:
        """Fetch what follows the part of a tensor that one iteration of `after` reads, a stride each `during`.

        It starts `lead` elements further on.
        """
        if tensor not in self.tensors:
            raise ScheduleError(f"cannot prefetch {tensor.name}, which {self.output.name} does not read")
        if any(rule.tensor is tensor and rule.after is after for rule in self.prefetches):
            raise ScheduleError(f"{tensor.name} is already prefetched after {after.name}")
        self.prefetches.append(PrefetchRule(tensor, after, during, stride_bytes, lead))

    def prefetch_from(self, tensor: Tensor, start: Size, after: Loop, during: Loop, stride_bytes: int) -> None:
        """Fetch a tensor from an offset, which is a formula in the axes of the stage that `after` is a loop of.

        The tensor may be the output, and the offset may lie outside it.
        """
        cursor = 1 + sum(rule.tensor is tensor for rule in self.prefetches)
        self.prefetches.append(PrefetchRule(tensor, after, during, stride_bytes, start=start, cursor=cursor))

    def specialize(self, loop: Loop, clamps: bool = False) -> None:
        """Give the loop's body a second copy without guards, for the iterations in which all of them hold.

        With `clamps`, an index that is clamped, reflected or wrapped between the lanes of a vector counts as one.
        """
        self._find(loop)
        _refuse_for_update(loop.stage, "specialized")
        self.specialized[loop] = clamps

    def partition(self, stage: Stage) -> None:
        """Compute a stage such as a pad or a concatenation box by box, each with the side of the guards it takes."""
        self.partitioned.add(stage)

    def _find(self, loop: Loop) -> tuple[list[Loop], int]:
        nest = self._nests.get(loop.stage, [])
        if loop not in nest:
            names = ", ".join(other.name for other in nest)
            raise ScheduleError(f"{loop.stage.name} has no loop {loop.name}; its loops are {names}")
        return nest, nest.index(loop)

    def _find_plain(self, loop: Loop) -> tuple[list[Loop], int]:
        if loop.kind != LoopKind.SERIAL or loop in self.placements.values():
            reason = "has a stage computed in it" if loop.kind == LoopKind.SERIAL else f"is already {loop.kind.value}"
            raise ScheduleError(f"loop {loop.name} of {loop.stage.name} {reason}")
        return self._find(loop)


Scheduler: TypeAlias = Callable[[Schedule, Mapping[str, Stage], Target], set[Stage]]
"""Makes a user's moves, given the stages by name, and returns the stages that they concern."""


def _is_ordered(stage: Stage, axis: Symbol) -> bool:
    return axis not in stage.independent if isinstance(stage, Update) else axis in stage.reduced


def _check_order(update: Update, before: list[Loop], after: list[Loop]) -> None:
    fixed = [[loop.name for loop in nest if loop.axis not in update.free_axes] for nest in (before, after)]
    if fixed[0] != fixed[1]:
        raise ScheduleError(f"{update.name} is an update, so {', '.join(fixed[0])} cannot be reordered")


def _refuse_for_update(stage: Stage, move: str) -> None:
    if isinstance(stage, Update):
        raise ScheduleError(f"{stage.name} is an update, so its loops cannot be {move}")
