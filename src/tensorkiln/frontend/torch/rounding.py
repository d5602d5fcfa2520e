"""Which 16-bit results are rounded at once. Eager PyTorch rounds them all, and so does `strict_math`.

By default most stay in float32 until they are stored, which keeps their arithmetic visible to the passes. That is not
allowed where the difference would grow beyond a last digit:

- In a program that looks for infinities or NaNs, every float16 result is rounded, since any may be what overflows.
- So is what leaves its type, as an output, by a cast or into a comparison, and what a step function such as `floor`
  takes. The elementwise steps that led to it are rounded too, back to the nearest layer or reduction. That one's sums
  are in another order than PyTorch's, so rounding before it would not give the same digits anyway.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from tensorkiln.frontend.torch.registry import OPERATORS, operator_name
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.narrow import Narrow
from tensorkiln.ops.primitives.conversions import convert, is_held_wide, widened

_HALVES = frozenset({torch.float16, torch.bfloat16})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
_STEPS = frozenset({"floor", "ceil", "round", "trunc", "sign", "fmod", "remainder", "floor_divide"})


def rounded_now(x: Value) -> Value:
    return convert(widened(x), x.dtype) if is_held_wide(x) else x


def always_rounded(program: fx.GraphModule, strict_math: bool) -> frozenset[torch.dtype]:
    """The types of which every result is rounded, in the program's branches and loops too."""
    if strict_math:
        return _HALVES
    graphs = (module.graph for module in program.modules() if isinstance(module, fx.GraphModule))
    sees_overflow = any(_is_test_for_overflow(node) for graph in graphs for node in graph.nodes)
    return frozenset([torch.float16] if sees_overflow else [])


def rounded_nodes(nodes: Sequence[fx.Node], outputs: Sequence[Any], always: frozenset[torch.dtype]) -> set[fx.Node]:
    """`nodes` are in the graph's order."""
    observed = {node for node in outputs if isinstance(node, fx.Node)}
    for node in reversed(nodes):
        if _observes(node) or (node in observed and _types(node) & _HALVES and _is_elementwise(node)):
            observed.update(node.all_input_nodes)
    return observed | {node for node in nodes if _types(node) & always}


def _types(node: fx.Node) -> set[torch.dtype]:
    return {x.dtype for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)}


def _function(node: fx.Node) -> str:
    """Without its namespace and its overload."""
    return operator_name(node.target).removeprefix("aten::").partition(".")[0]


def _is_test_for_overflow(node: fx.Node) -> bool:
    """`isfinite` and `nan_to_num` arrive as comparisons."""
    if _function(node) not in _COMPARISONS:
        return _function(node) in ("isinf", "isnan")
    a, b = node.args
    return a is b or (isinstance(b, float) and math.isinf(b))


def _observes(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return False
    if _function(node) in (*_STEPS, "_to_copy", "_local_scalar_dense", "item") or node.kwargs.get("rounding_mode"):
        return True
    types = _types(node)
    return bool(types) and (not types & _HALVES or torch.int64 in types)


def _is_elementwise(node: fx.Node) -> bool:
    """Or it only moves elements."""
    if not isinstance(node.target, OpOverload):
        return _function(node) == "getitem"
    found = OPERATORS.get(operator_name(node.target))
    return torch.Tag.pointwise in node.target.tags or (found is not None and found.narrow is not Narrow.WIDENED)
