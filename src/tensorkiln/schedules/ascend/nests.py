"""Nests: a stored stage, with all that is computed inside it, as formulas of loads from global memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from tensorkiln.core.dtypes import F32
from tensorkiln.core.symbolic import Size, Symbol, minimum, product
from tensorkiln.kernel.algorithm import Reducer, extent_of
from tensorkiln.kernel.expr import Expr, Load, Opcode, walk
from tensorkiln.schedules.ascend.moves import Cuts

Axes: TypeAlias = tuple[Symbol, ...]
COMBINE = {Reducer.SUM: Opcode.ADD, Reducer.MAX: Opcode.MAX, Reducer.MIN: Opcode.MIN}
"""The reducers that the vector unit has."""


class Form(Enum):
    """Which axes a tile spans. Its columns are consecutive in memory, so that they can be copied as they lie."""

    MAP = "map"
    """Its rows and its columns are the last two kept axes."""
    ROWS = "rows"
    """Its rows are the last kept axis, and it sweeps along them."""
    COLUMNS = "columns"
    """Its columns are the last kept axis, and it sweeps down them."""


@dataclass(frozen=True, eq=False)
class Total(Expr):
    """The result of the nest's fold with this number."""

    number: int
    dtype = F32


@dataclass(frozen=True)
class Fold:
    """A reduction that has one result for each position of the nest's kept axes."""

    reducer: Reducer
    axes: Axes
    term: Expr


@dataclass(frozen=True)
class VectorNest:
    """The cores share out the `kept` axes. A task sweeps each fold's axes, and then `swept` to store the formula."""

    name: str
    form: Form
    kept: Axes
    folds: tuple[Fold, ...]
    """Each uses only the totals before it."""
    swept: Axes
    formula: Expr
    target: Load
    cuts: Cuts = field(default_factory=dict)

    @property
    def formulas(self) -> list[Expr]:
        return [*(fold.term for fold in self.folds), self.formula]

    @property
    def sweeps(self) -> list[Axes]:
        """The distinct ones. A tile spans the last axis of each."""
        return list(dict.fromkeys(filter(None, [*(fold.axes for fold in self.folds), self.swept])))

    @property
    def row_axes(self) -> Axes:
        """Those that a tile's rows run along, in one sweep or another."""
        if self.form == Form.COLUMNS:
            return tuple(sweep[-1] for sweep in self.sweeps)
        return self.kept[-1:] if self.form == Form.ROWS else self.kept[-2:-1]

    @property
    def column_axes(self) -> Axes:
        return tuple(sweep[-1] for sweep in self.sweeps) if self.form == Form.ROWS else self.kept[-1:]

    def cut_along(self, axes: Axes) -> int | None:
        return next((self.cuts[axis].length for axis in axes if axis in self.cuts), None)


@dataclass(frozen=True)
class ProductNest:
    """`left` does not depend on the column, nor `right` on the row. A tile spans the last axis of the depth."""

    name: str
    batch: Axes
    row: Symbol
    column: Symbol
    depth: Axes
    left: Load
    right: Load
    target: Load
    cuts: Cuts

    @property
    def has_terms(self) -> Size:
        """1 or 0."""
        return minimum(product(map(extent_of, self.depth)), 1)


def loads_in(*formulas: Expr) -> list[Load]:
    return [node for node in walk(*formulas) if isinstance(node, Load)]
