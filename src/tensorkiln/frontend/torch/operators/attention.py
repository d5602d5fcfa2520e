"""Scaled dot-product attention."""

import math

from tensorkiln.core.dtypes import BOOL
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.torch.registry import TRAINING, translates
from tensorkiln.frontend.torch.scalars import Operand, as_value
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.transformer import attend, bias_unless, causal_bias, repeat_heads
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reindex import Reindex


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
        heads = queries.shape[-3]
        keys, values = (repeat_heads(x, heads, heads // x.shape[-3]) for x in (keys, values))
    factor = ew.divide(1, ew.sqrt(as_value(graph, queries.shape[-1], dtype))) if scale is None else scale
    biases = [causal_bias(queries, keys, past=0)] if is_causal else []
    mask = None if mask is None or _hides_nothing(mask) else mask
    if mask:
        biases.append(bias_unless(mask, -math.inf, queries) if mask.dtype == BOOL else ew.cast(mask, dtype))
    return attend(queries, keys, values, biases, as_value(graph, factor, dtype), zero_if_all_masked=mask is not None)


def _hides_nothing(mask: Value) -> bool:
    """A constant stays a view of one once it is broadcast to a dynamic shape."""
    data = (mask.operands[0] if isinstance(mask.op, Reindex) else mask).data
    return data is not None and bool(data.all() if mask.dtype == BOOL else not data.any())
