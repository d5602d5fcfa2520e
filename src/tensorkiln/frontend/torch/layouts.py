"""How PyTorch lays a tensor out in memory, read from a traced example.

Sizes and strides are taken as SymPy formulas, since comparing PyTorch's own symbolic integers would add guards.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

import sympy  # type: ignore[import-untyped]
import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._sympy.functions import Max

from tensorkiln.frontend.torch.names import origin

RESTORED = "has_restored_layout"
"""Marks a node in its `meta`. The examples of its views still have the strides that followed from the other layout."""
_WRITES_TO_VIEWS = frozenset(
    getattr(torch.ops.aten, f"{view}_scatter").default for view in ("slice", "select", "diagonal", "as_strided")
)


def formulas(sizes: Iterable[int | torch.SymInt]) -> tuple[sympy.Expr, ...]:
    return tuple(size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in sizes)


def is_symbolic(size: object) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def memory_order(x: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from the outermost to the innermost, unless the elements overlap or have gaps between them."""
    sizes, strides = _sizes_and_strides(x)
    order: list[int] = []
    left, span = [axis for axis in reversed(range(x.dim())) if sizes[axis] != 1], sympy.Integer(1)
    while left:
        axis = next((axis for axis in left if sympy.expand(strides[axis] - span) == 0), None)
        if axis is None:
            return None
        left.remove(axis)
        order.append(axis)
        span *= sizes[axis]
    # An axis of one element may stand anywhere, so it keeps its place.
    return tuple(axis if sizes[axis] == 1 else order.pop() for axis in range(x.dim()))


def is_plain(x: torch.Tensor) -> bool:
    """Whether it has the strides and the offset of a new tensor, even on its axes of one element."""
    sizes, strides = _sizes_and_strides(x)
    are_new = all(sympy.expand(stride - sympy.Mul(*sizes[axis + 1 :])) == 0 for axis, stride in enumerate(strides))
    return are_new and formulas([x.storage_offset()]) == (0,)


def is_laid_out_as(x: torch.Tensor, order: Sequence[int]) -> bool:
    own, sizes = memory_order(x), formulas(x.shape)
    return own is not None and [n for n in own if sizes[n] != 1] == [n for n in order if sizes[n] != 1]


def storage_of(x: torch.Tensor) -> object:
    """Equal for the tensors that have one storage, which an example's does not tell by its address."""
    return x.untyped_storage()._cdata if x.layout == torch.strided else id(x)


def share_storage(a: object, b: object) -> bool:
    return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and storage_of(a) == storage_of(b)


def is_view(node: fx.Node) -> bool:
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    return isinstance(maker.target, OpOverload) and maker.target.is_view


def follows_channels_last_roll(node: fx.Node) -> bool:
    """Eager `roll` keeps that layout and the traced one does not, so no stride after it can be trusted."""
    seen, waiting = {node}, [node]
    while waiting:
        each = waiting.pop()
        if each.target is torch.ops.aten.roll.default and _has_channels_inside(each.all_input_nodes[0].meta["val"]):
            return True
        waiting += set(each.all_input_nodes) - seen
        seen.update(each.all_input_nodes)
    return False


def _has_channels_inside(x: torch.Tensor) -> bool:
    if x.dim() not in (4, 5) or is_laid_out_as(x, range(x.dim())):
        return False
    return memory_order(x) is None or is_laid_out_as(x, (0, *range(2, x.dim()), 1))


def restore_layouts(functional: fx.Graph, original: fx.Graph) -> None:
    """Gives examples back the strides of eager mode, which a decomposition or a write made functional may change."""
    sources = {node.name: node for node in original.nodes}
    for node in functional.nodes:
        example, eager = node.meta.get("val"), _eager_example(node, sources.get(origin(node)))
        if not (isinstance(example, torch.Tensor) and isinstance(eager, torch.Tensor)):
            continue
        is_alike = (example.dtype, formulas(example.shape)) == (eager.dtype, formulas(eager.shape))
        if is_alike and example.layout == torch.strided and formulas(example.stride()) != formulas(eager.stride()):
            node.meta |= {"val": eager, RESTORED: True}


def _eager_example(node: fx.Node, source: fx.Node | None) -> object:
    """If the node may be what the operator that it came from gives."""
    if node.op != "call_function" or source is None:
        return None
    if node.target in _WRITES_TO_VIEWS:
        return node.all_input_nodes[0].meta.get("val")
    if is_view(source):
        return None
    if isinstance(source.target, OpOverload) and source.target._schema.is_mutable:
        return None if is_view(node) else source.meta.get("val")
    return None if any(origin(user) == source.name for user in node.users) else source.meta.get("val")


def _sizes_and_strides(x: torch.Tensor) -> list[list[sympy.Expr]]:
    return [[_if_not_empty(size) for size in formulas(each)] for each in (x.shape, x.stride())]


def _if_not_empty(size: sympy.Expr) -> sympy.Expr:
    """A stride counts a size that may be zero as `Max(1, size)`."""
    return size.replace(lambda term: isinstance(term, Max | sympy.Max) and 1 in term.args, _without_one)


def _without_one(maximum: sympy.Expr) -> sympy.Expr:
    return maximum.func(*(term for term in maximum.args if term != 1))
