"""Reductions, scans, sorting and normalisation."""

from collections.abc import Sequence

from tensorkiln.core.dtypes import F64, I32, I64
from tensorkiln.frontend.tflite.operators.activations import last_axis
from tensorkiln.frontend.tflite.operators.layers import require_rank
from tensorkiln.frontend.tflite.registry import WITHIN_A_STEP, Ints, Node, on_levels, translates
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites import norms, selection, statistics
from tensorkiln.ops.composites.indexing import pick_along_axis
from tensorkiln.ops.composites.quantized import arithmetic as quantized
from tensorkiln.ops.composites.quantized.tensors import Quantized
from tensorkiln.ops.composites.shaping import squeeze, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.primitive import normalize_axis
from tensorkiln.ops.primitives.reduce import mean, reduce
from tensorkiln.ops.primitives.reindex import move_axis
from tensorkiln.ops.primitives.scan import scan
from tensorkiln.ops.primitives.sort import sort_order

_PICKING = {"REDUCE_ALL": Reducer.MIN, "REDUCE_ANY": Reducer.MAX, "REDUCE_MAX": Reducer.MAX, "REDUCE_MIN": Reducer.MIN}
_REDUCERS = _PICKING | {"REDUCE_PROD": Reducer.PRODUCT, "SUM": Reducer.SUM}
_SHORTEST_LENGTH = 1e-6
"""L2_NORMALIZATION divides by at least this."""


def _distinct(axes: Ints, x: Value) -> list[int]:
    return sorted({normalize_axis(axis, x.rank) for axis in axes}) if x.rank else []


@on_levels(*_PICKING)
@translates("REDUCE_PROD", limits=WITHIN_A_STEP)
@translates("SUM", *_PICKING)
def reduction(x: Value, axes: Ints, *, node: Node, keep_dims: bool = False) -> Value:
    result = reduce(_REDUCERS[node.operator.kind], x, _distinct(axes, x))
    return result if keep_dims else squeeze(result, _distinct(axes, x))


@translates("MEAN")
def average(x: Value, axes: Ints, *, keep_dims: bool = False) -> Value:
    result = ew.cast(mean(x if x.dtype.is_float else ew.cast(x, I64), _distinct(axes, x)), x.dtype)
    return result if keep_dims else squeeze(result, _distinct(axes, x))


@on_levels("MEAN", "SUM")
def total_levels(x: Quantized, axes: Ints, *, node: Node, keep_dims: bool = False) -> Value:
    chosen = _distinct(axes, x.levels)
    result = quantized.total(x, chosen, node.encoding, is_mean=node.operator.kind == "MEAN")
    return result if keep_dims else squeeze(result, chosen)


@translates("ARG_MAX", "ARG_MIN", moves=True)
def position_of_extreme(x: Value, axis: int, *, node: Node) -> Value:
    extreme, axis = Reducer.MAX if node.operator.kind == "ARG_MAX" else Reducer.MIN, normalize_axis(axis, x.rank)
    return ew.cast(squeeze(statistics.position_of(extreme, x, axis), [axis]), node.dtype)


@translates("CUMSUM")
def running_sum(x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return scan(Reducer.SUM, x, normalize_axis(axis, x.rank), exclusive, reverse)


@translates("TOPK_V2", moves=True)
def top_k(x: Value, k: Value, *, node: Node) -> Sequence[Value]:
    axis = last_axis(x)
    count = x.graph.measure(squeeze(ew.cast(k, I64), range(k.rank)), "k", x.shape[axis])
    order = sort_order(x, axis, count, descending=True)
    return pick_along_axis(x, order, axis), ew.cast(order, node.operator.outputs[-1].dtype)


@translates("UNIQUE", moves=True)
def unique(x: Value, *, node: Node) -> Sequence[Value]:
    require_rank(1, x)
    found = selection.unique(x, 0, ascending=False)
    return found.slices, ew.cast(found.inverse, node.operator.outputs[-1].dtype)


@translates("BUCKETIZE")
def bucketize(x: Value, *, boundaries: tuple[float, ...] = ()) -> Value:
    real = x if x.dtype.is_float else ew.cast(x, F64)
    is_past = ew.less_equal(x.graph.constant(boundaries, real.dtype), unsqueeze(real, [x.rank]))
    return squeeze(reduce(Reducer.SUM, ew.cast(is_past, I32), [x.rank]), [x.rank])


@translates("L2_NORMALIZATION")
def l2_normalization(x: Value) -> Value:
    return ew.divide(x, ew.maximum(statistics.p_norm(x, [last_axis(x)], 2), _SHORTEST_LENGTH))


@on_levels("L2_NORMALIZATION")
def l2_normalization_levels(x: Quantized, *, node: Node) -> Value:
    last_axis(x.levels)
    return quantized.unit_length(x, node.encoding)


@translates(
    "LOCAL_RESPONSE_NORMALIZATION",
    limits="As in TensorFlow and LiteRT's default kernel. The reference kernel's window is one channel short.",
)
def local_response_normalization(x: Value, *, radius: int, bias: float, alpha: float, beta: float) -> Value:
    require_rank(4, x)
    size = 2 * radius + 1
    return move_axis(norms.local_response_norm(move_axis(x, 3, 1), size, alpha * size, beta, bias), 1, 3)
