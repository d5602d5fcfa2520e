"""Room for sizes that only a run finds out.

Prepare lays memory out for the largest values that the caller's capacities allow. So a size that
is measured in mid-run moves no buffer, and a run that would need more stops and says how much.

Each unknown has a capacity, which bounds the sizes that are made from it. But bounds multiply: `[n, total // n]` would
get room for `n * total` elements. So a product of unknowns has a capacity of its own, which is checked before its use.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.ranges import Range, range_of
from tensorkiln.core.symbolic import (
    Atom,
    Binary,
    Minimum,
    Quotient,
    Size,
    Symbol,
    ceil_div,
    maximum,
    minimum,
    symbol,
    terms_of,
    typical,
)
from tensorkiln.graph.graph import Graph
from tensorkiln.ops.primitives.control import Branch, Loop
from tensorkiln.plan.weights import ALIGNMENT


class Bound(NamedTuple):
    """A product is at most `unit * units`, and there is room for it while `units` is within `capacity`."""

    unit: int
    units: Size
    capacity: Symbol


class Capacities:
    def __init__(self, graph: Graph) -> None:
        definitions = {unknown: value for each in graph.family() for unknown, value in each.definitions.items()}
        self.unknowns = [unknown for unknown in graph.unknowns if unknown in definitions]
        self.of: dict[Size, Symbol] = {}
        """The dimension that bounds an unknown or a product. The larger of two branches' sizes needs none."""
        self._ranges: dict[Symbol, Range] = {}
        self._measured: set[Symbol] = set()
        """The unknowns whose room depends on a capacity."""
        self._is_loose_atom = cache(self._has_loose_bound)
        for unknown in self.unknowns:
            self._add_unknown(unknown, isinstance(definitions[unknown].op, Branch))
        sizes = _sizes_in(graph) if self._measured else ()
        products = dict.fromkeys(_without_factor(size)[1] for size in sizes if self._is_loose(size))
        for number, size in enumerate(products):
            usual = min(max(typical(size), 0), LARGEST_DIMENSION)
            self.of[size] = symbol(f"capacity of product.{number}", 0, LARGEST_DIMENSION, usual)
        # Kernels' own buffers differ between tiers, which must all have the same dimensions. So they share one.
        self._for_kernels = symbol("capacity of scratch", 0, LARGEST_DIMENSION, 0) if products else None

    @property
    def dimensions(self) -> list[Symbol]:
        return [*self.of.values(), *filter(None, [self._for_kernels])]

    def reserved(self, size: Size) -> Size:
        """The most that a size can come to, once its `bound_of` has been checked."""
        bound = self.bound_of(size)
        return bound.unit * bound.capacity if bound else range_of(size, self._ranges)[1]

    def bound_of(self, size: Size) -> Bound | None:
        if not self._for_kernels or not self._is_loose(size):
            return None
        factor, product = _without_factor(size)
        if product in self.of:
            return Bound(factor, product, self.of[product])
        return Bound(ALIGNMENT, ceil_div(size, ALIGNMENT), self._for_kernels)

    def _add_unknown(self, unknown: Symbol, is_from_branch: bool) -> None:
        is_loose = self._is_loose(unknown.high)
        low, high = unknown.low, LARGEST_DIMENSION if is_loose else range_of(unknown.high, self._ranges)[1]
        if not is_from_branch or high == LARGEST_DIMENSION:
            capacity = self.of[unknown] = symbol(f"capacity of {unknown.name}", 0, LARGEST_DIMENSION, unknown.typical)
            low, high = maximum(low, -capacity), minimum(high, capacity)
        if unknown in self.of or self._is_measured(unknown.high):
            self._measured.add(unknown)
        self._ranges[unknown] = low, high

    def _is_measured(self, size: Size) -> bool:
        return not isinstance(size, int) and not self._measured.isdisjoint(size.symbols)

    def _is_loose(self, size: Size) -> bool:
        """A power of one unknown is as tight as that unknown's own capacity."""
        factors = ({atom for atom in monomial if self._is_measured(atom)} for monomial in terms_of(size))
        return any(len(atoms) > 1 or any(map(self._is_loose_atom, atoms)) for atoms in factors)

    def _has_loose_bound(self, atom: Atom) -> bool:
        if not isinstance(atom, Binary):
            return False
        if isinstance(atom, Quotient) and self._is_measured(atom.right):
            return True
        return (all if isinstance(atom, Minimum) else any)(map(self._is_loose, (atom.left, atom.right)))


def _sizes_in(graph: Graph) -> Iterator[Size]:
    """Those that decide how much memory its tensors need."""
    for value in (value for each in graph.family() for value in each.order()):
        yield value.type.elements
        for type in value.op.types if isinstance(value.op, Branch | Loop) else ():
            yield type.elements
    for output in graph.outputs.values():
        yield from output.shape


def _without_factor(size: Size) -> tuple[int, Size]:
    """Tensors whose sizes differ by a constant factor share a capacity."""
    factor = math.gcd(*terms_of(size).values())
    return factor, size // factor
