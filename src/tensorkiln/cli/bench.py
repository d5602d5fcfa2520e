"""`tensorkiln bench`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import options
from tensorkiln.cli.compile_flags import compiles
from tensorkiln.cli.display import format_bytes, format_seconds, print_json, print_table, printable, show_progress
from tensorkiln.compiler.options import Effect, Options
from tensorkiln.frontend import hub
from tensorkiln.support.cpus import usable_cpus
from tensorkiln.tools.model_files import local_file

if TYPE_CHECKING:
    from tensorkiln.tools.bench.race import Measurement, Report


@compiles(Effect.GRAPH, Effect.KERNELS)
def command(
    source: options.SourceOrBundle,
    settings: Options,
    input: options.Inputs = None,
    threads: options.Threads = None,
    seconds: Annotated[float, typer.Option(min=0.001, max=86400, metavar="S", help="Time for each engine.")] = 2.0,
    peers: Annotated[
        bool, typer.Option(help="Compare with ONNX Runtime and OpenVINO, or LiteRT, where installed.")
    ] = True,
    via: options.Via = None,
    json: options.Json = False,
) -> None:
    """Measure latency, throughput, memory and load time. Inputs that are not given are generated."""
    from tensorkiln.tools.bench.race import bench, bench_via
    from tensorkiln.tools.samples import blaming_samples, complete_inputs, tensors_of

    given, wrapper = options.read_inputs(input), options.parse_via(via, settings.target)
    model_file = None if hub.names_bundle(source) else local_file(source)
    with show_progress() as progress:
        if model_file:
            bundle = options.compile_bundle(str(model_file), settings, progress)
        else:
            bundle = options.read_bundle(source, settings)
        inputs = complete_inputs(bundle.manifest, given)
        if wrapper:
            report, threads, device = bench_via(wrapper, bundle, inputs, given, threads, seconds, progress)
        else:
            threads, device = threads or usable_cpus(), None
            for_peers = model_file if peers else None
            with blaming_samples(inputs, given):
                report = bench(bundle, inputs, threads, seconds, progress, for_peers, settings)

    tensors = tensors_of(inputs)
    if json:
        where = {"threads": threads, "device": device and device._asdict()}
        print_json({"model": source, **where, "inputs": [t.to_json() for t in tensors], **asdict(report)})
    else:
        print(", ".join([*(printable(f"{tensor.name}: {tensor}") for tensor in tensors), f"threads: {threads}"]))
        if device:
            print(f"on {printable(device.cpu)}, as {device.tier}")
        print_report(report)


def print_report(report: "Report") -> None:
    ours, *peers = report.engines
    titles = ("engine", "median", "p90", "p99", "runs/s", "peak memory", "load", "first run")
    print_table([titles, *map(_row, report.engines)])
    for peer in peers:
        agreement = "DO NOT MATCH" if peer.difference is None else f"differ by {peer.difference:.0e} of their peak"
        print(f"{ours.engine} runs at {peer.speedup:.2f} times the speed of {peer.engine}; the outputs {agreement}.")
    for engine, reason in report.failures.items():
        print(f"{engine} could not run the model: {printable(reason)}")


def _row(measured: "Measurement") -> tuple[str, ...]:
    return (
        f"{measured.engine} {measured.version}",
        *map(format_seconds, (measured.median_seconds, measured.p90_seconds, measured.p99_seconds)),
        f"{measured.runs_per_second:.1f}",
        format_bytes(measured.peak_memory_bytes),
        *map(format_seconds, (measured.load_seconds, measured.first_run_seconds)),
    )
