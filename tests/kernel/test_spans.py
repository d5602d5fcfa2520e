"""Bounds inference: a span covers every position that its index takes."""

import numpy as np
import pytest

from core.expressions import SymbolDomain
from property_tests import seeds
from tensorkiln.core.symbolic import index, minimum, symbol, symbols_of
from tensorkiln.kernel.spans import Span, SpanFinder


@pytest.mark.parametrize("seed", seeds(10))
def test_spans_cover_their_indices(seed):
    found = 0
    for domain in SymbolDomain.several(seed, 20):
        *outer, last = domain.columns
        loops = {s for s in outer[1:] if domain.random.random() < 0.7}
        extent = last.high - last.low + 1
        most = int(domain.evaluate(extent).max())
        find = SpanFinder({last: Span(last.low, extent, most)}, loops)
        _, iteration = np.unique(np.stack([domain.columns[s] for s in outer]), axis=1, return_inverse=True)
        for _ in range(20):
            position, values = domain.expression(3)
            if (span := find(position)) is None:
                continue
            found += 1
            start, stop = domain.evaluate(span.start), domain.evaluate(span.stop)
            assert last not in symbols_of(span.start) | symbols_of(span.extent)
            assert loops.isdisjoint(symbols_of(span.most))
            assert ((start <= values) & (values < stop)).all(), (position, span)
            assert (stop - start <= domain.evaluate(span.most)).all(), (position, span)
            if find.is_tight(position):
                for end in start, stop - 1:
                    assert np.bincount(iteration, values == end).all(), (position, span)
    assert found > 200


def test_the_span_of_a_strided_window():
    size = symbol("size", 1, 100)
    block, row, tap = index("block", size // 4 + 1), index("row", size), index("tap", 3)
    rows = minimum(4, size - 4 * block)
    find = SpanFinder({row: Span(4 * block, rows, 4), tap: Span.whole(3)}, {block})
    assert find(2 * row + tap - 1) == Span(8 * block - 1, 2 * rows + 1, 9)
    assert find(row // 2) == Span(2 * block, (rows + 1) // 2, 2)
    assert find(row * tap) is None


def test_spans_join_only_at_a_fixed_distance():
    i = index("i", 10)
    assert Span(i + 2, 3, 3).joined(Span.point(i)) == Span(i, 5, 5)
    assert Span.point(i).joined(Span.point(2 * i)) is None
