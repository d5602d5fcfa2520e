"""The integer algebra against Python's integers, on random expressions at every value of their symbols."""

import operator
import random

import numpy as np
import pytest

from core.expressions import SymbolDomain
from property_tests import seeds
from tensorkiln.core.indexing import flatten, stride_along, unflatten
from tensorkiln.core.symbolic import (
    Substitution,
    at_most,
    ceil_div,
    highest,
    index,
    linear_in,
    lowest,
    maximum,
    minimum,
    product,
    recombine,
    round_up,
    symbol,
    typical,
)

N, M = symbol("n", 0, 1000, typical=50), symbol("m", 1, 1000)


@pytest.mark.parametrize("seed", seeds(10))
def test_simplification_keeps_values_and_bounds_hold(seed):
    for domain in SymbolDomain.several(seed, 20):
        for _ in range(10):
            size, values = domain.expression(4)
            assert (domain.evaluate(size) == values).all(), size
            assert (domain.evaluate(recombine(size)) == values).all(), size
            assert lowest(size) <= values.min() and values.max() <= highest(size), size


@pytest.mark.parametrize("seed", seeds(10))
def test_nothing_false_is_proved(seed):
    for domain in SymbolDomain.several(seed, 20):
        for _ in range(10):
            (a, a_values), (b, b_values) = domain.expression(3), domain.expression(2)
            gaps = b_values - a_values  # The nearest false claims are the likeliest to slip through.
            assert not at_most(a + int(gaps.min()) + 1, b), (a, b)
            assert not at_most(b, a + int(gaps.max()) - 1), (a, b)


@pytest.mark.parametrize("seed", seeds(5))
def test_substituting_numbers_evaluates(seed):
    for domain in SymbolDomain.several(seed, 20):
        size, values = domain.expression(4)
        for point in domain.random.choices(range(len(values)), k=5):
            numbers = [(name, int(column[point])) for name, column in domain.columns.items()]
            domain.random.shuffle(numbers)
            assert Substitution(dict(numbers))(size) == values[point], size
            assert Substitution(dict(numbers[:2]))(Substitution(dict(numbers[2:]))(size)) == values[point], size


@pytest.mark.parametrize("seed", seeds(5))
def test_substituting_expressions_composes(seed):
    for domain in SymbolDomain.several(seed, 20):
        inner, values = domain.expression(2)
        hole = domain.define("hole", values)
        outer, expected = domain.expression(3)
        assert (domain.evaluate(Substitution({hole: inner})(outer)) == expected).all(), (outer, inner)


@pytest.mark.parametrize("seed", seeds(5))
def test_flatten_and_unflatten_are_row_major_inverses(seed):
    for domain in SymbolDomain.several(seed, 10):
        shape, extents = zip(*(domain.divisor(0) for _ in range(domain.random.randint(1, 4))), strict=True)
        size, values = domain.expression(2)
        position, expected = size % product(shape), values % np.prod(extents, axis=0)
        indices = unflatten(position, shape)
        assert (domain.evaluate(flatten(indices, shape)) == expected).all()
        for at, extent in zip(indices[::-1], extents[::-1], strict=True):
            assert (domain.evaluate(at) == expected % extent).all()
            expected = expected // extent


@pytest.mark.parametrize("shape", [(2, 3, 4), (M, 3, 4), (3, M, 4), (5, 2, M), (M, M + 1), (M, 1, 2 * M)], ids=str)
def test_reshaping_there_and_back_leaves_no_division(shape):
    indices = tuple(index(f"i{n}", extent) if extent != 1 else 0 for n, extent in enumerate(shape))
    assert unflatten(flatten(indices, shape), shape) == indices
    position = index("position", product(shape))
    assert flatten(unflatten(position, shape), shape) is position


def test_equal_polynomials_are_one_object():
    assert (N + M) * (N - M) is N * N - M * M
    assert N + 1 - N == 1
    terms = [N, 2 * M, N // 3, minimum(N, M), N * M, 7]
    assert sum(terms) is sum(random.Random(0).sample(terms, len(terms)))
    assert maximum(N, M) is maximum(M, N)


def test_a_split_index_divides_back_into_its_parts():
    outer, inner = index("outer", N), index("inner", 8)
    assert divmod_of(8 * outer + inner, 8) == (outer, inner)
    assert divmod_of(8 * outer + inner, 16) == (outer // 2, outer % 2 * 8 + inner)
    column = index("column", M)
    assert divmod_of(outer * M + column, M) == (outer, column)


def divmod_of(size, divisor):
    return operator.floordiv(size, divisor), operator.mod(size, divisor)


def test_nested_divisions_merge():
    assert N // 4 // 2 is N // 8
    assert N % 8 % 4 is N % 4
    assert ceil_div(ceil_div(N, 2), 2) is ceil_div(N, 4)
    assert round_up(N, 8) % 4 == 0
    assert recombine(3 * (N // 3) + N % 3) is N


def test_proofs_use_bounds_that_are_symbolic():
    block = index("block", ceil_div(N, 8))
    lane = index("lane", minimum(8, N - 8 * block))
    assert at_most(8 * block + lane, N - 1)
    assert at_most(lane, 7)
    assert at_most(N, round_up(N, 8))
    assert not at_most(8 * block + 8, N)
    assert minimum(8, N - 8 * index("full", N // 8)) == 8


def test_strides():
    i = index("i", N)
    assert linear_in(i * M + 3, i) == (M, 3)
    assert stride_along(i * M + 3, i) is M
    assert stride_along(M, i) == 0
    assert stride_along(i + i // 2, i) is None
    assert stride_along(i * i, i) is None


def test_a_typical_size_steers_estimates_but_not_proofs():
    assert typical(2 * N + M) == 1100
    assert typical(index("i", N)) == 49
    assert not at_most(N, 50)


def test_printing():
    assert str(3 - 2 * N) == "-2*n + 3"
    assert str((N + 1) // 2) == "((n + 1) // 2)"
