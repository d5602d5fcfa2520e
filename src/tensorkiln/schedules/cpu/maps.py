"""The family for elementwise work and data movement."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import (
    Maximum,
    Minimum,
    Remainder,
    Size,
    Substitution,
    Symbol,
    ceil_div,
    highest,
    index,
    symbols_of,
)
from tensorkiln.kernel.algorithm import define, extent_of
from tensorkiln.kernel.expr import Guard, Lookup
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.schedule import Loop, Schedule, Tail
from tensorkiln.schedules.access import Access, atoms_in, without_divisions
from tensorkiln.schedules.costs import TASK_WORK_CYCLES, sized
from tensorkiln.schedules.cpu.moves import spread
from tensorkiln.schedules.cpu.stage_loops import MOST_CHANNELS
from tensorkiln.schedules.family import Streaming

_SHORTEST_TRANSPOSED = 8
"""With fewer elements on either side, most of a tile would be empty."""
_CACHE_LINE_BYTES = 64
_LONG_RUN = 256
"""With fewer elements, the tail of wide or shuffled vectors costs more than the others save."""


@dataclass(frozen=True)
class _Run:
    """Adjacent axes that are one loop."""

    loop: Loop
    extent: Size
    innermost: Symbol


@dataclass(frozen=True)
class Map(Streaming):
    """Vectors run along the last axis of the result. A source that lies along another is transposed in tiles."""

    name = "map"

    def schedule(self, config: float) -> Schedule:
        access = without_divisions(self.epilogue.after(self.core))
        out, cycles = access.stage, (2 + len(access.nodes) / 3) / config
        moving = [axis for axis in out.axes if axis.high != 0]
        if not moving:
            return Schedule(out)
        lanes = min(self.lanes(node.dtype) for node in access.nodes if node is access.body or node.dtype.is_float)
        if lanes > 1 and access.picks_along(moving[-1]) and (along := access.gathered_axis):
            return _gathering_in_tiles(access, along, moving[-1], lanes, cycles)
        s = Schedule(out)
        *others, last = _runs(s, access)
        outer = [(run.loop, run.extent) for run in others]
        if lanes > 1 and (source := next((run for run in reversed(others) if _is_transposed(access, run, last)), None)):
            outer.remove((source.loop, source.extent))
            is_large = min(sized(source.extent), sized(last.extent)) >= _LONG_RUN
            side = max(_CACHE_LINE_BYTES // (lanes * out.dtype.bytes), 1) if is_large else 1
            tiles = _in_tiles(s, source, last, lanes, side, [loop for loop, _ in outer])
            spread(s, [*outer, *tiles], cycles * lanes * side**2)
        elif _has_boundaries(access, last.innermost, wide := self._narrow_lanes(access, last) or lanes):
            _with_free_interior(s, outer, last, wide, cycles)
        else:
            channels = []
            if others and lanes > 1 and _holds_pixels(access, others[-1], last):
                channels, cycles, last, outer = [last.loop], cycles * sized(last.extent), others[-1], outer[:-1]
            s.unroll(*channels)
            lanes = self._narrow_lanes(access, last) or lanes
            vectors, lane = s.vectorize(last.loop, lanes)
            _put_in_order(s, [*(loop for loop, _ in outer), vectors], [*channels, lane])
            spread(s, [*outer, (vectors, ceil_div(last.extent, lanes))], cycles)
        return s

    def _narrow_lanes(self, access: Access, run: _Run) -> int | None:
        """A long run of narrow integers that only streams fills whole registers."""
        dtypes = [node.dtype for node in access.nodes]
        if _streams(access, run, range(2)) and all(dtype.bytes <= 2 and not dtype.is_float for dtype in dtypes):
            return max(map(self.target.lanes, dtypes))
        return None


def _holds_pixels(access: Access, columns: _Run, last: _Run) -> bool:
    """Whether the last run is a pixel's few channels, and vectors along the columns would need only shuffles."""
    is_short = isinstance(last.extent, int) and 1 < last.extent <= MOST_CHANNELS
    is_plain = not any(isinstance(node, Guard) for node in access.nodes)
    return is_short and is_plain and _streams(access, columns, range(-MOST_CHANNELS, MOST_CHANNELS + 1))


def _streams(access: Access, run: _Run, strides: range) -> bool:
    """Whether a run is long, and every read and the store go along it with one of these strides."""
    assert access.stage.scatter
    is_plain = sized(run.extent) >= _LONG_RUN and not any(isinstance(node, Lookup) for node in access.nodes)
    offsets = (*access.offsets, access.stage.scatter.offset)
    return is_plain and all(stride_along(at, run.innermost) in strides for at in offsets)


def _runs(s: Schedule, access: Access) -> list[_Run]:
    """Of the axes that have more than one position. The loops of the others are moved out from between them."""
    out = access.stage
    assert out.scatter
    loops = [(loop, axis) for loop, axis in zip(s.loops(out), out.axes, strict=True) if axis.high != 0]
    s.reorder(*(loop for loop, _ in loops), *(loop for loop in s.loops(out) if loop not in dict(loops)))
    runs: list[_Run] = []
    for loop, axis in loops:
        if runs and access.is_one_run(runs[-1].innermost, axis, out.scatter.offset):
            runs[-1] = _Run(s.fuse(runs[-1].loop, loop), runs[-1].extent * extent_of(axis), axis)
        else:
            runs.append(_Run(loop, extent_of(axis), axis))
    return runs


def _is_transposed(access: Access, source: _Run, last: _Run) -> bool:
    """Whether something that is read lies along the first, and is spread out along the second."""
    if min(highest(source.extent), highest(last.extent)) < _SHORTEST_TRANSPOSED:
        return False
    strides = ((stride_along(at, source.innermost), stride_along(at, last.innermost)) for at in access.offsets)
    is_plain = not any(isinstance(node, Guard | Lookup) for node in access.nodes)
    return is_plain and any(near in (1, -1) and far not in range(-3, 4) for near, far in strides)


def _in_tiles(
    s: Schedule, source: _Run, last: _Run, lanes: int, side: int, outer: list[Loop]
) -> list[tuple[Loop, Size]]:
    """The loops over tiles. The shorter is inside, so that memory is passed over once.

    They go in squares of `side` tiles, so that narrow elements use all of a cache line while it is at hand.
    """
    (rows, row), (columns, lane) = s.transpose(source.loop, lanes), s.vectorize(last.loop, lanes, Tail.SHORTEN)
    tiles = [(rows, ceil_div(source.extent, lanes)), (columns, ceil_div(last.extent, lanes))]
    if isinstance(source.extent, int) and (not isinstance(last.extent, int) or source.extent < last.extent):
        tiles.reverse()
    within: list[Loop] = []
    for place, (loop, count) in enumerate(tiles if side > 1 else ()):
        squares, inner = s.split(loop, side)
        tiles[place], within = (squares, ceil_div(count, side)), [*within, inner]
    _put_in_order(s, [*outer, *(loop for loop, _ in tiles)], [*within, row, lane])
    return tiles


def _put_in_order(s: Schedule, first: list[Loop], last: list[Loop]) -> None:
    """The loops of one iteration go between."""
    s.reorder(*first, *(loop for loop in s.loops(last[0].stage) if loop not in (*first, *last)), *last)


def _gathering_in_tiles(access: Access, along: Symbol, last: Symbol, lanes: int, cycles: float) -> Schedule:
    """The rows for a vector of the last axis are computed first, and then transposed on their way out."""
    axes = access.stage.axes
    rows = define("rows", axes, access.stage.body)
    out = define("out", axes, rows[axes], access.stage.scatter)
    s, place = Schedule(out), axes.index(along)
    loops = dict(zip(axes, s.loops(out), strict=True))
    outer = [(loops[axis], extent_of(axis)) for axis in axes if axis not in (along, last) and axis.high != 0]
    (blocks, row), (vectors, lane) = s.transpose(loops[along], lanes), s.vectorize(loops[last], lanes, Tail.SHORTEN)
    _put_in_order(s, [*(loop for loop, _ in outer), vectors], [blocks, row, lane])
    at = spread(s, [*outer, (vectors, ceil_div(extent_of(last), lanes))], cycles * sized(extent_of(along)))
    assert at
    s.compute_at(rows, at)
    s.store_as(rows, Layout((*(n for n in range(len(axes)) if n != place), place)))
    _put_in_order(s, [], list(s.vectorize(s.loops(rows)[place], lanes)))
    return s


def _has_boundaries(access: Access, axis: Symbol, lanes: int) -> bool:
    """Whether a guard changes along the axis, or a clamp or a wrap-around can within one vector."""
    if any(isinstance(node, Guard) and axis in symbols_of(node.margin) for node in access.nodes):
        return True
    lane = index("lane", lanes)
    in_vector = Substitution({axis: index("vector", ceil_div(extent_of(axis), lanes)) * lanes + lane})
    atoms = atoms_in(map(in_vector, access.offsets))
    return any(isinstance(atom, Minimum | Maximum | Remainder) and lane in atom.symbols for atom in atoms)


def _with_free_interior(s: Schedule, outer: list[tuple[Loop, Size]], last: _Run, lanes: int, cycles: float) -> None:
    """A row is cut into tasks before it is vectorised, since the interior is found for one loop of vectors."""
    row, length, longest = last.loop, sized(last.extent), max(int(TASK_WORK_CYCLES / cycles), 1) * lanes
    if length > longest or not (outer or isinstance(last.extent, int)):
        pieces, row = s.split(row, longest)
        outer, length = [*outer, (pieces, ceil_div(last.extent, longest))], longest
    _put_in_order(s, [loop for loop, _ in outer], list(s.vectorize(row, lanes, Tail.SHIFT)))
    s.partition(s.output)
    spread(s, outer, cycles * length / lanes)
