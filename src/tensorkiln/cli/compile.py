"""`tensorkiln compile`."""

import time
from contextlib import ExitStack
from dataclasses import replace
from enum import StrEnum
from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.cli import options, pixels
from tensorkiln.cli.display import format_bytes, format_seconds, print_json, print_table, show_progress
from tensorkiln.cli.timings import print_timings
from tensorkiln.core.target import DEVICES, PLATFORMS
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.runtime.manifest import NAME_PATTERN
from tensorkiln.tools.dump import Dump
from tensorkiln.tools.profile.compile_time import Timings

_TARGETS = (
    f"One of host, {', '.join([*PLATFORMS, *DEVICES])}. "
    "Add a tier or a GPU to a platform, as in x86_64-linux:avx2 or aarch64-android:opencl, to build only that. "
    "CUDA's architectures may follow, as in cuda:sm_80,sm_90."
)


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
    state: options.State = None,
    strict_math: options.StrictMath = False,
    precision: options.Precision = None,
    records: options.Records = None,
    target: Annotated[
        str, typer.Option("--target", metavar="TARGET", callback=options.checked_target, help=_TARGETS)
    ] = "host",
    emit: Annotated[Emit, typer.Option(help="A shared library, an archive, or C files for CMake.")] = Emit.SHARED,
    embed_weights: Annotated[bool, typer.Option("--embed-weights", help="Put the weights in the library.")] = False,
    freestanding: Annotated[
        bool, typer.Option("--freestanding", help="Use no threads, no malloc and no files.")
    ] = False,
    weights: options.Weights = None,
    range: pixels.Range = None,
    mean: pixels.Mean = None,
    std: pixels.Std = None,
    bgr: pixels.Bgr = False,
    resize: pixels.Resize = None,
    crop: pixels.Crop = None,
    timings: Annotated[bool, typer.Option("--timings", help="Show where the time and memory went.")] = False,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write those as a Chrome trace.")] = None,
    dump: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the IR after each pass, and the C.")] = None,
    json: options.Json = False,
) -> None:
    """Compile a model into a bundle. That is a library, its header, its weights and an example."""
    start = time.perf_counter()
    common = options.compile_options(
        shape, constant, keep, strict_math, records, target, weights, state, precision=precision
    )
    settings = replace(
        common, name=name or None, emit=emit.value, embed_weights=embed_weights, freestanding=freestanding
    )
    settings = replace(settings, pixels=pixels.parse(range, mean, std, bgr, resize, crop))
    options.check_destination("--trace", trace, source)
    if dump and dump.resolve().is_relative_to(folder.resolve()):
        raise typer.BadParameter(f"{dump} must be outside the bundle's folder, {folder}", param_hint="--dump")
    if name and not NAME_PATTERN.fullmatch(name):
        raise typer.BadParameter(
            "use at most 200 ASCII letters, digits and _, with no digit first", param_hint="--name"
        )
    with show_progress() as display, ExitStack() as stack:
        progress = Dump(dump, display) if dump else display
        recorded = stack.enter_context(Timings(progress)) if timings or trace else None
        bundle = options.compile_bundle(source, settings, recorded or progress)
        with (recorded or progress).phase("save"):
            bundle.save(folder)
    seconds = time.perf_counter() - start
    if trace and recorded:
        trace.write_text(dumps(recorded.to_trace()))

    if json:
        sizes = {"library_bytes": len(bundle.library), "weights_bytes": bundle.weights.size}
        times: dict[str, object] = {"seconds": seconds, "timings": progress.seconds}
        times |= {"breakdown": recorded.to_json()} if timings and recorded else {}
        print_json({"bundle": str(folder), **sizes, **times, "manifest": bundle.manifest.to_json()})
        return
    print(f"Compiled {bundle.manifest.name} into {folder} in {format_seconds(seconds)}.")
    print_summary(bundle)
    if timings and recorded:
        print_timings(recorded)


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
    elif manifest.device:
        print(f"It is built for {manifest.platform}, and runs on a GPU through {manifest.device}.")
    else:
        print(f"It is built for {manifest.platform}, with code for {', '.join(manifest.tiers)}.")
