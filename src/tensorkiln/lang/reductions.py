"""Reductions, of one value or of several at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.core.dtypes import I32, I64
from tensorkiln.core.errors import ModelError
from tensorkiln.core.indexing import flatten
from tensorkiln.core.symbolic import Size, Symbol, highest, product
from tensorkiln.kernel import expr as ir
from tensorkiln.kernel.algorithm import Monoid, Reducer, Tensor, TupleReducer, Values, define, reads
from tensorkiln.kernel.copying import digest
from tensorkiln.kernel.tuples import parts_of, tuple_of
from tensorkiln.lang.calls import spelled_out
from tensorkiln.lang.expr import Expr, Operand, numbers, same_type, values
from tensorkiln.lang.extents import infer_extents
from tensorkiln.lang.sources import Formula, mark_as_read
from tensorkiln.lang.stages import Element, Sizes, checked_shape, sizes_of, variables_of
from tensorkiln.lang.tracing import Trace
from tensorkiln.ops.primitives.reduce import Peak


def sum(term: Element, shape: Sizes | None = None) -> Expr:
    """The sum of `term(*index)` over all indices, in the term's type. Booleans are counted."""
    return _simple(Reducer.SUM, term, shape)


def max(term: Element, shape: Sizes | None = None) -> Expr:
    """The largest `term(*index)`, which is NaN if any is."""
    return _simple(Reducer.MAX, term, shape)


def min(term: Element, shape: Sizes | None = None) -> Expr:
    """The smallest `term(*index)`, which is NaN if any is."""
    return _simple(Reducer.MIN, term, shape)


def argmax(term: Element, shape: Sizes | None = None) -> Any:
    """The first index at which `term(*index)` is largest, or a tuple if it has several. NaNs are skipped."""
    return _position("argmax", term, shape, lambda value: value)


def argmin(term: Element, shape: Sizes | None = None) -> Any:
    """The first index at which `term(*index)` is smallest, or a tuple if it has several. NaNs are skipped."""
    return _position("argmin", term, shape, lambda value: -value if value.dtype.is_float else ~value)


def reduce(
    term: Callable[..., Sequence[Operand]],
    combine: Callable[[tuple[Expr, ...], tuple[Expr, ...]], Sequence[Operand]],
    identity: Sequence[float],
    shape: Sizes | None = None,
) -> tuple[Expr, ...]:
    """The tuples `term(*index)` combined two at a time, in any order, with `identity` for none."""
    terms, sizes = _terms("reduce", lambda *i: _typed(term(*i)), term, shape)
    reducer = _Combiner.traced(combine, identity, parts_of(terms))
    return tuple(map(Expr, reducer.values(_total("reduce", reducer, terms, sizes))))


def _simple(reducer: Reducer, term: Element, shape: Sizes | None) -> Expr:
    typed = numbers if reducer == Reducer.SUM else values
    return Expr(_total(reducer.value, reducer, *_terms(reducer.value, lambda *i: typed(term(*i)), term, shape)))


def _position(name: str, term: Element, shape: Sizes | None, ranked: Callable[[ir.Expr], ir.Expr]) -> Any:
    value, sizes = _terms(name, lambda *i: numbers(term(*i)), term, shape)
    counter = I32 if highest(product(sizes.values())) <= I32.limits[1] else I64
    place = ir.Index(flatten(list(sizes), list(sizes.values()))).cast(counter)
    reducer = Peak(False, value.dtype, counter)
    flat = reducer.values(_total(name, reducer, tuple_of(ranked(value), place), sizes))[1].cast(I64)
    indices = []
    for size in map(ir.Index, list(sizes.values())[:0:-1]):
        indices.append(Expr(flat - flat / size * size))
        flat = flat / size
    return (Expr(flat), *reversed(indices)) if indices else Expr(flat)


def _terms(
    name: str, typed: Callable[..., Sequence[ir.Expr]], term: Callable[..., object], shape: Sizes | None
) -> tuple[ir.Expr, dict[Symbol, Size]]:
    """The term, and the size of each of its indices."""
    given = None if shape is None else checked_shape(shape, f"a {name}")
    inner = variables_of(term, given, f"a {name}")
    body = tuple_of(*typed(*map(Expr, inner)))
    return body, sizes_of(body, inner, given, f"a {name}")


def _total(name: str, reducer: Monoid, body: ir.Expr, sizes: dict[Symbol, Size]) -> ir.Expr:
    """It becomes a formula of its own, whose axes are the outer indices that the term uses."""
    if not sizes:
        return body
    axes = tuple(axis for axis in Trace.current().variables if axis in body.symbols and axis not in sizes)
    outer, reduced = tuple(infer_extents(body, axes, sizes).values()), tuple(sizes.items())
    mark_as_read(body)
    return Formula(name, body.dtype, axes, extents=outer, axes=axes, body=body, reducer=reducer, reduced=reduced)[axes]


def _typed(given: object) -> list[ir.Expr]:
    if not isinstance(given, tuple | list) or not given:
        raise ModelError(f"the term of a reduce must be a tuple of values, not {given!r}")
    return [values(each)[0] for each in given]


@dataclass(frozen=True, repr=False)
class _Combiner(TupleReducer):
    """A user's function of two tuples, traced once on scalars that stand for them."""

    starts: Values
    operands: Values
    results: Values

    @staticmethod
    def traced(combine: Callable[..., Sequence[Operand]], identity: Sequence[float], terms: Values) -> _Combiner:
        def checked(given: object, what: str) -> Values:
            if not isinstance(given, tuple | list) or len(given) != len(terms):
                raise ModelError(f"{what} must be a tuple of {len(terms)} values, as the term is, not {given!r}")
            return tuple(spelled_out(same_type(x, term.dtype, what)) for x, term in zip(given, terms, strict=True))

        operands = tuple(Tensor(f"operand{n}", term.dtype, ())[()] for n, term in enumerate(terms * 2))
        sides = tuple(map(Expr, operands[: len(terms)])), tuple(map(Expr, operands[len(terms) :]))
        starts = checked(identity, "the identity of a reduce")
        results = checked(combine(*sides), "what a reduce's function returns")
        if any(x.symbols for x in (*starts, *results)) or {*reads(*starts)} or {*reads(*results)} - {*operands}:
            raise ModelError("a reduce's identity and function may use only numbers and the two tuples")
        return _Combiner(starts, operands, results)

    @property
    def identities(self) -> Values:
        return self.starts

    def values(self, whole: ir.Expr) -> Values:
        return super().values(whole) if len(self.starts) > 1 else (whole,)

    def combine_values(self, totals: Values, terms: Values) -> Values:
        given = dict(zip(self.operands, (*totals, *terms), strict=True))
        return tuple(ir.transform(result, lambda node: given.get(node, node)) for result in self.results)

    def __repr__(self) -> str:
        return digest(define("combiner", (), tuple_of(*self.starts, *self.operands, *self.results)))
