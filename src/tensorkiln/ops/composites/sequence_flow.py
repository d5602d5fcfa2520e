"""Takes sequences and optionals through branches and loops, which know only tensors.

A sequence that has the same length on every path passes as its items, and any other as a packed pair. An optional
passes as a flag and its content, with zeros for that on a path that has none. Which form is needed shows only while a
body is built, so the building starts again whenever a guess proves too narrow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias, TypeVar

from tensorkiln.core.errors import DamagedModelError, UnsupportedError
from tensorkiln.core.symbolic import symbols_of
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.composites.optionals import Maybe, maybe, unwrapped
from tensorkiln.ops.composites.sequences import ItemType, Listed, Packed, TensorSequence, common_type
from tensorkiln.ops.primitives import control

Carried: TypeAlias = Value | TensorSequence | Maybe
_T = TypeVar("_T")


class _Form(NamedTuple):
    types: list[ItemType] | ItemType | None
    """Those of a tensor or of a list's items, the one type of a packed sequence's, or None if nothing is ever there."""
    is_sequence: bool = False
    is_optional: bool = False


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

    def as_tensors(self, graph: Graph, values: Sequence[Carried]) -> list[Value]:
        own = list(map(self._form_of, values))
        before = own if self._forms is None else self._forms
        if len(before) != len(own):
            raise DamagedModelError("every path must give the same number of results")
        self._forms = list(map(_covering, before, own))
        if self._forms != before:
            raise _TooNarrow
        return [x for value, form in zip(values, before, strict=True) for x in _tensors_of(graph, value, form)]

    def from_tensors(self, graph: Graph, tensors: Sequence[Value]) -> list[Carried]:
        """Any beyond those that `as_tensors` gives stay as they are."""
        supply = iter(tensors)
        return [*(_rebuilt(graph, supply, form) for form in self._forms or ()), *supply]

    def _form_of(self, value: Carried | None) -> _Form:
        if value is None:
            return _Form(None)
        if isinstance(value, Maybe):
            return self._form_of(value.content)._replace(is_optional=True)
        inner = set(self._graph.unknowns[self._outer_unknowns :])
        types = [
            ItemType(
                dtype, tuple(size if size is None or inner.isdisjoint(symbols_of(size)) else None for size in shape)
            )
            for dtype, shape in ([(value.dtype, value.shape)] if isinstance(value, Value) else value.item_types)
        ]
        return _Form(types if isinstance(value, Value | Listed) else common_type(types), not isinstance(value, Value))


def branch(
    condition: Value, then: Callable[[Graph], Sequence[Carried]], otherwise: Callable[[Graph], Sequence[Carried]]
) -> list[Carried]:
    passage = Passage(condition.graph)

    def passing(side: Callable[[Graph], Sequence[Carried]]) -> control.Side:
        return lambda graph: passage.as_tensors(graph, side(graph))

    return passage.settle(lambda: control.branch(condition, passing(then), passing(otherwise)))


def tensors_only(values: Sequence[_T | TensorSequence | Maybe], what: str) -> list[_T | Value]:
    contents = [unwrapped(value) if isinstance(value, Maybe) else value for value in values]
    if any(isinstance(value, TensorSequence) for value in contents):
        raise UnsupportedError(f"{what} must be tensors, not sequences")
    return [value for value in contents if not isinstance(value, TensorSequence)]


def _covering(a: _Form, b: _Form) -> _Form:
    is_optional = a.is_optional or b.is_optional
    if a.types is None or b.types is None:
        return (b if a.types is None else a)._replace(is_optional=is_optional)
    if a.is_sequence != b.is_sequence:
        raise DamagedModelError("every path must give sequences in the same places")
    if isinstance(a.types, list) and isinstance(b.types, list) and len(a.types) == len(b.types):
        return a._replace(is_optional=is_optional)
    types = [each for own in (a.types, b.types) for each in (own if isinstance(own, list) else [own])]
    return _Form(common_type(types), a.is_sequence, is_optional)


def _tensors_of(graph: Graph, value: Carried, form: _Form) -> Sequence[Value]:
    if form.types is None:
        return []
    if form.is_optional:
        optional = maybe(graph, value)
        content = _placeholder(graph, form) if optional.content is None else optional.content
        return [optional.is_present, *_tensors_of(graph, content, form._replace(is_optional=False))]
    if isinstance(value, TensorSequence) and isinstance(form.types, ItemType):
        packed = value.packed(form.types)
        return [packed.elements, packed.shapes]
    assert isinstance(value, Value | Listed)
    return [value] if isinstance(value, Value) else value.items


def _placeholder(graph: Graph, form: _Form) -> Listed:
    """Zeros in the shapes that the other paths give, so that those stay known after the paths have met."""
    types = form.types if isinstance(form.types, list) else []
    zeros = (full(graph.constant(0, dtype), tuple(size or 0 for size in shape)) for dtype, shape in types)
    return Listed(graph, tuple(zeros))


def _rebuilt(graph: Graph, supply: Iterator[Value], form: _Form) -> Carried:
    if form.types is None:
        return maybe(graph, None)
    is_present = next(supply) if form.is_optional else None
    content: Value | TensorSequence
    if isinstance(form.types, ItemType):
        content = Packed(next(supply), next(supply), form.types)
    else:
        content = Listed(graph, tuple([next(supply) for _ in form.types])) if form.is_sequence else next(supply)
    return content if is_present is None else Maybe(is_present, content)
