"""The kernel that calls a user's C function."""

from __future__ import annotations

import hashlib

from tensorkiln.codegen.scopes import Scopes
from tensorkiln.codegen.values import literal
from tensorkiln.core.dtypes import F64
from tensorkiln.core.symbolic import minimum, sorted_symbols
from tensorkiln.fusion.group import Group
from tensorkiln.kernel.layout import Layout
from tensorkiln.ops.primitives.custom import External
from tensorkiln.plan.kernels import CompiledKernel, Operand, Routine


def external_kernel(group: Group, op: External) -> CompiledKernel:
    operands, scopes = group.output.operands, Scopes()
    symbols = sorted_symbols(op.sizes)
    for number, symbol in enumerate(symbols):
        scopes.bind(symbol, f"sizes[{number}]")
    tensors, passed = iter(enumerate(operands)), list[tuple[str, str]]()
    for argument in op.arguments:
        if argument is None:
            number, operand = next(tensors)
            passed.append((f"const {operand.dtype.c_name} *", f"buffers[{number}]"))
        else:
            passed.append(
                ("double", literal(F64, argument))
                if isinstance(argument, float)
                else ("int64_t", scopes.size(argument))
            )
    types, values = zip(*passed, (f"{op.type.dtype.c_name} *", f"buffers[{len(operands)}]"), strict=True)
    scopes.line(f"extern void {op.function}({', '.join(types)});")
    scopes.line(f"{op.function}({', '.join(values)});")
    body = "".join(f"  {line}\n" for line in scopes.lines)
    name = f"tk_external_{hashlib.sha256(body.encode()).hexdigest()[:12]}"
    source = f"void {name}(void *const *buffers, const int64_t *sizes, int64_t task, void *scratch) {{\n{body}}}\n"
    reads = tuple(Operand(x.type.bytes, group.inputs.index(x), Layout.row_major(x.rank)) for x in operands)
    routine = Routine(name, source, reads, Operand(op.type.bytes), symbols, minimum(op.type.elements, 1), 0, False, ())
    return CompiledKernel(group.key, "external", 1.0, (routine,))
