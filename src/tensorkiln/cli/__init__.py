"""The `tensorkiln` command. Each subcommand is a module with a `command` function, listed here."""

import gc
import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from tensorkiln import __version__
from tensorkiln.cli import bench, build, compile, generate, images, inspect, profile, quantize, run, tune, verify
from tensorkiln.core.errors import TensorkilnError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("compile")(compile.command)
app.command("run")(run.command)
app.command("inspect")(inspect.command)
app.command("verify")(verify.command)
app.command("bench")(bench.command)
app.command("profile")(profile.command)
app.command("tune")(tune.command)
app.command("quantize")(quantize.command)
app.command("images")(images.command)
app.command("generate")(generate.command)
app.command("build")(build.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorkiln {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile neural networks into small native libraries."""


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0 on success, 1 if the job failed, and 2 on wrong usage."""
    # A compile makes millions of small objects that nearly all stay, and the default would scan them again and again.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Neither a name that the terminal's encoding lacks, nor a path that is not UTF-8, may lose a report.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="tensorkiln")
    except (TensorkilnError, OSError, MemoryError) as error:
        print(f"error: {_explain(error)}", file=sys.stderr)
        sys.exit(1)
    finally:
        if arguments is None:  # The process is about to end, and its last collection would scan them all once more.
            gc.freeze()
