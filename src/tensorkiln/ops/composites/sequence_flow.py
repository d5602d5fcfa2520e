"""Takes sequences through branches and loops, which know only tensors.

A sequence that has the same length on every path passes as its items, and any other as a packed pair. Which it is shows
only while a body is built, so the building starts again whenever a guess proves too narrow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeAlias, TypeVar

from tensorkiln.core.errors import DamagedModelError, UnsupportedError
from tensorkiln.core.symbolic import symbols_of
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites.sequences import ItemType, Listed, Packed, TensorSequence, common_type
from tensorkiln.ops.primitives import control

Carried: TypeAlias = Value | TensorSequence
_T = TypeVar("_T")
_Form: TypeAlias = list[ItemType] | ItemType | None
"""The types of a list's items, the one type of a packed sequence's, or None for a tensor."""


class _TooNarrow(Exception):
    pass


class Passage:
    """The form in which each of some values enters and leaves the bodies of one branch or loop."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._outer_unknowns = graph, len(graph.unknowns)
        self._forms: list[_Form] | None = None

    def settle(self, build: Callable[[], Sequence[Value]]) -> list[Carried]:
        """The results of `build`, which must pass what every path gives through `as_tensors`."""
        while True:
            with suppress(_TooNarrow):
                return self.from_tensors(self._graph, build())

    def as_tensors(self, values: Sequence[Carried]) -> list[Value]:
        own = list(map(self._form_of, values))
        before = own if self._forms is None else self._forms
        if [form is None for form in before] != [form is None for form in own]:
            raise DamagedModelError(
                "every path must give the same number of results, with sequences in the same places"
            )
        self._forms = list(map(_covering, before, own))
        if self._forms != before:
            raise _TooNarrow
        return [x for value, form in zip(values, before, strict=True) for x in _tensors_of(value, form)]

    def from_tensors(self, graph: Graph, tensors: Sequence[Value]) -> list[Carried]:
        """Any beyond those that `as_tensors` gives stay as they are."""
        supply = iter(tensors)
        return [*(_rebuilt(graph, supply, form) for form in self._forms or ()), *supply]

    def _form_of(self, value: Carried) -> _Form:
        if isinstance(value, Value):
            return None
        inner = set(self._graph.unknowns[self._outer_unknowns :])
        types = [
            ItemType(
                dtype, tuple(size if size is None or inner.isdisjoint(symbols_of(size)) else None for size in shape)
            )
            for dtype, shape in value.item_types
        ]
        return types if isinstance(value, Listed) else common_type(types)


def branch(
    condition: Value, then: Callable[[Graph], Sequence[Carried]], otherwise: Callable[[Graph], Sequence[Carried]]
) -> list[Carried]:
    passage = Passage(condition.graph)
    sides = (lambda graph: passage.as_tensors(then(graph))), (lambda graph: passage.as_tensors(otherwise(graph)))
    return passage.settle(lambda: control.branch(condition, *sides))


def tensors_only(values: Sequence[_T | TensorSequence], what: str) -> list[_T]:
    if any(isinstance(value, TensorSequence) for value in values):
        raise UnsupportedError(f"{what} must be tensors, not sequences")
    return [value for value in values if not isinstance(value, TensorSequence)]


def _covering(a: _Form, b: _Form) -> _Form:
    if a is None or b is None or (isinstance(a, list) and isinstance(b, list) and len(a) == len(b)):
        return a
    return common_type([each for form in (a, b) for each in (form if isinstance(form, list) else [form])])


def _tensors_of(value: Carried, form: _Form) -> Sequence[Value]:
    if isinstance(value, Value):
        return [value]
    if isinstance(form, ItemType):
        packed = value.packed(form)
        return [packed.elements, packed.shapes]
    assert isinstance(value, Listed)
    return value.items


def _rebuilt(graph: Graph, supply: Iterator[Value], form: _Form) -> Carried:
    if form is None:
        return next(supply)
    if isinstance(form, ItemType):
        return Packed(next(supply), next(supply), form)
    return Listed(graph, tuple([next(supply) for _ in form]))
