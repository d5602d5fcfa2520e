"""`tensorkiln compile`."""

import time
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.cli import options
from tensorkiln.cli.display import format_bytes, format_seconds, print_json, print_table, show_progress
from tensorkiln.core.target import PLATFORMS
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.tools.dump import Dump

_TARGETS = f"One of host, {', '.join(PLATFORMS)}. Add a tier, as in x86_64-linux:avx2, to build only that."


class WeightType(StrEnum):
    FLOAT16 = "float16"
    INT8 = "int8"
    INT4 = "int4"


class Emit(StrEnum):
    SHARED = "shared"
    STATIC = "static"
    SOURCE = "source"


def command(
    source: options.Source,
    folder: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where to write the bundle.")],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The prefix of C symbols. Default: the file's stem.")
    ] = None,
    shape: options.Shapes = None,
    constant: options.Constants = None,
    keep: options.Keep = None,
    state: Annotated[
        list[str] | None,
        typer.Option("--state", metavar="INPUT=OUTPUT", help="Keep this pair in one buffer. Repeatable."),
    ] = None,
    strict_math: options.StrictMath = False,
    records: options.Records = None,
    target: Annotated[str, typer.Option("--target", metavar="TARGET", help=_TARGETS)] = "host",
    emit: Annotated[Emit, typer.Option(help="A shared library, an archive, or C files for CMake.")] = Emit.SHARED,
    embed_weights: Annotated[bool, typer.Option("--embed-weights", help="Put the weights in the library.")] = False,
    freestanding: Annotated[
        bool, typer.Option("--freestanding", help="Use no threads, no malloc and no files.")
    ] = False,
    weights: Annotated[WeightType | None, typer.Option(help="Store the large weights in this type.")] = None,
    timings: Annotated[bool, typer.Option("--timings", help="Show the time of each phase.")] = False,
    dump: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the IR after each pass, and the C.")] = None,
    json: options.Json = False,
) -> None:
    """Compile a model into a bundle: a library, its header, its weights and an example."""
    start = time.perf_counter()
    common = options.compile_options(shape, constant, keep, strict_math, records)
    settings = replace(
        common, name=name or None, target=target, weights=weights and weights.value, state=options.parse_state(state)
    )
    settings = replace(settings, emit=emit.value, embed_weights=embed_weights, freestanding=freestanding)
    with show_progress() as progress:
        bundle = options.compile_bundle(source, settings, Dump(dump, progress) if dump else progress)
        with progress.phase("save"):
            bundle.save(folder)
    seconds = time.perf_counter() - start

    if json:
        sizes = {"library_bytes": len(bundle.library), "weights_bytes": bundle.weights.size}
        times = {"seconds": seconds, "timings": progress.seconds}
        print_json({"bundle": str(folder), **sizes, **times, "manifest": bundle.manifest.to_json()})
        return
    print(f"Compiled {bundle.manifest.name} into {folder} in {format_seconds(seconds)}.")
    print_summary(bundle)
    if timings:
        print()
        rows = [(phase, format_seconds(took), f"{took / seconds:.0%}") for phase, took in progress.seconds.items()]
        print_table([("phase", "time", "share"), *rows])


def print_summary(bundle: Bundle) -> None:
    manifest = bundle.manifest
    rows = [
        *(("  input", tensor.name, str(tensor)) for tensor in manifest.inputs),
        *(("  output", tensor.name, str(tensor)) for tensor in manifest.outputs),
        ("  library", manifest.files["library"], format_bytes(len(bundle.library))),
    ]
    if manifest.emit == "source":
        rows.append(("  sources", f"{len(bundle.extras)} files", format_bytes(sum(map(len, bundle.extras.values())))))
    if "weights" in manifest.files:
        rows.append(("  weights", manifest.files["weights"], format_bytes(bundle.weights.size)))
    print_table(rows, text_columns=3)
    if manifest.target == "host":
        print(f"It is built for this CPU only ({manifest.instruction_set}). For others, choose a --target.")
    else:
        print(f"It is built for {manifest.platform}, with code for {', '.join(manifest.tiers)}.")
