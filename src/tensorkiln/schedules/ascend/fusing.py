"""Neighbouring axes of a nest become one where every access allows it, so that a tile can be longer than a row."""

from __future__ import annotations

from collections.abc import Container, Sequence

from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Size, Symbol, index, product
from tensorkiln.kernel.algorithm import extent_of
from tensorkiln.kernel.expr import Expr, substitute, walk
from tensorkiln.schedules.ascend.moves import moved
from tensorkiln.schedules.ascend.nests import Axes, Fold, ProductNest, VectorNest, loads_in


def fused_vector(nest: VectorNest) -> VectorNest:
    """Sweeps of equal extents get the same axes, so that they can share their loops and their values."""
    kept, values = _fused(nest.kept, [*nest.formulas, nest.target], "i", nest.cuts)
    folds, terms = [], dict[Symbol, Size]()
    for fold in nest.folds:
        offsets = [node.offset for node in loads_in(fold.term)]
        consecutive = {axis: sum(stride_along(offset, axis) == 1 for offset in offsets) for axis in fold.axes}
        axes, terms = _fused(sorted(fold.axes, key=consecutive.__getitem__), [fold.term], "j", nest.cuts)
        folds.append(Fold(fold.reducer, axes, substitute(fold.term, values | terms)))
    swept, own = _fused(nest.swept, [nest.formula, nest.target], "j", nest.cuts)
    formula, target = substitute(nest.formula, values | own), nest.target.at(values | own)
    cuts = moved(nest.cuts, (values | own | terms).items())  # If the stage is a reduction, it is the last fold.
    return VectorNest(nest.name, nest.form, kept, (*folds,), swept, formula, target, cuts)


def fused_product(nest: ProductNest) -> ProductNest:
    loads = [nest.left, nest.right, nest.target]
    (*batch, row), along_rows = _fused([*nest.batch, nest.row], loads, "i", nest.cuts)
    depth, along_depth = _fused(nest.depth, loads, "k", nest.cuts)
    (column,), along_columns = _fused([nest.column], loads, "j", nest.cuts)
    values = along_rows | along_depth | along_columns
    left, right, target = (load.at(values) for load in loads)
    return ProductNest(nest.name, (*batch,), row, column, depth, left, right, target, moved(nest.cuts, values.items()))


def _fused(
    axes: Sequence[Symbol], formulas: Sequence[Expr], prefix: str, apart: Container[Symbol]
) -> tuple[Axes, dict[Symbol, Size]]:
    """One axis for each run of neighbours that all the formulas step through as one, and what the old ones become.

    An axis in `apart` is a run of its own.
    """
    sizes = {size for node in walk(*formulas) for size in node.sizes}

    def continues(outer: Symbol, inner: Symbol, size: Size) -> bool:
        stride = stride_along(size, inner)
        return stride is not None and stride_along(size, outer) == stride * extent_of(inner)

    runs: list[list[Symbol]] = []
    for axis in axes:
        is_free = runs and runs[-1][-1] not in apart and axis not in apart
        if is_free and all(continues(runs[-1][-1], axis, size) for size in sizes):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    merged = tuple(index(f"{prefix}{number}", product(map(extent_of, run))) for number, run in enumerate(runs))
    values: dict[Symbol, Size] = dict.fromkeys(axes, 0)
    return merged, values | {run[-1]: axis for run, axis in zip(runs, merged, strict=True)}
