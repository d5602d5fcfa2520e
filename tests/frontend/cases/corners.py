"""Corners of operators that importers get wrong or reject."""

import numpy as np

from frontend.cases.common import Random, case, rename
from models import f32, i64, parse

# Operator corners


@case
def slice_strided_and_reversed():
    """Slice steps may exceed one or be negative, and an end is always exclusive."""
    lowest = np.iinfo(np.int64).min
    model = parse(
        """(float[2,7,6] x) => (float[2,3,3] strided, float[2,7,6] flipped, float[2,2,5] back) {
            strided = Slice(x, starts0, ends0, axes, steps0)
            flipped = Slice(x, starts1, ends1, axes, steps1)
            back = Slice(x, starts2, ends2, axes, steps2)
        }""",
        axes=i64([1, -1]),
        starts0=i64([1, 0]),
        ends0=i64([7, 6]),
        steps0=i64([2, 2]),
        starts1=i64([-1, -1]),
        ends1=i64([lowest, lowest + 1]),
        steps1=i64([-1, -1]),
        starts2=i64([6, 100]),
        ends2=i64([0, 0]),
        steps2=i64([-3, -1]),
    )
    return model, [{"x": Random(11).normal(2, 7, 6)}]


@case
def batch_norm_of_a_vector():
    """An input of rank 1 is a batch with one channel."""
    model = parse(
        "(float[n] x) => (float[n] y) { y = BatchNormalization(x, scale, bias, mean, variance) }",
        scale=f32([-1.5]),
        bias=f32([0.25]),
        mean=f32([2]),
        variance=f32([4]),
    )
    return model, [{"x": Random(n).normal(n)} for n in (6, 1)]


@case
def resize_coordinate_modes():
    """Each coordinate transformation samples different source positions."""
    model = parse(
        """(float[1,2,4,5] x) => (float[1,2,7,3] corners, float[1,2,7,3] asymmetric,
                                  float[1,2,7,3] centres) {
            corners = Resize<mode="linear",
                coordinate_transformation_mode="align_corners">(x, "", "", sizes)
            asymmetric = Resize<mode="linear",
                coordinate_transformation_mode="asymmetric">(x, "", "", sizes)
            centres = Resize<mode="linear">(x, "", "", sizes)
        }""",
        sizes=i64([1, 2, 7, 3]),
    )
    return model, [{"x": Random(12).normal(1, 2, 4, 5)}]


@case
def resize_fractional_scale():
    """The size is floor(input * scale), but sampling uses the scale, not the size ratio."""
    model = parse(
        """(float[1,1,5,7] x) => (float[1,1,8,5] nearest, float[1,1,8,5] linear) {
            nearest = Resize<mode="nearest">(x, "", scales)
            linear = Resize<mode="linear">(x, "", scales)
        }""",
        scales=f32([1, 1, 1.75, 0.8125]),
    )
    return model, [{"x": Random(13).normal(1, 1, 5, 7)}]


@case
def average_pool_ceil_mode():
    """ceil_mode adds partial windows, and padding counts only under count_include_pad."""
    model = parse(
        """(float[1,2,6,8] x) => (float[1,2,3,4] with_pads, float[1,2,4,5] without_pads) {
            with_pads = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1],
                                    count_include_pad=1>(x)
            without_pads = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1],
                                       ceil_mode=1>(x)
        }""",
        opset=19,
    )
    return model, [{"x": Random(14).positive(1, 2, 6, 8)}]


@case
def pad_negative_amounts():
    """Negative pads crop, also when the other end of the same axis is extended."""
    model = parse(
        """(float[2,5,6] x) => (float[2,6,3] y) {
            y = Pad(x, pads, fill)
        }""",
        pads=i64([0, -1, -2, 0, 2, -1]),
        fill=f32(9),
    )
    return model, [{"x": Random(15).normal(2, 5, 6)}]


@case
def gather_negative_indices():
    """Negative indices count from the end, whether constant or given at run time."""
    x = Random(16).normal(3, 5)
    model = parse(
        """(float[3,5] x, int64[2,2] i) => (float[3,2,2] picked, float[5] last_row) {
            picked = Gather<axis=-1>(x, i)
            last_row = Gather(x, last)
        }""",
        last=i64(-1),
    )
    return model, [{"x": x, "i": i64(i)} for i in ([[-1, 0], [-5, 4]], [[2, -2], [-3, -3]])]


@case
def broadcast_aligns_trailing_axes():
    """A lower-rank operand lines up with the last axes even when all extents are equal."""
    rng = Random(17)
    model = parse(
        """(float[3,3,3] x, float[3] row, float[3,1] column) => (float[3,3,3] y, float[3,3] z) {
            shifted = Add(x, row)
            y = Mul(column, shifted)
            z = Sub(row, column)
        }"""
    )
    return model, [{"x": rng.normal(3, 3, 3), "row": rng.normal(3), "column": rng.normal(3, 1)}]


# Ordinary exports that importers reject


@case
def lstm_first_output_omitted():
    """An optional output may be skipped with an empty name while later ones are used."""
    rng = Random(18)
    model = parse(
        """(float[4,2,3] x) => (float[1,2,5] last) {
            sequence, last = LSTM<hidden_size=5>(x, w, r, b)
        }""",
        w=rng.normal(1, 20, 3, scale=0.5),
        r=rng.normal(1, 20, 5, scale=0.5),
        b=rng.normal(1, 40, scale=0.5),
    )
    rename(model, {"sequence": ""})
    return model, [{"x": rng.normal(4, 2, 3)}]


@case
def grouped_conv1d_even_kernel():
    """A grouped one-dimensional Conv may have an even kernel longer than its input."""
    rng = Random(19)
    model = parse(
        """(float[1,6,5] x) => (float[1,6,6] y) {
            y = Conv<group=2, pads=[4,4]>(x, w, b)
        }""",
        w=rng.normal(6, 3, 8, scale=0.3),
        b=rng.normal(6),
    )
    return model, [{"x": rng.normal(1, 6, 5)}]


@case
def clip_with_one_bound():
    """An omitted Clip bound means no limit on that side, not zero."""
    model = parse(
        """(float[6] x) => (float[6] capped, float[6] floored, float[6] untouched) {
            capped = Clip(x, "", high)
            floored = Clip(x, low)
            untouched = Clip(x)
        }""",
        opset=13,
        low=f32(-1.5),
        high=f32(2),
    )
    return model, [{"x": f32([-1e30, -3, -1, 0.5, 7, 1e30])}]


@case
def conv_transpose_output_padding():
    """output_padding lengthens one side of the result, and the bias reaches it too."""
    rng = Random(20)
    model = parse(
        """(float[1,2,3,4] x) => (float[1,3,6,13] y) {
            y = ConvTranspose<strides=[2,3], pads=[1,0,1,0], output_padding=[1,2]>(x, w, b)
        }""",
        w=rng.normal(2, 3, 3, 2),
        b=rng.normal(3),
    )
    return model, [{"x": rng.normal(1, 2, 3, 4)}]


# Empty tensors


@case
def concat_with_empty_cache():
    """A zero-length operand adds nothing to Concat, as on a decoder's first step."""
    rng = Random(21)
    model = parse(
        """(float[2,past,3] cache, float[2,1,3] x) => (float[2,?,3] grown, float[2,3] mean) {
            grown = Concat<axis=1>(cache, nothing, x)
            mean = ReduceMean<axes=[1], keepdims=0>(grown)
        }""",
        nothing=np.zeros((2, 0, 3), np.float32),
    )
    return model, [{"cache": rng.normal(2, n, 3), "x": rng.normal(2, 1, 3)} for n in (0, 1, 4)]


@case
def selection_may_be_empty():
    """A data-dependent selection may keep no rows, and the sum of no rows is zero."""
    boxes = Random(22).normal(5, 4)
    model = parse(
        """(float[5,4] boxes, float[5] scores) => (float[?,4] kept, float[4] total) {
            good = Greater(scores, threshold)
            found = NonZero(good)
            rows = Squeeze(found, first)
            kept = Gather(boxes, rows)
            total = ReduceSum<keepdims=0>(kept, first)
        }""",
        threshold=f32(0.5),
        first=i64([0]),
    )
    scores = [[0.9, 0.1, 0.7, 0.5, 0.2], [0.1] * 5, [0.8] * 5]
    return model, [{"boxes": boxes, "scores": f32(s)} for s in scores]
