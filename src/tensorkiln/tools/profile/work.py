"""What a kernel has to do, whatever its schedule: its arithmetic, and the bytes that it must read and write."""

from collections import Counter
from dataclasses import dataclass

from tensorkiln.fusion.group import Group, reduces
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Dimensions
from tensorkiln.ops.analysis.flops import nominal_flops
from tensorkiln.ops.primitives.state import Append
from tensorkiln.plan.kernels import CompiledGroup, Operand


@dataclass(frozen=True)
class Work:
    flops: int
    """As the operators are defined."""
    executed_flops: int
    """Fewer where an algorithm such as Winograd's saves some."""
    weight_bytes: int
    read_bytes: int
    """Apart from the weights."""
    written_bytes: int
    in_place: bool = False
    """It writes over one of its inputs."""

    @property
    def bytes(self) -> int:
        return self.weight_bytes + self.read_bytes + self.written_bytes

    @property
    def intensity(self) -> float:
        return self.executed_flops / max(self.bytes, 1)

    def repeated(self, times: int) -> "Work":
        amounts = (self.flops, self.executed_flops, self.weight_bytes, self.read_bytes, self.written_bytes)
        flops, executed_flops, weight_bytes, read_bytes, written_bytes = (times * amount for amount in amounts)
        return Work(flops, executed_flops, weight_bytes, read_bytes, written_bytes, self.in_place)


def count_work(compiled: CompiledGroup, dimensions: Dimensions, in_place: bool) -> Work:
    group = compiled.group
    flops = {member: dimensions.size(nominal_flops(member)) for member in group.members}
    # In a band, the product comes before the anchor.
    first_sums = next((flops[member] for member in group.members if reduces(member)), 0)
    saved = round(first_sums * (1 - compiled.kernel.arithmetic_share))
    touched = _touched_elements(group, dimensions)
    sizes = {buffer: touched[value] * value.dtype.bytes for buffer, value in compiled.arguments.items()}
    weights = {buffer: sizes.pop(buffer) for buffer, value in compiled.arguments.items() if value.data is not None}
    return Work(
        flops=sum(flops.values()),
        executed_flops=sum(flops.values()) - saved,
        weight_bytes=_weight_bytes_per_run(compiled, weights, dimensions),
        read_bytes=sum(sizes.values()),
        written_bytes=dimensions.size(_written(group).type.bytes),
        in_place=in_place,
    )


def _written(group: Group) -> Value:
    """Appending to a cache touches only the new part of its buffer."""
    return group.output.operands[1] if isinstance(group.output.op, Append) else group.output


def _touched_elements(group: Group, dimensions: Dimensions) -> Counter[Value]:
    """A node that does not reduce reads one element of an operand for each of its own, and skips the rest."""
    written = _written(group)
    touched = Counter({written: dimensions.size(written.type.elements)})
    for member in (member for member in reversed(group.members) if not isinstance(member.op, Append)):
        for operand in member.operands:
            whole = dimensions.size(operand.type.elements)
            touched[operand] = whole if reduces(member) else min(whole, touched[operand] + touched[member])
    return touched


def _weight_bytes_per_run(compiled: CompiledGroup, weights: dict[Operand, int], dimensions: Dimensions) -> int:
    """A temporary that comes from weights alone is made when the model opens, and a run reads it in their place."""
    routines = compiled.kernel.routines
    sizes = weights | {
        routine.writes: dimensions.size(routine.writes.bytes) for routine in routines if routine.runs_once
    }
    return sum(sizes.get(x, 0) for x in {x for routine in routines if not routine.runs_once for x in routine.reads})
