"""What some iterations of a stage read of the tensors behind it, found from the readers back to their producers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Set

from tensorkiln.core.symbolic import Symbol, at_most, symbols_of
from tensorkiln.kernel.algorithm import Stage, Tensor, extent_of, reads
from tensorkiln.kernel.expr import Case, Expr, Guard, Lookup, Read, walk
from tensorkiln.kernel.spans import Region, Span, SpanFinder, unclamped


class Footprints:
    def __init__(self, tracked: Container[Tensor], variables: Set[Symbol]) -> None:
        """`variables` are those of the loops around."""
        self.regions: dict[Tensor, Region] = {}
        self._tracked, self._variables = tracked, variables
        self._loose = defaultdict[Tensor, set[int]](set)
        """The axes on which a region may reach outside its tensor."""
        self._clamped = defaultdict[Tensor, set[int]](set)
        """Those on which a read beyond an end means that end."""
        self._rough: set[Tensor] = set()
        """Those whose region may be larger than what is read."""

    def add(
        self, reader: Stage, formula: Expr, moving: Mapping[Symbol, Span], fetched: Set[Symbol] = frozenset()
    ) -> None:
        """Cover what a formula of the reader's reads while its axes move over these spans.

        An index with a `fetched` symbol in it may be anywhere on its axis.
        """
        looked_up = {n.position: Span.whole(extent_of(n.position)) for n in walk(formula) if isinstance(n, Lookup)}
        find, loose = SpanFinder({**moving, **looked_up}, self._variables), self._loose[reader]
        guarded = set(_guarded_reads(reader, formula))
        # An update has axes of its own, any of which may follow a clipped one.
        clipped = set(moving) if loose and reader.updates else {reader.axes[n] for n in loose}
        own: dict[Tensor, list[Span | None]] = {}
        for read in reads(formula):
            if (tensor := read.tensor) not in self._tracked or tensor is reader:
                continue
            indices, may_stray = list(map(unclamped, read.indices, tensor.shape)), read in guarded or bool(loose)
            known = {axis: at for axis, at in enumerate(indices) if fetched.isdisjoint(symbols_of(at))}
            spans = [find(known[n]) if n in known else Span.whole(size) for n, size in enumerate(tensor.shape)]
            own[tensor] = self._joined(tensor, spans, own.get(tensor))
            for axis, at in known.items():
                size = tensor.shape[axis]
                strays = may_stray and not (at_most(0, at) and at_most(at, size - 1))
                if strays or not find.is_tight(at) or not clipped.isdisjoint(symbols_of(at)):
                    self._loose[tensor].add(axis)
                if at is not read.indices[axis]:
                    self._clamped[tensor].add(axis)
                if not find.is_tight(at) or (may_stray and at is not read.indices[axis]):
                    self._rough.add(tensor)
        for tensor, spans in own.items():
            found = self._joined(tensor, spans, [*self.regions[tensor]] if tensor in self.regions else None)
            self.regions[tensor] = tuple(s or Span.whole(size) for s, size in zip(found, tensor.shape, strict=True))
            if reader in self._rough or None in found:
                self._rough.add(tensor)

    def settle(self, stage: Stage, limit: Region | None = None) -> Region:
        """The stage's region once all its readers are in, which lies inside the stage.

        `limit` is its region at an enclosing loop. Producers were sized by that, so no estimate may reach beyond it.
        """
        clamped, axes = self._clamped[stage], list(enumerate(stage.shape))
        region = tuple(
            s.clamped(size) if n in clamped else s for (n, size), s in zip(axes, self.regions[stage], strict=True)
        )
        if stage in self._rough and limit is not None:
            region = tuple(map(Span.within, region, limit))
        else:
            loose = self._loose[stage] - clamped
            region = tuple(s.clipped(0, size) if n in loose else s for (n, size), s in zip(axes, region, strict=True))
        self.regions[stage] = region
        return region

    def _joined(self, tensor: Tensor, new: list[Span | None], old: list[Span | None] | None) -> list[Span | None]:
        if old is None:
            return new
        joined = [a and b and a.joined(b) for a, b in zip(new, old, strict=True)]
        for axis, (a, b) in enumerate(zip(new, old, strict=True)):
            if a and b and joined[axis] and symbols_of(a.start - b.start):  # Either may be empty, and start anywhere.
                self._loose[tensor].add(axis)
                self._rough.add(tensor)
        return joined


def _guarded_reads(stage: Stage, formula: Expr) -> Iterator[Read]:
    """Those that are not made for every element."""
    if stage.scatter and stage.scatter.margins:
        return reads(formula)
    sides = [side for node in walk(formula) if isinstance(node, Guard | Case) for side in node.children]
    return (node for node in walk(*sides) if isinstance(node, Read))
