"""Which stored stages of a user's algorithm share a task, and how they follow each other in it.

A root stage is cut into strips of rows. A stage joins it if only that group reads it, if its footprint moves with the
rows, and if the rows that neighbouring strips both compute cost less than a trip through memory. A group of stencils
goes down its strip a row at a time, and each stage keeps a sliding window of rows. If those would not fit in the cache,
the strip is cut into tiles of columns. Any other group computes each stage for the whole strip in turn.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.core.symbolic import Substitution, Symbol, highest, index, symbols_of
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Stage, Tensor, extent_of, reads
from tensorkiln.kernel.expr import Expr
from tensorkiln.kernel.footprints import Footprints
from tensorkiln.kernel.placement import Placement
from tensorkiln.kernel.schedule import Loop, Schedule
from tensorkiln.kernel.spans import Region, Span
from tensorkiln.kernel.updates import Update
from tensorkiln.schedules.costs import SHARED_BYTES_PER_CYCLE, TASK_WORK_CYCLES, blocks, sized
from tensorkiln.schedules.cpu.moves import spread
from tensorkiln.schedules.cpu.searches import TILE_BYTES, TILE_ROWS, offset_axes, offsets_outside
from tensorkiln.schedules.cpu.stage_loops import MOST_CHANNELS, StageLoops, has_narrow_values, instructions

_SHARED_ROWS = 24
"""For a task whose rows share work: a multiple of each tile's height, and a halo of two rows adds under a tenth."""
_FEWEST_ROWS, _MOST_ROWS = 16, 96
"""In a strip that slides. The tallest still gives a frame of 1,080 rows a dozen tasks."""
_ROWS_PER_HALO = 16
_NARROWEST_TILE, _WIDEST_TILE = 128, 4096
"""In columns. A narrower one starts the hardware prefetcher too often, and few images are wider than the widest."""
_MOST_MEMBERS = 16
"""The formulas for a footprint grow along a chain, and so would the time to compile it."""


@dataclass(frozen=True)
class Grouping:
    """Each setting scales a quantity of the cost model."""

    scale: float = 1.0
    """The length of a task."""
    cache: float = 1.0
    """The room for a group's windows. With none, each stored stage is a pass of its own."""
    inlining: float = 1.0
    """How much repeated arithmetic is thought cheaper than storing a stage."""


@dataclass(frozen=True)
class _Member:
    axis: int
    """The one that moves with the root's rows."""
    window: int
    """How many positions on it one row of the root needs."""
    rate: float
    """And how far those move with each row."""
    row_elements: int


class Strips:
    def __init__(
        self,
        s: Schedule,
        target: Target,
        bodies: Mapping[Stage, Expr],
        loops: Mapping[Stage, StageLoops],
        own: set[Stage],
        config: Grouping,
    ) -> None:
        self._s, self._target, self._bodies, self._loops, self._own = s, target, bodies, loops, own
        self._scale, self._room = config.scale, config.cache * target.l2_bytes / 2
        self._places: dict[Stage, Loop] = {}
        self._readers = defaultdict[Tensor, set[Stage]](set)
        expand = Placement(s, is_complete=False).expand
        for stage, body in bodies.items():
            for read in reads(*map(expand, stage.formulas)) if isinstance(stage, Update) else reads(body):
                self._readers[read.tensor].add(stage)
        self._searches = {stage: found for stage in bodies if not own and (found := self._stages_of_search(stage))}

    def place(self, stage: Stage) -> list[Loop]:
        """Returns a loop for each axis, as far as it is left to arrange. A stage comes after its readers."""
        s, axes, column = self._s, self._s.loops(stage), self._loops[stage].column
        if stage in self._places:
            s.compute_at(stage, self._places[stage])
            return axes
        if column is None:
            return axes
        long = [place for place, size in enumerate(stage.shape[:column]) if size != 1]
        if stage in self._searches:
            return self._in_tiles(stage, long[-1], column)
        row = long[-1] if long and not self._loops[stage].row_lanes else column
        # A few planes in front of the rows, such as colours, often read each other, so a task has them all.
        planes = [place for place in long if place < row and highest(stage.shape[place]) <= MOST_CHANNELS]
        outer = [place for place in long if place < row and place not in planes]
        members = self._members(stage, outer, row)
        if len(members) == 1 and row != column and self._loops[stage].is_plain:
            cycles = max(self._cycles(stage) * members[stage].row_elements, 1) / self._scale
            joint = self._loops[stage].joint_planes(self._bodies[stage])
            rows = [(axes[place], stage.shape[place]) for place in range(row + 1) if place != joint]
            s.reorder(*(loop for loop, _ in rows), *(axes[place] for place in range(row) if place == joint))
            spread(s, rows, cycles)
            return axes
        plain = [each for each in members if not each.reducer]
        slides = len(plain) > 1 and all(self._loops[each].goes_by_rows(members[each].axis) for each in plain)
        strips, axes[row] = s.split(axes[row], self._height(stage, members, slides))
        tasks = [*(axes[place] for place in range(row) if place not in planes), strips]
        width = self._tile_width(stage, members) if slides else None
        if width and self._members(stage, [*outer, column], row).keys() >= members.keys():
            tiles, axes[column] = s.split(axes[column], width)
            tasks.append(tiles)
        inner = [*[axes[row]] * slides, *(axes[place] for place in planes)]
        s.reorder(*tasks, *inner, *(loop for loop in s.loops(stage) if loop not in (*tasks, *inner)))
        s.parallel(*tasks)
        for member in plain[1:]:
            self._places[member] = self._slide(member, members, axes[row], tasks[-1]) if slides else tasks[-1]
        return axes

    def _stages_of_search(self, consumer: Stage) -> list[Stage]:
        """If it consumes a search: the stored stages that can be computed for one offset at a time."""
        total = self._loops[consumer].total if consumer in self._loops else None
        if total is None or self._loops[consumer].row_lanes or has_narrow_values(total):
            return []  # Narrow values would be widened and narrowed again on each trip through memory.
        stored = {stage: places for stage, places in offset_axes(total).items() if stage in self._bodies}
        plain = [stage for stage in stored if not stage.reducer]
        is_private = all(self._readers[stage] <= {total, *stored} for stage in stored)
        return plain if is_private and all(self._loops[x].goes_by_rows(max(stored[x])) for x in plain) else []

    def _in_tiles(self, stage: Stage, row: int, column: int) -> list[Loop]:
        s, axes, total = self._s, self._s.loops(stage), self._loops[stage].total
        assert total
        strips, axes[row] = s.split(axes[row], max(int(TILE_ROWS * self._scale), 1))
        width = TILE_BYTES // max(each.dtype.bytes for each in self._searches[stage])
        tiles, axes[column] = s.split(axes[column], width)
        s.reorder(*axes[:row], strips, tiles, *axes[row:])
        s.parallel(*axes[:row], strips, tiles)
        self._places |= dict.fromkeys(self._searches[stage], offsets_outside(s, total, tiles, self._loops[stage].lanes))
        return axes

    def _slide(self, stage: Stage, members: Mapping[Stage, _Member], rows: Loop, task: Loop) -> Loop:
        """The loop to compute it in. One that only gives a reader each row once needs no window of its own."""
        s, member, (reader, *others) = self._s, members[stage], self._readers[stage]
        loops = s.loops(stage)
        s.reorder(loops[member.axis], *loops[: member.axis])
        keeps_step = (members[reader].window, members[reader].rate) == (member.window, member.rate)
        if keeps_step and not others and reader in self._places:
            return s.axis_loops(reader)[members[reader].axis]
        if member.window > member.rate:
            s.store_at(stage, task)
        return rows

    def _members(self, root: Stage, outer: Sequence[int], row: int) -> dict[Stage, _Member]:
        """The root and the stages that join it, readers first."""
        tasks = {place: index(f"strip.{place}", root.shape[place]) for place in (*outer, row)}
        region = tuple(Span.point(tasks[n]) if n in tasks else Span.whole(size) for n, size in enumerate(root.shape))
        footprints, members = Footprints(self._bodies, set(tasks.values())), dict[Stage, _Member]()
        for stage in reversed(list(self._bodies)):
            if stage is not root:
                is_free = (
                    stage not in self._own
                    and stage not in self._searches
                    and not stage.updates
                    and stage in footprints.regions
                )
                if not is_free or not self._readers[stage] <= members.keys():
                    continue
                region = footprints.settle(stage)
            member = _follower(region, tasks[row]) if _moves_with(region, list(tasks.values())) else None
            if stage is root or stage.reducer or (member and self._is_worth_fusing(stage, member, members)):
                members[stage] = member or _Member(row, 1, 1, 1)
                spans = (*region, *(Span.whole(extent_of(axis)) for axis in stage.reduced))
                footprints.add(stage, self._bodies[stage], dict(zip(stage.axes + stage.reduced, spans, strict=True)))
        return members

    def _is_worth_fusing(self, stage: Stage, member: _Member, members: Mapping[Stage, _Member]) -> bool:
        repeated = max(member.window - member.rate, 0) / (member.rate * _MOST_ROWS)
        through_memory = 2 * stage.dtype.bytes / SHARED_BYTES_PER_CYCLE
        fits = _NARROWEST_TILE * self._column_bytes({**members, stage: member}) < self._room
        return fits and len(members) < _MOST_MEMBERS and repeated * self._cycles(stage) < through_memory

    def _cycles(self, stage: Stage) -> float:
        """For an element, at two vector instructions a cycle."""
        terms = math.prod(sized(extent_of(axis)) for axis in stage.reduced)
        return terms * instructions(self._bodies[stage]) / 2 / self._target.lanes(stage.dtype)

    def _column_bytes(self, members: Mapping[Stage, _Member]) -> float:
        """What the windows hold for each of the root's columns."""
        (root, _), *others = members.items()
        columns = sized(root.shape[self._loops[root].column or 0])
        windows = (x.window * x.row_elements * stage.dtype.bytes for stage, x in others if x.window > x.rate)
        return sum(windows) / columns

    def _height(self, root: Stage, members: Mapping[Stage, _Member], slides: bool) -> int:
        cycles = sum(self._cycles(stage) * member.row_elements * member.rate for stage, member in members.items())
        height, loops = max(int(TASK_WORK_CYCLES * self._scale / max(cycles, 0.1)), 1), self._loops[root]
        if slides:
            halo = max(member.window / member.rate - 1 for member in members.values())
            return 4 * blocks(int(self._scale * min(max(_ROWS_PER_HALO * halo, _FEWEST_ROWS), _MOST_ROWS)), 4)
        unit = loops.width if members[root].axis == loops.column else _SHARED_ROWS
        return blocks(height, unit) * unit

    def _tile_width(self, root: Stage, members: Mapping[Stage, _Member]) -> int | None:
        width = 1 << int(self._room / max(self._column_bytes(members), 1)).bit_length() - 1
        return width if width < min(highest(root.shape[self._loops[root].column or 0]), _WIDEST_TILE) else None


def _moves_with(region: Region, tasks: Sequence[Symbol]) -> bool:
    """Whether each task's index moves one axis of the region, on which that has a bounded extent."""
    moved = [[span for span in region if task in symbols_of(span.start)] for task in tasks]
    return all(len(spans) == 1 and isinstance(spans[0].most, int) for spans in moved)


def _follower(region: Region, row: Symbol) -> _Member | None:
    """How a region follows the rows, unless it goes backwards. The rate is taken far from any edge."""
    axis = next(n for n, span in enumerate(region) if row in symbols_of(span.start))
    start, rows = region[axis].start, min(row.highest, 1 << 12)
    sizes = {each: each.highest for each in symbols_of(start)}
    first, later = (highest(Substitution({**sizes, row: at})(start)) for at in (rows // 4, rows // 4 + rows // 2))
    elements = math.prod(sized(span.most) for n, span in enumerate(region) if n != axis)
    return _Member(axis, highest(region[axis].most), (later - first) / (rows // 2), elements) if later > first else None
