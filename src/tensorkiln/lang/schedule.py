"""Schedules as users write them: stages and loops by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from functools import wraps
from typing import Concatenate, Literal, ParamSpec, Self, TypeAlias

from tensorkiln.core.target import Target
from tensorkiln.kernel import schedule as ir
from tensorkiln.kernel.algorithm import Stage, Tensor, tensors_behind
from tensorkiln.kernel.expr import Read
from tensorkiln.kernel.instructions import Dot
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, ScheduleError, Split, Tail
from tensorkiln.kernel.statements import LoopKind
from tensorkiln.schedules.cpu.recasting import DotProductWanted

_LONGEST_STRIDE = 4096
_P = ParamSpec("_P")
_Move: TypeAlias = "Callable[Concatenate[StageSchedule, _P], StageSchedule]"


def _move(method: _Move[_P]) -> _Move[_P]:
    """Each of an operator's results is a kernel of its own, which ignores the moves on stages that it does not need."""

    @wraps(method)
    def if_present(self: StageSchedule, /, *arguments: _P.args, **keywords: _P.kwargs) -> StageSchedule:
        return method(self, *arguments, **keywords) if self._name in self._owner._stages else self

    return if_present


class StageSchedule:
    """The loops of one stage, named at first as its formula names its indices. Each move returns the stage."""

    def __init__(self, owner: Schedule, name: str) -> None:
        self._owner, self._name, self._s = owner, name, owner._schedule

    @property
    def _stage(self) -> Stage:
        return self._owner._stages[self._name]

    @_move
    def split(self, loop: str, outer: str, inner: str, factor: int) -> Self:
        """Replace a loop by `outer`, over blocks of `factor`, and `inner`, inside a block. The last may be short."""
        parent = self._loop(loop)
        self._name_loops(dict(zip(self._s.split(parent, _whole_number(factor)), (outer, inner), strict=True)))
        return self

    @_move
    def fuse(self, outer: str, inner: str, fused: str) -> Self:
        """Replace two adjacent loops by one over both."""
        self._name_loops({self._s.fuse(self._loop(outer), self._loop(inner)): fused})
        return self

    @_move
    def reorder(self, *loops: str) -> Self:
        """Put these loops in this order, outermost first, in the places that they hold between them."""
        self._s.reorder(*map(self._loop, loops))
        return self

    @_move
    def parallel(self, *loops: str) -> Self:
        """Make each iteration a task. These must be the outermost loops of the result or of a root stage."""
        self._s.parallel(*map(self._loop, loops))
        return self

    @_move
    def bind(self, loop: str, to: Literal["blocks", "threads"]) -> Self:
        """On a GPU. A stage that is computed in a block's loop, outside that of its threads, is in shared memory."""
        if to not in ("blocks", "threads"):
            raise ScheduleError(f"a loop is bound to 'blocks' or 'threads', not to {to!r}")
        (self._s.parallel if to == "blocks" else self._s.bind)(self._loop(loop))
        return self

    @_move
    def unroll(self, *loops: str) -> Self:
        """Repeat the body in place of each loop, which needs a small constant extent, as a split's inner one has."""
        for loop in map(self._loop, loops):
            self._s.unroll(loop)
            _peel_above(loop)
        return self

    @_move
    def vectorize(self, loop: str, lanes: int | None = None) -> Self:
        """Compute `lanes` iterations at once. The loop keeps its name, and then runs over whole vectors."""
        parent, nest = self._loop(loop), self._s.loops(self._stage)
        if any(other.kind == LoopKind.VECTOR for other in nest):
            raise ScheduleError(f"{self._name} already has a vector loop")
        lanes = self._owner.lanes if lanes is None else _whole_number(lanes)
        vectors, lane = self._s.vectorize(parent, lanes, Tail.PEEL if self._owner._is_for_gpu else Tail.SHIFT)
        self._name_loops({vectors: loop, lane: f"{loop}.lane"})
        self._s.reorder(*(other for other in self._s.loops(self._stage) if other is not lane), lane)
        _peel_above(parent)
        return self

    @_move
    def compute_root(self) -> Self:
        """Compute and store the whole stage before its readers."""
        self._s.compute_root(self._stage)
        self._owner._placed.add(self._stage)
        return self

    @_move
    def compute_at(self, reader: StageSchedule, loop: str) -> Self:
        """In each iteration of a reader's loop, compute and store the part that the iteration needs."""
        if not isinstance(reader, StageSchedule):
            raise ScheduleError(f"compute_at takes a stage such as s['name'] and one of its loops, but got {reader!r}")
        if reader._name in self._owner._stages and self._stage is not self._s.output:
            self._owner._computed_at[self._stage] = reader, loop
            self._owner._placed.add(self._stage)
        return self

    @_move
    def store_at(self, reader: StageSchedule, loop: str) -> Self:
        """Keep the stage across the iterations of the loop that computes it, so that each adds only what is new."""
        if not isinstance(reader, StageSchedule):
            raise ScheduleError(f"store_at takes a stage such as s['name'] and one of its loops, but got {reader!r}")
        if reader._name in self._owner._stages and self._stage is not self._s.output:
            self._owner._stored_at[self._stage] = reader, loop
        return self

    @_move
    def store_root(self) -> Self:
        """As `store_at`, outside all loops."""
        if self._stage is not self._s.output:
            self._owner._stored_at[self._stage] = None
        return self

    @_move
    def rfactor(self, loop: str) -> Self:
        """Unroll a reduction's loop with a partial total for each iteration, so that none waits for another."""
        self._s.rfactor(found := self._loop(loop))
        _peel_above(found)
        return self

    def dot_product(self) -> Self:
        """Add up an int32 sum of products of narrow integers with the CPU's dot-product instruction.

        Its last loop then counts words of several terms. The stages NAME.left and NAME.right pack the factors.
        """
        self._owner._names |= {f"{self._name}.left", f"{self._name}.right"}
        if self._name in self._owner._stages:
            total = self._owner._stages.get(f"{self._name}.total", self._stage)
            if not isinstance(total.body, Dot):
                raise DotProductWanted(self._name)
            self._owner._placed.add(total)
        return self

    @_move
    def specialize(self, loop: str) -> Self:
        """Give the loop's body a second copy with no boundary conditions, for the iterations that need none."""
        self._owner._deferred.append(lambda: self._s.specialize(self._loop(loop), clamps=True))
        return self

    @_move
    def prefetch(self, tensor: StageSchedule, at: str, after: str, stride: int = 64) -> Self:
        """In each iteration of `at`, fetch `stride` more bytes of what follows the part that one of `after` reads.

        `after` is a loop around `at`, in this stage or in one that reads it.
        """
        if not isinstance(tensor, StageSchedule) or not isinstance(stride, int) or not 0 < stride <= _LONGEST_STRIDE:
            raise ScheduleError(f"prefetch takes a stage such as s['name'], and a stride of 1 to {_LONGEST_STRIDE}")

        def move() -> None:
            source: Tensor = tensor._stage
            while isinstance(source, Stage) and source not in self._s.placements and isinstance(source.body, Read):
                source = source.body.tensor
            readers = (stage for stage in self._s.stages if self._stage in tensors_behind(stage))
            outer = next((loop for stage in readers for loop in self._s.loops(stage) if loop.name == after), None)
            loops = outer or self._named(after), self._named(at)
            # The automatic schedule would replace a plain stage's loops. It keeps those over a reduction's terms.
            self._owner._changed.update(loop.stage for loop in loops if not loop.is_reduction)
            self._s.prefetch(source, *loops, stride)

        if tensor._name in self._owner._stages:
            self._owner._deferred.append(move)
        return self

    @_move
    def reorder_storage(self, *axes: str, panels: tuple[str, int] | None = None) -> Self:
        """Store the stage with its axes in this order, outermost first.

        `panels` cuts an axis into panels of a width. Their number keeps its place, and the rest goes innermost.
        """
        names = [axis.name for axis in self._stage.axes]
        if sorted(axes) != sorted(names):
            raise ScheduleError(f"reorder_storage takes each axis of {self._name} once; they are {', '.join(names)}")
        match panels:
            case None:
                layout = Layout(tuple(map(names.index, axes)))
            case (str(axis), int(width)) if axis in names:
                layout = Layout(tuple(map(names.index, axes)), names.index(axis), width)
            case _:
                raise ScheduleError(f"panels takes one of {', '.join(names)} and a width, not {panels!r}")
        self._s.store_as(self._stage, layout)
        self._owner._changed.add(self._stage)
        return self

    def _loop(self, name: str) -> Loop:
        """One that the schedule changes, so that the stage's loops are then the user's."""
        self._owner._changed.add(self._stage)
        return self._named(name)

    def _named(self, name: str) -> Loop:
        loops = {loop.name: loop for loop in self._s.loops(self._stage) if loop.kind != LoopKind.VECTOR}
        if name not in loops:
            raise ScheduleError(f"{self._name} has no loop {name!r}; its loops are {', '.join(loops) or 'none'}")
        return loops[name]

    def _name_loops(self, names: Mapping[Loop, str]) -> None:
        taken = [loop.name for loop in self._s.loops(self._stage) if loop not in names]
        for loop, name in names.items():
            if not isinstance(name, str) or name in taken:
                raise ScheduleError(f"{name!r} cannot name a new loop of {self._name}, which has {', '.join(taken)}")
            loop.name = name
            taken.append(name)


class Schedule:
    """What a schedule function is given. `s[name]` is a stage, or an input, of which a schedule may store a copy."""

    def __init__(self, schedule: ir.Schedule, stages: Mapping[str, Stage], names: Set[str], target: Target) -> None:
        self.lanes: int = min(target.lanes(schedule.output.dtype), ir.MOST_LANES)
        """How many elements of the result fill a vector register."""
        self.registers: int = target.registers
        self._schedule, self._stages, self._names = schedule, stages, {*names, *stages}
        self._is_for_gpu = bool(target.device)
        self._changed, self._placed = set[Stage](), set[Stage]()
        self._computed_at: dict[Stage, tuple[StageSchedule, str]] = {}
        self._stored_at: dict[Stage, tuple[StageSchedule, str] | None] = {}
        self._deferred: list[Callable[[], None]] = []

    def __getitem__(self, name: str) -> StageSchedule:
        if name not in self._names:
            raise ScheduleError(f"there is no stage {name!r}; the stages are {', '.join(sorted(self._names))}")
        return StageSchedule(self, name)

    def _finish(self) -> set[Stage]:
        """Returns the stages that the schedule spoke of. Placing comes last, so the order of the moves is free."""
        for stage, (reader, loop) in self._computed_at.items():
            self._schedule.compute_at(stage, reader._loop(loop))
        for stage, place in self._stored_at.items():
            if stage not in self._computed_at:
                raise ScheduleError(f"{stage.name} is given a place to be stored, so it needs compute_at too")
            stored = place and place[0]._loop(place[1])
            if stored is not self._schedule.placements[stage]:
                self._schedule.store_at(stage, stored)
        for move in self._deferred:
            move()
        for stage in self._schedule.stages:
            if stage in self._changed and stage not in self._schedule.placements:
                raise ScheduleError(f"{stage.name} is inlined, so it has no loops; use compute_root or compute_at")
        return self._changed | self._placed


def _whole_number(factor: object) -> int:
    if not isinstance(factor, int):
        raise ScheduleError(f"a split's factor must be an int, not {factor!r}")
    return factor


def _peel_above(loop: Loop) -> None:
    """Give a short last block code of its own, so that this loop has a constant extent in all the others."""
    if isinstance(split := loop.origin, Split) and loop is split.outer and split.inner.kind == LoopKind.VECTOR:
        split.tail, loop = Tail.SHORTEN, split.parent  # Unrolling gives each vector its own code anyway.
    while isinstance(split := loop.origin, Split) and loop is split.inner:
        split.tail, loop = Tail.PEEL, split.parent
