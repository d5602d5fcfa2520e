"""The fused operators that ONNX Runtime's optimisers write, taken apart again. The passes fuse them anew."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from tensorkiln.core.dtypes import F32, I32, DType
from tensorkiln.core.errors import ModelError
from tensorkiln.frontend.onnx.operators.layers import conv, gemm, layer_norm
from tensorkiln.frontend.onnx.registry import Floats, contrib, with_attributes_of
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites import activations, norms
from tensorkiln.ops.composites.grids import full, positions
from tensorkiln.ops.composites.indexing import take
from tensorkiln.ops.composites.shaping import squeeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.conversions import convert
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.primitive import normalize_axis
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import move_axis

Activation = Literal[
    "",
    "Clip",
    "Elu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Relu",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
]
_ACTIVATIONS: dict[Activation, tuple[Callable[..., Value], int]] = {
    "": (lambda x: x, 0),
    "Clip": (activations.clip, 2),
    "Elu": (activations.elu, 1),
    "HardSigmoid": (activations.hard_sigmoid, 2),
    "HardSwish": (ew.hard_swish, 0),
    "LeakyRelu": (activations.leaky_relu, 1),
    "Relu": (activations.relu, 0),
    "Selu": (lambda x, alpha, gamma: ew.multiply(activations.elu(x, alpha), gamma), 2),
    "Sigmoid": (ew.sigmoid, 0),
    "Softplus": (activations.softplus, 0),
    "Softsign": (activations.softsign, 0),
    "Tanh": (ew.tanh, 0),
}
"""Each with the number of its parameters."""


def plus(x: Value, term: Value | None) -> Value:
    return x if term is None else ew.add(x, term)


@contrib("Gelu")
def gelu(x: Value) -> Value:
    return ew.gelu(x)


@contrib("BiasGelu")
def bias_gelu(x: Value, bias: Value) -> Value:
    return ew.gelu(ew.add(x, bias))


@contrib("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ew.gelu_tanh(plus(x, bias))


@contrib("QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha)


@contrib("FusedMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Value:
    def arranged(x: Value, rows_come_first: bool, is_transposed: bool) -> Value:
        x = move_axis(x, 0, -2) if rows_come_first and x.rank > 2 else x
        return move_axis(x, -1, -2) if is_transposed and x.rank > 1 else x

    y = matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return y if alpha == 1 else ew.multiply(y, alpha)


@contrib("FusedGemm")
@with_attributes_of(gemm)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    settings = [each for each in (activation_alpha, activation_beta, activation_gamma) if each is not None]
    return _activated(gemm(a, b, c, **attributes), activation, settings)


def _activated(x: Value, activation: Activation, settings: Sequence[float]) -> Value:
    activate, count = _ACTIVATIONS[activation]
    if len(settings) < count:
        raise ModelError(f"{activation} takes {count} parameters, not {len(settings)}")
    return activate(x, *settings[:count])


@contrib("FusedConv")
@with_attributes_of(conv)
def fused_conv(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: Activation = "",
    activation_params: Floats = (),
    **attributes: Any,
) -> Value:
    y = conv(x, filters, bias, **attributes)
    return _activated(plus(y, residual), activation, activation_params)


# ONNX Runtime puts these two in the standard's domain.
contrib("LayerNormalization", "In any opset.", domain="")(layer_norm)


@contrib("SimplifiedLayerNormalization", domain="")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DType = F32
) -> Sequence[Value]:
    deviation = norms.root_mean_square(x, range(normalize_axis(axis, x.rank), x.rank), epsilon)
    y = ew.multiply(ew.cast(ew.divide(x, deviation), scale.dtype), scale)
    return y, convert(ew.divide(1, deviation), stash_type)


@contrib("SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Value]:
    # The bias goes first, so that it joins the product that made `x`.
    total = ew.add(plus(x, bias), skip)
    normal, center, deviation = norms.standardize(total, [total.rank - 1], epsilon)
    return plus(ew.multiply(normal, scale), shift), ew.cast(center, F32), ew.cast(ew.divide(1, deviation), F32), total


@contrib("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> Sequence[Value]:
    total = ew.add(plus(x, bias), skip)
    y, inverse_deviation = rms_norm(total, scale, epsilon=epsilon)
    return y, full(x.graph.constant(0, F32), inverse_deviation.shape), inverse_deviation, total


@contrib("EmbedLayerNormalization")
def embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Sequence[Value]:
    batch, length = ids.shape
    total = ew.add(take(words, ids, 0), take(places, position_ids or positions(ids.graph, length), 0))
    total = plus(total, segments and segment_ids and take(segments, segment_ids, 0))
    if mask is None:
        lengths = full(ids.graph.constant(0, I32), (batch,))
    else:
        lengths = squeeze(reduce(Reducer.SUM, ew.cast(ew.equal(mask, 1), I32), [1]), [1])
    return ew.add(ew.multiply(norms.standardize(total, [2], epsilon).result, scale), shift), lengths, total
