"""A plan's memory as constants, for a program that allocates nothing."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Self

from tensorkiln.plan.plan import Location, Plan, Space
from tensorkiln.plan.weights import ALIGNMENT

_MODEL_BYTES, _CONTEXT_BYTES = 128, 192
"""Without the context's lists. runtime/c/bare_metal.c checks both."""
_NUMBER_BYTES = 8
_LARGEST_ARRAY = 2**31 - 1


@dataclass(frozen=True)
class StaticMemory:
    """Each size is enough for all dimensions. It is None where they could make it too large for 32-bit pointers."""

    model_bytes: int
    context_bytes: int
    arena_bytes: int | None
    """The whole workspace."""
    outside_bytes: int | None
    """The inputs, outputs and states that have no room in the arena."""
    port_offsets: tuple[tuple[Location, int], ...]

    @classmethod
    def of(cls, plan: Plan) -> Self:
        most = plan.sizes.upper_bounds([(each.low, each.high) for each in plan.dimensions])
        arena = sum(max(most[slot], 0) for slot in (plan.arena_bytes, plan.scratch_bytes))
        housed = {*dict(plan.port_offsets), *(Location(Space.OUTPUT, state.output) for state in plan.states)}
        outside = sum(
            math.prod(max(most[slot], 0) for slot in port.reserved or port.slots) * port.dtype.bytes
            for space, ports in ((Space.INPUT, plan.inputs), (Space.OUTPUT, plan.outputs))
            for number, port in enumerate(ports)
            if Location(space, number) not in housed
        )
        arguments = max((len(call.buffers) + len(call.sizes) for call in plan.steps), default=0)
        axes = sum(len(port.slots) for port in (*plan.inputs, *plan.outputs))
        numbers = len(most) + axes + 2 * len(plan.dimensions) + plan.unknown_count + arguments
        # C has no empty arrays.
        arena = max(arena + -arena % ALIGNMENT, ALIGNMENT)
        context = _CONTEXT_BYTES + _NUMBER_BYTES * numbers
        return cls(_MODEL_BYTES, context, _if_addressable(arena), _if_addressable(outside), plan.port_offsets)

    @property
    def constants(self) -> dict[str, int]:
        """For the header, by the ends of their names."""
        sizes = {"MODEL_SIZE": self.model_bytes, "CONTEXT_SIZE": self.context_bytes, "ARENA_SIZE": self.arena_bytes}
        offsets = {f"{place.space.name}_{place.index}_OFFSET": offset for place, offset in self.port_offsets}
        return {name: size for name, size in sizes.items() if size is not None} | offsets


def _if_addressable(size: int) -> int | None:
    return size if size <= _LARGEST_ARRAY else None
