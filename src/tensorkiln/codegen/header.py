"""A model's public C header."""

from collections.abc import Mapping, Sequence

from tensorkiln.codegen.text import c_comment_text
from tensorkiln.plan.plan import Plan, Port


def print_header(plan: Plan, name: str, api: str, constants: Mapping[str, int]) -> str:
    """The declarations `api`, under a summary of what the model takes and gives. Each constant becomes a macro."""
    dimensions = [f"{d.name}: from {d.low} to {d.high}, typically {d.typical}" for d in plan.dimensions]
    summary = [
        *_section("Dimensions", dimensions),
        *_section("Inputs", [_describe(port) for port in plan.inputs]),
        *_section("Outputs", [_describe(port) for port in plan.outputs]),
    ]
    lines = [
        f"/* The model {name}, compiled by tensorkiln. This code is yours, with no conditions.",
        *summary,
        " */",
        f"#ifndef {name}_H_INCLUDED",
        f"#define {name}_H_INCLUDED",
        "",
        f"#define {name}_DIMENSION_COUNT {len(plan.dimensions)}",
        f"#define {name}_INPUT_COUNT {len(plan.inputs)}",
        f"#define {name}_OUTPUT_COUNT {len(plan.outputs)}",
        *(f"#define {name}_{end} {value}" for end, value in constants.items()),
        "",
        api,
        "#endif",
    ]
    return "\n".join(lines) + "\n"


def _section(title: str, entries: Sequence[str]) -> list[str]:
    lines = [f" *   {number}. {c_comment_text(entry)}" for number, entry in enumerate(entries)]
    return [" *", f" * {title}", *lines] if lines else []


def _describe(port: Port) -> str:
    return f"{port.name}: {port.dtype.value}[{', '.join(map(str, port.shape))}]"
