"""`tensorkiln images`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.cli import options
from tensorkiln.cli.compile_flags import compiles
from tensorkiln.cli.destinations import refuse_inputs
from tensorkiln.cli.display import format_seconds, print_json, print_table, print_wrapped, printable, show_progress
from tensorkiln.cli.text_files import read_labels
from tensorkiln.compiler.options import Effect, Options
from tensorkiln.core.errors import InputError
from tensorkiln.images.settings import MAX_PIXELS, SCORES_FILE, SHORTEST_TILE, Report, Settings, require_pillow

_INTERRUPTED = 130


@compiles(Effect.GRAPH, Effect.PICTURES, Effect.KERNELS, without=["state"])
def command(
    model: options.Source,
    source: Annotated[Path, typer.Argument(metavar="IN", help="A folder of pictures, or one picture.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="A folder, or a classifier's JSON Lines file.")
    ],
    settings: Options,
    option_files: list[str | Path],
    format: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="Such as jpg, png or webp. Default: each input's.")
    ] = None,
    quality: Annotated[int | None, typer.Option(min=1, max=100, metavar="N", help="For JPEG, WebP and AVIF.")] = None,
    top_k: Annotated[int, typer.Option(min=1, metavar="K", help="How many of a classifier's classes to list.")] = 5,
    labels: Annotated[Path | None, typer.Option(metavar="FILE", help="The classes' names, one on each line.")] = None,
    tile: Annotated[
        int | None, typer.Option(min=SHORTEST_TILE, metavar="N", help="The longest side of a tile. Default: by memory.")
    ] = None,
    max_pixels: Annotated[int, typer.Option(min=1, metavar="N", help="Skip larger pictures.")] = MAX_PIXELS,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Run a model on a folder of pictures. It may make pictures or classify them."""
    for file in (Path(output), Path(output, SCORES_FILE)):
        refuse_inputs("--output", file, source, *option_files, *filter(None, [labels]), models=[model])
    names = None if labels is None else read_labels(labels)
    try:
        job = Settings(format, quality, top_k, names, tile, max_pixels, threads)
    except InputError as error:
        raise typer.BadParameter(str(error)) from error
    require_pillow()
    from PIL import Image

    from tensorkiln.images.job import run_job

    Image.MAX_IMAGE_PIXELS = None  # --max-pixels takes the place of Pillow's limit.
    try:
        with show_progress() as progress:
            report = run_job(model, source, output, settings, job, progress)
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None

    for name, reason in report.failures.items():
        print(f"error: skipped {printable(name)}: {printable(reason)}", file=sys.stderr)
    if json:
        print_json(asdict(report))
    else:
        _print_report(report, output)
    if report.failures:
        raise typer.Exit(1)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _print_report(report: Report, output: str) -> None:
    *stages, (_, total) = report.seconds.items()
    others = {"Done earlier": report.resumed, "Failed": len(report.failures), "Not pictures": len(report.ignored)}
    rest = "".join(f" {label}: {count}." for label, count in others.items() if count)
    print(f"Processed {_counted(report.done, 'picture')} into {printable(output)} in {format_seconds(total)}.{rest}")
    for note in report.notes:
        print_wrapped(note)
    if report.done:
        busy = sum(seconds for _, seconds in stages)
        rows = [(name, format_seconds(t), format_seconds(t / report.done), f"{t / busy:.0%}") for name, t in stages]
        print()
        print_table([("stage", "time", "per picture", "share"), *rows])
        how = f"{_counted(report.runs_at_once, 'run')} at a time, on {_counted(report.threads_per_run, 'thread')} each"
        print_wrapped(f"The last stages overlap, and their times are summed over threads. The model had {how}.")
