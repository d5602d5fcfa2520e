"""The arithmetic of splits and fuses: from the loops that a schedule made back to a stage's axes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tensorkiln.core.symbolic import Size, Symbol, at_most, ceil_div, minimum, symbols_of
from tensorkiln.kernel.schedule import Fuse, Loop, ScheduleError, Split, Tail
from tensorkiln.kernel.spans import Span


@dataclass(frozen=True)
class Nest:
    """A point part-way into a stage's loop nest: the region to compute, and the loops entered so far."""

    region: Mapping[Symbol, Span]
    entered: Mapping[Loop, Size] = field(default_factory=dict)
    peeled: Mapping[Split, Size] = field(default_factory=dict)
    """The inner extent of each peeled split, in the copy of the code that this point is in."""

    def entering(self, loop: Loop, value: Size) -> Nest:
        return replace(self, entered={**self.entered, loop: value})

    def peeling(self, split: Split, inner_extent: Size) -> Nest:
        return replace(self, peeled={**self.peeled, split: inner_extent})

    def extent(self, loop: Loop) -> Size:
        match origin := loop.origin:
            case Symbol():
                span = self.region[origin]
                return span.most if loop.is_rounded_up else span.extent
            case Fuse():
                return self.extent(origin.outer) * self.extent(origin.inner)
        whole = self.extent(origin.parent)
        if loop is origin.outer:
            return ceil_div(whole, origin.factor)
        if origin in self.peeled:
            return self.peeled[origin]
        if whole != 0 and whole % origin.factor == 0:
            return origin.factor
        if at_most(whole, origin.factor):
            return whole
        if (block := self.value(origin.outer)) is None:
            raise ScheduleError(
                f"loop {loop.name} of {loop.stage.name} must run inside {origin.outer.name}, "
                f"because {origin.factor} may not divide its extent"
            )
        return minimum(origin.factor, whole - block * origin.factor)

    def most(self, loop: Loop) -> Size:
        """A bound on the loop's extent that depends on no other loop."""
        match origin := loop.origin:
            case Symbol():
                return self.region[origin].most
            case Fuse():
                return self.most(origin.outer) * self.most(origin.inner)
        if loop is origin.outer:
            return ceil_div(self.most(origin.parent), origin.factor)
        peeled, whole = self.peeled.get(origin), self.most(origin.parent)
        return (
            peeled
            if isinstance(peeled, int)
            else min(whole, origin.factor)
            if isinstance(whole, int)
            else origin.factor
        )

    def value(self, loop: Loop) -> Size | None:
        """The loop's position, or None while a loop that it depends on is still to be entered."""
        match successor := loop.successor:
            case None:
                return self.entered.get(loop)
            case Split():
                outer, inner = self.value(successor.outer), self.value(successor.inner)
                return None if outer is None or inner is None else outer * successor.factor + inner
        if (fused := self.value(successor.fused)) is None:
            return None
        width = self.extent(successor.inner) or 1  # An empty loop has no position to divide.
        return fused // width if loop is successor.outer else fused % width

    def span(self, loop: Loop) -> Span:
        """The positions that the loop takes from this point inwards."""
        if (value := self.value(loop)) is not None:
            return Span.point(value)
        split = loop.successor
        if isinstance(split, Split):
            outer = self.span(split.outer)
            start = outer.start * split.factor
            if self.value(split.outer) is not None:
                inner = self.span(split.inner)
                return Span(start + inner.start, inner.extent, inner.most)
            if outer.start != 0:
                extent, whole = outer.extent * split.factor, self.extent(loop)
                extent = extent if whole % split.factor == 0 else minimum(extent, whole - start)
                return Span(start, extent, outer.most * split.factor)
        extent = self.extent(loop)
        return Span(0, extent, self.most(loop) if symbols_of(extent) else extent)

    def axis_span(self, loop: Loop) -> Span:
        """The part of its axis that an axis loop covers from this point inwards."""
        assert isinstance(loop.origin, Symbol)
        region, span = self.region[loop.origin], self.span(loop)
        if not loop.is_rounded_up or region.extent == region.most:
            return Span(region.start + span.start, span.extent, span.most)
        if (value := self.value(loop)) is None:
            return region
        return Span.point(region.start + minimum(value, region.extent - 1))

    def pending_peel(self, loop: Loop) -> Split | None:
        """The outermost split above a loop that wants peeling and can be peeled at this point."""
        match origin := loop.origin:
            case Symbol():
                return None
            case Fuse():
                return self.pending_peel(origin.outer) or self.pending_peel(origin.inner)
        if above := self.pending_peel(origin.parent):
            return above
        return origin if self.value(origin.outer) is not None and self.wants_peel(origin) else None

    def wants_peel(self, split: Split) -> bool:
        """Whether a block may be full or partial. Even a single block then gets a copy of constant extent."""
        if split.tail == Tail.SHORTEN or split in self.peeled:
            return False
        whole = self.extent(split.parent)
        return whole % split.factor != 0 and not at_most(whole, split.factor - 1)
