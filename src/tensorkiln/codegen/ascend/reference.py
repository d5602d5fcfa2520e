"""An operator as plain loops in double precision, for a project's programs to check the device's results against.

It is printed from the algorithm, and shares nothing with the schedule.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tensorkiln.codegen.ascend.host import dimension_bindings, shape_literal
from tensorkiln.codegen.ascend.names import Names, braced, float_literal, indented
from tensorkiln.core.dtypes import F32
from tensorkiln.core.indexing import flatten
from tensorkiln.core.symbolic import Size, Substitution, Symbol, highest, lowest, product
from tensorkiln.kernel.algorithm import Reducer, Stage, Tensor, extent_of, tensors_behind
from tensorkiln.kernel.builtins import Builtin
from tensorkiln.kernel.expr import Constant, Expr, Guard, Index, Opcode, Operation, Read, walk
from tensorkiln.schedules.ascend.nests import COMBINE
from tensorkiln.schedules.ascend.tiles import Kernel

_OPERATIONS = {
    Opcode.ADD: "{} + {}",
    Opcode.SUB: "{} - {}",
    Opcode.MUL: "{} * {}",
    Opcode.DIV: "{} / {}",
    Opcode.FMA: "{} * {} + {}",
    Opcode.NEG: "-{}",
    Opcode.MIN: "minimum({}, {})",
    Opcode.MAX: "maximum({}, {})",
    Opcode.SQRT: "std::sqrt({})",
    Opcode.LT: "{} < {}",
    Opcode.LE: "{} <= {}",
    Opcode.EQ: "{} == {}",
    Opcode.NE: "{} != {}",
    Opcode.AND: "{} && {}",
    Opcode.OR: "{} || {}",
    Opcode.XOR: "{} != {}",
    Opcode.SELECT: "{} ? {} : {}",
}
_FUNCTIONS = {"absolute": "std::fabs", "round": "std::rint", "power": "std::pow"}
_FUNCTIONS |= {name: name for name in ("sigmoid", "maximum", "minimum")}
_SAMPLE_ELEMENTS = 50_000


def print_reference(kernel: Kernel, names: Names) -> str:
    operator = kernel.operator
    defaults = ", ".join(map(str, sample_sizes(kernel)))
    sizes = [f"const int64_t {name} = sizes[{number}];" for number, name in enumerate(names.dimensions.values())]
    shapes = ", ".join(shape_literal(port.tensor.shape, names) for port in operator.inputs)
    lines = [
        f"static std::vector<int64_t> default_sizes() {{ return {{{defaults}}}; }}",
        "",
        *braced(
            "static Shapes input_shapes(const std::vector<int64_t>& sizes)", [*sizes, f"return Shapes{{{shapes}}};"]
        ),
        "",
        *braced("static Arrays compute(const Shapes& inputs, const Arrays& given)", _computation(kernel, names)),
    ]
    return "\n".join(indented(lines))


def sample_sizes(kernel: Kernel) -> list[int]:
    """Odd and unequal, so that a mistake in a tail or a stride shows, unless the operator does not allow that."""
    dimensions = kernel.operator.dimensions
    side = round(_SAMPLE_ELEMENTS ** (1 / max(len(dimensions), 1))) | 1
    trials = [
        [min(max(first + step * n, lowest(each)), highest(each)) for n, each in enumerate(dimensions)]
        for first, step in ((side, 2), (side + 2 * len(dimensions), -2), (side + 1, 0))
    ]

    def is_allowed(sizes: Sequence[int]) -> bool:
        at = Substitution(dict(zip(dimensions, sizes, strict=True)))
        return all(lowest(at(margin)) >= 0 for margin in kernel.requirements)

    return next(filter(is_allowed, trials), trials[0])


def _computation(kernel: Kernel, names: Names) -> Iterator[str]:
    operator = kernel.operator
    yield from dimension_bindings(kernel, names)
    arrays = {port.tensor: f"given[{number}]" for number, port in enumerate(operator.inputs)}
    for stage in tensors_behind(*(port.tensor for port in operator.outputs)):
        if isinstance(stage, Stage):
            arrays[stage] = f"stage{len(arrays) - len(operator.inputs)}"
            yield from _StagePrinter(stage, names, arrays).lines()
    yield f"return Arrays{{{', '.join(arrays[port.tensor] for port in operator.outputs)}}};"


class _StagePrinter:
    def __init__(self, stage: Stage, names: Names, arrays: Mapping[Tensor, str]) -> None:
        self._stage, self._names, self._arrays = stage, names, arrays
        self._axes: dict[Symbol, str] = {axis: f"i{number}" for number, axis in enumerate(stage.axes + stage.reduced)}

    def lines(self) -> list[str]:
        stage, values = self._stage, dict[Expr, str]()
        body = []
        for node in walk(stage.body):
            values[node] = f"v{len(values)}"
            body.append(f"const double {values[node]} = {self._value(node, [values[x] for x in node.children])};")
        element, result, first = f"{self._arrays[stage]}[{self._offset(stage, stage.axes)}]", values[stage.body], 0.0
        if isinstance(stage.reducer, Reducer):
            result = _OPERATIONS[COMBINE[stage.reducer]].format(element, result)
            first = float(stage.reducer.identity(stage.dtype).value)
        body.append(f"{element} = {result};")
        for axis, name in reversed(self._axes.items()):
            body = braced(f"for (int64_t {name} = 0; {name} < {self._size(extent_of(axis))}; ++{name})", body)
        array = f"Array {self._arrays[stage]}({self._size(product(stage.shape))}, {float_literal(first)});"
        return [array, *(body if self._axes else braced("", body))]

    def _value(self, node: Expr, operands: Sequence[str]) -> str:
        match node:
            case Constant():
                return float_literal(node.value) if node.dtype == F32 else f"{int(node.value)}.0"
            case Index():
                return self._size(node.size)
            case Read():
                return f"element({self._arrays[node.tensor]}, {self._offset(node.tensor, node.indices)})"
            case Guard():
                return f"{self._size(node.margin)} >= 0 ? {operands[0]} : {operands[1]}"
            case Builtin():
                return f"{_FUNCTIONS.get(node.name, f'std::{node.name}')}({', '.join(operands)})"
            case Operation(opcode=Opcode.CAST):
                return f"std::trunc({operands[0]})" if node.dtype.is_integer else operands[0]
        assert isinstance(node, Operation), "the schedule refuses all else"
        return _OPERATIONS[node.opcode].format(*operands)

    def _offset(self, tensor: Tensor, indices: Sequence[Size]) -> str:
        return self._size(flatten(indices, tensor.shape))

    def _size(self, size: Size) -> str:
        return self._names.size(size, others=self._axes)
