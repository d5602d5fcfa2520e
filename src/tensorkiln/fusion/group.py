"""Nodes that share a kernel.

A group is built around at most one anchor, a node that reduces. The elementwise nodes and reshapes after the
anchor are its epilogue, applied before the result is stored. The other members are computed where
they are read. A group stores one value.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tensorkiln.core.symbolic import Shape, Size, Symbol, symbols_of, typical
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.leaves import Constant, KnownSizes
from tensorkiln.graph.printer import format_value, value_names
from tensorkiln.ops.primitives.elementwise import Elementwise
from tensorkiln.ops.primitives.movement import Concat, Gather, Iota, Pad
from tensorkiln.ops.primitives.packed import Unpack
from tensorkiln.ops.primitives.reindex import Reindex

HOST = "cpu"
"""The provider of last resort for a GPU target."""
CUTLASS = "cutlass"


def reduces(value: Value) -> bool:
    """Whether each element combines many, so that the node needs loops of its own and cannot be inlined."""
    return not isinstance(value.op, Elementwise | Reindex | Pad | Concat | Gather | Iota | Unpack)


class ScalarArgument(Constant):
    """A scalar that a kernel reads from memory, because its value differs between the groups that share the kernel."""


def is_literal(value: Value) -> bool:
    """Whether an input goes into a kernel's code. An array never does, so that new weights need no new code."""
    return isinstance(value.op, KnownSizes) or (type(value.op) is Constant and value.rank == 0)


@dataclass(frozen=True)
class Group:
    anchor: Value | None
    epilogue: tuple[Value, ...]
    members: tuple[Value, ...]
    """All of its nodes, operands first. The last is the one that it stores."""
    general: Group | None = field(default=None, compare=False)
    """A copy that is in no graph and serves other groups too. Its inputs correspond to this one's by number."""
    bindings: Mapping[Symbol, Size] = field(default_factory=dict, compare=False)
    """What the symbols that only the copy has stand for here."""
    provider: str = field(default="", compare=False)
    """Who supplies its kernel, if not the target's own back end."""

    def given_to(self, provider: str) -> Group:
        return replace(self, provider=provider, general=self.general and self.general.given_to(provider))

    @property
    def on_host(self) -> bool:
        """Whether it runs on the CPU although the target is a GPU."""
        return self.provider == HOST

    @property
    def template(self) -> Group:
        """The group to make its kernel from."""
        return self.general or self

    @property
    def output(self) -> Value:
        return self.members[-1]

    @cached_property
    def inputs(self) -> list[Value]:
        """The values that it reads from outside, constants included."""
        inside = set(self.members)
        return list(dict.fromkeys(x for member in self.members for x in member.operands if x not in inside))

    @cached_property
    def dimensions(self) -> set[Symbol]:
        """The symbols that it is written with, and those in their bounds."""
        # How an input was computed plays no part, so its attributes count only if it is a literal.
        found = {symbol for x in self.inputs for size in x.shape for symbol in symbols_of(size)}
        found |= {symbol for x in (*filter(is_literal, self.inputs), *self.members) for symbol in x.symbols}
        while behind := {other for symbol in found for other in symbols_of(symbol.high)} - found:
            found |= behind
        return found

    @cached_property
    def key(self) -> str:
        """Equal for two groups, of any models, only if the same code serves both."""
        if self.general:
            return self.general.key
        numbers = {value: number for number, value in enumerate((*self.inputs, *self.members))}
        description = (
            sorted((symbol.name, symbol.low, str(symbol.high), typical(symbol)) for symbol in self.dimensions),
            [(str(x.type), str(x.op) if is_literal(x) else x.data is None) for x in self.inputs],
            [(repr(x.op), x.shape, x in self.epilogue, *map(numbers.__getitem__, x.operands)) for x in self.members],
            *[self.provider] * bool(self.provider),  # It has other candidates, and so tuning records of its own.
        )
        return hashlib.sha256(ascii(description).encode()).hexdigest()[:24]

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for member in self.members for name in member.origins))


def epilogue_positions(anchor: Value, epilogue: Sequence[Value], position: Shape) -> dict[Value, Shape]:
    """Where the anchor's element at `position` is in each node of its epilogue."""
    positions = {anchor: position}
    for value in epilogue:
        source = next(operand for operand in value.operands if operand in positions)
        at = positions[source]
        positions[value] = value.op.destination_of(at, source.shape) if isinstance(value.op, Reindex) else at
    return positions


def format_groups(graph: Graph, groups: Sequence[Group]) -> str:
    names, lines = {value: name for each in graph.family() for value, name in value_names(each).items()}, []
    for number, group in enumerate(groups):
        by = f" by {group.provider}" if group.provider else ""
        lines.append(f"kernel {number}({', '.join(f'{names[x]}: {x.type}' for x in group.inputs)}){by}")
        for member in group.members:
            role = "anchor" if member is group.anchor else "after" if member in group.epilogue else "inline"
            lines.append(f"  {role:6} {format_value(member, names)}")
    return "\n".join(lines) + "\n"
