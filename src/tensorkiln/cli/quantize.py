"""`tensorkiln quantize`."""

import math
from collections import Counter
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import options
from tensorkiln.cli.compile_flags import compiles
from tensorkiln.cli.destinations import check_destination
from tensorkiln.cli.display import format_bytes, print_json, print_table, print_wrapped, show_progress
from tensorkiln.compiler.options import Effect, Options

if TYPE_CHECKING:
    from tensorkiln.tools.quantize.quantizer import Quantization


class Method(StrEnum):
    MINMAX = "minmax"
    PERCENTILE = "percentile"
    MSE = "mse"


@compiles(Effect.PICTURES, only=["shapes"])
def command(
    source: Annotated[str, typer.Argument(metavar="MODEL", help="A float32 ONNX file, or hf:ORG/REPO/FILE.")],
    data: Annotated[
        Path,
        typer.Option(
            "--calibration", metavar="DATA", help="Sample inputs: an .npz file, or a folder of images or .npy files."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.onnx", help="The model to write.")],
    settings: Options,
    method: Annotated[Method, typer.Option(help="How an activation's range is chosen.")] = Method.PERCENTILE,
    max_error: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="E", help="Keep layers in float until each output's relative RMS error is within E."
        ),
    ] = None,
    json: options.Json = False,
) -> None:
    """Quantise a model to int8, and report the error of each layer."""
    if max_error is not None and not math.isfinite(max_error):
        raise typer.BadParameter(f"expected a number such as 0.05, got {max_error}", param_hint="--max-error")
    check_destination("--output", output, makes_folders=True)
    shapes, preparation = settings.shapes or {}, settings.pixels

    from tensorkiln.cli.calibration import data_files
    from tensorkiln.tools.quantize.quantizer import quantize
    from tensorkiln.tools.quantize.samples import Samples, input_tensors
    from tensorkiln.tools.quantize.saving import data_path, save_model
    from tensorkiln.tools.quantize.source import read_float_model

    with show_progress() as progress:
        with progress.phase("read"):
            model = read_float_model(source)
            inputs = input_tensors(model.frame.graph, shapes)
            files = data_files(data, inputs, preparation)
            read = [*model.files, *(file.path for file in files)]
            for written in (output, data_path(output)):
                check_destination("--output", written, *read, makes_folders=True)
            samples = Samples(inputs, files)
        result = quantize(source, model, samples, method.value, max_error, progress)
        size = save_model(result.model, output)

    if json:
        outputs = [{"name": name, "error": error} for name, error in result.outputs.items()]
        used = {"method": method, "max_error": max_error, "runs": len(samples)}
        print_json(
            {
                "path": str(output),
                "bytes": size,
                **used,
                "layers": [*map(asdict, result.layers)],
                "outputs": outputs,
            }
        )
    else:
        _print_report(result)
        print_wrapped(f"Wrote {output} ({format_bytes(size)}).")


def _print_report(result: "Quantization") -> None:
    is_ranked = any(layer.sensitivity is not None for layer in result.layers)
    rows = [["layer", "operator", "type", "error", *["alone"] * is_ranked]]
    for layer in result.layers:
        errors = ["-" if x is None else f"{x:.4f}" for x in (layer.error, *[layer.sensitivity] * is_ranked)]
        rows.append([layer.node, layer.operator, "int8" if layer.quantized else "float32", *errors])
    print_table(rows, text_columns=3)
    print()
    print_table([("output", "error"), *((name, f"{error:.4f}") for name, error in result.outputs.items())])
    print()
    print_wrapped("Errors are relative RMS, against the float model on the calibration data.")
    if count := sum(layer.quantized for layer in result.layers):
        print_wrapped(f"Layers in int8: {count} of {len(result.layers)}.")
        for reason, kept in Counter(layer.reason for layer in result.layers if layer.reason).items():
            print_wrapped(f"Layers in float because {reason}: {kept}.")
    else:
        print_wrapped("No layer can be in int8 within --max-error, so the model is still all float.")
