"""Models that graph rewrites and symbolic sizes could get wrong."""

import numpy as np

from frontend.cases.common import Random, case
from models import f32, i64, parse

# Graph rewrites: fusion, folding, layout, common subexpressions


@case
def pad_then_average_pool():
    """Zeros added by Pad count towards an average; the pool's own padding does not."""
    model = parse(
        """(float[1,2,5,4] x) => (float[1,2,5,4] plain, float[1,2,7,6] padded_again) {
            a = Pad(x, pads)
            plain = AveragePool<kernel_shape=[3,3]>(a)
            b = Pad(x, pads)
            padded_again = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(b)
        }""",
        opset=19,
        pads=i64([0, 0, 2, 1, 0, 0, 0, 1]),
    )
    return model, [{"x": Random(1).positive(1, 2, 5, 4)}]


@case
def conv_relu_batchnorm():
    """BatchNormalization cannot be folded into a Conv across the Relu between them."""
    rng = Random(2)
    model = parse(
        """(float[2,3,6,5] x) => (float[2,4,6,5] y) {
            c = Conv<pads=[1,1,1,1]>(x, w, b)
            r = Relu(c)
            y = BatchNormalization(r, gamma, beta, mean, var)
        }""",
        w=rng.normal(4, 3, 3, 3, scale=0.3),
        b=rng.normal(4),
        gamma=f32([1.5, -0.75, 0.5, -2.0]),
        beta=rng.normal(4),
        mean=rng.normal(4),
        var=rng.positive(4),
    )
    return model, [{"x": rng.normal(2, 3, 6, 5)}]


@case
def grouped_conv_plus_full_constant():
    """A constant added after a grouped Conv is no bias when it varies over the image."""
    rng = Random(3)
    model = parse(
        """(float[1,12,3,12] x) => (float[1,12,3,12] y, float[1,12,3,12] z) {
            a = Conv<group=3>(x, w, b)
            y = Add(a, per_element)
            c = Conv<group=3>(y, w)
            z = Add(c, per_column)
        }""",
        w=rng.normal(12, 4, 1, 1, scale=0.5),
        b=rng.normal(12),
        per_element=rng.normal(1, 12, 3, 12),
        per_column=rng.normal(12),
    )
    return model, [{"x": rng.normal(1, 12, 3, 12)}]


@case
def fusable_intermediates_are_outputs():
    """Values in the middle of a fusable chain survive when they are graph outputs."""
    rng = Random(4)
    model = parse(
        """(float[3,6] x) => (float[3,5] y, float[3,5] product, float[3,5] gate) {
            product = MatMul(x, w)
            biased = Add(product, b)
            scaled = Div(biased, root_two)
            gate = Erf(scaled)
            shifted = Add(gate, one)
            gated = Mul(biased, shifted)
            y = Mul(gated, half)
        }""",
        w=rng.normal(6, 5, scale=0.5),
        b=rng.normal(5),
        root_two=f32(2**0.5),
        one=f32(1),
        half=f32(0.5),
    )
    return model, [{"x": rng.normal(3, 6)}]


@case
def nested_subtraction_and_division():
    """Simplifying nested Sub and Div must keep the order of their operands."""
    model = parse(
        """(float[5] x) => (float[5] cancelled, float[5] mirrored, float[5] inverted) {
            raised = Add(x, c)
            cancelled = Sub(x, raised)
            lowered = Sub(x, c)
            mirrored = Sub(d, lowered)
            ratio = Div(x, c)
            inverted = Div(d, ratio)
        }""",
        c=f32(2.5),
        d=f32(-3),
    )
    return model, [{"x": f32([-4, -0.5, 0.25, 3, 10])}]


@case
def cast_through_integer():
    """Casting a float to an integer and back drops the fraction, so it is no identity."""
    model = parse(
        """(float[7] x) => (float[7] whole, float[7] fraction) {
            i = Cast<to=6>(x)
            whole = Cast<to=1>(i)
            fraction = Sub(x, whole)
        }"""
    )
    return model, [{"x": f32([-7.75, -1.5, -0.25, 0, 0.875, 2.5, 1000.625])}]


@case
def slice_of_broadcast_sum():
    """A Slice moved above an Add must leave the broadcast operand unsliced."""
    rng = Random(5)
    model = parse(
        """(float[1,6,4] x) => (float[1,1,4] head, float[1,5,4] tail) {
            product = MatMul(x, w)
            tokens = Add(product, b)
            head = Slice(tokens, zero, one, one)
            tail = Slice(tokens, one, six, one)
        }""",
        w=rng.normal(4, 4),
        b=rng.normal(1, 1, 4),
        zero=i64([0]),
        one=i64([1]),
        six=i64([6]),
    )
    return model, [{"x": rng.normal(1, 6, 4)}]


@case
def channels_last_resize():
    """Resize scales and Concat axes follow the layout that a Transpose produced."""
    rng = Random(6)
    model = parse(
        """(float[1,4,4,4] x) => (float[1,8,12,8] y) {
            planes = Transpose<perm=[0,3,1,2]>(x)
            c = Conv<pads=[1,1,1,1]>(planes, w)
            both = Concat<axis=1>(c, planes)
            large = Resize<mode="nearest", coordinate_transformation_mode="asymmetric",
                           nearest_mode="floor">(both, "", scales)
            y = Transpose<perm=[0,2,3,1]>(large)
        }""",
        w=rng.normal(4, 4, 3, 3, scale=0.2),
        scales=f32([1, 1, 2, 3]),
    )
    return model, [{"x": rng.normal(1, 4, 4, 4)}]


@case
def near_duplicate_nodes():
    """Nodes may merge only when attributes, operand order and constant bits all match."""
    rng = Random(7)
    model = parse(
        """(float[3,3] a, float[3,3] b) => (float[10,3,3] y) {
            s0 = Softmax<axis=0>(a)
            s1 = Softmax<axis=1>(a)
            l0 = LeakyRelu<alpha=0.1>(a)
            l1 = LeakyRelu<alpha=0.3>(a)
            d0 = Sub(a, b)
            d1 = Sub(b, a)
            d2 = Sub(a, b)
            m = Mul(d0, d2)
            i0 = Div(a, zero)
            i1 = Div(a, minus_zero)
            rows = Concat<axis=0>(s0, s1, l0, l1, d0, d1, d2, m, i0, i1)
            y = Reshape(rows, shape)
        }""",
        zero=f32(0.0),
        minus_zero=f32(-0.0),
        shape=i64([10, 3, 3]),
    )
    return model, [{"a": rng.normal(3, 3), "b": rng.normal(3, 3)}]


# Dynamic shapes


@case
def unrelated_output_dimension_names():
    """An output dimension may have a name of its own yet equal a constant or an input's."""
    rng = Random(8)
    model = parse(
        """(int64[batch,length] ids) => (float[rows,length,width] y) {
            e = Gather(table, ids)
            y = Add(e, b)
        }""",
        table=rng.normal(11, 6),
        b=rng.normal(6),
    )
    shapes = [(1, 1), (2, 5), (3, 6)]
    return model, [{"ids": rng.integers(0, 10, *s, dtype=np.int64)} for s in shapes]


@case
def conv_dynamic_height_width():
    """Strided Conv and MaxPool extents follow odd and even image sizes at run time."""
    rng = Random(9)
    model = parse(
        """(float[n,3,h,w] x) => (float[n,4,?,?] y, float[n,4,1,1] mean) {
            c = Conv<strides=[2,2], pads=[1,1,1,1]>(x, k, b)
            y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)
            mean = GlobalAveragePool(y)
        }""",
        k=rng.normal(4, 3, 3, 3, scale=0.3),
        b=rng.normal(4) - 2,
    )
    shapes = [(1, 3, 8, 8), (2, 3, 7, 13), (1, 3, 3, 18)]
    return model, [{"x": rng.normal(*s)} for s in shapes]


@case
def reshape_from_shape_arithmetic():
    """Reshape targets are computed from Shape at run time, with 0 and -1 entries."""
    rng = Random(10)
    model = parse(
        """(float[n,t,6] x) => (float[?,t,3] heads, float[n,?] flat) {
            shape = Shape(x)
            batch = Gather(shape, zero)
            doubled = Mul(batch, two)
            rows = Unsqueeze(doubled, first)
            length = Slice(shape, second, third)
            split = Reshape(x, split_shape)
            moved = Transpose<perm=[0,2,1,3]>(split)
            target = Concat<axis=0>(rows, length, rest)
            heads = Reshape(moved, target)
            flat = Reshape(moved, flat_shape)
        }""",
        zero=i64(0),
        two=i64(2),
        first=i64([0]),
        second=i64([1]),
        third=i64([2]),
        rest=i64([-1]),
        split_shape=i64([0, 0, 2, -1]),
        flat_shape=i64([0, -1]),
    )
    return model, [{"x": rng.normal(n, t, 6)} for n, t in [(1, 1), (2, 5), (3, 2)]]
