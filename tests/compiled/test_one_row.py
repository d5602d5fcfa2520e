import numpy as np

import tensorkiln as tk
from models import assert_same, normal, onnxruntime_outputs, parse
from tensorkiln.compiler import Options, compile_model


def test_a_large_layer_has_other_code_for_one_row_and_stores_its_weights_once():
    weights = normal(1100, 1003) / 30
    model = parse(
        """(float[batch,rows,1100] x, float[batch,rows,1003] skip) => (float[batch,rows,1003] y) {
            s = Neg(skip)
            r = Softmax(s)
            p = MatMul(x, w)
            q = Add(p, r)
            y = Softmax(q)
        }""",
        w=weights,
    )
    compilation = compile_model(model, Options())
    products = [step.function for step in compilation.planned.plan.steps if "contraction" in step.function]
    assert len(set(products)) == 2
    assert compilation.bundle.weights.size < 1.05 * weights.nbytes
    compiled = tk.Model(compilation.bundle)
    for batch, rows in [(1, 1), (1, 2), (2, 1), (1, 0), (1, 1), (3, 7)]:
        feed = {"x": normal(batch, rows, 1100), "skip": normal(batch, rows, 1003, seed=1)}
        expected = onnxruntime_outputs(model, feed) if rows else [np.zeros((1, 0, 1003), np.float32)]
        assert_same(compiled.run(feed), expected)
