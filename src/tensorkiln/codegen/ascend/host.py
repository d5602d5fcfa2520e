"""What runs on the host: shape inference, and the tiling function with the record that it fills."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorkiln.codegen.ascend.names import Names, braced, indented
from tensorkiln.codegen.text import c_string
from tensorkiln.core.symbolic import Shape, Size, Symbol
from tensorkiln.kernel.traced import Port
from tensorkiln.schedules.ascend.chip import CUBE_CORES, VECTOR_CORES, VECTOR_CORES_PER_CUBE
from tensorkiln.schedules.ascend.tiles import Kernel, Unit

_CORES = {CUBE_CORES: "cores.cube", VECTOR_CORES: "cores.vector"}


class Axis(NamedTuple):
    input: int
    number: int
    size: Size


def input_axes(kernel: Kernel) -> tuple[list[Axis], list[Axis]]:
    """The first axis that has each dimension, and all the others, whose sizes must be checked."""
    shapes = [port.tensor.shape for port in kernel.operator.inputs]
    axes = [Axis(n, axis, size) for n, shape in enumerate(shapes) for axis, size in enumerate(shape)]
    defining = [next(axis for axis in axes if axis.size is dimension) for dimension in kernel.operator.dimensions]
    return defining, [axis for axis in axes if axis not in defining]


def print_tiling_fields(kernel: Kernel, names: Names) -> str:
    fields = [*names.dimensions.values(), *(f"{names.buffers[buffer]}_offset" for buffer in kernel.workspace)]
    fields += [f"phase{n}_{each.name}" for n, phase in enumerate(kernel.phases) for each in phase.parameters]
    return "\n".join(indented(f"int64_t {field};" for field in fields))


def print_host_code(kernel: Kernel, names: Names) -> str:
    operator = kernel.operator
    lines = [
        f"static Ports inputs() {{ return {_ports(operator.inputs)}; }}",
        f"static Ports outputs() {{ return {_ports(operator.outputs)}; }}",
        "",
        *braced("static const char* infer_shapes(const Shapes& inputs, Shapes& outputs)", _inference(kernel, names)),
        "",
        *braced(
            "static const char* make_tiling(const Shapes& inputs, Cores cores, Tiling& tiling)", _tiling(kernel, names)
        ),
    ]
    return "\n".join(indented(lines))


def shape_literal(shape: Shape, names: Names) -> str:
    return f"Shape{{{', '.join(map(names.size, shape))}}}"


def dimension_bindings(kernel: Kernel, names: Names) -> list[str]:
    defining, _ = input_axes(kernel)
    return [f"const int64_t {names.size(axis.size)} = inputs[{axis.input}][{axis.number}];" for axis in defining]


def _ports(ports: Sequence[Port]) -> str:
    fields = (f"{c_string(port.name)}, Type::{port.stored.value}, {len(port.tensor.shape)}" for port in ports)
    return "{" + ", ".join(f"Port{{{each}}}" for each in fields) + "}"


def _refusal(condition: str, message: str) -> str:
    return f"if ({condition}) return {c_string(message)};"


def _inference(kernel: Kernel, names: Names) -> Iterator[str]:
    inputs = kernel.operator.inputs
    for number, port in enumerate(inputs):
        rank = len(port.tensor.shape)
        yield _refusal(f"inputs[{number}].size() != {rank}", f"{port.name} must have rank {rank}")
    yield from dimension_bindings(kernel, names)
    for dimension, name in names.dimensions.items():
        low, high = dimension.low, dimension.high
        yield _refusal(f"{name} < {low} || {name} > {high}", f"{dimension.name} must be from {low} to {high}")
    for number, axis, size in input_axes(kernel)[1]:
        message = f"axis {axis} of {inputs[number].name} must have the size {size}"
        yield _refusal(f"inputs[{number}][{axis}] != {names.size(size)}", message)
    for margin, message in kernel.requirements.items():
        yield _refusal(f"{names.size(margin)} < 0", message)
    shapes = ", ".join(shape_literal(port.tensor.shape, names) for port in kernel.operator.outputs)
    yield f"outputs = Shapes{{{shapes}}};"
    yield "return nullptr;"


def _tiling(kernel: Kernel, names: Names) -> Iterator[str]:
    yield "Shapes outputs;"
    yield "if (const char* error = infer_shapes(inputs, outputs)) return error;"
    yield from dimension_bindings(kernel, names)
    stages = ", ".join(shape_literal(shape, names) for shape in kernel.workspace.values())
    yield f"const Shapes stages{{{stages}}};"
    yield _refusal("too_large(inputs) || too_large(outputs) || too_large(stages)", "a tensor would be too large")
    yield from (f"tiling.{name} = {name};" for name in names.dimensions.values())
    yield "tiling.workspace_bytes = 0;"
    for number, buffer in enumerate(kernel.workspace):
        yield f"tiling.{names.buffers[buffer]}_offset = reserve(tiling.workspace_bytes, stages[{number}]);"
    yield "int64_t blocks = 1;"
    for number, phase in enumerate(kernel.phases):
        fields: dict[Symbol, str] = {each: f"tiling.phase{number}_{each.name}" for each in phase.parameters}
        for parameter, value in phase.parameters.items():
            yield f"{fields[parameter]} = {names.size(value, others=_CORES | fields)};"
        share = VECTOR_CORES_PER_CUBE if kernel.uses_cube and phase.unit == Unit.VECTOR else 1
        yield f"blocks = larger(blocks, {names.size((phase.tasks + share - 1) // share, others=fields)});"
    yield f"tiling.blocks = smaller(blocks, cores.{'cube' if kernel.uses_cube else 'vector'});"
    yield "return nullptr;"
