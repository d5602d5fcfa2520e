"""Formulas without their boundary conditions: each guard, clamp and wrap-around goes its likely way.

That is the way that it goes in the middle of all the loops, with large sizes.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.core.symbolic import (
    Atom,
    Binary,
    Maximum,
    Minimum,
    Remainder,
    Size,
    Substitution,
    Symbol,
    lowest,
    product,
    recombine,
    symbols_of,
    terms_of,
)
from tensorkiln.kernel.expr import Expr, Guard, transform

_LARGE = 4096
"""An open size is taken to be at least this, so that no halo reaches the middle."""
_SHORTEST_WRAP = 9
"""A remainder by less is a pattern that repeats along the axis, and not a boundary."""


class Likely:
    def __init__(self, variable: Symbol, assume: Callable[[Size], bool]) -> None:
        """Only the conditions that the variable moves are decided, and only if `assume` takes on their margins."""
        self._variable, self._assume = variable, assume
        self._atoms: dict[Atom, Size] = {variable: variable}
        self._middles: dict[Symbol, Size] = {}

    def value(self, formula: Expr) -> Expr:
        return transform(formula, self._node, self._moves)

    def _moves(self, node: Expr) -> bool:
        return self._variable in node.symbols

    def _node(self, node: Expr) -> Expr:
        if not node.sizes or not self._moves(node):
            return node
        node = node.rebuilt(node.children, [self.size(size) for size in node.sizes])
        if isinstance(node, Guard):
            holds = self.middle(node.margin) >= 0
            if self._assume(node.margin if holds else -1 - node.margin):
                return node.inside if holds else node.outside
        return node

    def size(self, size: Size) -> Size:
        if self._variable not in symbols_of(size):
            return size
        return recombine(sum(factor * product(map(self._atom, atoms)) for atoms, factor in terms_of(size).items()))

    def _atom(self, atom: Atom) -> Size:
        if self._variable not in atom.symbols:
            return atom
        if atom not in self._atoms:
            assert isinstance(atom, Binary)
            self._atoms[atom] = self._binary(atom, self.size(atom.left), self.size(atom.right))
        return self._atoms[atom]

    def _binary(self, atom: Binary, left: Size, right: Size) -> Size:
        if isinstance(atom, Minimum | Maximum):
            lead = right - left if isinstance(atom, Minimum) else left - right
            side, margin = (left, lead) if self.middle(lead) >= 0 else (right, -lead)
            if self._assume(margin):
                return side
        elif isinstance(atom, Remainder) and self._wraps(right):
            unwrapped = left - self.middle(left) // self.middle(right) * right
            if self._assume(unwrapped) and self._assume(right - 1 - unwrapped):
                return unwrapped
        return atom.apply(left, right)

    def _wraps(self, divisor: Size) -> bool:
        return self.middle(divisor) >= max(self.middle(self._variable), _SHORTEST_WRAP)

    def middle(self, size: Size) -> int:
        for each in symbols_of(size) - self._middles.keys():
            low, high = self.middle(each.low), self.middle(each.high)
            self._middles[each] = (low + high) // 2 if each.typical is None else min(max(each.typical, _LARGE), high)
        return lowest(Substitution(self._middles)(size))
