"""The general family for GPUs. It schedules any algorithm without updates, by what its reductions look like.

A contraction is tiled. A reduction along rows is shared among a group of threads, which then uses it, as in a softmax
or a norm. Any other, such as a window's, is done by the thread that owns the element.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tensorkiln.core.indexing import is_static
from tensorkiln.core.symbolic import Shape, Size, Substitution, Symbol, product
from tensorkiln.kernel.algorithm import Stage, compute, reads
from tensorkiln.kernel.block_program import WIDEST_ACCESS_BYTES
from tensorkiln.kernel.copying import copied
from tensorkiln.kernel.expr import Expr, Operation, walk
from tensorkiln.kernel.matrix_instructions import LANES
from tensorkiln.kernel.placement import Placement
from tensorkiln.kernel.schedule import Schedule, Scheduler, Tail
from tensorkiln.kernel.threads import MOST_THREADS
from tensorkiln.schedules.consumers import follow_consumer, runs_along_terms, schedule_with_consumers, with_consumers
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.family import Streaming
from tensorkiln.schedules.gpu.products import contraction_of, extent
from tensorkiln.schedules.gpu.rows import Rows
from tensorkiln.schedules.gpu.tiles import Tiled
from tensorkiln.schedules.gpu.tilings import Tiling
from tensorkiln.schedules.gpu.workloads import TiledFamily, best_tilings
from tensorkiln.schedules.sites import Sites

_SHORTEST_ROW = 16
_MOST_RECOMPUTED = 2
"""Arithmetic is cheap beside a pass over memory, but a chain of stencils would multiply it."""


@dataclass(frozen=True)
class Blocks(Streaming):
    """The config scales the number of elements that a thread takes."""

    name = "blocks"
    position: Shape | None = None
    """Where an element of the core is in the operator's result, if its axes are regrouped."""
    scheduler: Scheduler | None = None

    def configs(self) -> Iterator[float]:
        return iter((1.0, 0.5, 2.0))

    def schedule(self, config: float) -> Schedule:
        return self._as_the_user_says(config) or self.automatic(config)

    def _as_the_user_says(self, scale: float) -> Schedule | None:
        if self.scheduler is None:
            return None
        s, consumers = schedule_with_consumers(self.epilogue.joined(self.core))
        own = self.scheduler(s, {stage.name: stage for stage in s.stages}, self.target)
        return self.completed(s, consumers, own, scale) if own else None

    def automatic(self, scale: float, tiling: Tiling | None = None) -> Schedule:
        """Unless a `tiling` is given, each contraction gets the one with the lowest estimate."""
        core = compute("result", self.core.shape, lambda *i: self.core[i]) if self.core.reducer else self.core
        core, consumers = with_consumers(core)
        totals = {consumer: total for total, consumer in consumers.items()}
        copies: dict[Stage, Stage] = {}
        tiled: dict[Tiled, Tiling] = {}

        def wrap(original: Stage, stage: Stage) -> Stage:
            stage = self._finished(stage) if original is core else stage
            if original in totals and (contraction := contraction_of(copies[totals[original]], self.target.gpu)):
                whole = Tiled.of(stage, contraction, self.target.gpu)
                chosen = tiling or best_tilings(whole.workload)[0]
                stage, part = whole.split(chosen)
                tiled[part] = chosen
                del consumers[totals[original]]
            copies[original] = stage
            return stage

        s = Schedule(copied(core, {}, wrap=wrap))
        for contraction, chosen in tiled.items():
            contraction.schedule(s, chosen)
        stored = {copies[consumer] for consumer in totals}
        sites = Sites()
        for stage in reversed(s.stages):
            if stage not in s.placements and (stage in stored or _is_read_often(stage, sites)):
                s.compute_root(stage)
            (sites.store if stage in s.placements else sites.inline)(stage)
        consumers = {copies[total]: copies[consumer] for total, consumer in consumers.items()}
        return self.completed(s, consumers, {*s.programs, *s.inside_programs}, scale)

    def _finished(self, stage: Stage) -> Stage:
        moved = Substitution(dict(zip(self.core.axes, stage.axes, strict=True)))
        return self.epilogue.joined(stage, [*map(moved, self.position or self.core.axes)])

    def completed(self, s: Schedule, consumers: Mapping[Stage, Stage], done: set[Stage], scale: float) -> Schedule:
        """With loops for the stored stages that are not `done`."""
        bodies, own_loops, done = Placement(s, is_complete=False).bodies, done, set(done)
        for root in reversed(bodies):
            if root not in done and not root.reducer:
                done |= self._by_rows(s, root, bodies, done, scale) or self._by_elements(s, root, scale)
        for total, consumer in consumers.items():
            is_placed = total in s.inside_programs or (total in own_loops and s.placements[total])
            if total in bodies and not is_placed:
                follow_consumer(s, total, consumer, keeps_loops=total in own_loops, lanes=0)
        return s

    def _by_elements(self, s: Schedule, stage: Stage, scale: float) -> set[Stage]:
        """A thread for each vector of elements. Vectors and blocks are as large as still fill the GPU."""
        if loops := s.loops(stage):
            each = sized(product(stage.shape)) // self.target.gpu.multiprocessors
            widest = WIDEST_ACCESS_BYTES // stage.dtype.bytes
            # Symbolic sizes may be far larger than is typical, and then narrow loads would cost most.
            most = scale * (min(widest, each / 128) if is_static(stage.shape) else min(widest, 4))
            lanes = next((n for n in (8, 4, 2) if n <= most and stage.shape[-1] % n == 0), 1)
            if lanes > 1:
                loops[-1], _ = s.vectorize(loops[-1], lanes, Tail.SHORTEN)
            size = next(
                (n for n in (MOST_THREADS, 128, 64) if n * lanes <= each), LANES if is_static(stage.shape) else 64
            )
            blocks, threads = s.split(reduce(s.fuse, loops), size)
            s.parallel(blocks)
            s.bind(threads)
        return {stage}

    def _by_rows(
        self, s: Schedule, root: Stage, bodies: Mapping[Stage, Expr], done: set[Stage], scale: float
    ) -> set[Stage]:
        for count in (len(root.axes), len(root.axes) - 1):
            scalars = _scalars_of_row(root, count, bodies, done) if count >= 0 else []
            if any(map(_is_along_row, scalars)):
                s.compute_by(root, Rows(root, count, scalars, self.target.gpu, scale).program, scalars)
                return {root, *scalars}
        return set()


def _is_along_row(total: Stage) -> bool:
    long = [place for place, size in enumerate(total.shape) if size != 1]
    is_long = total.reducer is not None and sized(extent(total.reduced)) >= _SHORTEST_ROW
    return is_long and runs_along_terms(total, long[-1] if long else None)


def _is_read_often(stage: Stage, sites: Sites) -> bool:
    times = max(Counter(reader for reader, _ in sites.of(stage)).values(), default=0)
    return any(isinstance(node, Operation) for node in walk(stage.body)) and times > _MOST_RECOMPUTED


def _scalars_of_row(root: Stage, count: int, bodies: Mapping[Stage, Expr], done: set[Stage]) -> list[Stage]:
    """The stages with one element for each position on the root's first axes, which is read only there."""
    members = [root]
    for stage in reversed(list(bodies)[: list(bodies).index(root)]):
        sites = [(reader, read) for reader, body in bodies.items() for read in reads(body) if read.tensor is stage]
        is_scalar = stage.shape[:count] == root.shape[:count] and product(stage.shape[count:]) == 1
        stays = all(reader in members and _agree(read.indices[:count], reader.axes[:count]) for reader, read in sites)
        if sites and is_scalar and stays and stage not in done:
            members.append(stage)
    return members[:0:-1]


def _agree(indices: Sequence[Size], axes: Sequence[Symbol]) -> bool:
    return all(at is axis or (at == 0 and axis.high == 0) for at, axis in zip(indices, axes, strict=False))


@dataclass(frozen=True)
class Tiles(TiledFamily[Tiling]):
    """For a layer that is one contraction: the same schedule, with a choice of tilings."""

    name = "tiles"
    blocks: Blocks

    def schedule(self, config: Tiling) -> Schedule:
        return self.blocks.automatic(1.0, config)


def tiles_or_blocks(blocks: Blocks) -> Tiles | Blocks:
    core, gpu = blocks.core, blocks.target.gpu
    if (contraction := contraction_of(core, gpu)) is None:
        return blocks
    workload = Tiled.of(blocks.epilogue.after(core, blocks.position), contraction, gpu).workload
    batch, rows, *_ = contraction.extents
    return Tiles(blocks.target, blocks.epilogue, workload, batch, rows, blocks)
