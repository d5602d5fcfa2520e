"""A copy cannot skip elements, so a nest has no guards. Its axes are cut where a guard changes, as loops are peeled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Shape, Size, Substitution, Symbol, at_most, index, maximum, minimum, symbols_of
from tensorkiln.kernel.algorithm import extent_of
from tensorkiln.kernel.expr import Expr, Guard, substitute, transform, walk
from tensorkiln.schedules.ascend.chip import NoAscendForm
from tensorkiln.schedules.ascend.nests import Axes

_MOST_PIECES = 32
"""Where the order of the cuts is not known, each doubles their number."""


@dataclass(frozen=True)
class Piece:
    """At each value of `axes`, the formula gives a tensor's element at `indices`."""

    axes: Axes
    indices: Shape
    formula: Expr

    def within(self, axis: Symbol, start: Size, end: Size, margin: Size, holds: bool) -> Piece:
        def settled(node: Expr) -> Expr:
            if isinstance(node, Guard) and node.margin == margin:
                return node.inside if holds else node.outside
            return node

        own = index(axis.name, end - start)
        axes, moved = tuple(own if each is axis else each for each in self.axes), {axis: start + own}
        indices = tuple(map(Substitution(moved), self.indices))
        return Piece(axes, indices, substitute(transform(self.formula, settled), moved))


def has_guards(formula: Expr) -> bool:
    return any(isinstance(node, Guard) for node in walk(formula))


def without_guards(name: str, whole: Piece) -> list[Piece]:
    """Only a guard that compares one axis with a size can be removed so. Some pieces may be empty at run time."""
    pieces = list(islice(_cut(whole), _MOST_PIECES + 1))
    if len(pieces) > _MOST_PIECES:
        raise NoAscendForm(f"{name}, whose boundaries cut it into more than {_MOST_PIECES} pieces,")
    return pieces


def _cut(piece: Piece) -> Iterator[Piece]:
    for node in reversed(list(walk(piece.formula))):
        if isinstance(node, Guard) and len(used := symbols_of(node.margin) & set(piece.axes)) == 1:
            (axis,) = used
            if (slope := stride_along(node.margin, axis)) in (1, -1):
                rises, extent = slope == 1, extent_of(axis)
                cut = minimum(maximum(axis - node.margin if rises else node.margin + axis + 1, 0), extent)
                for start, end, holds in ((0, cut, not rises), (cut, extent, rises)):
                    if not at_most(end, start):
                        yield from _cut(piece.within(axis, start, end, node.margin, holds))
                return
    yield piece
