"""`tensorkiln compile`."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import options
from tensorkiln.cli.compile_flags import compiles
from tensorkiln.cli.destinations import check_destination, refuse_outputs, write_text
from tensorkiln.cli.display import fit_names, format_bytes, format_seconds, print_json, print_table, show_progress
from tensorkiln.cli.timings import print_timings
from tensorkiln.compiler.options import Effect, Options
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.runtime.manifest import Footprint
from tensorkiln.tools.dump import Dump
from tensorkiln.tools.profile.compile_time import Timings

if TYPE_CHECKING:
    from tensorkiln.compiler.pipeline import Compilation


@compiles(*Effect)
def command(
    source: options.Source,
    folder: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where to write the bundle.")],
    settings: Options,
    option_files: list[str | Path],
    timings: Annotated[bool, typer.Option("--timings", help="Show where the time and memory went.")] = False,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write those as a Chrome trace.")] = None,
    dump: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the IR after each pass, and the C.")] = None,
    json: options.Json = False,
) -> None:
    """Compile a model into a bundle. That is a library, its header, its weights and an example."""
    start = time.perf_counter()
    from tensorkiln.compiler.pipeline import compile_model

    check_destination("--trace", trace, *option_files, models=[source])
    if dump and dump.resolve().is_relative_to(folder.resolve()):
        raise typer.BadParameter(f"{dump} must be outside the bundle's folder, {folder}", param_hint="--dump")
    with show_progress() as display, ExitStack() as stack:
        progress = Dump(dump, display) if dump else display
        recorded = stack.enter_context(Timings(progress)) if timings or trace else None
        compilation = compile_model(source, settings, recorded or progress)
        bundle, shares = compilation.bundle, _shares(compilation)
        refuse_outputs("--trace", trace, folder, *(folder / name for name in bundle.manifest.file_names))
        with (recorded or progress).phase("save"):
            bundle.save(folder)
    seconds = time.perf_counter() - start
    if trace and recorded:
        write_text(trace, dumps(recorded.to_trace()))

    if json:
        sizes = {"library_bytes": len(bundle.library), "weights_bytes": bundle.weights.size}
        times: dict[str, object] = {"seconds": seconds, "timings": progress.seconds}
        times |= {"breakdown": recorded.to_json()} if timings and recorded else {}
        print_json(
            {"bundle": str(folder), **sizes, **times, "providers": shares, "manifest": bundle.manifest.to_json()}
        )
        return
    print(f"Compiled {bundle.manifest.name} into {folder} in {format_seconds(seconds)}.")
    print_summary(bundle)
    for provider, nodes in shares.items():
        lead = f"{len(nodes)} node{'s' * (len(nodes) != 1)} went to {provider}: "
        print(lead + fit_names(nodes, len(lead)))
    if bundle.manifest.providers and not shares:
        print("The CPU takes its decisions: branches, loops, and sizes that depend on the data.")
    if timings and recorded:
        print_timings(recorded)


def _shares(compilation: "Compilation") -> dict[str, list[str]]:
    """The source's nodes that each provider runs, but for the target's own back end."""
    from tensorkiln.compiler.partitions import partitions_of

    optimized, device, shares = compilation.optimized, compilation.target.device, dict[str, list[str]]()
    for partition in partitions_of(optimized.graph, optimized.groups, device):
        if partition.provider != device:
            shares[partition.provider] = list(dict.fromkeys([*shares.get(partition.provider, ()), *partition.nodes]))
    return shares


def print_footprint(needs: Footprint) -> None:
    def show(memory: str, parts: Mapping[str, int | None], rest: str) -> None:
        known = {part: size for part, size in parts.items() if size}
        listed = ", ".join(f"{part} {size:,}" for part, size in known.items())
        print(f"{memory}: {sum(known.values()):,} bytes ({listed}){rest * (None in parts.values())}.")

    show("Flash", {"weights": needs.weights, "code": needs.code}, ", and the code that your compiler makes")
    if needs.arena is None or needs.tensors is None:
        print("RAM: it depends on the dimensions. Fix them or give each a max with --shape, for a constant arena.")
        return
    parts = {"arena": needs.arena, "other tensors": needs.tensors, "handles": needs.handles, "stack": needs.stack}
    show("RAM", parts, ", and the stack")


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
    if manifest.footprint:
        print_footprint(manifest.footprint)
    if manifest.target == "host":
        print(f"It is built for this CPU only ({manifest.instruction_set}). For others, choose a --target.")
    elif manifest.device:
        print(f"It is built for {manifest.platform}, and runs on a GPU through {manifest.device}.")
    else:
        print(f"It is built for {manifest.platform}, with code for {', '.join(manifest.tiers)}.")
