"""Operators that are only other names for ones that have translations, in a graph that writes to no tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

_aten = torch.ops.aten
Call = tuple[OpOverload, tuple[Any, ...]]


def _swapped_axes(node: fx.Node) -> Call:
    x, first, second = node.args
    assert isinstance(first, int) and isinstance(second, int)
    axes = list(range(node.meta["val"].dim()))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return _aten.permute.default, (x, axes)


def _parts(node: fx.Node) -> Call | None:
    x, _, axis = (*node.args, node.kwargs.get("dim", 0))[:3]
    lengths = [part.shape[axis] for part in node.meta["val"]]
    return (_aten.split_with_sizes.default, (x, lengths, axis)) if all(type(n) is int for n in lengths) else None


def _same(node: fx.Node) -> Call:
    return _aten.alias.default, node.args[:1]


def _conversion(node: fx.Node) -> Call:
    """The importer reads the type from the node's example."""
    return _aten._to_copy.default, node.args[:1]


_SYNONYMS: dict[object, Callable[[fx.Node], Call | None]] = {
    **dict.fromkeys((_aten.to.dtype, _aten.to.device, _aten.to.dtype_layout, _aten.type_as.default), _conversion),
    **dict.fromkeys((_aten.split.Tensor, _aten.chunk.default), _parts),
    _aten.transpose.int: _swapped_axes,
    **dict.fromkeys((_aten._assert_tensor_metadata.default, _aten.contiguous.default, _aten.detach_.default), _same),
    _aten.dropout.default: lambda node: None if node.args[2] else _same(node),
    _aten.reshape.default: lambda node: (_aten.view.default, node.args),
    _aten.__and__.Tensor: lambda node: (_aten.bitwise_and.Tensor, node.args),
    _aten.arange.default: lambda node: (_aten.arange.start_step, (0, node.args[0], 1)),
    _aten.new_ones.default: lambda node: (_aten.full.default, (node.args[1], 1)),
}
"""They give the same values, but may differ in the layout of memory and in what shares it."""


def synonym(node: fx.Node) -> Call | None:
    """The operator and the arguments to use instead."""
    return _SYNONYMS[node.target](node) if node.target in _SYNONYMS else None
