"""Nests: a stored stage, with all that is computed inside it, as formulas of loads from global memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from tensorkiln.core.dtypes import F32
from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Size, Symbol, index, minimum, product
from tensorkiln.kernel.algorithm import Reducer, extent_of
from tensorkiln.kernel.expr import Expr, Load, Opcode, walk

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

    @property
    def formulas(self) -> list[Expr]:
        return [*(fold.term for fold in self.folds), self.formula]

    @property
    def sweeps(self) -> list[Axes]:
        """The distinct ones. A tile spans the last axis of each."""
        return list(dict.fromkeys(filter(None, [*(fold.axes for fold in self.folds), self.swept])))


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

    @property
    def has_terms(self) -> Size:
        """1 or 0."""
        return minimum(product(map(extent_of, self.depth)), 1)


def fused(axes: Sequence[Symbol], formulas: Sequence[Expr], prefix: str) -> tuple[Axes, dict[Symbol, Size]]:
    """One axis for each run of neighbours that all the formulas step through as one, and what the old ones become."""
    sizes = {size for node in walk(*formulas) for size in node.sizes}

    def continues(outer: Symbol, inner: Symbol, size: Size) -> bool:
        stride = stride_along(size, inner)
        return stride is not None and stride_along(size, outer) == stride * extent_of(inner)

    runs: list[list[Symbol]] = []
    for axis in axes:
        if runs and all(continues(runs[-1][-1], axis, size) for size in sizes):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    merged = tuple(index(f"{prefix}{number}", product(map(extent_of, run))) for number, run in enumerate(runs))
    values: dict[Symbol, Size] = dict.fromkeys(axes, 0)
    return merged, values | {run[-1]: axis for run, axis in zip(runs, merged, strict=True)}


def loads_in(*formulas: Expr) -> list[Load]:
    return [node for node in walk(*formulas) if isinstance(node, Load)]
