"""Products, convolutions, pools and norms. ONNX puts channels first, and the windowed operators want them last."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from tensorkiln.core.dtypes import F32, DType
from tensorkiln.core.errors import ModelError, SymbolicSizeError, UnsupportedError
from tensorkiln.core.indexing import is_static, static_shape
from tensorkiln.core.symbolic import Size, ceil_div, maximum
from tensorkiln.frontend.onnx.registry import Ints, Node, translates, with_attributes_of
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites import norms, pooling
from tensorkiln.ops.composites.conv_transpose import conv_transpose
from tensorkiln.ops.composites.deform_conv import deform_conv
from tensorkiln.ops.composites.einsum import einsum
from tensorkiln.ops.composites.shaping import along_axis
from tensorkiln.ops.primitives import window
from tensorkiln.ops.primitives.conversions import convert
from tensorkiln.ops.primitives.elementwise import add, cast, divide, multiply
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.movement import Padding
from tensorkiln.ops.primitives.primitive import normalize_axis
from tensorkiln.ops.primitives.reindex import move_axis, reshape
from tensorkiln.ops.primitives.window import Window

AutoPad: TypeAlias = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


@translates("MatMul")
def matrix_product(a: Value, b: Value) -> Value:
    return matmul(a, b)


@translates("Einsum", 12)
def einstein_sum(*operands: Value, equation: str) -> Value:
    return einsum(equation, operands)


@translates("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    if b.rank != 2:
        raise ModelError(f"its second input must be a matrix, not {b.type}")
    if not a.dtype.is_float and (alpha % 1 or beta % 1):
        raise UnsupportedError("a fractional alpha or beta is not implemented for integers")
    y = matmul(move_axis(a, -1, -2) if transA and a.rank > 1 else a, move_axis(b, -1, -2) if transB else b)
    y = y if alpha == 1 else multiply(y, alpha)
    return y if c is None or beta == 0 else add(y, c if beta == 1 else multiply(c, beta))


def window_over(count: int, size: Ints, strides: Ints, dilations: Ints, pads: Ints) -> Window:
    """The window that these attributes describe, on `count` spatial axes."""
    if len(size) != count or len(pads) not in (0, 2 * count):
        raise ModelError(f"a kernel of {list(size)} with pads {list(pads)} does not fit {count} spatial axes")
    if min(pads, default=0) < 0:
        raise ModelError(f"the pads must not be negative: {list(pads)}")
    padding = tuple(zip(pads[:count], pads[count:], strict=True)) or ((0, 0),) * count
    return Window(size, strides or (1,) * count, dilations or (1,) * count, padding)


def _shared_out(totals: Sequence[Size], auto_pad: AutoPad) -> Padding:
    halves = [(total // 2, total - total // 2) for total in totals]
    return tuple((less, more) if auto_pad == "SAME_UPPER" else (more, less) for less, more in halves)


def _auto_padded(x: Value, plain: Window, auto_pad: AutoPad) -> Window:
    if auto_pad in ("NOTSET", ""):
        return plain
    axes = zip(x.shape[2:], plain.strides, plain.reach, strict=True)
    totals = [0 if auto_pad == "VALID" else maximum((ceil_div(n, s) - 1) * s + reach - n, 0) for n, s, reach in axes]
    return Window(plain.size, plain.strides, plain.dilations, _shared_out(totals, auto_pad))


def _kernel_shape(filters: Value, declared: Ints) -> Ints:
    if not is_static(filters.shape):
        raise SymbolicSizeError(f"the filters must have a fixed shape, not {filters.type}; fix it with shapes=")
    if declared and declared != filters.shape[2:]:
        raise ModelError(f"kernel_shape is {list(declared)}, but the filters are {filters.type}")
    return static_shape(filters.shape[2:])


@translates("Conv")
def conv(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    size = _kernel_shape(filters, kernel_shape)
    sliding = _auto_padded(x, window_over(x.rank - 2, size, strides, dilations, pads), auto_pad)
    y = window.conv(move_axis(x, 1, -1), filters, sliding, group)
    return move_axis(y if bias is None else add(y, along_axis(bias, y, y.rank - 1)), -1, 1)


@translates("DeformConv", 19)
def deformable_conv(
    x: Value,
    filters: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    sliding = window_over(x.rank - 2, _kernel_shape(filters, kernel_shape), strides, dilations, pads)
    y = deform_conv(x, filters, offsets, mask, sliding, group, offset_group)
    return y if bias is None else add(y, along_axis(bias, y, 1))


@translates("ConvTranspose")
def transposed_conv(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    size = _kernel_shape(filters, kernel_shape)
    plain = window_over(x.rank - 2, size, strides, dilations, () if auto_pad == "VALID" else pads)
    space, extra, crop = x.shape[2:], output_padding or (0,) * (x.rank - 2), plain.padding
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(space) :] or [n * stride for n, stride in zip(space, plain.strides, strict=True)]
        axes = zip(space, plain.strides, plain.reach, extra, wanted, strict=True)
        totals = [stride * (n - 1) + reach + more - size for n, stride, reach, more, size in axes]
        # A result that is asked to be larger than the filters reach grows at its end.
        shared = _shared_out([maximum(total, 0) for total in totals], auto_pad)
        crop = tuple((before, total - before) for (before, _), total in zip(shared, totals, strict=True))
    crop = tuple((before, after - more) for (before, after), more in zip(crop, extra, strict=True))
    sliding = Window(plain.size, plain.strides, plain.dilations, crop)
    return move_axis(conv_transpose(move_axis(x, 1, -1), filters, bias, sliding, group), -1, 1)


def _pool_window(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Window:
    return _auto_padded(x, window_over(x.rank - 2, kernel_shape, strides, dilations, pads), auto_pad)


@translates("MaxPool")
@with_attributes_of(_pool_window)
def max_pool(
    x: Value, *, node: Node, ceil_mode: bool = False, storage_order: Literal[0, 1] = 0, **attributes: Any
) -> Sequence[Value]:
    sliding = _pool_window(x, **attributes)
    image = move_axis(x, 1, -1)
    results = [pooling.pool(Reducer.MAX, image, sliding, ceil_mode)]
    if node.outputs > 1:
        results.append(pooling.max_pool_indices(image, sliding, ceil_mode, column_major=storage_order == 1))
    return [move_axis(result, -1, 1) for result in results]


@translates("AveragePool", limits="Not dilations, ceil_mode and count_include_pad all at once.")
@with_attributes_of(_pool_window)
def average_pool(x: Value, *, ceil_mode: bool = False, count_include_pad: bool = False, **attributes: Any) -> Value:
    sliding = _pool_window(x, **attributes)
    if ceil_mode and count_include_pad and max(sliding.dilations) > 1 and max(sliding.strides) > 1:
        raise UnsupportedError(
            "with dilations, ceil_mode and count_include_pad, the standard and ONNX Runtime disagree on the divisor"
        )
    return move_axis(pooling.average_pool(move_axis(x, 1, -1), sliding, ceil_mode, count_include_pad), -1, 1)


@translates("LpPool")
@with_attributes_of(_pool_window)
def lp_pool(x: Value, *, ceil_mode: bool = False, p: int = 2, **attributes: Any) -> Value:
    sliding = _pool_window(x, **attributes)
    return move_axis(pooling.lp_pool(move_axis(x, 1, -1), sliding, ceil_mode, p), -1, 1)


@translates("BatchNormalization", limits="Inference only.")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    node: Node,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: bool = False,
) -> Value:
    # Before opset 14, asking for the statistics is what selects training.
    if training_mode or node.outputs > 1:
        raise UnsupportedError("training mode is not implemented; export the model in evaluation mode")
    # A vector is a batch with one channel.
    batch = reshape(x, (*x.shape, 1)) if x.rank == 1 and scale.shape == (1,) else x
    return reshape(norms.batch_norm(batch, scale, bias, mean, variance, epsilon), x.shape)


@translates("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return norms.scale_channels(norms.standardize(x, range(2, x.rank), epsilon).result, scale, bias)


@translates("GroupNormalization", 18)
def group_norm_scaled_by_group(x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5) -> Value:
    per_channel = (norms.spread_over_groups(vector, x.shape[1]) for vector in (scale, bias))
    return norms.scale_channels(norms.group_norm(x, num_groups, epsilon), *per_channel)


# `stash_type` asks for statistics of at least that precision, and no arithmetic here has less than float32.
@translates("GroupNormalization", 21)
def group_norm(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: DType = F32
) -> Value:
    return norms.scale_channels(norms.group_norm(x, num_groups, epsilon), scale, bias)


@translates("LayerNormalization", 17)
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DType = F32
) -> Sequence[Value]:
    normal, mean, deviation = norms.standardize(x, range(normalize_axis(axis, x.rank), x.rank), epsilon)
    y = multiply(normal, scale)
    return y if bias is None else add(y, bias), convert(mean, stash_type), convert(divide(1, deviation), stash_type)


@translates("RMSNormalization", 23)
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DType = F32) -> Value:
    normal = divide(x, norms.root_mean_square(x, range(normalize_axis(axis, x.rank), x.rank), epsilon))
    return multiply(cast(normal, scale.dtype), scale)


@translates("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    return norms.unit_length(x, normalize_axis(axis, x.rank), p)


@translates("MeanVarianceNormalization", since=9)
def mean_variance_norm(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    return norms.mean_variance_norm(x, [normalize_axis(axis, x.rank) for axis in axes or range(x.rank)], epsilon)


@translates("LRN")
def local_response_norm(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    return norms.local_response_norm(x, size, alpha, beta, bias)
