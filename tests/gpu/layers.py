"""Generators of layers that are large enough for whole tiles, several steps along the depth, slices and split-K."""

import numpy as np

from schedules.graph_generators import finished, image_shape, source, window_of
from tensorkiln.core.dtypes import BOOL, F32, U8
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.attention import Adjustment, Attention
from tensorkiln.ops.primitives.integer import IntegerConv, IntegerMatMul, packed
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.window import conv


def product(s):
    batch, depth = s.pick([], [], [s.edge(2)]), s.pick(16, 20, 72, 200, 259, 768)
    left = source(s, *batch, s.free(8, 16, 32), depth)
    shape = depth, s.pick(8, 24, 30, 64, 65, 136)
    return finished(s, matmul(left, s.pick(lambda: s.weights(*shape), lambda: source(s, *batch, *shape))()))


def free_depth(s):
    depth = s.free(16, 64, 128, least=16)
    return finished(s, matmul(source(s, s.free(16), depth), source(s, depth, s.free(8, 32))))


def convolution(s):
    window, groups, inputs = window_of(s, s.pick(1, 2, 2)), s.pick(1, 1, 2), s.pick(3, 6, 16, 40, 64)
    filters = s.weights(groups * s.pick(8, 20, 64), inputs, *window.size)
    return finished(s, conv(source(s, *image_shape(s, window), groups * inputs), filters, window, groups))


def attention(s):
    batch, group, depth, features = s.pick([], [s.free(2)]), s.pick(1, 3), s.pick(8, 32, 40, 64), s.pick(16, 24, 64)
    queries, keys = s.free(1, 16, 32), s.free(16, 32, 64) or 1
    operands = [source(s, *batch, group, queries, depth), source(s, *batch, 1, depth, keys)]
    operands += [source(s, *batch, 1, keys, features), s.graph.constant(depth**-0.5, F32)]
    adjustments, mask_shape = [Adjustment(ew.multiply, (None, 0))], [*batch, 1, s.pick(queries, 1), keys]
    match s.pick("none", "added", "selected"):
        case "added":
            operands.append(s.operand(*mask_shape))
            adjustments.append(Adjustment(ew.add, (None, 1)))
        case "selected":
            operands += [s.input(*mask_shape, dtype=BOOL, edit=_mask_early_keys), s.graph.constant(-np.inf, F32)]
            adjustments.append(Adjustment(ew.where, (1, None, 2)))
    return finished(s, s.graph.add(Attention(tuple(adjustments), s.pick(False, True)), *operands))


def _mask_early_keys(allowed):
    """So that whole tiles and slices have no key that counts, and the last row has none at all."""
    allowed[..., :40] = False
    allowed[..., 1:, :][..., -1:, :] = False


def _integer_operands(s, *shape):
    weights = s.random.integers(-128, 128, shape)
    totals = weights.sum(tuple(range(len(shape) > 2, len(shape) - 1))).ravel().astype(np.int32)
    return s.graph.constant(packed(weights, 8)), s.graph.constant(totals)


def integer_product(s):
    depth = s.pick(7, 32, 100, 528)
    operands = _integer_operands(s, depth, s.pick(8, 30, 64))
    return s.graph.add(IntegerMatMul(has_small_pairs=False), s.input(s.free(16, 32), depth, dtype=U8), *operands)


def integer_convolution(s):
    window, groups, inputs = window_of(s, 2), s.pick(1, 1, 2), s.pick(3, 8, 32, 48)
    x = s.input(*image_shape(s, window), groups * inputs, dtype=U8)
    fill = s.pick(s.graph.constant(0, U8), s.graph.constant(131, U8), s.input(dtype=U8))
    operands = _integer_operands(s, groups, *window.size, inputs, s.pick(8, 20, 32))
    return s.graph.add(IntegerConv(window, 32, has_small_pairs=False), x, *operands, fill)
