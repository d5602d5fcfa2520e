"""MediaPipe's layers, and the functions of TensorFlow that its converter has no built-in operator for."""

import struct
from collections.abc import Callable, Sequence

from tensorkiln.core.dtypes import F32, I64
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.frontend.tflite.operators.layers import finished, require_rank, transposed, window_over
from tensorkiln.frontend.tflite.registry import Node, translates
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites import activations, transcendental
from tensorkiln.ops.composites.indexing import one_hot
from tensorkiln.ops.composites.statistics import position_of
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import pad
from tensorkiln.ops.primitives.reindex import move_axis, reindex, reshape
from tensorkiln.ops.primitives.window import Window, pool

_PADDINGS = {1: "SAME", 2: "VALID"}
_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "Acos": transcendental.acos,
    "Acosh": transcendental.acosh,
    "Asin": transcendental.asin,
    "Asinh": transcendental.asinh,
    "Atan": transcendental.atan,
    "Atanh": transcendental.atanh,
    "Cosh": transcendental.cosh,
    "Erf": ew.erf,
    "Erfc": transcendental.erfc,
    "Expm1": transcendental.expm1,
    "Log1p": transcendental.log1p,
    "Sinh": transcendental.sinh,
    "Softsign": activations.softsign,
    "Tan": transcendental.tan,
}


@translates(*(f"Flex{name}" for name in _FUNCTIONS), custom=True)
def function(x: Value, *, node: Node) -> Value:
    return _FUNCTIONS[node.operator.kind.removeprefix("Flex")](x)


def _struct_of_ints(data: bytes, count: int) -> tuple[int, ...]:
    """MediaPipe's options are the bytes of the C struct that the built-in operator of that kind has."""
    if len(data) < 4 * count:
        raise ModelError("its options are cut short")
    return struct.unpack_from(f"<{count}i", data)


@translates("Convolution2DTransposeBias", custom=True)
def transposed_with_bias(x: Value, filters: Value, bias: Value, *, custom_options: bytes) -> Value:
    require_rank(4, x, filters)
    padding, across, down = _struct_of_ints(custom_options, 3)
    options = {"padding": _PADDINGS.get(padding), "stride_w": across, "stride_h": down}
    axes = zip(x.shape[1:-1], (down, across), filters.shape[1:-1], strict=True)
    is_same = options["padding"] == "SAME"
    space = tuple(length * stride if is_same else (length - 1) * stride + size for length, stride, size in axes)
    return finished(transposed(x, move_axis(filters, 3, 0), space, options), bias, options)


_TILING = "The windows must tile the image, as in XNNPACK."


def _tiling(x: Value, data: bytes) -> Window:
    require_rank(4, x)
    padding, across, down, width, height, activation = _struct_of_ints(data, 6)
    if (across, down, activation) != (width, height, 0):
        raise UnsupportedError("its strides must equal its window, and it can have no activation")
    options = {"padding": _PADDINGS.get(padding), "stride_w": across, "stride_h": down}
    return window_over(x.shape[1:-1], (height, width), options)


@translates("MaxPoolingWithArgmax2D", custom=True, limits=_TILING)
def pool_with_places(x: Value, *, custom_options: bytes) -> Sequence[Value]:
    """A place counts the pixels of its window, as a float."""
    window = _tiling(x, custom_options)
    peaks, (height, width) = pool(Reducer.MAX, x, window), window.size
    padded = pad(x, [(0, 0), *window.padding, (0, 0)], F32.limits[0])
    under = reindex(
        padded,
        (height * width, *peaks.shape),
        lambda tap, image, row, column, channel: (
            image,
            row * height + tap // width,
            column * width + tap % width,
            channel,
        ),
    )
    return peaks, reshape(ew.cast(position_of(Reducer.MAX, under, 0), F32), peaks.shape)


@translates("MaxUnpooling2D", custom=True, limits=_TILING)
def unpool(x: Value, places: Value, *, custom_options: bytes) -> Value:
    (height, width), (images, rows, columns, channels) = _tiling(x, custom_options).size, x.shape
    spread = ew.where(one_hot(ew.cast(places, I64), height * width, 0, wrap=False), x, 0)
    return reindex(
        spread,
        (images, rows * height, columns * width, channels),
        lambda image, row, column, channel: (
            row % height * width + column % width,
            image,
            row // height,
            column // width,
            channel,
        ),
    )
