"""Other forms of a reduction, which do less work for the same result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorkiln.core.dtypes import I64, DType
from tensorkiln.core.symbolic import Size, Symbol
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, TupleReducer, Values, define, extent_of
from tensorkiln.kernel.expr import Constant, Expr, Index, Opcode, Operation, constant, select, substitute, transform
from tensorkiln.kernel.tuples import tuple_of
from tensorkiln.kernel.updates import add_update


@dataclass(frozen=True)
class _SideBySide(TupleReducer):
    reducers: tuple[Reducer, ...]
    dtype: DType

    @property
    def identities(self) -> Values:
        return tuple(reducer.identity(self.dtype) for reducer in self.reducers)

    def combine_values(self, totals: Values, terms: Values) -> Values:
        return tuple(reducer.combine(*pair) for reducer, *pair in zip(self.reducers, totals, terms, strict=True))


def terms_at(total: Stage, like: Stage) -> Expr:
    """A reduction's term, in the axes of another with the same extents, which may have more at the end."""
    axes = like.axes[: len(total.axes)] + like.reduced
    return substitute(total.body, dict(zip(total.axes + total.reduced, axes, strict=True)))


def in_one_pass(reader: Stage, totals: Sequence[Stage]) -> Stage:
    """A stage that reads reductions of one type element for element, with those as one of tuples."""
    first = totals[0]
    reducer = _SideBySide(tuple(Reducer(total.reducer) for total in totals), first.dtype)
    terms = tuple_of(*(terms_at(total, first) for total in totals))
    joint = define(first.name, first.axes, Reduction(reducer, first.reduced, terms))
    elements = [total[reader.axes[: len(total.axes)]] for total in (joint, *totals)]
    values: dict[Expr, Expr] = dict(zip(elements[1:], reducer.values(elements[0]), strict=True))
    return replace(reader, body=transform(reader.body, lambda node: values.get(node, node)))


def as_scatter(total: Stage) -> Stage | None:
    """A sum of the integers whose key equals the index, as an update: one pass in place of one for each index."""
    if total.reducer != Reducer.SUM or not total.dtype.is_integer or not (found := _keyed(total.body)):
        return None
    test, amount = found
    for position, key in (test.operands, test.operands[::-1]):
        axis = position.size if isinstance(position, Index) else None
        if isinstance(axis, Symbol) and axis in total.axes and axis not in key.symbols | amount.symbols:
            break
    else:
        return None
    bins, key = define(total.name, total.axes, constant(total.dtype, 0)), key.cast(I64)
    counted = select((key >= 0) & (key < Index(extent_of(axis))), amount, 0)
    others = [each for each in total.axes if each is not axis]
    target: list[Size | Expr] = [key if each is axis else each for each in total.axes]
    add_update(bins, (*others, *total.reduced), target, lambda present: present + counted, others)
    return bins


def _keyed(term: Expr) -> tuple[Operation, Expr] | None:
    """If a term is zero unless two values are equal: that comparison, and what the term is then."""
    match term:
        case Operation(Opcode.CAST, _, (Operation(Opcode.EQ) as test,)):
            return test, constant(term.dtype, 1)
        case Operation(Opcode.SELECT, _, (Operation(Opcode.EQ) as test, amount, Constant(value=0))):
            return test, amount
    return None
