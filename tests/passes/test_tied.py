import numpy as np
import pytest

import tensorkiln as tk
from models import assert_same, onnxruntime_outputs
from passes.optimized import Optimized
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build

TEXT = "(int64[n] ids) => (float[] y) { e = Gather(table, ids) r = Relu(e) t = Transpose(table) y = MatMul(r, t) }"


@pytest.mark.parametrize(("words", "width"), [(4099, 65), (600, 600)])
def test_an_embedding_that_is_also_a_layer_is_stored_once(words, width):
    result = Optimized(TEXT, table=np.random.default_rng(0).standard_normal((words, width)) / width**0.25)
    assert sum(value.data.size >= words * width for value in result.graph.constants) == 1
    bundle, feed = build(result.model, Options()), {"ids": np.array([0, words - 1, -words, 17, 16, 15, -1])}
    assert bundle.weights.size < 1.1 * 4 * words * width
    with tk.Model(bundle) as model:
        assert_same(model.run(feed), onnxruntime_outputs(result.model, feed))


def test_an_unrelated_table_is_gathered_as_it_is():
    result = Optimized(TEXT.replace("Transpose(table)", "Transpose(other)"), table=(300, 8), other=(300, 8))
    assert result.only("gather").op.axis == 0
