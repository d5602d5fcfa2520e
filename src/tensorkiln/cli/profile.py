"""`tensorkiln profile`."""

import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import options
from tensorkiln.cli.compile_flags import compiles
from tensorkiln.cli.destinations import check_destination, refuse_outputs, write_text
from tensorkiln.cli.display import (
    fit_names,
    format_bytes,
    format_count,
    format_seconds,
    format_table,
    print_json,
    print_table,
    print_wrapped,
    printable,
    show_progress,
)
from tensorkiln.compiler.options import Effect, Options
from tensorkiln.core.target import find_target
from tensorkiln.support.cpus import usable_cpus

if TYPE_CHECKING:
    from tensorkiln.tools.profile.batches import BatchTiming
    from tensorkiln.tools.profile.device import DeviceProfile
    from tensorkiln.tools.profile.measure import KernelProfile, Profile

_NOTABLE_CONTROL_SHARE = 0.01


@compiles(Effect.GRAPH, Effect.PICTURES, Effect.KERNELS)
def command(
    source: options.Source,
    settings: Options,
    option_files: list[str | Path],
    input: options.Inputs = None,
    threads: options.Threads = None,
    seconds: Annotated[float, typer.Option(min=0.001, max=86400, metavar="S", help="Time for each measurement.")] = 2.0,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many kernels to print.")] = 10,
    batch: Annotated[str | None, typer.Option(metavar="SIZES", help="Also time batch sizes, such as 1,2,4,8.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report as a web page.")] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace, for Perfetto.")] = None,
    json: options.Json = False,
) -> None:
    """Show which kernels are slow, and what they are waiting for."""
    from tensorkiln.compiler.backends import backend_for
    from tensorkiln.compiler.pipeline import compile_model
    from tensorkiln.tools.profile import formats
    from tensorkiln.tools.profile.batches import time_batch, with_batch
    from tensorkiln.tools.profile.ceilings import measure_ceilings
    from tensorkiln.tools.profile.device import DeviceProfile, profile_on_device
    from tensorkiln.tools.profile.measure import profile
    from tensorkiln.tools.samples import blaming_samples, complete_inputs

    has_ceilings = not backend_for(find_target(settings.target)).has_accelerator
    if has_ceilings and settings.target != "host":
        raise typer.BadParameter(f"expected host, or a GPU, got {settings.target!r}", param_hint="--target")
    if html and not has_ceilings:
        raise typer.BadParameter("the page needs a CPU's ceilings; on a GPU, use --trace", param_hint="--html")
    if batch and settings.state:
        raise typer.BadParameter("it fixes every size, so it cannot be combined with --state", param_hint="--batch")
    sizes = _parse_batches(batch)
    given, threads = options.read_inputs(input), threads or usable_cpus()
    for option, file in (("--html", html), ("--trace", trace)):
        check_destination(option, file, *option_files, *options.input_files(input), models=[source])
    refuse_outputs("--trace", trace, html)
    with show_progress() as progress:
        compilation = compile_model(source, replace(settings, timed=True), progress)
        feed = complete_inputs(compilation.bundle.manifest, given)
        ceilings = measure_ceilings(threads, progress, seconds) if has_ceilings else None
        with blaming_samples(feed, given):
            report = (
                profile_on_device(compilation, feed, seconds, progress, threads)
                if ceilings is None
                else profile(compilation, feed, threads, ceilings, seconds, progress)
            )
        batches = []
        for size in sizes:
            with progress.phase(f"time a batch of {size}"):
                inputs = with_batch(compilation.bundle.manifest.inputs, feed, size)
                batches.append(time_batch(source, settings, inputs, size, threads, seconds))

    if isinstance(report, DeviceProfile):
        _show_device(report, batches, top, trace, json)
        return
    if report.warning:
        print(f"warning: {report.warning}", file=sys.stderr)
    if html:
        write_text(html, formats.as_page(report, batches))
    if trace:
        write_text(trace, dumps(formats.as_trace(report)))
    if json:
        print_json(formats.as_json(report, batches))
        return
    print_machine(report)
    print_kernels(report, top)
    if batches:
        print_batches(batches)


def _show_device(
    report: "DeviceProfile", batches: Sequence["BatchTiming"], top: int, trace: Path | None, json: bool
) -> None:
    if trace:
        write_text(trace, dumps(report.to_trace()))
    if json:
        print_json(report.to_json() | {"batches": [*map(asdict, batches)]})
        return
    print_wrapped(", ".join(f"{tensor.name}: {tensor}" for tensor in report.inputs))
    print_wrapped(f"On {printable(report.device)}")
    print(f"\nThe kernels take {format_seconds(report.seconds)}, and the arena {format_bytes(report.arena_bytes)}.")
    print(f"With its copies, launches and timers, a run takes {format_seconds(report.run_seconds)}.\n")
    shown, rest = report.kernels[:top], report.kernels[top:]
    rows = [
        (
            kernel.name,
            format_seconds(kernel.seconds),
            f"{kernel.seconds / (report.seconds or 1):.0%}",
            *(f"{kernel.per_second(amount) / 1e9:.1f}" for amount in (kernel.work.executed_flops, kernel.work.bytes)),
        )
        for kernel in shown
    ]
    heading, *lines = format_table([("kernel", "time", "share", "GFLOP/s", "GB/s"), *rows], text_columns=1)
    print(heading)
    for kernel, line in zip(shown, lines, strict=True):
        print(f"{line}\n    {fit_names(kernel.nodes, 4)}" if kernel.nodes else line)
    if rest:
        took = format_seconds(sum(kernel.seconds for kernel in rest))
        print(f"... and {len(rest)} more, which take {took}. --top and --json show them.")
    _print_partitions(report)
    if batches:
        print_batches(batches)


def _print_partitions(report: "DeviceProfile") -> None:
    if report.partitions:
        print("\nPartitions")
        rows = [(f"  {x.provider}", format_seconds(x.seconds), fit_names(x.nodes, 26)) for x in report.partitions]
        print_table(rows, text_columns=3)
    if report.transfers:
        print(f"\nTransfers between them take {format_seconds(sum(each.seconds for each in report.transfers))}")
        print_table(
            [
                (f"  {x.direction}", f"{x.calls} of {x.bytes:,} bytes", format_seconds(x.seconds))
                for x in report.transfers
            ],
            text_columns=1,
        )


def _parse_batches(text: str | None) -> list[int]:
    if text is not None and not re.fullmatch(r"[1-9]\d{0,8}(,[1-9]\d{0,8})*", text):
        raise typer.BadParameter(f"expected sizes such as 1,2,4,8, got {text!r}", param_hint="--batch")
    return sorted(set(map(int, text.split(",")))) if text else []


def print_machine(report: "Profile") -> None:
    print_wrapped(", ".join([*(f"{tensor.name}: {tensor}" for tensor in report.inputs), f"threads: {report.threads}"]))
    print(f"\nThis machine: {report.ceilings.flops_per_second / 1e9:.0f} GFLOP/s at the FMA peak, and in GB/s")
    levels = report.ceilings.levels
    columns = [(level.name, *(f"{r / 1e9:.0f}" for r in (level.read, level.write, level.update))) for level in levels]
    print_table(list(zip(("", "  reading", "  c = a + b", "  a += b"), *columns, strict=True)))


def print_kernels(report: "Profile", top: int) -> None:
    saving = sum(kernel.saving_seconds for kernel in report.kernels)
    print(f"\nA run takes {format_seconds(report.seconds)}, and its arena {format_bytes(report.arena_bytes)}.")
    if report.control_seconds > max(_NOTABLE_CONTROL_SHARE * report.seconds, 1e-6):
        print(f"Branching, looping and copying between the kernels take {format_seconds(report.control_seconds)}.")
    print(f"With every kernel at its ceiling it would take {format_seconds(report.seconds - saving)}.\n")
    shown, rest = report.kernels[:top], report.kernels[top:]
    titles = ("kernel", "bound", "ceiling", "time", "share", "idle", "to save")
    heading, *lines = format_table([titles, *(_row(kernel, report) for kernel in shown)], text_columns=2)
    print(heading)
    for kernel, line in zip(shown, lines, strict=True):
        print(line)
        print_wrapped(_rates(kernel, report), "    ")
        if kernel.nodes:
            print(f"    {fit_names(kernel.nodes, 4)}")
    if rest:
        took = format_seconds(sum(kernel.timing.seconds for kernel in rest))
        print(f"... and {len(rest)} more, which take {took}. --top, --html and --json show them.")


def _row(kernel: "KernelProfile", report: "Profile") -> tuple[str, ...]:
    timing, verdict = kernel.timing, kernel.verdict
    return (
        kernel.name,
        verdict.bound,
        f"{kernel.per_second(verdict.ceiling_seconds):.0%} {verdict.ceiling}",
        format_seconds(timing.seconds),
        f"{timing.seconds / (report.seconds or 1):.0%}",
        f"{timing.idle_share:.0%}",
        format_seconds(kernel.saving_seconds),
    )


def _rates(kernel: "KernelProfile", report: "Profile") -> str:
    work = kernel.work
    if not kernel.calls:
        return "not run with these inputs"
    calls = f"{kernel.calls} calls, " if kernel.calls > 1 else ""
    flops = format_count(work.executed_flops, "FLOP")
    nominal = f" (for {format_count(work.flops, 'FLOP')})" if work.flops != work.executed_flops else ""
    utilisation = kernel.per_second(work.executed_flops) / report.ceilings.flops_per_second
    traffic = f"{format_count(work.bytes, 'B')} at {kernel.per_second(work.bytes) / 1e9:.1f} GB/s"
    return f"{calls}{flops}{nominal} at {utilisation:.0%} of peak, {traffic}, {work.intensity:.1f} FLOP/B"


def print_batches(batches: Sequence["BatchTiming"]) -> None:
    first = batches[0].items_per_second
    rows = [
        (str(b.batch), format_seconds(b.seconds), f"{b.items_per_second:.1f}", f"{b.items_per_second / first:.2f}x")
        for b in batches
    ]
    print()
    print_table([("batch", "latency", "items/s", "gain"), *rows], text_columns=0)
