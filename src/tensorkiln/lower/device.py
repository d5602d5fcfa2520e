"""Fused groups on a GPU: which can run there, and as what algorithm."""

from __future__ import annotations

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.indexing import flatten
from tensorkiln.core.target import Target
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.kernel.algorithm import Stage, axes_of, tensors_behind
from tensorkiln.lower.operands import Operands, alias, appending
from tensorkiln.ops.custom import Custom, External
from tensorkiln.ops.primitive import Primitive
from tensorkiln.ops.state import Append
from tensorkiln.ops.stepwise import Stepwise
from tensorkiln.ops.suppression import Suppress
from tensorkiln.ops.window import Conv
from tensorkiln.schedules.device.blocks import Blocks
from tensorkiln.schedules.device.steps import DeviceSteps

_MOST_ELEMENTS = 2**31 - 1
"""A grid has no more blocks than this."""


def prepare_for_device(graph: Graph) -> None:
    """Refuse all that has no GPU schedule, and make prepare refuse the sizes that no grid holds."""
    measuring = set(graph.definitions.values())
    refused: dict[str, dict[str, None]] = {}
    for value in graph.order():
        if kind := "a size that depends on data" if value in measuring else _without_schedule(value):
            refused.setdefault(kind, {}).update(dict.fromkeys(map(repr, value.origins[:1])))
        elif value.data is None:
            graph.require(_MOST_ELEMENTS - value.type.elements, "on a GPU, a tensor must have under 2^31 elements")
    if refused:
        lines = [f"{kind} ({', '.join(list(names)[:3])})" if names else kind for kind, names in refused.items()]
        raise UnsupportedError(f"there is no GPU schedule for {'; '.join(lines)}")


def _without_schedule(value: Value) -> str | None:
    op = value.op
    return op.name if op.bodies or isinstance(op, Suppress | External) else None


def device_problem(operands: Operands, target: Target) -> Blocks | DeviceSteps:
    anchor, epilogue = operands.group.anchor, operands.epilogue
    if anchor is None:
        return Blocks(target, epilogue, alias("element", operands.tensors[operands.group.output]))
    if isinstance(anchor.op, Append):
        return Blocks(target, *appending(anchor.op, *operands.of(anchor)))
    if isinstance(anchor.op, Stepwise):
        return DeviceSteps(target, epilogue, anchor.op.parallel_algorithm(*operands.of(anchor)))
    assert isinstance(anchor.op, Primitive)
    core = anchor.op.algorithm(*operands.of(anchor))
    if any(isinstance(x, Stage) and x.updates for x in tensors_behind(core)):
        return DeviceSteps(target, epilogue, core)
    if isinstance(anchor.op, Conv):  # With an axis for the group, the image does not vary along the columns.
        groups, *_, outputs = anchor.operands[1].shape
        *pixel, group, output = axes = axes_of((*core.shape[:-1], groups, outputs))
        position = (*pixel, flatten((group if groups != 1 else 0, output), (groups, outputs)))
        return Blocks(target, epilogue, core.regrouped(axes, position), position)
    return Blocks(target, epilogue, core, scheduler=anchor.op.scheduler if isinstance(anchor.op, Custom) else None)
