import numpy as np

import tensorkiln as tk
from models import assert_same, normal, onnxruntime_outputs, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model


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


def test_attention_over_a_cache_has_other_code_for_one_query():
    source = parse(
        """(float[3,n,40] q, float[3,m,40] k, float[3,m,24] v, float[n,m] mask) => (float[] y) {
        t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) l = Add(s, mask) p = Softmax(l) y = MatMul(p, v) }"""
    )
    compilation = compile_model(source, Options())
    assert len(compilation.planned.step_groups[-1].kernel.routines) > 1
    with tk.Model(compilation.bundle) as model:
        for n, m in ((1, 1), (1, 70), (2, 17), (19, 33)):
            shapes = {"q": (3, n, 40), "k": (3, m, 40), "v": (3, m, 24), "mask": (n, m)}
            feed = {name: normal(*shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())}
            assert_same(model.run(feed), onnxruntime_outputs(source, feed))
