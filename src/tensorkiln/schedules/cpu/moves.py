"""Schedule moves that several families for CPUs make."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Size, symbols_of
from tensorkiln.kernel.algorithm import Stage
from tensorkiln.kernel.expr import Guard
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


def stage_copy(
    s: Schedule, stage: Stage, at: Loop | None, lanes: int, any_order: bool = False, whole_pixels: bool = False
) -> None:
    """Store a stage that is cheap for each element, in a loop or else in a step of its own.

    With `any_order`, its readers do not mind the layout, so it follows that of the source.
    With `whole_pixels`, they read all of the last axis and need no room after it, so vectors may span several pixels.
    """
    last = len(stage.axes) - 1
    fastest = Access(stage).contiguous_axis() if any_order else last
    order = (*(axis for axis in range(last + 1) if axis != fastest), fastest)
    loops = s.loops(stage)
    s.store_as(stage, Layout(order))
    s.reorder(*(loops[axis] for axis in order))
    if whole_pixels and fastest == last and _is_copied_in_runs(stage, lanes):
        s.vectorize(s.fuse(*loops[-2:]), lanes)
        order = order[:-1]
    else:
        s.vectorize(loops[fastest], lanes)
    if at is None:
        s.compute_root(stage)
        elements = math.prod(sized(size) for axis, size in enumerate(stage.shape) if axis not in order[:-1])
        spread(s, [(loops[axis], stage.shape[axis]) for axis in order[:-1]], 2 * elements / lanes)
    else:
        s.compute_at(stage, at)
        s.partition(stage)


def _is_copied_in_runs(stage: Stage, lanes: int) -> bool:
    """Whether a pixel would leave a vector part empty, and the next pixel follows it in all that the stage reads."""
    channels = stage.shape[-1]
    if not isinstance(channels, int) or channels % lanes == 0 or sized(stage.shape[-2]) * channels < lanes:
        return False
    access, (pixel, channel) = Access(stage), stage.axes[-2:]
    if any(isinstance(node, Guard) and channel in symbols_of(node.margin) for node in access.nodes):
        return False
    strides = [(stride_along(offset, pixel), stride_along(offset, channel)) for offset in access.offsets]
    return all(
        far is not None and near is not None and (channels == 1 or far == near * channels) for far, near in strides
    )
