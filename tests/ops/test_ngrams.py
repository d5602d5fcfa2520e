"""TfIdfVectorizer, against ONNX Runtime."""

import numpy as np
import pytest

import tensorkiln as tk
from models import assert_same, one_node, onnxruntime_outputs

POOL = {"pool_int64s": [0, 2, 0, 1, 2, 2, 1, 0, 2], "ngram_counts": [0, 2, 6], "max_skip_count": 2}
WEIGHTED = {"ngram_indexes": range(5), "weights": [0.5, 2.0, 3.0, 4.0, 5.0]}


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "TF", "min_gram_length": 2, "ngram_indexes": [6, 0, 3, 1, 4]},
        {"mode": "IDF", "min_gram_length": 1, **WEIGHTED},
        {"mode": "TFIDF", "min_gram_length": 1, **WEIGHTED},
    ],
    ids=lambda attributes: attributes["mode"],
)
def test_texts_of_any_length(attributes):
    tokens = np.random.default_rng(0).integers(3, size=(3, 40), dtype=np.int32)
    model, _ = one_node("TfIdfVectorizer", [tokens], symbolic=[1], max_gram_length=3, **POOL, **attributes)
    compiled = tk.compile(model)
    for length in (1, 4, 40):
        feed = {"x0": tokens[:, :length].copy()}
        assert_same(compiled.run(feed), onnxruntime_outputs(model, feed))
