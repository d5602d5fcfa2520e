"""`tensorkiln inspect`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from tensorkiln.cli import options
from tensorkiln.cli.compile_flags import compiles
from tensorkiln.cli.display import fit_names, print_json, print_table, print_wrapped, show_progress
from tensorkiln.compiler.options import Effect, Options

if TYPE_CHECKING:
    from tensorkiln.frontend.protocol import Port
    from tensorkiln.tools.inspection import FusedGroup, Inspection


@compiles(Effect.GRAPH, Effect.PICTURES)
def command(
    source: options.Source,
    settings: Options,
    json: options.Json = False,
) -> None:
    """List a model's operators, what is unsupported and what is fused."""
    from tensorkiln.tools.inspection import inspect_model

    with show_progress() as progress:
        inspection = inspect_model(source, settings, progress)
    if json:
        print_json(asdict(inspection))
    else:
        print_inspection(inspection)


def print_inspection(inspection: "Inspection") -> None:
    ports = [*(_row("input", port) for port in inspection.inputs), *(_row("output", p) for p in inspection.outputs)]
    print_table(ports, text_columns=3)
    print(f"\nOperators ({sum(inspection.operators.values())} nodes)")
    print_wrapped(", ".join(f"{name}:{count}" for name, count in inspection.operators.items()), "  ")
    if inspection.unsupported or inspection.error:
        print("\nUnsupported" if inspection.unsupported else "\nIt cannot be compiled as it is")
        for problem in inspection.unsupported or [str(inspection.error)]:
            print_wrapped(problem, "  - ")
        return

    print(f"\nKernels ({len(inspection.kernels)}), with the nodes fused into each")
    _print_groups(inspection.kernels)
    if inspection.partitions:
        print(f"\nPartitions ({len(inspection.partitions)}), with who runs each")
        _print_groups(inspection.partitions)
    misses: dict[str, list[str]] = {}
    for miss in inspection.near_misses:
        misses.setdefault(f"Did not {miss.rule.replace('_', ' ')}: {miss.reason}.", []).extend(miss.nodes)
    if misses:
        print("\nNear misses")
    for reason, nodes in misses.items():
        print_wrapped(reason, "  - ")
        print(f"    {fit_names(nodes, 4)}")
    print("\nEverything in it is supported.")


def _print_groups(groups: "list[FusedGroup]") -> None:
    taken = max((len(group.name) for group in groups), default=0) + 4
    print_table([(f"  {group.name}", fit_names(group.nodes, taken)) for group in groups], text_columns=2)


def _row(role: str, port: "Port") -> tuple[str, str, str]:
    shape = "" if port.shape is None else f"[{', '.join(map(str, port.shape))}]"
    return role, port.name, port.dtype + shape
