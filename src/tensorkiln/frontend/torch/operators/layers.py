"""Products, convolutions, pools and norms. PyTorch puts channels first, and the windowed operators want them last."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from tensorkiln.core.dtypes import I64
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.indexing import is_static, static_shape
from tensorkiln.core.symbolic import Shape, product
from tensorkiln.frontend.torch.operators.arithmetic import scaled
from tensorkiln.frontend.torch.registry import TRAINING, Ints, Sizes, translates
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites import norms, pooling, unpooling
from tensorkiln.ops.composites.arithmetic import remainder
from tensorkiln.ops.composites.conv_transpose import conv_transpose
from tensorkiln.ops.composites.einsum import einsum
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.composites.indexing import take
from tensorkiln.ops.composites.shaping import along_axis, split, squeeze, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives import window
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reduce import mean, reduce
from tensorkiln.ops.primitives.reindex import move_axis
from tensorkiln.ops.primitives.window import Window

translates("matmul", "mm", "bmm", "mv", "dot")(matmul)
translates("einsum")(lambda equation, operands, path=None: einsum(equation, operands))


def affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = ew.multiply(x, ew.cast(weight, x.dtype)) if weight else x
    return ew.add(x, ew.cast(bias, x.dtype)) if bias else x


@translates("linear")
def linear(x: Value, weight: Value, bias: Value | None) -> Value:
    return affine(matmul(x, move_axis(weight, 0, -1)), None, bias)


@translates("addmm", "baddbmm", "addmv")
def add_product(c: Value, a: Value, b: Value, *, beta: float, alpha: float) -> Value:
    y = scaled(matmul(a, b), alpha)
    return y if beta == 0 else ew.add(y, scaled(c, beta))


@translates("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_product(rows: Value, matrices: Value, ends: Value | None, bias: Value | None = None, *_: object) -> Value:
    """The experts of a mixture: each matrix multiplies the rows up to its end. Any rows after the last give zeros."""
    graph, count = rows.graph, matrices.shape[0]
    if not ends or bias or (rows.rank, matrices.rank) != (2, 3) or not isinstance(count, int):
        raise UnsupportedError("only groups of rows are implemented, with a fixed number of matrices and no bias")
    stops = [graph.measure(take(ew.cast(ends, I64), graph.sizes(n), 0), "rows", rows.shape[0]) for n in range(count)]
    *groups, rest = split(rows, 0, [stop - start for start, stop in pairwise([0, *stops, rows.shape[0]])])
    products = [matmul(group, take(matrices, graph.sizes(n), 0)) for n, group in enumerate(groups)]
    return concat([*products, full(graph.constant(0, rows.dtype), (rest.shape[0], matrices.shape[2]))], 0)


def _each(sizes: Sizes, count: int) -> tuple[int, ...]:
    """One size stands for all the axes."""
    if not is_static(tuple(sizes)):
        raise UnsupportedError(f"a window must have a fixed size, not {list(sizes)}; fix it with shapes=")
    return static_shape(tuple(sizes)) * (count // len(sizes))


def _window(count: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)) -> Window:
    pairs = tuple((amount, amount) for amount in _each(padding, count))
    return Window(_each(size, count), _each(stride or size, count), _each(dilation, count), pairs)


def channels_last(x: Value, count: int, layer: Callable[[Value], Value]) -> Value:
    """A layer over `count` spatial axes. The batch axis may be missing."""
    if x.rank == count + 1:
        return squeeze(channels_last(unsqueeze(x, [0]), count, layer), [0])
    return move_axis(layer(move_axis(x, 1, -1)), -1, 1)


@translates("convolution", "_convolution")
def convolution(
    x: Value,
    filters: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *for_cudnn: bool,
) -> Value:
    count = filters.rank - 2
    sliding = _window(count, filters.shape[2:], stride, padding, dilation)
    if not transposed:
        return channels_last(x, count, lambda image: affine(window.conv(image, filters, sliding, groups), None, bias))
    ends = zip(sliding.padding, _each(output_padding, count), strict=True)
    crop = Window(sliding.size, sliding.strides, sliding.dilations, tuple((a, b - more) for (a, b), more in ends))
    return channels_last(x, count, lambda image: conv_transpose(image, filters, bias, crop, groups))


def max_pool(count: int, x: Value, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool) -> Value:
    sliding = _window(count, size, stride, padding, dilation)
    return channels_last(x, count, lambda image: pooling.pool(Reducer.MAX, image, sliding, ceil_mode))


def max_pool_with_indices(
    count: int, x: Value, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Sequence[Value]:
    sliding = _window(count, size, stride, padding, dilation)
    places = channels_last(x, count, lambda image: pooling.max_pool_indices(image, sliding, ceil_mode, False))
    within_plane = remainder(places, x.graph.sizes(product(x.shape[-count:])))
    return max_pool(count, x, size, stride, padding, dilation, ceil_mode), within_plane


def average_pool(
    count: int,
    x: Value,
    size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Value:
    sliding = _window(count, size, stride, padding)
    if divisor:
        totals = channels_last(x, count, lambda image: pooling.pool(Reducer.SUM, image, sliding, ceil_mode))
        return ew.divide(totals, divisor)
    return channels_last(x, count, lambda image: pooling.average_pool(image, sliding, ceil_mode, count_padding))


def adaptive_pool(reducer: Reducer, x: Value, sizes: Sizes) -> Value:
    """Bin `i` of `n` covers an axis from the floor of `i / n` of its length to the ceiling of `(i + 1) / n`."""
    count = len(sizes)
    axes, space = range(x.rank - count, x.rank), x.shape[-count:]
    if all(size == 1 for size in sizes):
        return mean(x, axes) if reducer is Reducer.SUM else reduce(reducer, x, axes)
    if is_static((*space, *sizes)) and all(size and old % size == 0 for old, size in zip(space, sizes, strict=True)):
        sliding = _window(count, [old // size for old, size in zip(space, sizes, strict=True)], (), (0,))
        layer = pooling.average_pool if reducer is Reducer.SUM else partial(pooling.pool, reducer)
        return channels_last(x, count, lambda image: layer(image, sliding))
    for axis, size in zip(axes, sizes, strict=True):
        old, new = x.graph.sizes(x.shape[axis]), x.graph.sizes(size)
        bins, at = positions(x.graph, size, axis, x.rank + 1), positions(x.graph, x.shape[axis], axis + 1, x.rank + 1)
        starts_in_time = ew.less(ew.multiply(bins, old), ew.multiply(ew.add(at, 1), new))
        inside = ew.bit_and(starts_in_time, ew.less(ew.multiply(at, new), ew.multiply(ew.add(bins, 1), old)))
        terms = ew.where(inside, unsqueeze(x, [axis]), 0 if reducer is Reducer.SUM else x.dtype.limits[0])
        x = reduce(reducer, terms, [axis + 1])
        if reducer is Reducer.SUM:
            x = ew.divide(x, reduce(Reducer.SUM, ew.cast(inside, x.dtype), [axis + 1]))
        x = squeeze(x, [axis + 1])
    return x


for _count in (1, 2, 3):
    translates(f"max_pool{_count}d")(partial(max_pool, _count))
    translates(f"max_pool{_count}d_with_indices")(partial(max_pool_with_indices, _count))
    translates(f"avg_pool{_count}d")(partial(average_pool, _count))
    translates(f"adaptive_avg_pool{_count}d", f"_adaptive_avg_pool{_count}d")(partial(adaptive_pool, Reducer.SUM))
    translates(f"adaptive_max_pool{_count}d")(lambda x, sizes: [adaptive_pool(Reducer.MAX, x, sizes)])


@translates("col2im")
def fold(x: Value, image: Shape, size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Value:
    if x.rank == 2:
        return squeeze(fold(unsqueeze(x, [0]), image, size, dilation, padding, stride), [0])
    return unpooling.fold(x, tuple(image), _window(2, size, stride, padding, dilation))


def _per_channel(x: Value, weight: Value | None, bias: Value | None) -> Value:
    return affine(x, weight and along_axis(weight, x, 1), bias and along_axis(bias, x, 1))


@translates("_native_batch_norm_legit_no_training")
def batch_norm(
    x: Value, weight: Value | None, bias: Value | None, center: Value, variance: Value, momentum: float, epsilon: float
) -> Sequence[Value]:
    one, zero = (full(x.graph.constant(number, x.dtype), center.shape) for number in (1, 0))
    return [norms.batch_norm(x, weight or one, bias or zero, center, variance, epsilon)]


@translates("_native_batch_norm_legit.no_stats")
def norm_over_batch(
    x: Value, weight: Value | None, bias: Value | None, training: bool, momentum: float, epsilon: float
) -> Sequence[Value]:
    """It keeps no statistics, so it is the same in either mode. Instance norms arrive as this."""
    return [_per_channel(norms.standardize(x, [0, *range(2, x.rank)], epsilon).result, weight, bias)]


@translates("_native_batch_norm_legit_functional", "_batch_norm_with_update_functional", "native_dropout")
def refuse_training(*arguments: object) -> Value:
    raise UnsupportedError(TRAINING)


@translates("group_norm")
def group_norm(x: Value, groups: int, weight: Value | None, bias: Value | None, epsilon: float, _: bool) -> Value:
    return _per_channel(norms.group_norm(x, groups, epsilon), weight, bias)


@translates("native_group_norm")
def native_group_norm(x: Value, weight: Value | None, bias: Value | None, *rest: int) -> Sequence[Value]:
    *_, groups, epsilon = rest
    return [group_norm(x, groups, weight, bias, epsilon, False)]


@translates("native_layer_norm")
def native_layer_norm(x: Value, row: Sizes, weight: Value | None, bias: Value | None, epsilon: float) -> list[Value]:
    normal, center, deviation = norms.standardize(x, range(x.rank - len(row), x.rank), epsilon)
    return [affine(normal, weight, bias), center, ew.divide(1, deviation)]


@translates("layer_norm")
def layer_norm(x: Value, row: Sizes, weight: Value | None, bias: Value | None, epsilon: float, _: bool) -> Value:
    return native_layer_norm(x, row, weight, bias, epsilon)[0]


@translates("rms_norm")
def rms_norm(x: Value, row: Sizes, weight: Value | None, epsilon: float | None) -> Value:
    epsilon = float(np.finfo(x.dtype.numpy).eps) if epsilon is None else epsilon
    return affine(ew.divide(x, norms.root_mean_square(x, range(x.rank - len(row), x.rank), epsilon)), weight, None)
