"""The families that pass over their data once or twice: reductions, and row-wise norms."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorkiln.core.symbolic import ceil_div
from tensorkiln.kernel.algorithm import Stage, extent_of, tensors_behind
from tensorkiln.kernel.expr import walk
from tensorkiln.kernel.schedule import Schedule, Tail
from tensorkiln.schedules.access import without_divisions
from tensorkiln.schedules.costs import blocks, sized
from tensorkiln.schedules.cpu.moves import spread
from tensorkiln.schedules.family import Streaming
from tensorkiln.schedules.vectors import CHAINS, unrolled_vectors, vector_total

_FEWEST_LANES = 4


@dataclass(frozen=True)
class Total(Streaming):
    """A reduction, vectorised along whichever of its last kept and last reduced axes is the contiguous one."""

    name = "reduce"
    along_rows: bool

    @property
    def total(self) -> Stage:
        """The core, unless that only picks one of the values of a reduction that has several."""
        return next(x for x in reversed(tensors_behind(self.core)) if isinstance(x, Stage) and x.reducer)

    def schedule(self, config: float) -> Schedule:
        out, total = self.epilogue.after(self.core), self.total
        s, lanes = Schedule(out), self.lanes(total.dtype)
        loops = list(zip(s.loops(out), out.shape, strict=True))
        terms = math.prod(sized(extent_of(axis)) for axis in total.reduced)
        if self.along_rows:
            at = spread(s, loops, (20 + 2 * terms / lanes) / config)
            # Each step of folding a vector of tuples costs more than a term does, so a short row gets a short vector.
            while total.planes > 1 and lanes > max(terms, _FEWEST_LANES):
                lanes //= 2
            vector_total(s, total, lanes)
        else:
            vectors = blocks(sized(out.shape[-1]), lanes)
            fits = vectors * total.planes <= self.target.registers - 4
            width = lanes * (vectors if fits else blocks(2 * CHAINS, total.planes))
            tiles, within = s.split(loops[-1][0], width, Tail.PEEL)
            unrolled_vectors(s, within, lanes)
            at = spread(
                s, [*loops[:-1], (tiles, ceil_div(out.shape[-1], width))], (2 + 2 * terms) * width / lanes / config
            )
            inner = s.loops(total)
            s.reorder(*inner[len(out.axes) :], *unrolled_vectors(s, inner[len(out.axes) - 1], lanes))
        assert at
        s.compute_at(total, at)
        return s


@dataclass(frozen=True)
class Rows(Streaming):
    """Softmax and norms: each row is read into L1 once, and all passes over it happen there."""

    name = "rows"
    source: Stage
    source_is_view: bool

    def schedule(self, config: float) -> Schedule:
        rank, lanes = len(self.core.axes), self.lanes(self.core.dtype)
        out = without_divisions(self.epilogue.after(self.core), first_axis=rank - 1).stage
        s = Schedule(out)
        rows = s.loops(out)[: rank - 1]
        s.vectorize(s.loops(out)[-1], lanes)
        stages = self._stored_stages()
        cycles = 30 + sized(self.core.shape[-1]) / lanes * (
            sum(len(list(walk(stage.body))) for stage in stages) / 4 + 2
        )
        at = spread(s, list(zip(rows, out.shape, strict=False)), cycles / config)
        for stage in stages:
            if at:
                s.compute_at(stage, at)
            else:
                s.compute_root(stage)
            if stage.reducer:
                vector_total(s, stage, lanes)
            elif len(stage.axes) == rank:
                s.vectorize(s.loops(stage)[-1], lanes)
        return s

    def _stored_stages(self) -> list[Stage]:
        """Every stage of the operator itself, and its source unless that can be read again for nothing."""
        earlier = {*tensors_behind(self.source), self.core}
        own = [stage for stage in tensors_behind(self.core) if isinstance(stage, Stage) and stage not in earlier]
        return own if self.source_is_view else [self.source, *own]
