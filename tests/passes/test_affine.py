import numpy as np
import pytest

from passes.optimized import Optimized

STATISTICS = {"scale": (6,), "shift": (6,), "mean": (6,), "variance": np.linspace(0.5, 2, 6)}


@pytest.mark.parametrize(
    ("attributes", "filters", "layer"),
    [
        ("<pads=[1,1,1,1]>", (6, 6, 3, 3), "conv"),
        ("<group=2>", (6, 3, 3, 3), "conv"),
        ("<group=6>", (6, 1, 3, 3), "depthwise"),
        ("<strides=[2,2]>", (6, 6, 1, 1), "matmul"),
    ],
)
def test_a_batch_norm_leaves_one_bias(attributes, filters, layer):
    body = f"c = Conv{attributes}(x, w, b) y = BatchNormalization(c, scale, shift, mean, variance)"
    result = Optimized(f"(float[n,6,6,6] x) => (float[] y) {{ {body} }}", w=filters, b=(6,), **STATISTICS)
    assert result.ops.keys() == {"reindex", layer, "add"}
    assert result.ops["add"] == 1


def dense(body, outputs="float[] y", **initializers):
    return Optimized(f"(float[4,4] x) => ({outputs}) {{ m = MatMul(x, w) {body} }}", **{"w": (4, 4)} | initializers)


@pytest.mark.parametrize(
    ("body", "options", "reason"),
    [
        ("y = Mul(m, s)", {"s": (4, 1)}, "not one constant for each output channel"),
        ("y = Mul(m, s)", {"s": (4,), "outputs": "float[] y, float[] m"}, "also used without the scale"),
        ("a = Mul(m, s) r = Relu(a) y = MatMul(r, w)", {"s": (4,)}, "shared with another layer"),
        ("y = Mul(m, s)", {"s": np.inf}, "would not be finite"),
    ],
)
def test_a_scale_that_cannot_be_folded_says_why(body, options, reason):
    result = dense(body, **options)
    assert result.ops["multiply"] == 1
    assert result.declined(reason)


def test_a_scale_is_not_folded_into_a_bias_that_it_would_overflow():
    feed = {"x": np.full((4, 4), -1e30, np.float32)}
    result = dense("a = Add(m, b) y = Mul(a, s)", w=np.eye(4), b=np.full(4, 1e30), s=1e10, feed=feed)
    assert result.declined("would not be finite")


def test_a_scale_is_not_folded_into_weights_that_it_would_flush():
    feed = {"x": np.full((4, 4), 1e37, np.float32)}
    result = dense("a = Mul(m, s) r = Abs(a) y = Mul(r, t)", w=1e-25 * np.eye(4), s=1e-25, t=1e13, feed=feed)
    assert result.declined("underflow")


def test_biases_along_different_axes_stay_apart():
    assert dense("a = Add(m, b) y = Add(a, c)", b=(4,), c=(4, 1)).ops["add"] == 2


def test_a_factor_of_one_goes():
    assert dense("r = Relu(m) a = Mul(one, r) y = Div(a, one)", one=1.0).ops == {"matmul": 1, "maximum": 1}


def test_one_divided_by_a_value_stays():
    assert dense("y = Div(one, m)", one=1.0).ops["divide"] == 1


def test_a_padded_pointwise_convolution_stays_one():
    result = Optimized("(float[1,4,5,5] x) => (float[] y) { y = Conv<pads=[1,0,0,1]>(x, w) }", w=(3, 4, 1, 1))
    assert result.ops["conv"] == 1
