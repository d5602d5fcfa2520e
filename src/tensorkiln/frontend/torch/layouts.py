"""How PyTorch lays a tensor out in memory, read from a traced example.

Sizes and strides are taken as SymPy formulas, since comparing PyTorch's own symbolic integers would add guards.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import sympy  # type: ignore[import-untyped]
import torch
from torch.utils._sympy.functions import Max


def formulas(sizes: Iterable[int | torch.SymInt]) -> tuple[sympy.Expr, ...]:
    return tuple(size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in sizes)


def memory_order(x: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from the outermost to the innermost, unless the elements overlap or have gaps between them."""
    sizes, strides = ([_if_not_empty(size) for size in formulas(each)] for each in (x.shape, x.stride()))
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


def is_laid_out_as(x: torch.Tensor, order: Sequence[int]) -> bool:
    own, sizes = memory_order(x), formulas(x.shape)
    return own is not None and [n for n in own if sizes[n] != 1] == [n for n in order if sizes[n] != 1]


def share_storage(a: object, b: object) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.layout == b.layout == torch.strided):
        return False
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


def _if_not_empty(size: sympy.Expr) -> sympy.Expr:
    """A stride counts a size that may be zero as `Max(1, size)`."""
    return size.replace(lambda term: isinstance(term, Max | sympy.Max) and 1 in term.args, _without_one)


def _without_one(maximum: sympy.Expr) -> sympy.Expr:
    return maximum.func(*(term for term in maximum.args if term != 1))
