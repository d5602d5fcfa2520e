"""Searches: reductions over offsets, each of whose terms is a pipeline of stencils, as in block matching.

Windows of rows for all the offsets at once would overflow the first cache. So the result is cut into tiles, the loops
over the offsets go outside a tile's pixels, and each offset's stages are computed inside them.
"""

from __future__ import annotations

from collections.abc import Mapping

from tensorkiln.core.symbolic import product, symbols_of
from tensorkiln.kernel.algorithm import Stage, extent_of, reads, tensors_behind
from tensorkiln.kernel.expr import Operation, walk
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.cpu.stage_loops import channel_axis, long_axes, shared_axis

_FEWEST_OFFSETS = 8
TILE_ROWS, TILE_BYTES = 32, 512
"""A stage then takes 16 KiB, and the halo of a patch of 7 x 7 floats adds a quarter."""


def offset_axes(total: Stage) -> Mapping[Stage, tuple[int, ...]]:
    """If it is a search: the stages that it needs one offset of at a time, with the places of the offset's axes."""
    if not total.reducer or len(long_axes(total)) < 2 or shared_axis(total) is not None:
        return {}
    if sized(product(map(extent_of, total.reduced))) < _FEWEST_OFFSETS:
        return {}
    found, has_stencil = dict[Stage, tuple[int, ...]](), False
    for reader in reversed(tensors_behind(total)):
        if not isinstance(reader, Stage) or not (reader is total or reader in found):
            continue
        offsets = total.reduced if reader is total else [reader.axes[place] for place in found[reader]]
        taken = [read for read in reads(reader.body) if set(offsets) <= set(read.indices)]
        for read in taken:
            if isinstance(source := read.tensor, Stage) and not source.updates:
                found[source] = tuple(map(read.indices.index, offsets))
                is_window = any(len(symbols_of(at) & {*reader.axes, *reader.reduced}) > 1 for at in read.indices)
                is_reread = is_window or sum(other.tensor is source for other in taken) > 1
                has_stencil |= is_reread and _computes(source)
    return found if has_stencil else {}


def _computes(stage: Stage) -> bool:
    bodies = (each.body for each in tensors_behind(stage) if isinstance(each, Stage))
    return any(isinstance(node, Operation) for node in walk(*bodies))


def offsets_outside(s: Schedule, total: Stage, tile: Loop, lanes: int) -> Loop:
    """Compute a search in a tile of its consumer. Returns the loop in which each iteration has one offset."""
    loops, column, channel = s.loops(total), long_axes(total)[-1], channel_axis(total)
    kept, offsets = loops[: len(total.axes)], loops[len(total.axes) :]
    order = [place for place in range(len(kept)) if place != column]
    channels = [] if channel is None else [kept[channel]]
    vectors, lane = s.vectorize(kept[column], lanes)
    s.unroll(*channels)
    s.reorder(*offsets, *(kept[place] for place in order if place != channel), vectors, *channels, lane)
    s.store_as(total, Layout((*order, column)))
    s.compute_at(total, tile)
    return offsets[-1]
