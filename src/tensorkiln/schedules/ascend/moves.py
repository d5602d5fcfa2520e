"""A user's schedule, as far as it has a meaning on this chip: which stages are stored, and in what tiles."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from tensorkiln.core.symbolic import Size, Symbol
from tensorkiln.core.target import ASCEND, ASCEND_TARGET
from tensorkiln.kernel.algorithm import Stage, Tensor
from tensorkiln.kernel.schedule import Loop, Schedule, ScheduleError, Split
from tensorkiln.kernel.statements import LoopKind
from tensorkiln.kernel.traced import TracedOperator


class Cut(NamedTuple):
    """How long a tile is to be along one axis. A parallel loop that is not split asks for 1."""

    loop: str
    """As the user knows it."""
    length: int
    is_parallel: bool

    def check(self, step: int, most: int) -> None:
        most -= most % step
        if self.length % step or self.length > most:
            allowed = most if step == most else f"up to {most}" if step == 1 else f"a multiple of {step} up to {most}"
            raise ScheduleError(f"on {ASCEND}, a tile's length along {self.loop} must be {allowed}, not {self.length}")


Cuts: TypeAlias = Mapping[Symbol, Cut]


def moved(cuts: Cuts, axes: Iterable[tuple[Symbol, Size]]) -> Cuts:
    """Given each old axis with what it becomes."""
    return {new: cuts[old] for old, new in axes if old in cuts and isinstance(new, Symbol)}


def scheduled_stages(operator: TracedOperator) -> dict[Tensor, Cuts]:
    """Those that the schedule speaks of, each with the cuts of its axes."""
    found: dict[Tensor, Cuts] = {}
    for port in operator.outputs:
        if operator.scheduler and isinstance(port.tensor, Stage):
            s = Schedule(port.tensor)
            own = operator.scheduler(s, {stage.name: stage for stage in s.stages}, ASCEND_TARGET)
            for move in _other_moves(s):
                taken = "split, reorder, parallel and compute_root"
                raise ScheduleError(f"{move} has no meaning on {ASCEND}, whose moves are {taken}")
            found |= {stage: _cuts(s, stage) for stage in s.stages if stage in own}
    return found


def _other_moves(s: Schedule) -> Iterator[str]:
    yield from (f"compute_at of {stage.name}" for stage, loop in s.placements.items() if loop)
    yield from (f"reorder_storage of {tensor.name}" for tensor in s.layouts)
    yield from (f"prefetch of {rule.tensor.name}" for rule in s.prefetches)
    yield from (f"specialize of {loop.stage.name}" for loop in s.specialized)
    for loop in (loop for stage in s.stages for loop in s.loops(stage)):
        if loop.kind not in (LoopKind.SERIAL, LoopKind.PARALLEL):
            yield f"the {loop.kind.value} loop {loop.name} of {loop.stage.name}"
        elif not isinstance(loop.axis, Symbol):
            yield f"fuse of {loop.stage.name}"
        elif isinstance(loop.origin, Split) and isinstance(loop.origin.parent.origin, Split):
            yield f"a second split of {loop.axis.name} of {loop.stage.name}"


def _cuts(s: Schedule, stage: Stage) -> Cuts:
    cuts, outer, inner = {}, list[Loop](), list[Loop]()
    for axis, loop in zip(stage.axes + stage.reduced, s.axis_loops(stage), strict=True):
        split = loop.successor if isinstance(loop.successor, Split) else None
        outer.append(split.outer if split else loop)
        inner += [split.inner] if split else []
        is_parallel = outer[-1].kind == LoopKind.PARALLEL
        if split or is_parallel:
            cuts[axis] = Cut(f"{loop.name} of {stage.name}", split.factor if split else 1, is_parallel)
    for loop in inner:
        if loop.kind == LoopKind.PARALLEL:
            raise ScheduleError(
                f"on {ASCEND}, {loop.name} of {stage.name} lies inside a tile, so it cannot be parallel"
            )
    as_split = [each for first in outer for each in (first, *inner) if each.axis is first.axis]
    if s.loops(stage) not in (as_split, outer + inner):
        order = ", ".join(loop.name for loop in outer + inner)
        raise ScheduleError(f"on {ASCEND}, the loops of {stage.name} can be reordered only to {order}")
    return cuts
