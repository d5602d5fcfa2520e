"""Bounds inference: the range that an index covers while some loops run."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.core.indexing import with_remainders
from tensorkiln.core.symbolic import (
    Atom,
    Binary,
    Maximum,
    Minimum,
    Polynomial,
    Quotient,
    Remainder,
    Size,
    Substitution,
    Symbol,
    at_most,
    ceil_div,
    maximum,
    minimum,
    product,
    symbols_of,
    terms_of,
)

_FURTHEST_APART = 32


@dataclass(frozen=True)
class Span:
    """`extent` positions from `start`. Both may depend on the enclosing loops."""

    start: Size
    extent: Size
    most: Size
    """A bound on `extent` that depends on no loop, by which storage is sized."""

    @staticmethod
    def whole(extent: Size) -> Span:
        return Span(0, extent, extent)

    @staticmethod
    def point(position: Size) -> Span:
        return Span(position, 1, 1)

    @property
    def stop(self) -> Size:
        return self.start + self.extent

    def clipped(self, start: Size | None = None, stop: Size | None = None) -> Span:
        """The part from `start` up to `stop`, which may be empty."""
        first = self.start if start is None else maximum(self.start, start)
        last = self.stop if stop is None else minimum(self.stop, stop)
        extent = maximum(last - first, 0)
        most = self.most if start is None or stop is None else minimum(self.most, maximum(stop - start, 0))
        return Span(first, extent, extent if isinstance(extent, int) else most)

    def clamped(self, size: Size) -> Span:
        """Where these positions land when each is clamped to an axis of this size."""
        first = _flat(Maximum, _flat(Minimum, self.start, size - 1), 0)
        stop = _flat(Minimum, _flat(Maximum, self.stop, 1), size)
        return Span(first, stop - first, maximum(self.most, 1))

    def within(self, other: Span) -> Span:
        """The part that lies in both, which may be empty."""
        first = maximum(self.start, other.start)
        return Span(first, maximum(minimum(self.stop, other.stop) - first, 0), minimum(self.most, other.most))

    def joined(self, other: Span) -> Span | None:
        """A span that covers both, if they keep close together."""
        distance = other.start - self.start
        if not isinstance(distance, int):
            is_affine = all(isinstance(atom, Symbol) for monomial in terms_of(distance) for atom in monomial)
            return None if is_affine else self._hull(other)
        if distance < 0:
            return other.joined(self)
        return Span(
            self.start, maximum(self.extent, distance + other.extent), maximum(self.most, distance + other.most)
        )

    def _hull(self, other: Span) -> Span | None:
        """Where the distance varies, as behind a clamp or a quotient: the simpler span, widened by constants."""
        if not (isinstance(self.most, int) and isinstance(other.most, int)):
            return None
        simple, rest = sorted((self, other), key=lambda span: _complexity(span.start))
        before, after = _ceiling(simple.start - rest.start), _ceiling(rest.stop - simple.stop)
        if before is None or after is None:
            return None
        return Span(simple.start - before, simple.extent + before + after, simple.most + before + after)


Region: TypeAlias = tuple[Span, ...]


def _complexity(size: Size) -> tuple[int, int]:
    return (size.depth, sum(map(len, size.terms))) if isinstance(size, Polynomial) else (0, 0)


def _ceiling(size: Size) -> int | None:
    """The least number from zero up that is proved to bound a size, if that is small."""
    if not at_most(size, _FURTHEST_APART):
        return None
    return bisect_left(range(_FURTHEST_APART), True, key=lambda bound: at_most(size, bound))


def unclamped(position: Size, size: Size) -> Size:
    """The index without a clamp to the ends of its axis. Reads of a stencil then keep a fixed distance again."""
    if isinstance(position, Minimum | Maximum):
        end = size - 1 if isinstance(position, Minimum) else 0
        if end in (position.left, position.right):
            return unclamped(position.right if position.left == end else position.left, size)
    return position


def _flat(kind: type[Minimum | Maximum], value: Size, limit: Size) -> Size:
    """The minimum or maximum, less any limit inside the value that this one makes needless.

    Along a chain of stencils, `min(min(y + 1, n) + 1, n)` is then `min(y + 2, n)`, and does not grow.
    """
    shift = terms_of(value).get((), 0)
    if isinstance(inner := value - shift, kind):
        for needless, kept in ((inner.left, inner.right), (inner.right, inner.left)):
            if kind.apply(needless + shift, limit) == limit:
                return kind.apply(kept + shift, limit)
    return kind.apply(value, limit)


class SpanFinder:
    """Finds the spans of indices while some symbols move over theirs."""

    def __init__(self, moving: Mapping[Symbol, Span], loop_variables: Set[Symbol]) -> None:
        self._pin = Substitution({symbol: span.start for symbol, span in moving.items() if span.extent == 1})
        self._moving = {symbol: span for symbol, span in moving.items() if span.extent != 1}
        self._loop_variables = loop_variables

    def __call__(self, position: Size) -> Span | None:
        """A span that covers the index, or None if it has no simple one."""
        span = self._of_sum(self._pin(position))
        # Over an empty span, an index with a stride comes out with a negative extent.
        return span and Span(span.start, maximum(span.extent, 0), maximum(span.most, 0))

    def is_tight(self, position: Size) -> bool:
        """Whether the index is sure to reach both ends of its span: it is affine, or one quotient."""
        atoms = [atom for monomial in terms_of(self._pin(position)) for atom in monomial if self._moves(atom)]
        if len(atoms) == 1 and isinstance(atoms[0], Quotient):
            return self.is_tight(atoms[0].left)
        return all(isinstance(atom, Symbol) for atom in atoms) and len(set(atoms)) == len(atoms)

    def _moves(self, size: Size) -> bool:
        return not symbols_of(size).isdisjoint(self._moving)

    def _is_fixed(self, size: Size) -> bool:
        return not self._moves(size) and self._loop_variables.isdisjoint(symbols_of(size))

    def _of_sum(self, position: Size) -> Span | None:
        if not self._moves(position):
            return Span.point(position)
        total = Span.point(0)
        for monomial, factor in terms_of(with_remainders(position)).items():
            moving = [atom for atom in monomial if self._moves(atom)]
            slope = factor * product(atom for atom in monomial if atom not in moving)
            if not moving:
                total = Span(total.start + slope, total.extent, total.most)
                continue
            span = self._of_atom(moving[0]) if len(moving) == 1 and self._is_fixed(slope) else None
            rises = at_most(0, slope)
            if span is None or not (rises or at_most(slope, 0)):
                return None
            start, stride = (slope * span.start, slope) if rises else (slope * (span.stop - 1), -slope)
            total = Span(
                total.start + start, total.extent + stride * (span.extent - 1), total.most + stride * (span.most - 1)
            )
        return Span(total.start, total.extent, total.extent) if self._is_fixed(total.extent) else total

    def _of_atom(self, atom: Atom) -> Span | None:
        if isinstance(atom, Symbol):
            return self._moving[atom]
        assert isinstance(atom, Binary)
        left = self._of_sum(atom.left)
        if isinstance(atom, Quotient | Remainder):
            divisor = atom.right
            if left is None or not self._is_fixed(divisor):
                return None
            phase = left.start % divisor
            if isinstance(atom, Remainder):
                return (
                    Span(phase, left.extent, left.most) if at_most(phase + left.most, divisor) else Span.whole(divisor)
                )
            latest = phase if isinstance(phase, int) else divisor - 1
            extent, most = ceil_div(phase + left.extent, divisor), ceil_div(latest + left.most, divisor)
            return Span(left.start // divisor, extent, most)
        right = self._of_sum(atom.right)
        if left is None or right is None:
            return None
        start = atom.apply(left.start, right.start)
        return Span(start, atom.apply(left.stop, right.stop) - start, maximum(left.most, right.most))
