"""Reading and writing elements by index. An index that is out of range fails the run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.core.dtypes import BOOL, I64, U8
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.symbolic import Shape, product
from tensorkiln.frontend.torch.registry import axis_of, translates
from tensorkiln.frontend.torch.scalars import Operand, as_value
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import indexing, selection
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.composites.narrow import Narrow
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives import scatter
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.reindex import (
    broadcast_shapes,
    broadcast_to,
    inverse_order,
    reindex,
    reshape,
    transpose,
    with_rank,
)
from tensorkiln.ops.primitives.scatter import Combination

_COMBINATIONS: dict[str | None, Combination] = {
    None: "none",
    "add": "add",
    "sum": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


@translates("embedding", narrow=Narrow.MOVED)
def embedding(table: Value, indices: Value, *for_gradients: object) -> Value:
    """A negative index is an error here, where it is most often a label for padding."""
    message = f"an index is out of range for an embedding of {table.shape[0]} rows"
    indexing.require_valid(ew.cast(indices, I64), table.shape[0], message)
    return indexing.take(table, indices, 0) if indices.data is not None else table.graph.add(Gather(0), table, indices)


@translates("index_select", narrow=Narrow.MOVED)
def index_select(x: Value, dim: int, indices: Value) -> Value:
    return indexing.take(x, with_rank(indices, 1), axis_of(x, dim)) if x.rank else x


@translates("gather", narrow=Narrow.MOVED)
def gather(x: Value, dim: int, indices: Value, *, sparse_grad: bool) -> Value:
    return reshape(indexing.take_along_axis(with_rank(x, 1), with_rank(indices, 1), axis_of(x, dim)), indices.shape)


class _Selection(NamedTuple):
    """What a subscript of tensors picks."""

    axes: list[int]
    indices: list[Value]
    shape: Shape
    """That which the indices broadcast to."""
    others: list[int]

    @staticmethod
    def of(x: Value, subscript: Sequence[Value | None]) -> _Selection:
        entries: list[Value | None] = []
        for index in subscript:
            if index and index.dtype in (BOOL, U8):
                entries += selection.coordinates_of(selection.flat_nonzero(index, "selected"), index.shape)
            else:
                entries.append(index)
        chosen = {axis: index for axis, index in enumerate(entries) if index}
        shape = broadcast_shapes(x.graph, *(index.shape for index in chosen.values()))
        return _Selection([*chosen], [*chosen.values()], shape, [axis for axis in range(x.rank) if axis not in chosen])

    @property
    def order(self) -> list[int]:
        """From the indices' axes first to the result. They stay first unless the indexed axes are adjacent."""
        count = len(self.shape)
        place = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0
        return [*range(count, count + place), *range(count), *range(count + place, count + len(self.others))]

    def coordinates(self, x: Value) -> list[Value]:
        return [indexing.checked(index, x.shape[axis]) for axis, index in zip(self.axes, self.indices, strict=True)]


@translates("index.Tensor", "_unsafe_index.Tensor", narrow=Narrow.MOVED)
def index(x: Value, subscript: Sequence[Value | None]) -> Value:
    chosen = _Selection.of(x, subscript)
    if len(chosen.axes) == 1:
        return indexing.take(x, chosen.indices[0], chosen.axes[0])
    return transpose(indexing.pick(transpose(x, chosen.axes + chosen.others), chosen.coordinates(x)), chosen.order)


@translates("index_put", "_unsafe_index_put")
def index_put(x: Value, subscript: Sequence[Value | None], new: Value, accumulate: bool) -> Value:
    new, (*skipped, last) = ew.cast(new, x.dtype), subscript
    if last and last.dtype == BOOL and not any(skipped) and new.type.elements == 1:
        # No size depends on the data if all that the mask picks get one value.
        mask, new = reshape(last, last.shape + (1,) * (x.rank - len(skipped) - last.rank)), reshape(new, ())
        return ew.where(mask, ew.add(x, new) if accumulate else new, x)
    chosen = _Selection.of(x, subscript)
    front = transpose(x, chosen.axes + chosen.others)
    indexed, rest = front.shape[: len(chosen.axes)], front.shape[len(chosen.axes) :]
    rows = x.graph.constant(0, I64)
    for coordinate, size in zip(chosen.coordinates(x), indexed, strict=True):
        rows = ew.add(ew.multiply(rows, x.graph.sizes(size)), ew.cast(coordinate, I64))
    new = reshape(new, new.shape[max(new.rank - len(chosen.order), 0) :])
    new = broadcast_to(new, [(*chosen.shape, *rest)[axis] for axis in chosen.order])
    count, width = product(chosen.shape), product(rest)
    updates = reshape(transpose(new, inverse_order(chosen.order)), (count, width))
    table = reshape(front, (product(indexed), width))
    written = scatter.put(table, reshape(rows, (count, 1)), updates, 0, "add" if accumulate else "none")
    return transpose(reshape(written, front.shape), inverse_order(chosen.axes + chosen.others))


@translates("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter_along(x: Value, dim: int, indices: Value, source: Operand, *, reduce: str | None = None) -> Value:
    """The source may be larger than the indices."""
    indices, new = with_rank(indices, 1), as_value(x.graph, source, x.dtype)
    updates = reindex(new, indices.shape, lambda *i: i[: new.rank])
    written = scatter.put_along_axis(with_rank(x, 1), indices, updates, axis_of(x, dim), _COMBINATIONS[reduce])
    return reshape(written, x.shape)


@translates("scatter_add")
def scatter_add(x: Value, dim: int, indices: Value, source: Value) -> Value:
    return scatter_along(x, dim, indices, source, reduce="add")


@translates("scatter_reduce.two")
def scatter_reduce(x: Value, dim: int, indices: Value, source: Value, how: str, *, include_self: bool) -> Value:
    if not include_self:
        low, high = x.dtype.limits
        x = scatter_along(x, dim, indices, {"prod": 1, "amax": low, "amin": high}.get(how, 0))
    if how != "mean":
        return scatter_along(x, dim, indices, source, reduce=how)
    if not x.dtype.is_float:
        raise UnsupportedError("a mean of integers is not implemented")
    counts = scatter_along(full(x.graph.constant(include_self, x.dtype), x.shape), dim, indices, 1, reduce="add")
    return ew.divide(scatter_add(x, dim, indices, source), ew.maximum(counts, 1))


@translates("nonzero")
def nonzero(x: Value) -> Value:
    return transpose(selection.nonzero(x), (1, 0))


@translates("masked_select")
def masked_select(x: Value, mask: Value) -> Value:
    return index(broadcast_to(x, mask.shape), [broadcast_to(mask, x.shape)])


@translates("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    places = selection.flat_nonzero(broadcast_to(mask, x.shape), "selected")
    x.graph.require(source.type.elements - places.shape[0], "the mask picks more elements than the source has")
    updates = reindex(reshape(source, (source.type.elements,)), places.shape, lambda at: (at,))
    return reshape(scatter.put(reshape(x, (x.type.elements,)), places, updates, 0), x.shape)
