"""The schedule of a whole operator."""

from __future__ import annotations

from tensorkiln.core.dtypes import F16, F32
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.symbolic import Size, at_most
from tensorkiln.kernel.statements import Buffer
from tensorkiln.kernel.traced import TracedOperator
from tensorkiln.schedules.ascend.chip import LONGEST_GAP_BYTES, NoAscendForm
from tensorkiln.schedules.ascend.cube import schedule_product
from tensorkiln.schedules.ascend.nests import ProductNest
from tensorkiln.schedules.ascend.partition import Partition
from tensorkiln.schedules.ascend.tiles import Kernel, Phase, Unit
from tensorkiln.schedules.ascend.vector import schedule_vector


def schedule_operator(operator: TracedOperator) -> Kernel:
    for port in (*operator.inputs, *operator.outputs):
        if port.stored not in (F32, F16):
            raise NoAscendForm(f"{port.name}, which holds {port.stored.value} and not float32 or float16,")
    partition = Partition(operator)
    phases: list[Phase] = []
    requirements: dict[Size, str] = dict(operator.requirements)
    for nest in partition.nests:
        if isinstance(nest, ProductNest):
            phases.append(schedule_product(nest))
        else:
            phases += schedule_vector(nest)
    for window in (window for phase in phases if phase.unit == Unit.VECTOR for window in phase.reads + phase.writes):
        if window.rows != 1:
            margin = LONGEST_GAP_BYTES - window.stride * window.buffer.dtype.bytes
            requirements.setdefault(margin, f"the rows of {window.buffer.name} lie 4 GiB or more apart")
    unproved = {margin: message for margin, message in requirements.items() if not at_most(0, margin)}
    if failed := [message for margin, message in unproved.items() if at_most(margin, -1)]:
        raise UnsupportedError(failed[0])
    return Kernel(operator, partition.arguments, partition.workspace, _in_rounds(phases), unproved)


def _in_rounds(phases: list[Phase]) -> tuple[tuple[Phase, ...], ...]:
    """Each phase is in the first round after those of the phases whose results it reads."""
    rounds: list[list[Phase]] = []
    written: dict[Buffer, int] = {}
    for phase in phases:
        number = max((written[window.buffer] + 1 for window in phase.reads if window.buffer in written), default=0)
        if number == len(rounds):
            rounds.append([])
        rounds[number].append(phase)
        written |= {window.buffer: max(number, written.get(window.buffer, 0)) for window in phase.writes}
    return tuple(map(tuple, rounds))
