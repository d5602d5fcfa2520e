"""The operators that write elements by index."""

from typing import Literal

from tensorkiln.core.dtypes import I64
from tensorkiln.core.symbolic import Shape
from tensorkiln.frontend.onnx.operators.layers import window_over
from tensorkiln.frontend.onnx.registry import Ints, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import unpooling
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.primitives import scatter
from tensorkiln.ops.primitives.primitive import normalize_axis
from tensorkiln.ops.primitives.scatter import Combination


@translates("Scatter", 9)
def scatter_replacing(x: Value, indices: Value, updates: Value, *, axis: int = 0) -> Value:
    return scatter_elements(x, indices, updates, axis=axis)


@translates("ScatterElements", 11)
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Combination = "none"
) -> Value:
    return scatter.put_along_axis(x, indices, updates, normalize_axis(axis, x.rank), reduction)


@translates("ScatterND", 11)
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: Combination = "none") -> Value:
    return scatter.put_by_coordinates(x, indices, updates, reduction)


@translates("TensorScatter", 24)
def tensor_scatter(
    cache: Value,
    update: Value,
    write_indices: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    axis = normalize_axis(axis, cache.rank)
    starts = write_indices or full(cache.graph.constant(0, I64), cache.shape[:1])
    return scatter.put_runs(cache, starts, update, axis, wrap=mode == "circular")


@translates("MaxUnpool", 9)
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Shape | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_over(x.rank - 2, kernel_shape, strides, (), pads)
    axes = zip(x.shape[2:], window.strides, window.size, window.padding, strict=True)
    space = ((count - 1) * stride + size - before - after for count, stride, size, (before, after) in axes)
    return unpooling.unpool(x, indices, output_shape or (*x.shape[:2], *space))


@translates("Col2Im", 18)
def col2im(
    x: Value, image_shape: Shape, block_shape: Ints, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Value:
    return unpooling.fold(x, image_shape, window_over(len(image_shape), block_shape, strides, dilations, pads))
