"""The operators that address a tensor's storage, and so depend on the layout that PyTorch gave it.

A compiled model has no strides. The storage is rebuilt here as a vector, from the tensor that owns it and the strides
that were traced for that tensor. For a dense tensor that is an index map, which costs nothing to run.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import fx

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.indexing import is_static, static_shape
from tensorkiln.core.symbolic import Shape, Size, at_most, maximum, minimum, product
from tensorkiln.frontend.torch.dimensions import traced_size
from tensorkiln.frontend.torch.layouts import RESTORED, follows_channels_last_roll, formulas, is_view, memory_order
from tensorkiln.frontend.torch.registry import Node, Sizes, axis_of, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.composites.indexing import take
from tensorkiln.ops.composites.narrow import Narrow
from tensorkiln.ops.composites.shaping import require_sizes
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives import scatter
from tensorkiln.ops.primitives.conversions import convert, widened
from tensorkiln.ops.primitives.reindex import reindex, reshape, transpose

sees_types = partial(translates, narrow=Narrow.SEEN)
_OUTSIDE = "as_strided reaches memory that is not part of the tensor that the model has"


@dataclass(frozen=True)
class _View:
    shape: Shape
    strides: Shape
    offset: Size

    def addresses(self) -> Array:
        if not is_static((*self.shape, *self.strides, self.offset)):
            raise UnsupportedError("as_strided of a tensor with gaps or overlaps needs fixed sizes")
        grid = np.indices(static_shape(self.shape))
        return np.asarray(np.tensordot(np.array(self.strides, np.int64), grid, 1) + np.array(self.offset, np.int64))


class _Storage:
    """That of a node's first argument."""

    def __init__(self, node: Node) -> None:
        _require_true_strides(node)
        self._node, owner = node, _owner(node.source.all_input_nodes[0])
        self._example, self._owner = owner.meta["val"], node.scope.known[owner]
        if not isinstance(self._owner, Value) or self._owner.dtype.bits != node.result_type.bits:
            raise UnsupportedError("as_strided is not implemented for the parts of a complex tensor")
        if self._owner.dtype != node.result_type:
            self._owner = ew.bitcast(self._owner, node.result_type)
        self._is_stale = RESTORED in owner.meta and owner is not node.source.all_input_nodes[0]
        self._order = memory_order(self._example)
        ordered = transpose(widened(self._owner), self._order or range(self._owner.rank))
        self.elements = reshape(ordered, (ordered.type.elements,))

    def view_of(self, example: torch.Tensor, shape: Shape) -> _View:
        strides = tuple(_size(self._node, stride) for stride in example.stride())
        return _View(shape, strides, _size(self._node, example.storage_offset()))

    def view(self, shape: Sizes, strides: Sizes, offset: Size | None) -> _View:
        require_sizes(self._node.graph, [*shape, *strides])
        own_offset = self._node.example_of(0).storage_offset()
        if self._is_stale and offset is None and formulas([own_offset]) != (0,):
            raise UnsupportedError("PyTorch's trace has lost where this view starts; give as_strided a storage_offset")
        return _View(tuple(shape), tuple(strides), _size(self._node, own_offset) if offset is None else offset)

    def read(self, elements: Value, view: _View) -> Value:
        """`elements` are this storage's, or stand in their places."""
        if self._order is None:
            return take(elements, elements.graph.constant(self._places(view)), 0)
        start = view.offset - _size(self._node, self._example.storage_offset())
        last = start + sum(stride * (size - 1) for size, stride in zip(view.shape, view.strides, strict=True))
        margin = maximum(minimum(start, elements.shape[0] - 1 - last), -product(view.shape))
        if at_most(margin, -1):
            raise UnsupportedError(_OUTSIDE)
        elements.graph.require(margin, _OUTSIDE)
        return reindex(elements, view.shape, lambda *i: [start + sum(map(operator.mul, i, view.strides))])

    def _places(self, view: _View) -> Array:
        """Where each of the view's addresses is among those of an owner that is not dense."""
        wanted, owned = view.addresses(), self.view_of(self._example, self._owner.shape).addresses().ravel()
        if not np.isin(wanted, owned).all():
            raise UnsupportedError(_OUTSIDE)
        order = np.argsort(owned, kind="stable")
        return np.asarray(order[np.searchsorted(owned, wanted, sorter=order)])


def _require_true_strides(node: Node) -> None:
    if follows_channels_last_roll(node.source.all_input_nodes[0]):
        raise UnsupportedError(
            "PyTorch's trace has lost the strides after `roll` of a channels-last tensor; make that contiguous first"
        )


def _owner(node: fx.Node) -> fx.Node:
    """The tensor that this one is a view of, or else itself."""
    while is_view(node) and RESTORED not in node.meta:
        node = node.all_input_nodes[0]
    return node


def _size(node: Node, traced: int | torch.SymInt) -> Size:
    return traced_size(node.graph, traced, node.scope.known)


@sees_types("sym_stride.int")
def stride_of(x: Value, dim: int, *, node: Node) -> Size:
    return _size(node, node.example_of(0).stride(axis_of(x, dim)))


@sees_types("sym_storage_offset")
def offset_of(x: Value, *, node: Node) -> Size:
    return _size(node, node.example_of(0).storage_offset())


@sees_types("as_strided", "as_strided_copy")
def read_strided(x: Value, shape: Sizes, strides: Sizes, offset: Size | None, *, node: Node) -> Value:
    storage = _Storage(node)
    return storage.read(storage.elements, storage.view(shape, strides, offset))


@sees_types("as_strided_scatter")
def write_strided(x: Value, new: Value, shape: Sizes, strides: Sizes, offset: Size | None, *, node: Node) -> Value:
    storage, count = _Storage(node), product(shape)
    places = storage.read(positions(node.graph, storage.elements.shape[0]), storage.view(shape, strides, offset))
    updates = convert(new, storage.elements.dtype)
    written = scatter.put(storage.elements, reshape(places, (count,)), reshape(updates, (count,)), 0)
    return storage.read(written, storage.view_of(node.example_of(0), x.shape))
