"""Tile programs as text."""

from collections.abc import Iterator
from typing import assert_never

from tensorkiln.core.symbolic import Shape
from tensorkiln.kernel.statements import Buffer
from tensorkiln.schedules.ascend import tiles
from tensorkiln.schedules.ascend.tiles import Block, Kernel, Phase, Scalar, Statement, View, Window


def format_kernel(kernel: Kernel, name: str) -> str:
    ports = (*kernel.operator.inputs, *kernel.operator.outputs)
    arguments = [_declaration(buffer, port.tensor.shape) for buffer, port in zip(kernel.arguments, ports, strict=True)]
    count = len(kernel.operator.inputs)
    lines = [f"{name}({', '.join(arguments[:count])}) -> {', '.join(arguments[count:])}:"]
    lines += [f"  workspace {_declaration(buffer, shape)}" for buffer, shape in kernel.workspace.items()]
    for number, phases in enumerate(kernel.rounds):
        lines += ["  barrier all cores"] * bool(number)
        lines += [f"  {line}" for phase in phases for line in _phase(phase)]
    return "\n".join(lines) + "\n"


def _declaration(buffer: Buffer, shape: Shape) -> str:
    return f"{buffer.name}: {buffer.dtype}[{', '.join(map(str, shape))}]"


def _phase(phase: Phase) -> Iterator[str]:
    yield f"phase {phase.name}:"
    yield from (f"  host {parameter} = {value}" for parameter, value in phase.parameters.items())
    yield from (f"  {each.scope.value} {each.name}: {each.copies} x {each.bytes} bytes" for each in phase.buffers)
    yield from _indented(phase.setup)
    yield f"  {phase.unit.value} cores {phase.task} < {phase.tasks}:"
    yield from (f"  {line}" for line in _indented(phase.body))


def _indented(block: Block) -> Iterator[str]:
    for statement in block:
        yield f"  {_line(statement)}"
        if isinstance(statement, tiles.For):
            yield from (f"  {line}" for line in _indented(statement.body))


def _line(it: Statement) -> str:
    match it:
        case tiles.For():
            return f"for {it.variable} < {it.extent}{'' if it.step == 1 else f' by {it.step}'}:"
        case tiles.Let():
            return f"{it.variable} = {it.value}"
        case tiles.Barrier():
            return f"barrier {it.value}"
        case tiles.Queue(step=tiles.Step.ALLOCATE):
            return f"allocate {it.tile.name}: {it.tile.dtype} in {it.tile.buffer.name}"
        case tiles.Queue():
            return f"{it.step.value} {it.tile.name}"
        case tiles.Vector():
            return f"{_operand(it.result)} = {it.op.value}({', '.join(map(_operand, it.operands))}) x {it.count}"
        case tiles.Iota():
            return f"{_operand(it.result)} = iota x {it.count}"
        case tiles.Assign():
            return f"{_operand(tiles.Element(it.result))} = {it.value}"
        case tiles.Gather():
            return f"{_operand(it.result)} = gather({_operand(it.source)}, {_operand(it.byte_offsets)}) x {it.count}"
        case tiles.Reduce():
            terms = f"{_operand(it.source)} x {it.count}"
            return f"{_operand(it.result)} = reduce {it.reducer.value}({terms}) using {_operand(it.work)}"
        case tiles.CopyIn():
            return f"{_operand(it.result)} by {it.pitch} <- {_window(it.source)}"
        case tiles.CopyOut():
            return f"{_window(it.target)} <- {_operand(it.source)} by {it.pitch}"
        case tiles.CopyMatrix():
            return f"{_operand(it.result)} in strips of {it.strip_rows} <- {_window(it.source)}"
        case tiles.LoadFractals():
            kind = "transposed fractals" if it.transposes else "fractals"
            return f"{_operand(it.result)} <- {it.count} {kind} of {_operand(it.source)} by {it.stride}"
        case tiles.Multiply():
            product = f"{_operand(it.left)} @ {_operand(it.right)} ({it.rows} x {it.columns} x {it.depth})"
            return f"{_operand(it.result)} += {product}, from zero if {it.earlier} == 0"
        case tiles.CopyProduct():
            return f"{_window(it.target)} <- {_operand(it.source)} in strips of {it.strip_rows}"
    assert_never(it)


def _operand(operand: View | Scalar) -> str:
    match operand:
        case View():
            return operand.tile.name if operand.offset == 0 else f"{operand.tile.name}[{operand.offset}:]"
        case tiles.Element():
            return f"{operand.view.tile.name}[{operand.view.offset}]"
        case tiles.Converted():
            return f"float({operand.size})"
    return f"{operand:.9g}"


def _window(window: Window) -> str:
    rows = "" if window.rows == 1 else f"{window.rows} rows by {window.stride} of "
    return f"{window.buffer.name}[{window.offset}:] ({rows}{window.columns})"
