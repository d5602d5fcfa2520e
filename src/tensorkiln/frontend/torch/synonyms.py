"""A quicker way to a program that the importer can read, for those whose operators only have other names.

Decomposing traces the whole program again, which for 30 layers of a decoder takes longer than the rest of the compile.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.export import ExportedProgram

from tensorkiln.frontend.torch.operators import OPERATORS
from tensorkiln.frontend.torch.registry import operator_name

_aten = torch.ops.aten
_MARK = "tensorkiln_needs_no_decomposition"
_Call = tuple[OpOverload, tuple[Any, ...]]


def _swapped_axes(node: fx.Node) -> _Call:
    x, first, second = node.args
    assert isinstance(first, int) and isinstance(second, int)
    axes = list(range(node.meta["val"].dim()))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return _aten.permute.default, (x, axes)


def _parts(node: fx.Node) -> _Call | None:
    x, _, axis = (*node.args, node.kwargs.get("dim", 0))[:3]
    lengths = [part.shape[axis] for part in node.meta["val"]]
    return (_aten.split_with_sizes.default, (x, lengths, axis)) if all(type(n) is int for n in lengths) else None


def _conversion(node: fx.Node) -> _Call:
    """The importer reads the type from the node's example."""
    return _aten._to_copy.default, node.args[:1]


_SYNONYMS: dict[object, Callable[[fx.Node], _Call | None]] = {
    **dict.fromkeys((_aten.to.dtype, _aten.to.device, _aten.to.dtype_layout, _aten.type_as.default), _conversion),
    **dict.fromkeys((_aten.split.Tensor, _aten.chunk.default), _parts),
    _aten.transpose.int: _swapped_axes,
    _aten._assert_tensor_metadata.default: lambda node: (_aten.alias.default, node.args[:1]),
    _aten.contiguous.default: lambda node: (_aten.alias.default, node.args[:1]),
    _aten.dropout.default: lambda node: None if node.args[2] else (_aten.alias.default, node.args[:1]),
    _aten.reshape.default: lambda node: (_aten.view.default, node.args),
    _aten.__and__.Tensor: lambda node: (_aten.bitwise_and.Tensor, node.args),
    _aten.arange.default: lambda node: (_aten.arange.start_step, (0, node.args[0], 1)),
    _aten.new_ones.default: lambda node: (_aten.full.default, (node.args[1], 1)),
}
"""They give the same values, but may differ in the layout of memory and in what shares it."""


def rename_operators(program: ExportedProgram) -> None:
    """If that spares decomposing the program, changes it in place. From then on only the importer can read it."""
    calls: dict[fx.Node, _Call] = {}
    for node in (node for node in program.graph.nodes if node.op == "call_function"):
        if node.target in _SYNONYMS and (call := _SYNONYMS[node.target](node)):
            calls[node] = call
        elif not _is_ready(node.target):
            return
    for node, (target, arguments) in calls.items():
        node.target, node.args, node.kwargs = target, arguments, {}
    program.graph_module.meta[_MARK] = True


def is_renamed(program: ExportedProgram) -> bool:
    return _MARK in program.graph_module.meta


def _is_ready(target: object) -> bool:
    """Whether the importer takes it, and its result follows from its operands' values alone."""
    if not isinstance(target, OpOverload):
        return not isinstance(target, HigherOrderOperator)
    name = operator_name(target)
    reads_layout = any(word in name for word in ("stride", "storage", "view.dtype"))
    return name in OPERATORS and not target._schema.is_mutable and not reads_layout
