"""A reduction to one number has no axis for the cores to share. It gets one, as with `Schedule.rfactor`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tensorkiln.core.symbolic import Size, at_most, index, product
from tensorkiln.kernel.algorithm import extent_of
from tensorkiln.kernel.expr import Expr, Load, apply, substitute, transform
from tensorkiln.schedules.ascend.moves import moved
from tensorkiln.schedules.ascend.nests import COMBINE, Fold, Form, Total, VectorNest

PARTS = 48
"""The most vector cores that a chip has."""
_FEW_TERMS = 1 << 15
"""A handful of tiles, for which the cores need not meet."""


def with_partial_totals(nest: VectorNest, new_place: Callable[[Size], Load]) -> list[VectorNest]:
    """For a nest with no kept axes, whose folds use no totals. `new_place` gives an element of a new array of parts.

    Each fold's first axis is cut into equal parts, each with a total. The last nest folds those, and what is left over.
    """
    part, over_parts = index("i0", PARTS), index("j0", PARTS)
    nests, folds, totals = [], list[Fold](), dict[Expr, Expr]()
    for number, fold in enumerate(nest.folds):
        if at_most(product(map(extent_of, fold.axes)), _FEW_TERMS):
            totals[Total(number)] = Total(len(folds))
            folds.append(fold)
            continue
        length, place = extent_of(fold.axes[0]) // PARTS, new_place(part)
        own = _stretch(fold, part * length, length)
        cuts = moved(nest.cuts, zip(fold.axes, own.axes, strict=True))
        nests.append(VectorNest(f"{nest.name}.parts", Form.ROWS, (part,), (own,), (), Total(0), place, cuts))
        totals[Total(number)] = apply(COMBINE[fold.reducer], Total(len(folds)), Total(len(folds) + 1))
        folds.append(Fold(fold.reducer, (over_parts,), substitute(place, {part: over_parts})))
        folds.append(_stretch(fold, PARTS * length, extent_of(fold.axes[0]) % PARTS))
    formula = transform(nest.formula, lambda node: totals.get(node, node))
    return [*nests, replace(nest, folds=tuple(folds), formula=formula, cuts={} if nests else nest.cuts)]


def _stretch(fold: Fold, start: Size, length: Size) -> Fold:
    first, *others = fold.axes
    axis = index(first.name, length)
    return Fold(fold.reducer, (axis, *others), substitute(fold.term, {first: start + axis}))
