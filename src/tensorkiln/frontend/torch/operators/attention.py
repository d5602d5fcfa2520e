"""Scaled dot-product attention, spelled in the form that the passes turn into one kernel."""

import math

from tensorkiln.core.dtypes import BOOL
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.torch.registry import TRAINING, translates
from tensorkiln.frontend.torch.scalars import Operand, as_value
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.grids import diagonals
from tensorkiln.ops.composites.transformer import bias_unless
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.reduce import softmax
from tensorkiln.ops.primitives.reindex import Reindex, move_axis, reindex


@translates("scaled_dot_product_attention")
def attention(
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: Operand | None,
    enable_gqa: bool,
) -> Value:
    if dropout:
        raise UnsupportedError(TRAINING)
    graph, dtype = queries.graph, queries.dtype
    if enable_gqa:
        keys, values = _shared_by_heads(keys, queries), _shared_by_heads(values, queries)
    factor = ew.divide(1, ew.sqrt(as_value(graph, queries.shape[-1], dtype))) if scale is None else scale
    logits = ew.multiply(matmul(queries, move_axis(keys, -1, -2)), as_value(graph, factor, dtype))
    if is_causal:
        # Unlike in a decoder's cache, the first query goes with the first key.
        is_visible = ew.less_equal(diagonals(graph, *logits.shape[-2:]), 0)
        logits = ew.add(logits, bias_unless(is_visible, -math.inf, queries))
    if mask is None or _hides_nothing(mask):
        return matmul(softmax(logits, logits.rank - 1), values)
    bias = bias_unless(mask, -math.inf, queries) if mask.dtype == BOOL else ew.cast(mask, dtype)
    weights = softmax(ew.add(logits, bias), logits.rank - 1)
    # A query that may see no key gives zeros.
    return matmul(ew.where(ew.is_nan(weights), 0, weights), values)


def _hides_nothing(mask: Value) -> bool:
    """A constant stays a view of one once it is broadcast to a dynamic shape."""
    data = (mask.operands[0] if isinstance(mask.op, Reindex) else mask).data
    return data is not None and bool(data.all() if mask.dtype == BOOL else not data.any())


def _shared_by_heads(x: Value, queries: Value) -> Value:
    heads = queries.shape[-3]
    group = heads // x.shape[-3]
    return reindex(x, (*x.shape[:-3], heads, *x.shape[-2:]), lambda *i: (*i[:-3], i[-3] // group, *i[-2:]))
