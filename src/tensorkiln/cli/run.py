"""`tensorkiln run`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.cli import options
from tensorkiln.cli.arrays import write_archive
from tensorkiln.cli.compile_flags import compiles
from tensorkiln.cli.destinations import check_destination
from tensorkiln.cli.display import print_json, print_table, show_progress
from tensorkiln.compiler.options import Effect, Options
from tensorkiln.core.dtypes import Array
from tensorkiln.frontend import hub
from tensorkiln.runtime.manifest import describe
from tensorkiln.runtime.model import Model
from tensorkiln.tools.samples import tensors_of, with_declared_types

_ELEMENTS_SHOWN = 6


@compiles(Effect.GRAPH, Effect.KERNELS)
def command(
    source: options.SourceOrBundle,
    settings: Options,
    option_files: list[str | Path],
    input: options.Inputs = None,
    file: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the outputs to this .npz file.")
    ] = None,
    threads: options.Threads = None,
    via: options.Via = None,
    json: options.Json = False,
) -> None:
    """Run a model or a bundle once."""
    inputs, wrapper = options.read_inputs(input), options.parse_via(via, settings.target)
    check_destination("--output", file, *option_files, *options.input_files(input), models=[source])
    if hub.names_bundle(source):
        bundle = options.read_bundle(source, settings)
    else:
        # A cache can grow only along an axis that is left open, and other inputs' sizes may follow from that one.
        exact = {} if settings.state else {name: array.shape for name, array in inputs.items()}
        shapes = {**exact, **(settings.shapes or {})}
        with show_progress() as progress:
            bundle = options.compile_bundle(source, replace(settings, shapes=shapes), progress)
    inputs = with_declared_types(bundle.manifest, inputs)
    if wrapper:
        from tensorkiln.tools.remote.machine import RemoteMachine
        from tensorkiln.tools.remote.model import RemoteModel

        with RemoteMachine(wrapper, bundle.manifest.platform) as machine:
            outputs = RemoteModel(machine, bundle, threads).run(inputs)
    else:
        with Model(bundle, threads) as model:
            outputs = model.run(inputs)
    if file:
        write_archive(file, outputs)

    if json:
        tensors = [tensor.to_json() for tensor in tensors_of(outputs)]
        print_json({"outputs": tensors, "file": str(file) if file else None})
    else:
        print_table([(name, describe(a.dtype, a.shape), _preview(a)) for name, a in outputs.items()], text_columns=3)


def _preview(array: Array) -> str:
    values = [f"{value:.6g}" if array.dtype.kind == "f" else str(value) for value in array.flat[:_ELEMENTS_SHOWN]]
    return " ".join(values) + (" ..." if array.size > _ELEMENTS_SHOWN else "")
