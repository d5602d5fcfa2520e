"""Splits the fused groups that would pass a GPU kernel more arguments than its driver takes."""

from __future__ import annotations

from collections.abc import Sequence, Set

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.fusion.group import Group
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives.reindex import Reindex

_BUFFER_BYTES, _SIZE_BYTES = 16, 4
"""A buffer is passed as a base and an offset."""
_OTHER_BUFFERS = 8
"""The output, and room for the temporaries of a schedule."""


def split_wide_groups(groups: Sequence[Group], most_bytes: int) -> list[Group]:
    """The same work in an order that can run, with more of the values stored."""
    stored: set[Value] = set()
    result: list[Group] = []
    for group in groups:
        if _estimated_bytes(group) <= most_bytes:
            result.append(group)
            continue
        earlier = frozenset(stored)
        while cut := _next_cut(group, stored, most_bytes):
            # An epilogue that is cut has to start from memory, or else each part would repeat the anchor.
            stored |= {cut, group.anchor} if group.anchor and cut in group.epilogue else {cut}
        outputs = (x for x in group.members if x is group.output or x in stored - earlier)
        result += [_part(group, output, stored) for output in outputs]
    return result


def check_arguments(group: Group, most_bytes: int, buffers: int, sizes: int) -> None:
    """Of a kernel as it was compiled. A single node, such as a user's operator, cannot be split."""
    if (count := buffers * _BUFFER_BYTES + sizes * _SIZE_BYTES) > most_bytes:
        main = group.anchor or group.output
        raise UnsupportedError(
            f"the kernel of {next(iter(main.origins), main.op.name)!r} takes {buffers} tensors and {sizes} sizes, "
            f"which is {count} bytes of arguments, and the most for this target is {most_bytes}"
        )


def _estimated_bytes(group: Group) -> int:
    """On the high side: if the kernel is shared with other groups, its scalars and its slices' starts are passed."""
    starts = sum(len(x.op.indices) for x in group.members if isinstance(x.op, Reindex) and x.op.inverse is None)
    return (len(group.inputs) + _OTHER_BUFFERS) * _BUFFER_BYTES + (len(group.dimensions) + starts) * _SIZE_BYTES


def _next_cut(group: Group, stored: Set[Value], most_bytes: int) -> Value | None:
    """The widest operand of the first member that is too wide."""
    widths: dict[Value, int] = {}
    for member in group.members:
        widths[member] = _estimated_bytes(_part(group, member, stored))
        inlined = [x for x in member.operands if x in widths and x not in stored]
        if widths[member] > most_bytes and inlined:
            return max(inlined, key=widths.__getitem__)
    return None


def _part(group: Group, output: Value, stored: Set[Value]) -> Group:
    """The members that compute one of them from the group's inputs and the stored values."""
    needed = {output}
    for member in reversed(group.members):
        if member in needed:
            needed.update(x for x in member.operands if x not in stored)
    members = tuple(x for x in group.members if x in needed)
    if group.anchor not in members:
        return Group(None, (), members)
    return Group(group.anchor, tuple(x for x in group.epilogue if x in needed), members)
