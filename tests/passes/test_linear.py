import numpy as np
import pytest

from passes.optimized import Optimized


def layers(body, outputs="float[] y", **options):
    weights = {"wide": (4, 32), "other": (4, 32), "bias": (32,), "narrow": (32, 3)}
    return Optimized(f"(float[n,4] x, float[n,4] z) => ({outputs}) {{ {body} }}", **weights | options)


@pytest.mark.parametrize(
    ("body", "options", "merged"),
    [
        ("a = MatMul(x, wide) b = Add(a, bias) y = MatMul(b, narrow)", {}, (4, 3)),
        ("a = MatMul(x, wide) b = MatMul(z, other) s = Add(a, b) y = MatMul(s, narrow)", {}, (8, 3)),
        ("a = MatMul(x, wide) b = MatMul(x, other) s = Add(a, b) y = MatMul(s, narrow)", {}, (4, 3)),
        ("a = MatMul(x, wide) s = Add(a, a) y = MatMul(s, narrow)", {}, (4, 3)),
        ("a = MatMul(x, wide) j = Concat<axis=1>(a, z, a) y = MatMul(j, narrow)", {"narrow": (68, 3)}, (8, 3)),
    ],
)
def test_pointwise_layers_merge(body, options, merged):
    assert layers(body, **options).only("matmul").operands[1].shape == merged


def test_a_bottleneck_is_cheaper_apart():
    result = layers("a = MatMul(x, down) y = MatMul(a, up)", down=(4, 1), up=(1, 16))
    assert result.ops["matmul"] == 2
    assert result.declined("as many products")


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("a = MatMul(x, wide) r = Relu(a) y = MatMul(r, narrow)", "float[] y"),
        ("a = MatMul(x, wide) y = MatMul(a, narrow)", "float[] y, float[] a"),
    ],
)
def test_layers_stay_apart_around_a_nonlinearity_or_a_needed_value(body, outputs):
    assert layers(body, outputs).ops["matmul"] == 2


@pytest.mark.parametrize(("factor", "reason"), [(1e25, "would not be finite"), (1e-25, "underflow")])
@pytest.mark.parametrize("window", [1, 3])
def test_layers_stay_apart_if_their_product_is_out_of_range(window, factor, reason):
    text = "(float[1,2,3,3] x) => (float[] y) { a = Conv(x, first) y = Conv(a, second) }"
    first, second = np.full((16, 2, window, window), factor), np.full((2, 16, 1, 1), factor)
    result = Optimized(text, first=first, second=second, feed={"x": np.full((1, 2, 3, 3), 1 / factor, np.float32)})
    assert result.declined(reason)


@pytest.mark.parametrize(("outputs", "remaining"), [(3, 0), (12, 1)])
def test_only_a_narrowing_layer_joins_the_convolution_before_it(outputs, remaining):
    text = "(float[1,4,h,w] x) => (float[] y) { a = Conv<pads=[1,1,1,1]>(x, f, b) y = Conv(a, g, c) }"
    assert Optimized(text, f=(8, 4, 3, 3), b=(8,), g=(outputs, 8, 1, 1), c=(outputs,)).ops["matmul"] == remaining


def enlarged(scales, filters, attributes):
    resize = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(p, , scales)'
    body = f"p = MaxPool<kernel_shape=[2,1]>(x) e = {resize} y = Conv<{attributes}>(e, w)"
    text = f"(float[1,{filters[1]},6,width] x) => (float[] y) {{ {body} }}"
    return Optimized(text, scales=[1.0, 1.0, *scales], w=filters)


@pytest.mark.parametrize(
    ("scales", "size", "pads"),
    [((2, 2), (3, 3), "1,1,1,1"), ((3, 2), (5, 3), "2,1,2,1"), ((1, 4), (2, 4), "0,3,1,0")],
)
def test_a_convolution_moves_before_an_enlargement(scales, size, pads):
    convolution = enlarged(scales, (3, 2, *size), f"pads=[{pads}]").only("conv")
    assert (convolution.shape[1], convolution.shape[-1]) == (5, 3 * scales[0] * scales[1])


@pytest.mark.parametrize(
    "attributes", ["pads=[0,0,0,0]", "pads=[1,1,1,1], strides=[2,2]", "pads=[2,2,2,2], dilations=[2,2]"]
)
def test_other_windows_stay_after_the_enlargement(attributes):
    assert enlarged((2, 2), (3, 2, 3, 3), attributes).only("conv").shape[-1] == 3


def test_large_filters_stay_after_the_enlargement():
    assert enlarged((2, 2), (64, 64, 3, 3), "pads=[1,1,1,1]").declined("too large")


@pytest.mark.parametrize("pool", ["ReduceMean", "ReduceSum"])
def test_a_global_pool_moves_before_a_pointwise_layer(pool):
    result = layers(f"a = MatMul(x, wide) b = Add(a, bias) y = {pool}(b, rows)", rows=[0])
    assert result.only("matmul").shape == (1, 32)


@pytest.mark.parametrize(("other", "rows"), [("MatMul(b, narrow)", [1, 7]), ("Relu(b)", [7])])
def test_it_does_so_only_if_that_frees_the_layer_for_its_other_reader(other, rows):
    body = f"a = MatMul(x, wide) b = Add(a, bias) y = ReduceMean(b, rows) u = {other}"
    result = Optimized(
        f"(float[7,4] x) => (float[] y, float[] u) {{ {body} }}", wide=(4, 32), bias=(32,), narrow=(32, 3), rows=[0]
    )
    assert sorted(value.shape[0] for value in result.graph.order() if value.op.name == "matmul") == rows


@pytest.mark.parametrize(
    ("small", "mode", "channels", "pixels"),
    [("1,1", "linear", 16, [1, 24]), ("2,3", "nearest", 16, [6, 24]), ("2,3", "nearest", 4, [24])],
)
def test_a_pointwise_layer_meets_a_repeated_pixel_once(small, mode, channels, pixels):
    text = f"""(float[1,{channels},{small}] x, float[1,5,4,6] z) => (float[] y) {{
        p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)
        q = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(z)
        e = Resize<mode="{mode}", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(p, , , sizes)
        j = Concat<axis=1>(q, e)
        y = Conv(j, w)
    }}"""
    result = Optimized(text, sizes=[1, channels, 4, 6], w=(8, channels + 5, 1, 1))
    assert sorted(value.type.elements // 8 for value in result.graph.order() if value.op.name == "matmul") == pixels
