"""Loop nests as text."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import assert_never

from tensorkiln.core.symbolic import Shape
from tensorkiln.kernel.builtins import Builtin
from tensorkiln.kernel.expr import Constant, Expr, Index, Load, Lookup, Opcode, Operation, walk
from tensorkiln.kernel.statements import (
    Allocate,
    Barrier,
    Block,
    Buffer,
    Fetch,
    For,
    Function,
    If,
    Intrinsic,
    Let,
    LoopKind,
    Prefetch,
    StartPrefetch,
    Statement,
    Store,
)


def format_functions(names: Mapping[Function, str]) -> str:
    """Functions with the same name are the same, and are shown once."""
    functions = {name: function for function, name in names.items()}
    return "\n".join(format_function(function, name) for name, function in functions.items())


def format_function(function: Function, name: str) -> str:
    *read, written = map(_declaration, function.buffers)
    sizes = (f"{x} = {function.bindings[x]}" if x in function.bindings else str(x) for x in function.sizes)
    lines = [
        f"{name}({', '.join([*read, *sizes])}) -> {written}:",
        f"  parallel {function.task} < {function.tasks}:",
        *(f"  {line}" for line in _indented(function.body)),
    ]
    return "\n".join(lines) + "\n"


def _declaration(buffer: Buffer) -> str:
    return f"{buffer.name}: {buffer.dtype}[{buffer.size}]"


def _indented(block: Block) -> Iterator[str]:
    return (f"  {line}" for statement in block for line in _lines(statement))


def _lines(statement: Statement) -> Iterator[str]:
    match statement:
        case For():
            width = f"({statement.width})" if statement.kind in (LoopKind.UNROLLED, LoopKind.VECTOR) else ""
            yield f"{statement.kind.value}{width} {statement.variable} < {statement.extent}:"
            yield from _indented(statement.body)
        case If():
            yield f"if {_predicate(statement.margins)}:" if statement.margins else "scope:"
            yield from _indented(statement.then)
            if statement.otherwise:
                yield "else:"
                yield from _indented(statement.otherwise)
        case Store():
            yield from _assignment(f"{statement.buffer.name}[{statement.offset}]", statement.value)
        case Fetch():
            yield from _assignment(f"fetch {statement.variable} in [0, {statement.variable.high}]", statement.value)
        case Let():
            yield f"let {statement.variable} = {statement.value}"
        case Allocate():
            place = "on the stack" if statement.scratch_offset is None else f"at scratch + {statement.scratch_offset}"
            yield f"allocate {_declaration(statement.buffer)} {place}"
        case StartPrefetch():
            yield f"prefetch from {statement.buffer.name}[{statement.offset}]"
        case Prefetch():
            yield f"prefetch {statement.buffer.name}, stride {statement.stride_bytes} bytes"
        case Barrier():
            yield "barrier"
        case Intrinsic():
            arguments = [*map(str, statement.numbers), *(f"&{_format_node(place, [])}" for place in statement.places)]
            arguments += map(str, statement.sizes)
            tests = _predicate(statement.margins or ())
            yield f"{statement.name}({', '.join(arguments)}){f' if {tests}' if tests else ''}"
        case _:
            assert_never(statement)


def _predicate(margins: Shape) -> str:
    return " and ".join(f"{margin} >= 0" for margin in margins)


def _assignment(left: str, value: Expr) -> Iterator[str]:
    """A node with several users gets a line of its own, which keeps the text linear in the size of the DAG."""
    nodes = list(walk(value))
    uses = Counter(child for node in nodes for child in node.children)
    texts: dict[Expr, str] = {}
    for number, node in enumerate(nodes):
        texts[node] = _format_node(node, [texts[child] for child in node.children])
        if uses[node] > 1 and node.children:
            yield f"%{number} = {texts[node]}"
            texts[node] = f"%{number}"
    yield f"{left} = {texts[value]}"


def _format_node(node: Expr, children: list[str]) -> str:
    match node:
        case Constant():
            return f"{node.value:.9g}" if node.dtype.is_float else str(node.value)
        case Index():
            return str(node.size)
        case Load():
            return f"{node.buffer.name}[{node.offset}]"
        case Builtin():
            return f"{node.name}({', '.join(children)})"
        case Lookup():
            return f"(let {node.position} = {children[0]} in {children[1]})"
        case Operation():
            converts = node.opcode in (Opcode.CAST, Opcode.BITCAST)
            return f"{node.opcode.value}{f'<{node.dtype}>' * converts}({', '.join(children)})"
    return f"{type(node).__name__.lower()}({', '.join([*map(str, node.sizes), *children])})"
