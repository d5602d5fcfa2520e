"""Lets groups that are alike but for a few numbers share one kernel, which takes those numbers as arguments.

They may differ in scalar constants, in where their slices start, and in which measured sizes they use. So the experts
of a mixture, the iterations of an unrolled loop and the layers of a quantised model are each compiled once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple, TypeVar

from tensorkiln.core.symbolic import Polynomial, Size, Substitution, Symbol, symbol, terms_of, typical
from tensorkiln.fusion.group import Group, ScalarArgument
from tensorkiln.graph.graph import Value
from tensorkiln.graph.leaves import Constant
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.custom import Custom, External
from tensorkiln.ops.primitives.reindex import Reindex

_T = TypeVar("_T")

_MOST_VARIANTS = 3
"""Up to this many keep a kernel each, since a literal may simplify the code around it."""


class _Start(NamedTuple):
    """The constant term of one index, in a member that is a view of an input."""

    member: int
    axis: int


_Place = int | _Start
"""Of a number in a group. An int stands for the scalar that is the input with that number."""


def share_kernels(groups: Sequence[Group], unknowns: Sequence[Symbol]) -> list[Group]:
    """The same groups, some of them with a more general one to be compiled in their place."""
    ages = {unknown: age for age, unknown in enumerate(unknowns)}
    ours = [group for group in groups if not any(isinstance(x.op, Custom | External) for x in group.members)]
    shared = {group: _generalize(group, ages, {}) for group in ours if ages and ages.keys() & group.dimensions}

    def recurring(candidates: Iterable[Group], likeness: Callable[[Group], Hashable]) -> list[list[Group]]:
        sets = defaultdict(list)
        for group in candidates:
            sets[likeness(group)].append(group)
        large = (alike for alike in sets.values() if len(alike) > _MOST_VARIANTS)
        return [alike for alike in large if len({shared.get(x, x).key for x in alike}) > _MOST_VARIANTS]

    def without_numbers(group: Group) -> str:
        return _generalize(group, ages, dict.fromkeys(_numbers_in(group), (0, 1))).key

    for alike in [exactly for roughly in recurring(ours, _outline) for exactly in recurring(roughly, without_numbers)]:
        numbers = [_numbers_in(group) for group in alike]
        seen = {place: {each[place] for each in numbers} for place in numbers[0]}
        varying = {place: (min(found), max(found)) for place, found in seen.items() if len(found) > 1}
        shared |= {group: _generalize(group, ages, varying) for group in alike}
    return [shared.get(group, group) for group in groups]


def _outline(group: Group) -> Hashable:
    """Cheap, and equal for groups that are alike."""
    return tuple((member.op.name, *map(typical, member.shape)) for member in group.members)


def _numbers_in(group: Group) -> dict[_Place, int]:
    """Those that can be arguments. A scalar is given by its bits."""
    # With a literal, these become a few multiplications.
    slow = (x for x in group.members if x.op is ew.power or (x.op is ew.divide and x.dtype.is_integer))
    kept, inputs = {x.operands[1] for x in slow}, set(group.inputs)
    numbers: dict[_Place, int] = {
        number: int.from_bytes(x.data.tobytes())
        for number, x in enumerate(group.inputs)
        if x.data is not None and x.rank == 0 and x not in kept
    }
    for number, member in enumerate(group.members):
        if isinstance(member.op, Reindex) and member.op.inverse is None and member.operands[0] in inputs:
            numbers |= {_Start(number, axis): _constant_term(at) for axis, at in enumerate(member.op.indices)}
    return numbers


def _constant_term(size: Size) -> int:
    return terms_of(size).get((), 0)


def _generalize(group: Group, ages: Mapping[Symbol, int], varying: Mapping[_Place, tuple[int, int]]) -> Group:
    """With a copy whose unknowns have standard names, and whose varying numbers are arguments with these bounds."""
    taken = {dimension.name for dimension in group.dimensions if dimension not in ages}
    names = (name for name in map("argument.{}".format, count()) if name not in taken)
    unknowns = sorted((each for each in group.dimensions if each in ages), key=ages.__getitem__)
    rename = _renaming(tuple((unknown, next(names)) for unknown in unknowns))
    bindings: dict[Symbol, Size] = {rename(unknown): unknown for unknown in unknowns}

    copies: dict[Value, Value] = {}
    for number, x in enumerate(group.inputs):
        op = ScalarArgument(x.op.data) if number in varying and isinstance(x.op, Constant) else x.op
        copies[x] = Value(x.graph, op if x.operands else rename(op), (), rename(x.type))
    for number, x in enumerate(group.members):
        op = rename(x.op)
        if isinstance(op, Reindex):
            indices = list(op.indices)
            for axis, at in enumerate(op.indices):
                if bounds := varying.get(_Start(number, axis)):
                    bindings[start := symbol(next(names), *bounds, bounds[0])] = _constant_term(at)
                    indices[axis] = at - _constant_term(at) + start
            op = replace(op, indices=tuple(indices))
        copies[x] = Value(x.graph, op, tuple(copies[operand] for operand in x.operands), rename(x.type))
    epilogue, members = (tuple(copies[x] for x in values) for values in (group.epilogue, group.members))
    return replace(group, general=Group(group.anchor and copies[group.anchor], epilogue, members), bindings=bindings)


class _Renaming:
    """Of symbols, wherever they are in a size, a type or an operator, and in the bounds of other symbols."""

    def __init__(self, names: Iterable[tuple[Symbol, str]]) -> None:
        self._names = dict(names)
        self._sizes: dict[Polynomial, Size] = {}

    def __call__(self, thing: _T) -> _T:
        renamed: _T = self._rename(thing) if self._names else thing
        return renamed

    def _rename(self, thing: Any) -> Any:
        if isinstance(thing, Polynomial):
            if thing not in self._sizes:
                self._sizes[thing] = self._rename_size(thing)
            return self._sizes[thing]
        if type(thing) is tuple:
            return tuple(map(self._rename, thing))
        if is_dataclass(thing) and not isinstance(thing, type | ew.Elementwise):
            before = {field.name: getattr(thing, field.name) for field in fields(thing)}
            after = {name: self._rename(attribute) for name, attribute in before.items()}
            return thing if after == before else replace(thing, **after)
        return thing

    def _rename_size(self, size: Polynomial) -> Size:
        if isinstance(size, Symbol):
            return symbol(self._names.get(size, size.name), self(size.low), self(size.high), size.typical)
        return Substitution({old: new for old in size.symbols if (new := self(old)) is not old})(size)


_renaming = lru_cache(256)(_Renaming)
"""Many groups use the same unknown."""
