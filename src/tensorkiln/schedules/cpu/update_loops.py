"""The loops that the automatic schedule gives an update. Only those over separate slices are free to move."""

from __future__ import annotations

import math

from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import reads
from tensorkiln.kernel.expr import Expr
from tensorkiln.kernel.schedule import Schedule
from tensorkiln.kernel.updates import Update
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.cpu.moves import spread
from tensorkiln.schedules.cpu.stage_loops import channel_axis, instructions, lanes_for

_STRIP_BYTES = 2048
"""Of each row, for a task that goes down the rows in order: long enough for the hardware prefetcher."""
_CHAINS = 6
"""Rows of a recurrence that advance together, so that each step need not wait for the one before."""


def schedule_update(s: Schedule, target: Target, update: Update, body: Expr, scale: float) -> None:
    loops = dict(zip(s.loops(update), update.shape, strict=True))
    free = [loop for loop in loops if loop.axis in update.free_axes]
    if not free:
        return
    last, is_root = s.loops(update)[-1], s.placements[update] is None
    channels = [free.pop()] if free[-1] is last and channel_axis(update) is not None else []
    ordered = [loop for loop in loops if loop not in (*free, *channels)]
    if not free:
        return
    is_vector = free[-1] is list(loops)[-1 - len(channels)]
    s.reorder(*free, *ordered, *channels)
    cycles = instructions(body) * math.prod(sized(loops[loop]) for loop in (*ordered, *channels)) / scale
    is_recurrence = any(read.tensor is update.owner and read.indices != update.target for read in reads(body))
    if not is_vector and not is_recurrence:
        spread(s, [(loop, loops[loop]) for loop in free if is_root], cycles)
        return
    lanes = lanes_for(target, body) if is_vector else 1
    strips, within = s.split(free[-1], _STRIP_BYTES // update.dtype.bytes if is_vector else _CHAINS)
    s.reorder(strips, *ordered, within, *channels)
    s.unroll(*channels)
    if is_vector and not channels:
        s.vectorize(within, lanes)
    if is_root:
        s.parallel(*free[:-1], strips)
