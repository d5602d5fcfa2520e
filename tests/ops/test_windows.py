"""Convolutions and pools with random attributes, at fixed and symbolic sizes, against ONNX Runtime."""

import random

import numpy as np
import pytest

from models import assert_agrees, assert_same, i64, load, normal, one_node, onnxruntime_outputs, parse

SEEDS = range(40)


def random_window(rng, dilated=True):
    """The attributes, and two image sizes that the window fits in."""
    rank = rng.choice([1, 2, 2, 3])
    kernel = [rng.randint(1, 4) for _ in range(rank)]
    attributes = {"kernel_shape": kernel, "strides": [rng.randint(1, 3) for _ in kernel]}
    if rng.random() < 0.3:
        attributes["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
        # ONNX Runtime shifts the window where a stride is longer than the kernel, instead of not padding.
        attributes["strides"] = list(map(min, attributes["strides"], kernel))
    else:
        attributes["pads"] = [rng.randrange(size) for size in kernel * 2]
        attributes["dilations"] = [rng.randint(1, 1 + dilated) for _ in kernel]
    return attributes, [[rng.randint(7, 11) for _ in kernel] for _ in range(2)]


def check(op_type, channels, constants, attributes, images):
    first, second = (normal(batch, channels, *image) for batch, image in enumerate(images, 1))
    assert_agrees(*one_node(op_type, [first], constants, **attributes))
    model, feed = one_node(op_type, [first], constants, symbolic={0, *range(2, first.ndim)}, **attributes)
    assert_agrees(model, feed, {"x0": second})


@pytest.mark.parametrize("seed", SEEDS)
def test_conv(seed):
    rng = random.Random(seed)
    attributes, images = random_window(rng)
    groups, inputs, outputs = (rng.randint(1, 3) for _ in range(3))
    constants = [normal(groups * outputs, inputs, *attributes["kernel_shape"]) / 4, normal(groups * outputs)]
    check("Conv", groups * inputs, constants[: rng.randint(1, 2)], attributes | {"group": groups}, images)


@pytest.mark.parametrize("seed", SEEDS)
def test_conv_transpose(seed):
    rng = random.Random(seed)
    attributes, images = random_window(rng)
    groups, inputs, outputs = (rng.randint(1, 3) for _ in range(3))
    attributes |= {"group": groups, "output_padding": [rng.randrange(stride) for stride in attributes["strides"]]}
    constants = [normal(groups * inputs, outputs, *attributes["kernel_shape"]) / 4, normal(groups * outputs)]
    check("ConvTranspose", groups * inputs, constants[: rng.randint(1, 2)], attributes, images)


@pytest.mark.parametrize("seed", SEEDS)
@np.errstate(invalid="ignore")
def test_with_strict_math_a_transposed_convolution_multiplies_by_no_padding(seed):
    rng = random.Random(seed)
    attributes, (image, _) = random_window(rng)
    groups, inputs, outputs = (rng.randint(1, 3) for _ in range(3))
    x, filters = normal(2, groups * inputs, *image), normal(groups * inputs, outputs, *attributes["kernel_shape"]) / 4
    spoiled = x if seed % 4 else filters
    spoiled.flat[rng.randrange(spoiled.size)] = np.inf
    symbolic = range(2, x.ndim if seed % 2 else 2)
    model, feed = one_node("ConvTranspose", [x], [filters], symbolic=symbolic, group=groups, **attributes)
    assert_same(load(model, strict_math=True)(feed), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize("symbolic", [(), (2, 3)])
@np.errstate(invalid="ignore")
def test_with_strict_math_an_antialiasing_filter_reads_only_its_window(symbolic):
    x = normal(1, 1, 12, 12)
    x[0, 0, 5, 6] = np.inf
    model, feed = one_node(
        "Resize", [x], [None, None, i64([1, 1, 5, 7])], symbolic=symbolic, mode="linear", antialias=1
    )
    assert_same(load(model, strict_math=True)(feed), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_pool(op_type, seed):
    rng = random.Random(seed)
    extra = {"AveragePool": {"count_include_pad": seed % 2}, "LpPool": {"p": 1 + seed % 3}}.get(op_type, {})
    attributes, images = random_window(rng, dilated=not extra.get("count_include_pad"))
    check(op_type, 2, [], attributes | extra | {"ceil_mode": rng.randint(0, 1)}, images)


@pytest.mark.parametrize("order", [0, 1])
def test_a_large_window_finds_the_first_of_equal_maxima(order):
    attributes = f"kernel_shape=[5, 21], pads=[2, 10, 1, 9], strides=[2, 1], storage_order={order}"
    model = parse(f"(float[n, 3, h, w] x) => (y, places) {{ y, places = MaxPool<{attributes}>(x) }}")
    feed = {"x": np.round(normal(2, 3, 9, 14))}
    assert_same(load(model)(feed), onnxruntime_outputs(model, feed))
