"""`tensorkiln tune`."""

import math
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorkiln.cli import options
from tensorkiln.cli.compile_flags import compiles
from tensorkiln.cli.display import format_seconds, print_json, print_table, print_wrapped, printable, show_progress
from tensorkiln.compiler.options import Effect, Options
from tensorkiln.core.target import find_target

if TYPE_CHECKING:
    from tensorkiln.tools.tune.budget import Outcome


@compiles(Effect.GRAPH, Effect.PICTURES, Effect.KERNELS)
def command(
    source: options.Source,
    settings: Options,
    budget: Annotated[float, typer.Option(min=1, max=1e6, metavar="SECONDS", help="The time to spend.")] = 60.0,
    input: options.Inputs = None,
    threads: options.Threads = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Measure on a worker of this Dask cluster.")
    ] = None,
    via: options.Via = None,
    json: options.Json = False,
) -> None:
    """Search for faster schedules, and record them for later compiles. Ctrl-C keeps what was found."""
    start = time.monotonic()
    from tensorkiln.compiler.backends import backend_for
    from tensorkiln.compiler.records import default_file
    from tensorkiln.tools.cluster.connection import Cluster
    from tensorkiln.tools.tune.session import on_cluster, on_remote_machine, on_this_machine, tune

    if math.isnan(budget):
        raise typer.BadParameter("expected a number of seconds", param_hint="--budget")
    has_accelerator = backend_for(find_target(settings.target)).has_accelerator
    if has_accelerator and scheduler:
        raise typer.BadParameter("kernels for a GPU are tuned on this machine's own", param_hint="--scheduler")
    if scheduler and via is not None:
        raise typer.BadParameter("it cannot be combined with --scheduler", param_hint="--via")
    wrapper = None if scheduler else options.parse_via(via, settings.target)
    if settings.target != "host" and not (wrapper or settings.records or has_accelerator):
        message = "a named target reads the default records only from --via, so give --records FILE too"
        raise typer.BadParameter(message, param_hint="--target")
    given, file = options.read_inputs(input), Path(settings.records or default_file())
    settings = replace(settings, records=None)
    if wrapper:
        setting_up = on_remote_machine(wrapper, source, settings, given, threads)
    elif scheduler:
        cluster = Cluster(scheduler, lambda notice: print(notice, file=sys.stderr))
        setting_up = on_cluster(cluster, source, settings, given, threads)
    else:
        setting_up = on_this_machine(source, settings, given, threads)
    with show_progress() as progress, setting_up as session:
        outcome = tune(session, file, budget - (time.monotonic() - start), progress)

    if not (outcome.tried or outcome.interrupted) and any(len(kernel.cycles) > 1 for kernel in outcome.kernels):
        print("warning: the first compile left no time to search. Give a larger --budget.", file=sys.stderr)
    scope = outcome.scope
    where = {"cpu": scope.cpu, "tier": scope.tier, "threads": session.threads}
    report = {"model": source, **where, "seconds": time.monotonic() - start, **_to_json(outcome, file)}
    if json:
        print_json(report)
    else:
        print_report(report)
        if scope.platform:
            print(f"It was measured on {printable(scope.cpu)}, for {scope.platform}:{scope.tier}.")
        elif scheduler or wrapper:
            print(f"It was measured on, and holds for, this CPU: {printable(scope.cpu)}")


def _to_json(outcome: "Outcome", file: Path) -> dict[str, Any]:
    choices, comparison = outcome.confirmed.choices, outcome.confirmed.comparison
    names = {kernel.key: kernel.name for kernel in outcome.kernels}
    kernels = [
        {
            "name": kernel.name,
            "key": kernel.key,
            "default_seconds": kernel.seconds,
            "speedup": 1 / comparison.kernels[kernel.key].median if comparison else None,
            "default": kernel.default,
            "choice": choices[kernel.key],
        }
        for kernel in sorted(outcome.kernels, key=lambda kernel: -kernel.seconds)
        if kernel.key in choices
    ]
    return {
        "records": str(file),
        "interrupted": outcome.interrupted,
        "candidates": outcome.tried,
        "speedup": 1 / comparison.model.median if comparison else None if choices else 1.0,
        "kernels": kernels,
        "failures": [{"name": names[f.kernel], "choice": f.choice, "reason": f.reason} for f in outcome.failures],
    }


def print_report(report: dict[str, Any]) -> None:
    ending = ", until interrupted" if report["interrupted"] else ""
    print(f"Tried {report['candidates']} candidates in {report['seconds']:.0f} s{ending}, threads: {report['threads']}")
    for failure in report["failures"]:
        print_wrapped(f"{failure['name']} failed with {failure['choice']}: {failure['reason']}", "  - ")
    if not report["kernels"]:
        print("Nothing was confirmed faster, so the model keeps its default schedules.")
    elif report["speedup"] is None:
        print(f"The records in {report['records']} are unchanged.")
    else:
        rows = [
            (kernel["name"], _changes(kernel), format_seconds(kernel["default_seconds"]), f"{kernel['speedup']:.2f}x")
            for kernel in report["kernels"]
        ]
        print_table([("kernel", "change", "default", "speed"), *rows], text_columns=2)
        print(f"The model runs at {report['speedup']:.2f} times its default speed.")
        print(f"The records are in {report['records']}.")


def _changes(kernel: dict[str, Any]) -> str:
    return " ".join(token for token in kernel["choice"].split() if token not in kernel["default"].split())
