"""Sliding windows: a stage that is stored outside the loop that computes it keeps what earlier iterations computed.

Each iteration then computes only what is new along one axis. The storage is folded on that axis: it has room for one
window, and a position is found by its remainder.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tensorkiln.core.symbolic import Substitution, Symbol, lowest, maximum, minimum, symbol, symbols_of
from tensorkiln.kernel.algorithm import Stage
from tensorkiln.kernel.schedule import Loop, ScheduleError
from tensorkiln.kernel.spans import Region, Span
from tensorkiln.kernel.statements import Let, Statement


@dataclass(frozen=True)
class Slide:
    """A serial loop, as the stages whose windows slide along it see it."""

    loop: Loop
    variable: Symbol
    allocations: list[Statement] = field(default_factory=list)
    """Their storage, which goes in front of the loop."""

    def axis(self, stage: Stage, region: Region) -> int | None:
        """The one on which the region moves from iteration to iteration, if it moves."""
        moving = [n for n, span in enumerate(region) if self.variable in symbols_of(span.start) | symbols_of(span.stop)]
        if len(moving) > 1:
            names = " and ".join(stage.axes[n].name for n in moving)
            raise ScheduleError(f"{stage.name} cannot slide along {self.loop.name}, which moves it on both {names}")
        return moving[0] if moving else None

    def new_part(self, name: str, stage: Stage, region: Region, axis: int) -> tuple[tuple[Let, Let], Region]:
        """What the iteration before did not leave, with the statements that define it.

        That is the whole region in the first iteration, and wherever the window has moved backwards.
        """
        span, earlier = region[axis], Substitution({self.variable: self.variable - 1})
        goes_on = minimum(self.variable, 1) * minimum(maximum(span.start - earlier(span.start) + 1, 0), 1)
        kept = goes_on * minimum(maximum(earlier(span.stop) - span.start, 0), span.extent)
        # Symbols keep the stage's own loops as simple as those of a root stage, however long the chain behind it is.
        start = symbol(f"{name}.new", min(lowest(span.start), 0), stage.shape[axis])
        extent = symbol(f"{name}.count", 0, span.most)
        lets = Let(start, span.start + kept), Let(extent, span.stop - start)
        return lets, (*region[:axis], Span(start, extent, span.most), *region[axis + 1 :])
