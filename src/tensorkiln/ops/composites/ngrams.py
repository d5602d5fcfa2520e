"""Finding runs of tokens."""

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.symbolic import maximum
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.indexing import look_up
from tensorkiln.ops.primitives.elementwise import add, multiply
from tensorkiln.ops.primitives.reindex import slice_axis


def find_ngrams(tokens: Value, ngrams: Array, step: int, labels: Array, default: int) -> Value:
    """For each start in each row of tokens: the label of the row of `ngrams` that is there, with tokens `step` apart.

    It goes down a trie, a token at a time. Known tokens and known prefixes are numbered from 1, and all others are 0.
    """
    starts = maximum(tokens.shape[1] - (ngrams.shape[1] - 1) * step, 0)
    known, numbers = np.unique(ngrams, return_inverse=True)
    numbered, numbers = look_up(tokens, known, np.arange(1, len(known) + 1), 0), numbers.reshape(ngrams.shape) + 1
    found, codes = slice_axis(numbered, 1, 0, starts), numbers[:, 0]
    for place in range(1, ngrams.shape[1]):
        if place > 1:
            prefixes, codes = np.unique(codes, return_inverse=True)
            found, codes = look_up(found, prefixes, np.arange(1, len(prefixes) + 1), 0), codes + 1
        found = add(multiply(found, len(known) + 1), slice_axis(numbered, 1, place * step, starts))
        codes = codes * (len(known) + 1) + numbers[:, place]
    return look_up(found, codes, labels, default)
