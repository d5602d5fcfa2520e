import pytest

from passes.optimized import Optimized

NETWORK = """(float[n,3,{size},{size}] x) => (float[] y) {{
    a = Conv<pads=[1,1,1,1]>(x, w1, b1) r = Relu(a) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
    d = Conv<pads=[1,1,1,1], group=8>(p, w2) s = Add(d, p)
    g = GlobalAveragePool(s) e = Conv(g, w3) h = Sigmoid(e) m = Mul(s, h)
    j = Concat<axis=1>(m, p) k = Pad(j, pads) c = Conv(k, w4) y = Softmax<axis=1>(c)
}}"""


@pytest.mark.parametrize("size", ["8", "size"])
def test_a_cnn_transposes_only_its_input_and_its_output(size):
    weights = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 1, 3, 3), "w3": (8, 8, 1, 1), "w4": (5, 16, 3, 3)}
    result = Optimized(NETWORK.format(size=size), pads=[0, 0, 1, 0, 0, 0, 2, 1], **weights)
    first, last = (value for value in result.graph.order() if value.op.name == "reindex")
    assert first.operands == (result.graph.inputs["x"],)
    assert last is result.graph.outputs["y"]


def test_a_norm_over_channels_is_recognised_between_convolutions():
    text = """(float[1,4,5,5] x) => (float[] y) {
        c = Conv(x, w) m = ReduceMean(c, axes) d = Sub(c, m) s = Mul(d, d) v = ReduceMean(s, axes)
        e = Add(v, epsilon) r = Sqrt(e) y = Div(d, r)
    }"""
    assert Optimized(text, w=(6, 4, 3, 3), axes=[1], epsilon=1e-5).ops == {"reindex": 2, "conv": 1, "normalize": 1}


def test_inverse_transposes_meet_across_elementwise_work():
    text = (
        "(float[2,3,4] x) => (float[] y) { t = Transpose<perm=[1,2,0]>(x) n = Neg(t) y = Transpose<perm=[2,0,1]>(n) }"
    )
    assert Optimized(text).ops == {"negate": 1}


def test_operands_in_different_orders_keep_one_transpose_between_them():
    result = Optimized("(float[4,4] x) => (float[] y) { t = Transpose(x) y = Sub(x, t) }")
    assert len(result.groups) == 1


def test_a_pixel_shuffle_whose_channels_are_last_keeps_them_there():
    text = """(float[1,4,4,32] x, float[1,8,8,8] skip) => (float[] y) {
        p = Reshape(x, phases) t = Transpose<perm=[0,1,3,2,4,5]>(p)
        r = Reshape(t, shape) y = Concat<axis=3>(r, skip)
    }"""
    assert Optimized(text, phases=[1, 4, 4, 2, 2, 8], shape=[1, 8, 8, 8]).ops == {"reindex": 1, "concat": 1}


@pytest.mark.parametrize("size", ["4,6", "h,w"])
def test_an_interpolating_resize_picks_whole_pixels(size):
    text = f"""(float[1,3,{size}] x) => (float[] y) {{
        a = Conv(x, f) b = Resize<mode="linear">(a, , scales) y = Conv<pads=[1,1,1,1]>(b, g)
    }}"""
    result = Optimized(text, f=(8, 3, 3, 3), g=(5, 8, 3, 3), scales=[1.0, 1, 2, 2])
    assert {value.shape[-1] for value in result.graph.order() if value.op.name == "gather"} == {8}


@pytest.mark.parametrize(("size", "groups"), [("2,3,5,6", 4), ("2,3,5,6", 1), ("n,3,h,w", 2), ("2,3,9", 4)])
def test_a_group_norm_between_convolutions_keeps_the_channels_last(size, groups):
    text = f"""(float[{size}] x) => (float[] y) {{
        a = Conv(x, f) shape = Shape(a) rows = Reshape(a, grouped)
        b = InstanceNormalization(rows, scale, bias) c = Reshape(b, shape) d = Relu(c) y = Conv(d, g)
    }}"""
    window = (2,) * (size.count(",") - 1)
    weights = {"f": (8, 3, *window), "g": (5, 8, *window), "scale": (groups,), "bias": (groups,)}
    result = Optimized(text, grouped=[0, groups, -1], **weights)
    assert "normalize" not in result.ops
    assert result.kernels[-1].count("conv") == 1 and "maximum" in result.kernels[-1]
    assert result.only("maximum").shape[-1] == 8


@pytest.mark.parametrize("size", ["2,3,5,6", "n,3,h,w"])
def test_so_does_a_group_norm_of_an_enlarged_image(size):
    text = f"""(float[{size}] x) => (float[] y) {{
        a = Conv(x, f) large = Resize(a, , scales) shape = Shape(large) rows = Reshape(large, grouped)
        b = InstanceNormalization(rows, scale, scale) c = Reshape(b, shape) y = Conv(c, g)
    }}"""
    result = Optimized(text, grouped=[0, 2, -1], scales=[1.0, 1, 2, 2], f=(8, 3, 2, 2), g=(5, 8, 2, 2), scale=(2,))
    assert "normalize" not in result.ops
