"""The loops that the automatic schedule gives an update. Only those over separate slices are free to move."""

from __future__ import annotations

import math

from tensorkiln.core.symbolic import ceil_div, highest
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import reads
from tensorkiln.kernel.expr import Expr
from tensorkiln.kernel.schedule import Schedule, Tail
from tensorkiln.kernel.updates import Update
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.cpu.moves import spread
from tensorkiln.schedules.cpu.stage_loops import MOST_CHANNELS, instructions, lanes_for

_STRIP_BYTES = 2048
"""Of each row, for a task that goes down the rows in order: long enough for the hardware prefetcher."""
_CHAINS = 8
"""Rows of a recurrence that advance together, so that each step need not wait for the one before."""


def schedule_update(s: Schedule, target: Target, update: Update, body: Expr, scale: float) -> None:
    """Tasks take slices. The last free axis is for vectors if it is innermost, or else for chains side by side."""
    extents = dict(zip(s.loops(update), update.shape, strict=True))
    loops = list(extents)
    is_short = bool(loops) and loops[-1].axis in update.free_axes and highest(update.shape[-1]) <= MOST_CHANNELS
    channels = [loops.pop()] if is_short else []
    free = [loop for loop in loops if loop.axis in update.free_axes]
    ordered = [loop for loop in loops if loop not in free]
    s.unroll(*channels)
    if not free:
        return
    s.reorder(*free, *ordered)
    tasks = [(loop, extents[loop]) for loop in free]
    cycles = instructions(body) * math.prod(sized(extents[loop]) for loop in (*ordered, *channels)) / scale
    is_recurrence = any(read.tensor is update.owner and read.indices != update.target for read in reads(body))
    if (is_innermost := free[-1] is loops[-1]) or is_recurrence:
        width = _STRIP_BYTES // update.dtype.bytes if is_innermost else _CHAINS
        strips, within = s.split(free[-1], width, Tail.SHORTEN if is_innermost else Tail.PEEL)
        s.reorder(*ordered, within)
        lanes = lanes_for(target, body) if is_innermost and not channels else 1
        if lanes > 1:
            s.vectorize(within, lanes)
        elif not is_innermost:
            s.unroll(within)
        tasks[-1] = strips, ceil_div(extents[free[-1]], width)
        cycles *= min(width, sized(extents[free[-1]])) / lanes
    if s.placements[update] is None:
        spread(s, tasks, cycles)
