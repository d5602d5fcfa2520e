"""Support vector classifiers, which decide between each pair of classes. Pairs are in the order 01, 02, ... 12, ..."""

from collections.abc import Sequence

import numpy as np

from tensorkiln.core.dtypes import F64, I32, Array
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.grids import diagonals, full, positions
from tensorkiln.ops.composites.indexing import take
from tensorkiln.ops.composites.shaping import unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.control import Pass, loop
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import move_axis, reshape, transpose

_MOST_SWEEPS, _TOLERANCE = 100, 0.005
"""Those of LIBSVM. It stops well short of the exact solution, so the same probabilities need the same steps."""


def pairwise_scores(kernels: Value, coefficients: Array, counts: Sequence[int]) -> Value:
    """`[rows, pairs]`, from the kernel of each row with each support vector, `[rows, vectors]`.

    The vectors are sorted by class, with these counts. Each has a column of coefficients, one for each other class.
    """
    graph, classes, sizes = kernels.graph, len(counts), np.array(counts)[:, None]
    within = np.arange(max(counts))
    vectors = np.where(within < sizes, np.cumsum(sizes, 0) - sizes + within, 0)
    weights = np.where((within < sizes)[..., None], coefficients.T[vectors], 0)
    # A class's terms have one sign, and its sum nearly cancels the other's. In float32, a score would keep few digits.
    terms = ew.cast(move_axis(take(kernels, graph.constant(vectors), 1), 1, 0), F64)
    by_class = matmul(terms, graph.constant(weights, F64))
    shares = reshape(move_axis(by_class, 0, 1), (kernels.shape[0], classes * (classes - 1)))
    first, second = np.triu_indices(classes, 1)
    places = first * (classes - 1) + second - 1, second * (classes - 1) + first
    return ew.cast(ew.add(*(take(shares, graph.constant(place), 1) for place in places)), kernels.dtype)


def _tournament(shares: Value, classes: int) -> Value:
    """`[rows, class, opponent]`, from the share of each pair that goes to its first class. The diagonal is 0."""
    pairs = np.zeros((classes, classes), np.int64)
    pairs[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    own, side = take(shares, shares.graph.constant(pairs + pairs.T), 1), diagonals(shares.graph, classes, classes)
    return ew.where(ew.equal(side, 0), 0, ew.where(ew.less(0, side), own, ew.subtract(1, own)))


def wins(scores: Value, classes: int) -> Value:
    """`[rows, classes]`. A positive score is a win for the first class of its pair."""
    won = reduce(Reducer.SUM, _tournament(ew.cast(ew.less(0, scores), I32), classes), [2])
    return reshape(won, won.shape[:2])


def coupled_probabilities(pairwise: Value, classes: int) -> Value:
    """`[rows, classes]`, from the probability of the first class in each pair.

    This is the second method of Wu, Lin and Weng (2004): coordinate descent on `p Q p`, where `p` adds up to 1.
    """
    graph, chances = pairwise.graph, _tournament(pairwise, classes)
    against = transpose(chances, (0, 2, 1))
    diagonal = reduce(Reducer.SUM, ew.multiply(against, against), [2])
    is_diagonal = ew.equal(diagonals(graph, classes, classes), 0)
    q = ew.where(is_diagonal, diagonal, ew.negate(ew.multiply(chances, against)))

    def sweep(number: Value, state: Sequence[Value]) -> Pass:
        body, (p,) = number.graph, state
        own_q = body.adopt(q)
        gradient = reshape(reduce(Reducer.SUM, ew.multiply(own_q, unsqueeze(p, [1])), [2]), p.shape)
        error = reduce(Reducer.MAX, ew.absolute(ew.subtract(gradient, _dot(p, gradient))), [1])
        is_open = ew.less_equal(_TOLERANCE / classes, error)
        improved, _ = loop(body, (p, gradient), lambda at, now: _improve(own_q, at, *now), body.sizes(classes))
        return Pass([ew.where(is_open, improved, p)], goes_on=reduce(Reducer.MAX, is_open, [0]))

    even = full(graph.constant(1 / classes, pairwise.dtype), (pairwise.shape[0], classes))
    return loop(graph, [even], sweep, graph.sizes(_MOST_SWEEPS))[0]


def _improve(q: Value, chosen: Value, p: Value, gradient: Value) -> Pass:
    """Move the probability of one class to where its gradient is the mean one, and make all add up to 1 again."""
    graph, column = chosen.graph, unsqueeze(chosen, [0])
    row_of_q = graph.add(Gather(1), graph.adopt(q), chosen)
    shortfall = ew.subtract(_dot(p, gradient), graph.add(Gather(1), gradient, column))
    step = ew.divide(shortfall, graph.add(Gather(1), row_of_q, column))
    moved = ew.where(ew.equal(positions(graph, p.shape[1]), chosen), ew.add(p, step), p)
    return Pass([ew.divide(x, ew.add(step, 1)) for x in (moved, ew.add(gradient, ew.multiply(step, row_of_q)))])


def _dot(a: Value, b: Value) -> Value:
    return reduce(Reducer.SUM, ew.multiply(a, b), [1])
