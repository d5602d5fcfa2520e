"""Pools and resizing."""

from tensorkiln.core.dtypes import F32, U8
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, maximum
from tensorkiln.frontend.tflite.operators.activations import activated, clamped
from tensorkiln.frontend.tflite.operators.layers import require_rank, window_over
from tensorkiln.frontend.tflite.registry import Node, on_levels, translates
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites import pooling
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.composites.quantized import resampling as quantized
from tensorkiln.ops.composites.resize import Alignment, Sampling, Stretch, resize
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.window import Window


def _window(x: Value, node: Node) -> Window:
    require_rank(4, x)
    options = node.operator.options
    return window_over(x.shape[1:-1], (options["filter_height"], options["filter_width"]), options)


@translates("AVERAGE_POOL_2D")
def average_pool(x: Value, *, node: Node, fused_activation_function: str) -> Value:
    return activated(pooling.average_pool(x, _window(x, node)), fused_activation_function)


@on_levels("AVERAGE_POOL_2D")
def average_pool_levels(x: Value, *, node: Node) -> Value:
    return quantized.average_pool(x, _window(x, node), clamped(node))


@translates("MAX_POOL_2D")
def max_pool(x: Value, *, node: Node, fused_activation_function: str) -> Value:
    reducer = Reducer.MAX_NUMBER if x.dtype.is_float else Reducer.MAX
    return activated(pooling.pool(reducer, x, _window(x, node)), fused_activation_function)


@on_levels("MAX_POOL_2D")
def max_pool_levels(x: Value, *, node: Node) -> Value:
    largest, limits = pooling.pool(Reducer.MAX, x, _window(x, node)), clamped(node).limits
    return largest if limits == x.dtype.limits else clip(largest, *limits)


@translates("L2_POOL_2D")
def l2_pool(x: Value, *, node: Node, fused_activation_function: str) -> Value:
    return activated(ew.sqrt(pooling.average_pool(ew.multiply(x, x), _window(x, node))), fused_activation_function)


def _lengths(x: Value, size: Shape) -> tuple[Size, Size]:
    require_rank(4, x)
    if len(size) != 2:
        raise ModelError(f"the new size must be a height and a width, not {list(size)}")
    x.graph.require(size[0] - 1, "the new height must be positive")
    x.graph.require(size[1] - 1, "the new width must be positive")
    return size[0], size[1]


def _stretches(x: Value, size: Shape, align_corners: bool) -> list[Stretch]:
    """Positions are multiplied by a step that is rounded to float32, which decides the ties."""

    def step(old: Size, new: Size) -> Value:
        lengths = (old - 1, maximum(new - 1, 1)) if align_corners else (old, new)
        return ew.divide(*(ew.cast(x.graph.sizes(length), F32) for length in lengths))

    return [Stretch(axis, new, step=step(x.shape[axis], new)) for axis, new in enumerate(_lengths(x, size), 1)]


@translates("RESIZE_BILINEAR", limits="On uint8 it blends in float32, and may differ from LiteRT by a step.")
def bilinear(x: Value, size: Shape, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    alignment: Alignment = "half_pixel" if half_pixel_centers else "asymmetric"
    return resize(x, _stretches(x, size, align_corners), Sampling("linear", alignment))


@on_levels("RESIZE_BILINEAR")
def bilinear_levels(
    x: Value, size: Shape, *, node: Node, align_corners: bool = False, half_pixel_centers: bool = False
) -> Value:
    if x.dtype != U8:
        return quantized.bilinear(x, _lengths(x, size), align_corners, half_pixel_centers, node.encoding)
    blended = bilinear(ew.cast(x, F32), size, align_corners=align_corners, half_pixel_centers=half_pixel_centers)
    return ew.cast(ew.add(blended, 0.5), U8)


@translates("RESIZE_NEAREST_NEIGHBOR", moves=True)
def nearest(x: Value, size: Shape, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    alignment: Alignment = "tf_half_pixel_for_nn" if half_pixel_centers else "asymmetric"
    sampling = Sampling("nearest", alignment, "round_prefer_ceil" if align_corners else "floor")
    return resize(x, _stretches(x, size, align_corners), sampling)
