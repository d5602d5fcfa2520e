"""The one family for GPUs. It schedules any algorithm without updates, by what its reductions look like.

A contraction is tiled. A reduction along rows is shared among a block's threads, and stays in the block that then
uses it, as in a softmax or a norm. Any other, such as a window's, is done by the thread that owns the element.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tensorkiln.core.indexing import is_static
from tensorkiln.core.symbolic import Shape, Size, Substitution, Symbol, ceil_div, highest, index, product
from tensorkiln.kernel.algorithm import Reduction, Stage, compute, define, extent_of, reads
from tensorkiln.kernel.copying import copied
from tensorkiln.kernel.expr import Expr, Operation, guard, substitute, walk
from tensorkiln.kernel.placement import Placement
from tensorkiln.kernel.schedule import Schedule, Scheduler, Tail
from tensorkiln.kernel.threads import MOST_THREADS
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.device.tiles import VECTOR, TiledContraction, factors_of
from tensorkiln.schedules.hosts import follow_host, hosted, runs_along_terms
from tensorkiln.schedules.streaming import Streaming

_ROW_THREADS = 64
"""Two warps. One thread then adds up their totals, so more would wait longer than they save."""
_MOST_RECOMPUTED = 2
"""Arithmetic is cheap beside a pass over memory, but a chain of stencils would multiply it."""


@dataclass(frozen=True)
class Blocks(Streaming):
    family = "blocks"
    position: Shape | None = None
    """Where an element of the core is in the operator's result, if its axes are regrouped."""
    scheduler: Scheduler | None = None

    def configs(self) -> Iterator[float]:
        return iter((1.0,))

    def schedule(self, config: float) -> Schedule:
        return self._as_the_user_says() or self._automatic()

    def _as_the_user_says(self) -> Schedule | None:
        if self.scheduler is None:
            return None
        out, hosts = hosted(self.epilogue.joined(self.core))
        s = Schedule(out)
        for host in hosts.values():
            s.compute_root(host)
        own = self.scheduler(s, {stage.name: stage for stage in s.stages}, self.target)
        return _completed(s, hosts, own) if own else None

    def _automatic(self) -> Schedule:
        core = copied(self.core, {}, wrap=lambda _, stage: _in_parts(stage))
        core, hosts = hosted(compute("result", core.shape, lambda *i: core[i]) if core.reducer else core)
        totals = {host: total for total, host in hosts.items()}
        copies: dict[Stage, Stage] = {}
        tiled: list[TiledContraction] = []

        def finish(stage: Stage, position: Shape, margins: Shape) -> Stage:
            moved = Substitution(dict(zip(self.core.axes, position, strict=True)))
            return self.epilogue.joined(stage, [*map(moved, self.position or self.core.axes)], margins)

        def wrap(original: Stage, stage: Stage) -> Stage:
            if original in totals and (factors := factors_of(total := copies[totals[original]])):
                tiled.append(TiledContraction(stage, total, factors, finish if original is core else None))
                return tiled[-1].result
            copies[original] = finish(stage, stage.axes, ()) if original is core else stage
            return copies[original]

        s = Schedule(copied(core, {}, wrap=wrap))
        done = {stage for contraction in tiled for stage in contraction.schedule(s)}
        hosts = {copies[total]: copies[host] for total, host in hosts.items() if host in copies}
        for stage in s.stages:
            if stage in hosts.values() or (stage not in s.placements and _is_read_often(s, stage)):
                s.compute_root(stage)
        return _completed(s, hosts, done)


def _in_parts(total: Stage) -> Stage:
    """A long reduction along memory as one total for each thread, and the total of those."""
    long = [place for place, size in enumerate(total.shape) if size != 1]
    if not total.reducer or factors_of(total) or not runs_along_terms(total, long[-1] if long else None):
        return total
    *outer, along = total.reduced
    if sized(extent_of(along)) < _ROW_THREADS // 2:
        return total
    thread, turn = index("thread", _ROW_THREADS), index("turn", ceil_div(extent_of(along), _ROW_THREADS))
    at = turn * _ROW_THREADS + thread
    term = guard([along.high - at], substitute(total.body, {along: at}), total.reducer.identity(total.dtype))
    parts = define(f"{total.name}.parts", (*total.axes, thread), Reduction(total.reducer, (*outer, turn), term))
    return define(total.name, total.axes, Reduction(total.reducer, (thread,), parts[parts.axes]))


def _is_read_often(s: Schedule, stage: Stage) -> bool:
    counts = (sum(read.tensor is stage for read in reads(reader.body)) for reader in s.stages)
    return any(isinstance(node, Operation) for node in walk(stage.body)) and max(counts) > _MOST_RECOMPUTED


def _completed(s: Schedule, hosts: Mapping[Stage, Stage], done: set[Stage]) -> Schedule:
    bodies, done = Placement(s, is_complete=False).bodies, set(done)
    left_to_hosts = [total for total in hosts if total in bodies and (total not in done or not s.placements[total])]
    own_loops = set(done)
    for root in reversed(bodies):
        if root not in done and not root.reducer:
            done |= _by_rows(s, root, bodies, done) or _by_elements(s, root)
    for total in left_to_hosts:
        follow_host(s, total, hosts[total], keeps_loops=total in own_loops, lanes=0)
    return s


def _by_elements(s: Schedule, stage: Stage) -> set[Stage]:
    """A thread for each element, or for each vector of them."""
    if loops := s.loops(stage):
        if stage.shape[-1] % VECTOR == 0:
            loops[-1], _ = s.vectorize(loops[-1], VECTOR, Tail.SHORTEN)
        blocks, threads = s.split(reduce(s.fuse, loops), MOST_THREADS)
        s.parallel(blocks)
        s.bind(threads)
    return {stage}


def _by_rows(s: Schedule, root: Stage, bodies: Mapping[Stage, Expr], done: set[Stage]) -> set[Stage]:
    """A block for each row, if that lets the threads' totals stay in shared memory."""
    for count in (len(root.axes), len(root.axes) - 1):
        members = _of_one_row(root, count, bodies, done) if count > 0 else []
        if any(len(member.axes) > count and member.axes[-1].name == "thread" for member in members):
            rows = s.loops(root)[:count]
            s.parallel(*rows)
            for member in (member for member in members if not member.reducer):
                if within := s.loops(member)[count:]:
                    s.bind(reduce(s.fuse, within))
                if member is not root:
                    s.compute_at(member, rows[-1])
            return set(members)
    return set()


def _of_one_row(root: Stage, count: int, bodies: Mapping[Stage, Expr], done: set[Stage]) -> list[Stage]:
    """The root, and the small stages that are read only at the reader's own position on its first axes."""
    members = [root]
    for stage in reversed(list(bodies)[: list(bodies).index(root)]):
        sites = [(reader, read) for reader, body in bodies.items() for read in reads(body) if read.tensor is stage]
        rest = stage.shape[count:]
        is_small = len(stage.axes) >= count and is_static(rest) and highest(product(rest)) <= MOST_THREADS
        stays = all(reader in members and _agree(read.indices[:count], reader.axes[:count]) for reader, read in sites)
        if sites and is_small and stays and stage not in done:
            members.append(stage)
    return members


def _agree(indices: Sequence[Size], axes: Sequence[Symbol]) -> bool:
    return all(at is axis or (at == 0 and axis.high == 0) for at, axis in zip(indices, axes, strict=False))
