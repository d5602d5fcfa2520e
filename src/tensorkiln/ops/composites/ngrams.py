"""Counting runs of tokens."""

from tensorkiln.core.dtypes import F32, Array
from tensorkiln.core.symbolic import maximum
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.primitives.elementwise import cast, equal
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import reindex, reshape


def count_ngrams(tokens: Value, ngrams: Array, step: int) -> Value:
    """For each row of tokens, how often each row of `ngrams` occurs with its tokens `step` apart."""
    (rows, length), (count, size) = tokens.shape, ngrams.shape
    starts = maximum(length - (size - 1) * step, 0)
    runs = reindex(tokens, (rows, 1, starts, size), lambda row, _, start, at: (row, start + at * step))
    matches = reduce(Reducer.MIN, equal(runs, tokens.graph.constant(ngrams[:, None])), [3])
    return reshape(reduce(Reducer.SUM, cast(matches, F32), [2]), (rows, count))
