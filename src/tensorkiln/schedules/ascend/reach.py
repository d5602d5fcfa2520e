"""How far apart the elements that one tile reads can lie."""

import math

from tensorkiln.core.symbolic import (
    Atom,
    Binary,
    Quotient,
    Remainder,
    Size,
    Symbol,
    highest,
    lowest,
    product,
    symbols_of,
    terms_of,
)


def reach(size: Size, moving: Symbol, distance: int) -> float:
    """A bound on the width of `range_of(size)` while a symbol moves over a distance, wherever it starts."""

    def of_atom(atom: Atom) -> float:
        if not isinstance(atom, Binary):
            return distance
        left, right = (reach(side, moving, distance) for side in (atom.left, atom.right))
        if isinstance(atom, Remainder):
            return highest(atom.right) - 1
        if isinstance(atom, Quotient):
            return math.inf if moving in symbols_of(atom.right) else left / max(lowest(atom.right), 1) + 1
        return max(left, right)

    total = 0.0
    for monomial, factor in terms_of(size).items():
        if moved := [atom for atom in monomial if moving in atom.symbols]:
            slope = factor * product(atom for atom in monomial if atom not in moved)
            total += max(highest(slope), -lowest(slope)) * of_atom(moved[0]) if len(moved) == 1 else math.inf
    return total
