"""`flex_attention`, spelled out in the form that the passes recognise as attention.

Its functions that change a score and that mask it are traced for one element. Elementwise operators and subscripts
broadcast, so the same graphs compute all the scores at once when they are given whole tensors.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import fx
from torch._ops import OpOverload

from tensorkiln.core.dtypes import I32
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.torch.registry import Node, operator_name, translates_higher_order
from tensorkiln.frontend.torch.scalars import Operand, as_value
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.composites.shaping import squeeze
from tensorkiln.ops.composites.statistics import log_sum_exp
from tensorkiln.ops.composites.transformer import repeat_heads
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.conversions import convert, held_as, widened
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.reduce import reduce, softmax
from tensorkiln.ops.primitives.reindex import broadcast_to, move_axis

_INDEX = torch.ops.aten.index.Tensor
_BROADCASTING = (
    "aten::_to_copy",
    "aten::alias",
    "aten::full_like",
    "aten::floor_divide",
    "aten::_assert_tensor_metadata",
)
"""These work on each element, although PyTorch does not tag them as pointwise."""


@translates_higher_order("flex_attention")
def flex_attention(
    node: Node,
    queries: Value,
    keys: Value,
    values: Value,
    score_function: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: Operand,
    kernel_options: object,
    score_tables: Sequence[Any] = (),
    mask_tables: Sequence[Any] = (),
) -> Sequence[Value]:
    """The result, and each query's log-sum-exp and largest score in base 2. As in eager mode, no block is skipped."""
    graph, dtype, heads = node.graph, queries.dtype, queries.shape[1]
    keys, values = (repeat_heads(widened(x), heads, heads // x.shape[1]) for x in (keys, values))
    products = matmul(widened(queries), move_axis(keys, -1, -2))
    scores = ew.multiply(products, as_value(graph, scale, products.dtype))
    place = [ew.cast(positions(graph, size, axis, 4), I32) for axis, size in enumerate(scores.shape)]
    (scores,) = node.scope.walk(_for_all_elements(score_function, 5), [scores, *place, *score_tables], graph)
    (is_visible,) = node.scope.walk(_for_all_elements(block_mask[-1], 4), [*place, *mask_tables], graph)
    scores = broadcast_to(convert(scores, products.dtype), products.shape)
    if not is_visible.scalar:
        scores = ew.where(is_visible, scores, -math.inf)
    weights = softmax(scores, 3)
    result = matmul(ew.where(ew.is_nan(weights), 0, weights), values)
    statistics = log_sum_exp(scores, [3]), reduce(Reducer.MAX, scores, [3])
    return held_as(result, dtype), *(ew.divide(squeeze(x, [3]), math.log(2)) for x in statistics)


def _for_all_elements(function: fx.GraphModule, scalars: int) -> fx.GraphModule:
    """A copy whose first `scalars` arguments may be tensors that broadcast with each other."""
    function = fx.GraphModule(function, copy.deepcopy(function.graph))
    varying = set(function.graph.find_nodes(op="placeholder")[:scalars])
    for node in list(function.graph.nodes):
        if node.op != "call_function" or varying.isdisjoint(node.all_input_nodes):
            continue
        varying.add(node)
        if node.target is _INDEX and node.args[0] in varying:
            _join_subscripts(node)
    function.graph.eliminate_dead_code()
    for node in function.graph.nodes:
        if node.op == "call_function" and node in varying and not _broadcasts(node):
            reason = "is not implemented in the functions of flex_attention, which must work on single elements"
            raise UnsupportedError(f"{operator_name(node.target)} {reason}")
    return function


def _join_subscripts(node: fx.Node) -> None:
    """`table[i][j]` becomes `table[i, j]`, since a row for each element would take the place of an axis."""
    row, subscript = cast(tuple[fx.Node, list[Any]], node.args)
    if row.target is _INDEX:
        table, leading = cast(tuple[fx.Node, list[Any]], row.args)
        node.args = table, [*leading, *subscript]


def _broadcasts(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload) or getattr(node.meta.get("val"), "shape", ()) != ():
        return False
    return node.target is _INDEX or torch.Tag.pointwise in node.target.tags or node.target._name in _BROADCASTING
