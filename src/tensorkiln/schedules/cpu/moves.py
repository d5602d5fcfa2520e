"""Schedule moves that several families for CPUs make."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.core.symbolic import Size
from tensorkiln.kernel.algorithm import Stage
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import TASK_WORK_CYCLES, blocks, sized


def spread(s: Schedule, loops: Sequence[tuple[Loop, Size]], cycles_each: float) -> Loop | None:
    """Make tasks of a worthwhile length from a root stage's outermost loops, each given with its extent.

    Returns the loop that now stands for an iteration of the last one.
    """
    if not loops:
        return None
    place = len(loops) - 1
    while place and cycles_each * sized(loops[place][1]) <= TASK_WORK_CYCLES:
        cycles_each *= sized(loops[place][1])
        place -= 1
    loop, extent = loops[place]
    longest = max(int(TASK_WORK_CYCLES / cycles_each), 1)
    tasks, inner = s.split(
        loop, blocks(extent, blocks(extent, longest)) if isinstance(extent, int) and extent else longest
    )
    s.parallel(*(outer for outer, _ in loops[:place]), tasks)
    return inner if place == len(loops) - 1 else loops[-1][0]


def stage_copy(s: Schedule, stage: Stage, at: Loop | None, lanes: int, any_order: bool = False) -> None:
    """Store a stage that is cheap for each element, in a loop or else in a step of its own.

    With `any_order`, its readers do not mind the layout, so it follows that of the source.
    """
    last = len(stage.axes) - 1
    fastest = Access(stage).contiguous_axis() if any_order else last
    order = (*(axis for axis in range(last + 1) if axis != fastest), fastest)
    loops = s.loops(stage)
    s.store_as(stage, Layout(order))
    s.reorder(*(loops[axis] for axis in order))
    s.vectorize(loops[fastest], lanes)
    if at is None:
        s.compute_root(stage)
        spread(s, [(loops[axis], stage.shape[axis]) for axis in order[:-1]], 2 * sized(stage.shape[fastest]) / lanes)
    else:
        s.compute_at(stage, at)
        s.partition(stage)
