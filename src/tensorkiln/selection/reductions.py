"""Reductions, and products so thin that they are better computed as one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Shape, Size, Substitution, Symbol, highest, product, typical
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Reducer, Stage, Tensor, alias, axes_of, define, extent_of
from tensorkiln.kernel.expr import Expr, substitute, transform
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.reduce import Reduce
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.cpu.streaming import Total
from tensorkiln.schedules.family import Epilogue

_THIN = 3
"""The large operand is read once for each row or column of the small one."""
_LONG = 32
"""Terms for each of those, to pay for folding a vector of sums; or else results side by side, to fill a vector."""


def reduction(target: Target, epilogue: Epilogue, op: Reduce, x: Tensor) -> Total:
    terms = alias("terms", x)
    position = [0 if place in op.axes else axis for place, axis in enumerate(terms.axes)]
    return _total(target, _at(epilogue, position, op.algorithm(x)), op, terms)


def thin_product(target: Target, epilogue: Epilogue, a: Tensor, b: Tensor) -> Total | None:
    """If a microkernel would leave most of its lanes empty, or copy `b` into panels that it then hardly uses.

    Open rows count as their typical number. `is_always_thin` says whether there can be more.
    """
    sums = MatMul().algorithm(a, b)
    (*others, column), (depth,), shared = sums.axes, sums.reduced, len(b.shape) - 2
    batch, rows, result = others[:shared], others[shared:], _at(epilogue, sums.axes, sums)
    if _count(rows) <= _THIN and not b.is_constant:
        few, many, is_along_depth = rows, [column], _contiguous_axis(b) == shared
    elif highest(extent_of(column)) <= _THIN:
        few, many, is_along_depth = [column], rows, _contiguous_axis(a) == len(a.shape) - 1
    else:
        return None
    if is_along_depth:
        order, fits = (*batch, *many, *few, depth), typical(extent_of(depth)) >= _LONG * _count(few)
    else:
        order = (*batch, *few, depth, *many)
        fits = typical(product(map(extent_of, many))) >= _LONG and stride_along(result.offset, many[-1]) == 1
    op = Reduce(Reducer.SUM, (order.index(depth),))
    return _total(target, result, op, define("terms", order, sums.body)) if fits else None


def is_always_thin(a: Tensor, b: Tensor) -> bool:
    return min(highest(product(a.shape[len(b.shape) - 2 : -1])), highest(b.shape[-1])) <= _THIN


def _count(axes: Sequence[Symbol]) -> int:
    return typical(product(map(extent_of, axes)))


def _contiguous_axis(x: Tensor) -> int:
    return Access(alias("operand", x)).contiguous_axis()


class _Result(NamedTuple):
    """An epilogue's formulas, in the axes of the terms."""

    total: Expr
    """Stands for what the epilogue is applied to."""
    stored: Access
    offset: Size


def _at(epilogue: Epilogue, position: Sequence[Size], totals: Tensor) -> _Result:
    total = Tensor("total", totals.dtype, ())[()]
    value, offset = epilogue.apply(tuple(position), total)
    return _Result(total, Access(define("out", [at for at in position if isinstance(at, Symbol)], value)), offset)


def _total(target: Target, result: _Result, op: Reduce, terms: Stage) -> Total:
    """Neighbouring axes that are one run in memory become one axis, so that a narrow image still fills its vectors."""
    read, reduced = Access(terms), [terms.axes[place] for place in op.axes]
    runs: list[list[Symbol]] = []
    for axis in (axis for axis in terms.axes if axis.high != 0 or axis in reduced):
        is_alike = runs and (runs[-1][-1] in reduced) == (axis in reduced)
        if is_alike and all(each.is_one_run(runs[-1][-1], axis, result.offset) for each in (read, result.stored)):
            runs[-1].append(axis)
        else:
            runs.append([axis])

    def places(position: Sequence[Size]) -> dict[Symbol, Size]:
        """Every address and guard moves along a run as along its last axis, so that axis can stand for the run."""
        return dict.fromkeys(terms.axes, 0) | {run[-1]: at for run, at in zip(runs, position, strict=True)}

    def finish(position: Shape, total: Expr) -> tuple[Expr, Size]:
        at = places(position)
        value = transform(substitute(result.stored.body, at), lambda x: total if x is result.total else x)
        return value, Substitution(at)(result.offset)

    axes = axes_of([product(map(extent_of, run)) for run in runs])
    op = replace(op, axes=tuple(place for place, run in enumerate(runs) if run[0] in reduced))
    core = op.algorithm(define("terms", axes, substitute(read.body, places(axes))))
    return Total(target, Epilogue(finish, len(result.stored.nodes)), core, along_rows=runs[-1][0] in reduced)
