"""`tensorkiln build`."""

import sys
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorkiln.cli import options
from tensorkiln.cli.destinations import check_destination, refuse_inputs, writing
from tensorkiln.cli.display import format_bytes, format_seconds, print_json, print_table, printable
from tensorkiln.core.errors import InputError
from tensorkiln.tools.build.jobs import Result, Status

if TYPE_CHECKING:
    from tensorkiln.tools.build.build import Report

_INTERRUPTED = 130


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The list of models.")] = Path("tensorkiln.toml"),
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most to use, such as 16GB. Default: 90% of what is free.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, metavar="N", help="The cores to use. Default: all.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Build on the workers of this Dask cluster.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the summary as JUnit XML.")] = None,
    json: options.Json = False,
) -> None:
    """Compile the models that a TOML file lists, each for its targets. Only what has changed is built."""
    start = time.monotonic()
    from tensorkiln.cli.build_file import parse_memory, read_build_file
    from tensorkiln.cli.build_progress import show_build
    from tensorkiln.tools.build.build import Resources, build_all
    from tensorkiln.tools.build.junit import junit_xml

    try:
        resources = Resources(None if memory is None else parse_memory(memory), jobs, scheduler)
    except InputError as error:
        raise typer.BadParameter(str(error), param_hint="--memory") from error
    check_destination("--junit", junit, file, makes_folders=True)
    build_file = read_build_file(file)
    if junit:
        sources = {job.source for job in build_file.jobs}
        # Finding a model's data means reading the model, which a build with nothing to do should not have to.
        refuse_inputs(
            "--junit", junit, *sources, *build_file.option_files, models=() if junit.suffix == ".xml" else sources
        )
    with show_build(len(build_file.jobs)) as observer:
        report = build_all(build_file, resources, observer)
    seconds = time.monotonic() - start

    if json:
        print_json(_to_json(report, build_file.output, seconds))
    else:
        _print_summary(report, build_file.output, seconds)
    _print_errors(report)
    if junit:
        with writing(junit) as stream:
            stream.write(junit_xml(report, seconds))
    if report.interrupted:
        raise typer.Exit(_INTERRUPTED)
    if report.error or any(result.error for result in report.results):
        raise typer.Exit(1)


def _to_json(report: "Report", output: Path, seconds: float) -> dict[str, Any]:
    jobs = [
        {
            "name": result.job.name,
            "target": result.job.target,
            "bundle": str(output / result.job.folder),
            "status": result.status,
            "reason": result.reason,
            "error": result.error,
            "seconds": result.seconds,
            "peak_bytes": result.peak_bytes,
            "timings": result.timings,
            "worker": result.worker,
        }
        for result in report.results
    ]
    counts = Counter(result.status for result in report.results)
    totals = {status.value: counts[status] for status in Status}
    ending = {"interrupted": report.interrupted, "error": report.error}
    return {"output": str(output), "seconds": seconds, **totals, **ending, "jobs": jobs}


def _print_summary(report: "Report", output: Path, seconds: float) -> None:
    if rows := [_row(result) for result in report.results if result.status in (Status.BUILT, Status.FAILED)]:
        print_table([("bundle", "result", "why", "time", "memory"), *rows], text_columns=3)
    counts = Counter(result.status for result in report.results)
    totals = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
    print(f"{totals} in {format_seconds(seconds)}. The output folder is {output}.")


def _row(result: Result) -> tuple[str, ...]:
    cost = (format_seconds(result.seconds), format_bytes(result.peak_bytes)) if result.peak_bytes else ("", "")
    return (result.job.folder, result.status, result.reason or "", *cost)


def _print_errors(report: "Report") -> None:
    sys.stdout.flush()
    errors = [f"{result.job.folder}: {result.error}" for result in report.results if result.error]
    for error in filter(None, [*errors, report.error]):
        print("error:", "\n  ".join(map(printable, error.splitlines())), file=sys.stderr)
