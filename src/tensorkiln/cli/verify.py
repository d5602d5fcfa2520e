"""`tensorkiln verify`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorkiln.cli import options
from tensorkiln.cli.arrays import write_archive
from tensorkiln.cli.compile_flags import compiles
from tensorkiln.cli.destinations import check_destination
from tensorkiln.cli.display import print_json, print_table, print_wrapped, show_progress
from tensorkiln.compiler.options import Effect, Options
from tensorkiln.runtime.manifest import describe
from tensorkiln.tools.model_files import local_file

if TYPE_CHECKING:
    from tensorkiln.tools.verify import Comparison, Verification

_DUMPS = _OURS, _THEIRS = "tensorkiln.npz", "reference.npz"


class Reference(StrEnum):
    ONNXRUNTIME = "onnxruntime"
    LITERT = "litert"
    INTERPRETER = "interpreter"


@compiles(Effect.GRAPH, Effect.KERNELS)
def command(
    source: options.Source,
    settings: Options,
    option_files: list[str | Path],
    input: options.Inputs = None,
    threads: options.Threads = None,
    against: Annotated[
        Reference | None, typer.Option(help="Default: the format's own engine, if it can be used.")
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="T", help="The error allowed, as a share of a peak. Float32's is 0.001."),
    ] = None,
    folder: Annotated[
        Path | None, typer.Option("--dump-tensors", metavar="DIR", help="Save both sides of the compared values.")
    ] = None,
    via: options.Via = None,
    json: options.Json = False,
) -> None:
    """Compare with a reference, and name the first node that differs."""
    from tensorkiln.frontend.source import frontend_for
    from tensorkiln.tools.bench.engines import REFERENCES
    from tensorkiln.tools.verify import verify

    given, wrapper = options.read_inputs(input), options.parse_via(via, settings.target)
    read = [*option_files, *options.input_files(input)]
    for name in _DUMPS:
        check_destination("--dump-tensors", folder and folder / name, *read, models=[source], makes_folders=True)
    if (engine := REFERENCES.get(against or "")) and not engine.is_installed:
        message = f"{engine.package} is not installed; the `{engine.extra}` extra has it"
        raise typer.BadParameter(message, param_hint="--against")
    path = local_file(source)
    if against is None:
        able = frontend_for(path).engines
        usable = (name for name, each in REFERENCES.items() if each.package in able and each.is_installed)
        against = Reference(next(usable, Reference.INTERPRETER))
    with show_progress() as progress:
        verification = verify(path, settings, given, threads, REFERENCES.get(against), tolerance, progress, wrapper)

    if folder:
        _dump_tensors(verification, folder)
    if json:
        print_json({"reference": against, "tolerance": verification.tolerance, **_to_json(verification)})
    else:
        print_verification(verification, against)
        if settings.precision == "int8" and not verification.matches:
            print_wrapped("This includes the cost of --precision int8. Say how much to accept with --tolerance.")
        elif settings.weights and not verification.matches:
            print_wrapped(
                f"The reference keeps the file's weights, so this includes the cost of --weights {settings.weights}. "
                "Say how much to accept with --tolerance."
            )
    if not verification.matches:
        raise typer.Exit(1)


def print_verification(verification: "Verification", against: Reference) -> None:
    rows = [
        (c.name, describe(c.got.dtype, c.got.shape), "ok" if c.matches else "DIFFERS", _amount(c))
        for c in verification.outputs
    ]
    print_table([("value", "type", "", "difference"), *rows], text_columns=3)
    outcome = "matches" if verification.matches else "does not match"
    print_wrapped(f"The model {outcome} the reference ({against}) to {verification.tolerance:g} of each value's peak.")
    if culprit := verification.culprit:
        unchecked = ", ".join(map(repr, culprit.unchecked))
        operands = f"Of its operands, {unchecked} could not be compared" if unchecked else "Its operands match"
        print_wrapped(
            f"The first node that differs is {culprit.operator} {culprit.node!r}. {operands}, "
            f"and its result {culprit.result.name!r} differs: {_amount(culprit.result)}."
        )
    if failure := verification.search_failure:
        print_wrapped(f"No node is named, because the model could not be run in parts: {failure}")


def _amount(comparison: "Comparison") -> str:
    if comparison.got.shape != comparison.expected.shape:
        return f"the shape should be {list(comparison.expected.shape)}"
    return "NaNs or infinities" if comparison.difference is None else f"{comparison.difference:.1e}"


def _to_json(verification: "Verification") -> dict[str, Any]:
    culprit = verification.culprit
    return {
        "matches": verification.matches,
        "outputs": [{"name": c.name, "difference": c.difference, "matches": c.matches} for c in verification.outputs],
        "first_difference": culprit
        and {
            "node": culprit.node,
            "operator": culprit.operator,
            "value": culprit.result.name,
            "difference": culprit.result.difference,
            "unchecked_operands": culprit.unchecked,
        },
        "search_failure": verification.search_failure,
    }


def _dump_tensors(verification: "Verification", folder: Path) -> None:
    culprit = verification.culprit
    compared = [*verification.outputs, *([*culprit.operands, culprit.result] if culprit else [])]
    write_archive(folder / _OURS, {c.name: c.got for c in compared})
    write_archive(folder / _THEIRS, {c.name: c.expected for c in compared})
