"""Features of tokenised text."""

from itertools import pairwise
from typing import Literal

import numpy as np

from tensorkiln.core.dtypes import F32, I64
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.registry import Floats, Ints, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.composites.ngrams import find_ngrams
from tensorkiln.ops.primitives.elementwise import cast, minimum, multiply
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reindex import reshape, slice_axis, with_rank
from tensorkiln.ops.primitives.scatter import put


@translates("TfIdfVectorizer", 9, "Integer tokens only.")
def tf_idf(
    tokens: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: Floats = (),
) -> Value:
    graph, rows, zero = tokens.graph, with_rank(cast(tokens, I64), 2), tokens.graph.constant(0, F32)
    if len(set(ngram_indexes)) < len(ngram_indexes):
        raise UnsupportedError("n-grams that share an index are not implemented")
    if weights and ngram_indexes != tuple(range(len(weights))):
        raise UnsupportedError("the standard and ONNX Runtime disagree on the order of weights for reordered n-grams")
    spans = enumerate(pairwise((*ngram_counts, len(pool_int64s))), 1)
    pools = [np.array(pool_int64s[start:end], np.int64).reshape(-1, size) for size, (start, end) in spans]
    if sum(map(len, pools)) != len(ngram_indexes) or min(ngram_indexes) < 0:
        raise ModelError("ngram_indexes must have a position for each n-gram in the pool")
    # Runs that are not in the pool are counted in a spare column.
    width, found = max(ngram_indexes) + 1, [slice_axis(rows, 1, 0, 0)]
    for ngrams, columns in zip(pools, np.split(ngram_indexes, np.cumsum([*map(len, pools)])[:-1]), strict=True):
        if len(ngrams) and min_gram_length <= (size := ngrams.shape[1]) <= max_gram_length:
            steps = range(1, 2 if size == 1 else max_skip_count + 2)
            found += [find_ngrams(rows, ngrams, step, columns, width) for step in steps]
    places = concat(found, 1)
    counts = put(full(zero, (rows.shape[0], width + 1)), places, full(graph.constant(1, F32), places.shape), 1, "add")
    y = slice_axis(minimum(counts, 1) if mode == "IDF" else counts, 1, 0, width)
    y = multiply(y, graph.constant(weights, F32)) if weights and mode != "TF" else y
    return reshape(y, (*tokens.shape[:-1], width))
