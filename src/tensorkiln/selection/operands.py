"""A fused group in the kernel language: its inputs as tensors, its inlined members as stages, and its epilogue."""

from __future__ import annotations

from tensorkiln.core.indexing import flatten
from tensorkiln.core.symbolic import Shape, Size
from tensorkiln.fusion.group import Group, epilogue_positions, is_literal
from tensorkiln.graph.graph import Value
from tensorkiln.graph.leaves import KnownSizes
from tensorkiln.kernel.algorithm import Stage, Tensor, alias, axes_of, define
from tensorkiln.kernel.expr import Expr, Operation, constant, walk
from tensorkiln.ops.primitives.custom import Custom
from tensorkiln.ops.primitives.elementwise import Elementwise, read_broadcast
from tensorkiln.ops.primitives.movement import sizes_algorithm
from tensorkiln.ops.primitives.primitive import Primitive
from tensorkiln.ops.primitives.state import Append
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.family import Epilogue


class _Tensors(dict[Value, Tensor]):
    """A member's stage is made when it is first read, so a back end can put in one that needs its instructions."""

    def __missing__(self, member: Value) -> Tensor:
        assert isinstance(member.op, Primitive)
        self[member] = member.op.algorithm(*(self[operand] for operand in member.operands))
        return self[member]


class Operands:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.tensors = _Tensors({value: _input(value) for value in group.inputs})

    def of(self, value: Value) -> list[Tensor]:
        return [self.tensors[operand] for operand in value.operands]

    @property
    def epilogue(self) -> Epilogue:
        start = self.group.anchor or self.group.output
        shape = start.op.result.shape if isinstance(start.op, Custom) else start.shape
        sample, _ = self._finish(axes_of(shape), Tensor("sample", start.dtype, ())[()])
        return Epilogue(self._finish, sum(isinstance(node, Operation) for node in walk(sample)))

    def _finish(self, position: Shape, element: Expr) -> tuple[Expr, Size]:
        start, output = self.group.anchor or self.group.output, self.group.output
        if isinstance(start.op, Custom) and start.op.rows:
            position = start.op.rows.position(position, start.op.result.shape)
        positions, elements = epilogue_positions(start, self.group.epilogue, position), {start: element}
        for value in self.group.epilogue:
            at = positions[value]
            operands = [elements[x] if x in elements else read_broadcast(self.tensors[x], at) for x in value.operands]
            elements[value] = value.op.formula(*operands) if isinstance(value.op, Elementwise) else operands[0]
        return elements[output], flatten(positions[output], output.shape)


def _input(value: Value) -> Tensor:
    if isinstance(value.op, KnownSizes):
        return sizes_algorithm(value.op)
    if is_literal(value):
        assert value.scalar is not None
        return define("literal", (), constant(value.dtype, value.scalar))
    is_constant = value.data is not None
    return Tensor("weights" if is_constant else "in", value.dtype, value.shape, is_constant=is_constant)


def appending(op: Append, buffer: Tensor, new: Tensor) -> tuple[Epilogue, Stage]:
    """Where the elements go, and what they are. The result is the buffer itself, so only what is new is written."""

    def place(position: Shape, element: Expr) -> tuple[Expr, Size]:
        return element, flatten([at + op.start * (axis == op.axis) for axis, at in enumerate(position)], buffer.shape)

    return Epilogue(place, 0), alias("appended", new)


def is_view(stage: Stage, contiguous: bool = False) -> bool:
    """Whether a stage is an argument read at a steady stride along the last axis, so that it needs no copy."""
    stride = Access(stage).stride(stage.axes[-1])
    return stride is not None and (stride == 1 or not contiguous or stage.shape[-1] == 1)
