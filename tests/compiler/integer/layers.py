"""Integer layers with the values that would saturate or overflow an inexact kernel, and their results from NumPy."""

import itertools

import numpy as np
from onnx import helper

from models import with_graph

_PRODUCTS = [((7,), 64, 33), ((2, 13), 67, 17), ((1,), 3, 1), ((5,), 4099, 8)]
"""Rows, depth and columns."""
_CONVOLUTIONS = [
    ((9, 11), 32, 20, (3, 3), 1, 1),
    ((12, 5), 3, 17, (5, 3), 2, 1),
    ((6, 6), 10, 6, (3, 3), 1, 2),
    ((7, 9), 5, 5, (3, 3), 1, 5),
    ((21,), 18, 16, (3,), 1, 1),
    ((5, 32), 3, 2, (3, 3), 2, 1),
]
"""The image, inputs, outputs, window, stride and groups."""


def extremes(random, shape, dtype):
    """Whole slices of the lowest and of the highest value, and a mixture with ordinary ones in the rest."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    array = np.where(random.random(shape) < 0.5, random.choice([low, high], shape), random.integers(low, high, shape))
    array[:1], array[1:2] = low, high
    return array.astype(dtype)


def convolved(x, filters, stride, groups):
    window = filters.shape[2:]
    padded = np.pad(x, [(0, 0), (0, 0), *((size // 2, size // 2) for size in window)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, window, range(2, x.ndim))
    patches = patches[:, :, *[slice(None, None, stride)] * len(window)]
    spec = "nchwyx,ocyx->nohw" if len(window) == 2 else "ncwx,ocx->now"
    pairs = zip(np.split(patches, groups, 1), np.split(filters, groups), strict=True)
    return np.concatenate([np.einsum(spec, *pair) for pair in pairs], 1)


def integer_model(seed=0):
    """One model with every layer side by side, its feed, and the exact outputs."""
    random, nodes, feed, constants, expected = np.random.default_rng(seed), [], {}, {}, {}
    types = itertools.cycle([(np.uint8, np.int8), (np.int8, np.int8), (np.uint8, np.uint8)])

    def add(kind, x, weights, weight_zero, reference, **attributes):
        n = len(nodes)
        zero = x.dtype.type(random.choice([np.iinfo(x.dtype).min, np.iinfo(x.dtype).max, 3]))
        (feed if n % 2 else constants)[f"z{n}"] = np.array(zero)
        feed[f"x{n}"], constants[f"w{n}"], constants[f"v{n}"] = x, weights, weight_zero
        nodes.append(helper.make_node(kind, [f"x{n}", f"w{n}", f"z{n}", f"v{n}"], [f"y{n}"], **attributes))
        expected[f"y{n}"] = reference(x.astype(np.int64) - zero, weights.astype(np.int64) - weight_zero).astype(
            np.int32
        )

    for (rows, depth, columns), (left, right) in zip(_PRODUCTS, types, strict=False):
        x, weights = extremes(random, (*rows, depth), left), extremes(random, (columns, depth), right).T
        add("MatMulInteger", x, weights, extremes(random, columns, right) * (columns == 17), np.matmul)
    for (image, inputs, outputs, window, stride, groups), (left, right) in zip(_CONVOLUTIONS, types, strict=False):
        x, filters = (
            extremes(random, (3, inputs, *image), left),
            extremes(random, (outputs, inputs // groups, *window), right),
        )
        add(
            "ConvInteger",
            x,
            filters,
            np.array(128 * (right == np.uint8), right),
            lambda x, filters, stride=stride, groups=groups: convolved(x, filters, stride, groups),
            pads=[size // 2 for size in window] * 2,
            strides=[stride] * len(window),
            group=groups,
        )
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feed.items()
    ]
    graph = helper.make_graph(
        nodes, "integers", inputs, [helper.make_empty_tensor_value_info(name) for name in expected]
    )
    return with_graph(graph, 13, constants), feed, expected
