"""Models that depend on special values, integer rules, old opsets and quantisation."""

import numpy as np
import onnx

from frontend.cases.common import Random, case
from models import f32, i64, parse

# NaN and infinity


@case
def sigmoid_tail_into_power():
    """Sigmoid never dips below zero, or a fractional power of it turns into NaN."""
    model = parse(
        """(float[400] x) => (float[400] y) {
            s = Sigmoid(x)
            y = Pow(s, exponent)
        }""",
        exponent=f32(1.5),
    )
    tail = np.arange(-392, 0) / 16
    return model, [{"x": f32([*tail, -1e30, -200, -89, 0, 17, 89, 200, 1e30])}]


@case
def nan_and_infinity_are_values():
    """NaN stays detectable and unequal to itself; infinities order normally in Min and Max."""
    model = parse(
        """(float[6] x) => (float[6] clamped, bool[6] equal, float[6] zeroed) {
            missing = IsNaN(x)
            filled = Where(missing, zero, x)
            capped = Min(filled, high)
            clamped = Max(low, capped)
            equal = Equal(x, x)
            zeroed = Mul(x, zero)
        }""",
        zero=f32(0),
        low=f32([-4]),
        high=f32([4]),
    )
    return model, [{"x": f32([np.nan, np.inf, -np.inf, 1.5, -9, np.nan])}]


# Integers


@case
def integer_division_truncates():
    """Integer Div rounds towards zero, at run time, by a power of two and when folded."""
    model = parse(
        """(int64[6] a, int64[6] b) => (int64[6] ratio, int64[6] quarter, int64[6] shifted) {
            ratio = Div(a, b)
            quarter = Div(a, four)
            folded = Div(minus_nine, four)
            shifted = Add(a, folded)
        }""",
        four=i64(4),
        minus_nine=i64(-9),
    )
    a = i64([13, -13, 13, -13, -1, -(2**40) - 1])
    return model, [{"a": a, "b": i64([5, 5, -5, -5, 9, 3])}]


@case
def narrowing_casts_wrap():
    """A narrowing integer Cast drops high bits, so casting back does not undo it."""
    model = parse(
        """(int64[6] x) => (int64[6] via_int8, int64[6] via_uint8, int64[6] via_int32) {
            a = Cast<to=3>(x)
            via_int8 = Cast<to=7>(a)
            b = Cast<to=2>(x)
            via_uint8 = Cast<to=7>(b)
            c = Cast<to=6>(x)
            via_int32 = Cast<to=7>(c)
        }"""
    )
    return model, [{"x": i64([-1, 130, -300, 2**31, 2**53 + 1, -(2**40) - 7])}]


# Old opsets


@case
def softmax_opset11_flattens():
    """Before opset 13 Softmax defaults to axis 1 and spans every axis from there on."""
    model = parse(
        """(float[2,3,4,2] x) => (float[2,3,4,2] by_default, float[2,3,4,2] from_two) {
            by_default = Softmax(x)
            from_two = Softmax<axis=2>(x)
        }""",
        opset=11,
    )
    return model, [{"x": Random(23).normal(2, 3, 4, 2)}]


@case
def axes_as_attributes_opset11():
    """Before opset 13 Squeeze, Unsqueeze, ReduceSum and Split are set up by attributes."""
    model = parse(
        """(float[1,5,1,3] x) => (float[1,1,2] left, float[1,1,3] right) {
            squeezed = Squeeze<axes=[2]>(x)
            widened = Unsqueeze<axes=[1]>(squeezed)
            summed = ReduceSum<axes=[-1], keepdims=0>(widened)
            left, right = Split<axis=2, split=[2,3]>(summed)
        }""",
        opset=11,
    )
    return model, [{"x": Random(24).normal(1, 5, 1, 3)}]


# Half precision


@case
def float16_weights_in_both_encodings():
    """float16 weights come as raw bytes or as bit patterns in int32_data; sums are exact."""
    rng = Random(25)
    model = parse(
        """(float16[1,2,4,4] x) => (float16[1,3,3,3] y) {
            c = Conv(x, w, b)
            y = Relu(c)
        }""",
        b=np.array([0.5, -0.25, 1], np.float16),
    )
    w = rng.integers(-8, 8, 3, 2, 2, 2, dtype=np.float16) / 4
    model.graph.initializer.add(
        name="w",
        data_type=onnx.TensorProto.FLOAT16,
        dims=w.shape,
        int32_data=w.view(np.uint16).ravel().tolist(),
    )
    return model, [{"x": rng.integers(-8, 8, 1, 2, 4, 4, dtype=np.float16) / 4}]


# Quantisation


@case
def dequantize_per_axis():
    """Per-axis scales and zero points follow the axis attribute, which defaults to 1."""
    rng = Random(26)
    model = parse(
        """(float[2,4] x) => (float[2,4] y) {
            by_row = DequantizeLinear<axis=0>(q, scales, zeros)
            by_column = DequantizeLinear(q, scales, zeros)
            hidden = MatMul(x, by_row)
            y = MatMul(hidden, by_column)
        }""",
        opset=13,
        q=rng.integers(-128, 127, 4, 4, dtype=np.int8),
        scales=f32([0.002, 0.01, 0.005, 0.02]),
        zeros=np.array([0, -100, 7, 100], np.int8),
    )
    return model, [{"x": rng.normal(2, 4)}]


@case
def quantize_ties_and_saturation():
    """QuantizeLinear rounds ties to even before adding the zero point, then saturates."""
    model = parse(
        """(float[10] x) => (int8[10] signed, uint8[10] unsigned, float[10] restored) {
            signed = QuantizeLinear(x, scale, odd_zero)
            unsigned = QuantizeLinear(x, scale)
            restored = DequantizeLinear(signed, scale, odd_zero)
        }""",
        opset=13,
        scale=f32(0.25),
        odd_zero=np.array(3, np.int8),
    )
    steps = f32([-900, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 124.5, 254.5, 900])
    return model, [{"x": steps / 4}]


@case
def integer_matmul_full_range():
    """Eight-bit products accumulate in 32 bits; pairs of them already overflow 16."""
    rng = Random(27)
    w = rng.integers(0, 255, 32, 4, dtype=np.uint8)
    w[:, 0], w[:, 1] = 255, 0
    x = rng.integers(0, 255, 3, 32, dtype=np.uint8)
    x[0] = 255
    model = parse(
        """(uint8[3,32] x) => (int32[3,4] y) {
            y = MatMulInteger(x, w, x_zero, w_zero)
        }""",
        w=w,
        x_zero=np.array(2, np.uint8),
        w_zero=np.array(128, np.uint8),
    )
    return model, [{"x": x}]
