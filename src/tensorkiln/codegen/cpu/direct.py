"""A straight-line plan as a C function that runs every task on the calling thread."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.codegen.text import c_comment_text
from tensorkiln.plan.plan import Call, Location, Plan, Space, Verb
from tensorkiln.plan.sizes import Instruction, Opcode
from tensorkiln.plan.weights import ALIGNMENT

_FORMULAS = {
    Opcode.ADD: "{} + {}",
    Opcode.MUL: "{} * {}",
    Opcode.DIV: "tk_floor_quotient({}, tk_max({}, 1))",
    Opcode.MOD: "tk_floor_remainder({}, tk_max({}, 1))",
    Opcode.MIN: "tk_min({}, {})",
    Opcode.MAX: "tk_max({}, {})",
}


def print_direct(plan: Plan, symbol: str) -> tuple[str, str]:
    """The header and the definitions. The workspace holds the derived block, then the arena, then the scratch."""
    assert all(action.verb == Verb.RUN for action in plan.actions)
    dimensions = [f"int64_t dimension{number}" for number in range(len(plan.dimensions))]
    inputs = [f"const {port.dtype.c_name} *input{number}" for number, port in enumerate(plan.inputs)]
    outputs = [f"{port.dtype.c_name} *output{number}" for number, port in enumerate(plan.outputs)]
    measure = f"int64_t {symbol}_workspace_size({', '.join(dimensions) or 'void'})"
    run = f"void {symbol}({', '.join([*inputs, *outputs, *dimensions, 'void *workspace'])})"

    slots = [f"const int64_t slot{n} = {_formula(each)};" for n, each in enumerate(plan.sizes.instructions)]
    arena = plan.derived_bytes + ALIGNMENT
    checks = [f"dimension{n} < {d.low} || dimension{n} > {d.high}" for n, d in enumerate(plan.dimensions)]
    checks += [f"slot{requirement.slot} < 0" for requirement in plan.requirements]
    total = f"{arena} + slot{plan.arena_bytes} + slot{plan.scratch_bytes} + {2 * ALIGNMENT}"
    measuring = [*slots, *(f"if ({check}) return -1;" for check in checks), f"return {total};"]
    running = [
        *slots,
        f"char *const derived = (char *)workspace + (-(uintptr_t)workspace & {ALIGNMENT - 1});",
        f"char *const arena = derived + {arena}, *const scratch = arena + slot{plan.arena_bytes} + {ALIGNMENT};",
        *map(_loop, (*plan.setup, *plan.steps)),
    ]
    return _header(plan, measure, run), f"{_function(measure, measuring)}\n{_function(run, running)}"


def _formula(instruction: Instruction) -> str:
    if instruction.opcode in _FORMULAS:
        return _FORMULAS[instruction.opcode].format(f"slot{instruction.a}", f"slot{instruction.b}")
    return f"{'dimension' * (instruction.opcode == Opcode.DIMENSION)}{instruction.a}"


def _loop(call: Call) -> str:
    buffers = ", ".join(map(_pointer, call.buffers))
    sizes = ", ".join(f"slot{slot}" for slot in call.sizes) or "0"
    arguments = f"(void *[]){{{buffers}}}, (int64_t[]){{{sizes}}}, task, scratch"
    return f"for (int64_t task = 0; task < slot{call.tasks}; task++) {call.function}({arguments});"


def _pointer(location: Location) -> str:
    pointers = {
        Space.INPUT: "(void *)input{}",
        Space.OUTPUT: "output{}",
        Space.ARENA: "arena + slot{}",
        Space.DERIVED: "derived + {}",
    }
    return pointers[location.space].format(location.index)


def _function(head: str, lines: Sequence[str]) -> str:
    return f"{head} {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _header(plan: Plan, measure: str, run: str) -> str:
    ports = (("input", plan.inputs), ("output", plan.outputs))
    legend = [
        f"{kind}{n}: {p.name}[{', '.join(map(str, p.shape))}]" for kind, some in ports for n, p in enumerate(some)
    ]
    legend += [f"dimension{number}: {dimension.name}" for number, dimension in enumerate(plan.dimensions)]
    lines = [
        "#include <stdint.h>",
        "",
        "#ifdef __cplusplus",
        'extern "C" {',
        "#endif",
        "",
        "/* The bytes of workspace that a call needs, or -1 if the dimensions are not valid. */",
        f"{measure};",
        "",
        "/* Tensors are dense and row-major, and no output may overlap another tensor. The dimensions must be valid.",
        *(f" *   {c_comment_text(line)}" for line in legend),
        " */",
        f"{run};",
        "",
        "#ifdef __cplusplus",
        "}",
        "#endif",
    ]
    return "\n".join(lines) + "\n"
