"""Nodes that share a kernel.

A group is built around at most one anchor, a node that reduces. The elementwise nodes and reshapes after the
anchor are its epilogue, applied before the result is stored. The other members are computed where
they are read. A group stores one value.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.core.symbolic import Shape
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.printer import format_value, value_names
from tensorkiln.ops.reindex import Reindex


@dataclass(frozen=True)
class Group:
    anchor: Value | None
    epilogue: tuple[Value, ...]
    members: tuple[Value, ...]
    """All of its nodes, operands first. The last is the one that it stores."""

    @property
    def output(self) -> Value:
        return self.members[-1]

    @property
    def inputs(self) -> list[Value]:
        """The values that it reads from outside, constants included."""
        inside = set(self.members)
        return list(dict.fromkeys(x for member in self.members for x in member.operands if x not in inside))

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
    names, lines = value_names(graph), []
    for number, group in enumerate(groups):
        lines.append(f"kernel {number}({', '.join(f'{names[x]}: {x.type}' for x in group.inputs)})")
        for member in group.members:
            role = "anchor" if member is group.anchor else "after" if member in group.epilogue else "inline"
            lines.append(f"  {role:6} {format_value(member, names)}")
    return "\n".join(lines) + "\n"
