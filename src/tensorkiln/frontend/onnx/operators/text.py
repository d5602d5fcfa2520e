"""Features of tokenised text."""

from functools import reduce
from itertools import pairwise
from typing import Literal

import numpy as np

from tensorkiln.core.dtypes import F32, I64
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.registry import Floats, Ints, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.composites.indexing import take
from tensorkiln.ops.composites.ngrams import count_ngrams
from tensorkiln.ops.primitives.elementwise import add, cast, minimum, multiply
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reindex import reshape, with_rank


@translates("TfIdfVectorizer", 9, "Integer tokens only. Each position is compared with the whole pool.")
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
    columns = []
    for size, (start, end) in enumerate(pairwise((*ngram_counts, len(pool_int64s))), 1):
        ngrams = np.array(pool_int64s[start:end], np.int64).reshape(-1, size)
        steps = range(1, 2 if size == 1 else max_skip_count + 2) if min_gram_length <= size <= max_gram_length else ()
        nothing = full(zero, (rows.shape[0], len(ngrams)))
        columns.append(reduce(add, (count_ngrams(rows, ngrams, step) for step in steps), nothing))
    counts = concat([*columns, full(zero, (rows.shape[0], 1))], 1)
    if counts.shape[1] != len(ngram_indexes) + 1 or min(ngram_indexes) < 0:
        raise ModelError("ngram_indexes must have a position for each n-gram in the pool")
    # A position that no n-gram goes to takes the last column, of zeros.
    sources = np.full(max(ngram_indexes) + 1, len(ngram_indexes))
    sources[list(ngram_indexes)] = np.arange(len(ngram_indexes))
    y = take(minimum(counts, 1) if mode == "IDF" else counts, graph.constant(sources), 1)
    y = multiply(y, graph.constant(weights, F32)) if weights and mode != "TF" else y
    return reshape(y, (*tokens.shape[:-1], len(sources)))
