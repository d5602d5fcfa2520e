"""Shapes and operands so degenerate that the random graphs never have them, compiled and held to the interpreter."""

import numpy as np
import pytest

import tensorkiln as tk
from models import assert_same, load, normal, parse

ATTEND = "s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)"
# The inputs, the body, and the shapes of the weights. Each symbolic size is run at 0, 1 and 5.
CORNERS = {
    "product of no terms": ("float[3,0] x, float[0,9] z", "y = MatMul(x, z)", {}),
    "weights with no rows": ("float[n,0] x", "m = MatMul(x, w) y = Add(m, b)", {"w": (0, 9), "b": (9,)}),
    "weights with no columns": ("float[n,4] x", "m = MatMul(x, w) y = Mul(m, b)", {"w": (4, 0), "b": (0,)}),
    "layers that meet in nothing": ("float[n,4] x", "m = MatMul(x, w) y = MatMul(m, v)", {"w": (4, 0), "v": (0, 3)}),
    "dot product": ("float[n] x", "d = MatMul(x, x) y = Tanh(d)", {}),
    "weights on the left": ("float[4,n] x", "y = MatMul(w, x)", {"w": (7, 4)}),
    "weights that are also a bias": ("float[9,9] x", "m = MatMul(x, w) y = Add(m, w)", {"w": (9, 9)}),
    "one weight": ("float[n,1] x", "m = MatMul(x, w) y = Mul(m, w)", {"w": (1, 1)}),
    "a value times itself": ("float[n,n] x", "y = MatMul(x, x)", {}),
    "no input channels": ("float[1,0,5,5] x", "y = Conv(x, w, b)", {"w": (4, 0, 3, 3), "b": (4,)}),
    "no output channels": ("float[n,8,5,5] x", "y = Conv(x, w)", {"w": (0, 8, 3, 3)}),
    "no images": ("float[0,8,n,5] x", "y = Conv<pads=[2,2,2,2]>(x, w)", {"w": (8, 8, 3, 3)}),
    "only padding": ("float[1,8,n,0] x", "y = Conv<pads=[2,2,2,2]>(x, w, b)", {"w": (8, 8, 3, 3), "b": (8,)}),
    "only padding, after a layer": (
        "float[1,n,0,4] x",
        "m = MatMul(x, w) t = Transpose<perm=[0,3,1,2]>(m) y = Conv<pads=[2,2,2,2], group=8>(t, d)",
        {"w": (4, 8), "d": (8, 1, 3, 3)},
    ),
    "only padding, depthwise": ("float[1,8,n,0] x", "y = Conv<pads=[2,2,2,2], group=8>(x, w)", {"w": (8, 1, 3, 3)}),
    "filters that are the image": ("float[2,2,3,3] x", "y = Conv<pads=[1,1,1,1]>(x, x)", {}),
    "a constant image": ("float[4,2,3,3] x", "y = Conv(w, x)", {"w": (1, 2, 9, 9)}),
    "pool with no channels": ("float[n,0,4,4] x", "y = MaxPool<kernel_shape=[2,2]>(x)", {}),
    "sum of nothing": ("float[n,0] x", "y = ReduceSum(x)", {}),
    "sum down no rows": ("float[0,n] x", "y = ReduceSum(x, first)", {}),
    "sums of no rows": ("float[0,n] x", "y = ReduceSum(x, last)", {}),
    "sums of no columns": ("float[n,0] x", "y = ReduceSum(x, first)", {}),
    "softmax of one row": ("float[n] x", "y = Softmax(x)", {}),
    "softmax of empty rows": ("float[n,0] x", "y = Softmax(x)", {}),
    "softmax of single elements": ("float[n,1] x", "y = Softmax(x)", {}),
    "norm of single elements": ("float[n,1] x", "y = LayerNormalization(x, w)", {"w": (1,)}),
    "map of nothing": ("float[n,0] x", "y = Neg(x)", {}),
    "padding of nothing": ("float[0] x", "y = Pad(x, pads)", {}),
    "a scalar": ("float x", "y = Tanh(x)", {}),
    "attention with no keys": ("float[n,4] q, float[4,0] k, float[0,3] v", ATTEND, {}),
    "attention with one key": ("float[8,4] q, float[4,1] k, float[1,n] v", ATTEND, {}),
    "attention with no depth": ("float[8,0] q, float[0,n] k, float[n,3] v", ATTEND, {}),
    "attention with no features": ("float[8,4] q, float[4,n] k, float[n,0] v", ATTEND, {}),
    "attention of any size": ("float[n,n] q, float[n,n] k, float[n,n] v", ATTEND, {}),
    "attention to weights": ("float[2,n,4] q", ATTEND, {"k": (4, 9), "v": (9, 5)}),
    "attention from weights": ("float[2,4,n] k, float[2,n,3] v", ATTEND, {"q": (9, 4)}),
    "a mask that is also the values": (
        "float[8,4] q, float[4,8] k",
        "s = MatMul(q, k) m = Add(s, v) p = Softmax(m) a = MatMul(p, v) y = Add(a, v)",
        {"v": (8, 8)},
    ),
    "a softmax that is also the values": (
        "float[8,8] q, float[8,8] v",
        "s = MatMul(q, q) p = Softmax(s) y = MatMul(p, p)",
        {},
    ),
}


@pytest.mark.parametrize("name", CORNERS)
def test_corner(name):
    inputs, body, shapes = CORNERS[name]
    weights = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    fixed = {"first": np.array([0]), "last": np.array([1]), "pads": np.array([2, 9])}
    model = parse(f"({inputs}) => (float[] y) {{ {body} }}", **weights, **fixed)
    # In a model file, a size of 0 means an unknown one.
    declared = {
        x.name: [size.dim_param or size.dim_value for size in x.type.tensor_type.shape.dim] for x in model.graph.input
    }
    with tk.compile(model, shapes=declared) as compiled:
        for n in (0, 1, 5):
            feed = {
                x: normal(*(n if size == "n" else size for size in shape), seed=ord(x)) for x, shape in declared.items()
            }
            assert_same(compiled.run(feed), load(model, shapes=declared)(feed).values())
