"""Interval arithmetic on symbolic sizes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce

from tensorkiln.core.symbolic import (
    Atom,
    Binary,
    Quotient,
    Remainder,
    Size,
    Symbol,
    at_most,
    maximum,
    minimum,
    symbols_of,
    terms_of,
)

Range = tuple[Size, Size]
"""The lowest and the highest value."""


def range_of(size: Size, ranges: Mapping[Symbol, Range]) -> Range:
    """Bounds on a size that do not mention these symbols, and hold while each stays in its range."""

    def of_size(size: Size) -> Range:
        if symbols_of(size).isdisjoint(ranges):
            return size, size
        low: Size = 0
        high: Size = 0
        for monomial, factor in terms_of(size).items():
            term: Range = (factor, factor)
            for atom in monomial:
                term = _product(term, of_atom(atom))
            low, high = low + term[0], high + term[1]
        return low, high

    known: dict[Atom, Range] = {}

    def of_atom(atom: Atom) -> Range:
        if atom.symbols.isdisjoint(ranges):
            return atom, atom
        if isinstance(atom, Symbol):
            return ranges[atom]
        assert isinstance(atom, Binary)
        if atom not in known:
            known[atom] = _of_binary(atom, of_size(atom.left), of_size(atom.right))
        return known[atom]

    return of_size(size)


def _product(a: Range, b: Range) -> Range:
    if at_most(0, a[0]) and at_most(0, b[0]):
        return a[0] * b[0], a[1] * b[1]
    if isinstance(factor := a[0], int) and a[1] == factor < 0:
        return factor * b[1], factor * b[0]  # An empty range stays empty, as it does with a positive factor.
    corners = [x * y for x in a for y in b]
    return reduce(minimum, corners), reduce(maximum, corners)


def _of_binary(atom: Binary, left: Range, right: Range) -> Range:
    (low, high), (least, most) = left, right
    if isinstance(atom, Remainder):
        return 0, maximum(most - 1, 0)
    if isinstance(atom, Quotient) and least != most:
        return minimum(low, 0), maximum(high, 0) // maximum(least, 1)
    return atom.apply(low, least), atom.apply(high, most)
