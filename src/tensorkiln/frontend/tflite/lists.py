"""TensorFlow's tensor lists, in which its loops gather their results.

A list is a log of writes, which becomes a tensor only when it is read. So a loop collects what each pass writes, and
no pass copies the list. Nor is the items' shape needed before the first write, which a dynamic batch would not give.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tensorkiln.core.dtypes import I32, I64
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import Size
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.composites.indexing import take
from tensorkiln.ops.primitives.elementwise import cast
from tensorkiln.ops.primitives.reindex import reshape
from tensorkiln.ops.primitives.scatter import put_by_coordinates


class Writes(NamedTuple):
    """Both have the same leading axes, and the places one more, of size 1."""

    places: Value
    items: Value


@dataclass(frozen=True)
class TensorList:
    length: Size
    first: Value | None = None
    """Its items before any write. None: zeros."""
    writes: tuple[Writes, ...] = ()
    is_partial: bool = False
    """Inside a loop that writes to it, it lacks what the earlier passes wrote."""

    def stacked(self, graph: Graph) -> Value:
        if self.is_partial:
            raise UnsupportedError("a loop cannot read a list that it also writes")
        if self.first:
            whole = graph.adopt(self.first)
        elif self.writes:
            places, items = self.writes[0]
            whole = full(graph.constant(0, items.dtype), (self.length, *items.shape[places.rank - 1 :]))
        else:
            raise UnsupportedError("a list cannot be read before anything is written to it")
        for places, items in self.writes:
            whole = put_by_coordinates(whole, graph.adopt(places), graph.adopt(items))
        return whole


def _translate(kind: str, graph: Graph, inputs: Sequence[Value | TensorList]) -> Value | TensorList:
    match kind, inputs:
        case "TensorListReserve", [_, Value() as length]:
            return TensorList(graph.measure(reshape(cast(length, I64), ()), "length"))
        case "TensorListFromTensor", [Value() as items, _] if items.rank:
            return TensorList(items.shape[0], items)
        case "TensorListSetItem", [TensorList() as old, Value() as place, Value() as item]:
            return replace(old, writes=(*old.writes, Writes(reshape(place, (1,)), item)))
        case "TensorListGetItem", [TensorList() as source, Value() as place, _]:
            return take(source.stacked(graph), reshape(place, ()), 0)
        case "TensorListStack", [TensorList() as source, _]:
            return source.stacked(graph)
        case "TensorListLength", [TensorList() as source]:
            return graph.sizes(source.length, I32)
    raise ModelError("its inputs are of the wrong number or kind")


LIST_OPERATORS: dict[str, Callable[[Graph, Sequence[Value | TensorList]], Value | TensorList]] = {
    f"{prefix}TensorList{name}": partial(_translate, f"TensorList{name}")
    for prefix in ("", "Flex")
    for name in ("FromTensor", "GetItem", "Length", "Reserve", "SetItem", "Stack")
}
"""The converter writes them as custom operators, with or without the prefix."""
