"""The options that several commands share, and how their text is read."""

import json
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorkiln.cli.arrays import read_archive, read_array
from tensorkiln.compiler.options import Options
from tensorkiln.core.dim import Dim
from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import find_target
from tensorkiln.frontend import hub
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.runtime.model import MOST_THREADS
from tensorkiln.support.machine import this_platform
from tensorkiln.support.system import system


def _checked_source(source: str) -> str:
    if hub.names_bundle(source):
        raise typer.BadParameter(f"{source} is a folder; this command needs a model's file, and cannot use a bundle")
    return source


def checked_target(name: str) -> str:
    if name != "host":
        try:
            find_target(name)
        except UnsupportedError as error:
            raise _misuse("--target", str(error)) from error
    return name


Source = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", callback=_checked_source, help="An ONNX, PyTorch, TFLite or Keras model, or hf:ORG/REPO/FILE."
    ),
]
SourceOrBundle = Annotated[str, typer.Argument(metavar="MODEL|DIR", help="A model file, hf:ORG/REPO/FILE or a bundle.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="INPUT=FILE", help="x=x.npy, or an .npz file of named inputs. Repeatable."),
]
Threads = Annotated[
    int | None, typer.Option(min=1, max=MOST_THREADS, metavar="N", help="Default: the CPUs that this process may use.")
]
Via = Annotated[
    str | None,
    typer.Option("--via", metavar="COMMAND", help="Run in an emulator or on a device, through this command."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]

Shape = tuple[int | str | Dim, ...]

_NAMED_SIZE = re.compile(r"([^\W\d][\w.]*)((?::(?:min|max|typical)=\d+)*)")


def parse_shapes(texts: Iterable[str] | None) -> dict[str, Shape]:
    return {
        name: tuple(_parse_size(size.strip()) for size in sizes.split(",")) if sizes else ()
        for name, sizes in _assignments(texts, "--shape", "x=batch,3,224,224").items()
    }


def _parse_size(text: str) -> int | str | Dim:
    if text.isdecimal():
        return int(text)
    match = _NAMED_SIZE.fullmatch(text)
    if not match:
        raise _misuse("--shape", f"{text!r} is not a size; write 224, batch or seq:min=1:max=512:typical=128")
    bounds = {key: int(size) for key, size in re.findall(r":(\w+)=(\d+)", match[2])}
    try:
        return Dim(match[1], **bounds) if bounds else match[1]
    except ModelError as error:
        raise _misuse("--shape", str(error)) from error


def parse_pairs(texts: Collection[str]) -> dict[str, str] | str:
    return "auto" if [*texts] == ["auto"] else _assignments(texts, "--state", "past=present, or auto alone")


def parse_constants(texts: Iterable[str] | None) -> dict[str, Any]:
    return {name: _parse_value(text) for name, text in _assignments(texts, "--constant", "sr=16000").items()}


def constant_files(texts: Iterable[str]) -> list[str]:
    return [text for text in _assignments(texts, "--constant", "sr=16000").values() if text.endswith(".npy")]


def _parse_value(text: str) -> Any:
    if text.endswith(".npy"):
        return read_array(Path(text))
    try:
        value = json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        value = None
    if not isinstance(value, int | float | list):
        raise _misuse("--constant", f"{text!r} is not a number, true, false, a list such as [1,2] or an .npy file")
    return value


def read_inputs(texts: list[str] | None) -> dict[str, Array]:
    archives, files = _parse_inputs(texts)
    inputs = {name: array for archive in archives for name, array in read_archive(Path(archive)).items()}
    return inputs | {name: read_array(Path(file)) for name, file in files.items()}


def input_files(texts: list[str] | None) -> list[str]:
    archives, files = _parse_inputs(texts)
    return [*archives, *files.values()]


def _parse_inputs(texts: list[str] | None) -> tuple[list[str], dict[str, str]]:
    archives = [text for text in texts or () if text.lower().endswith(".npz")]
    for archive in archives:
        if not os.path.exists(archive) and os.path.exists(file := archive.partition("=")[2]):
            raise _misuse("--input", f"an .npz file names its own arrays, so give it alone, as in --input {file}")
    return archives, _assignments([text for text in texts or () if text not in archives], "--input", "x=x.npy")


def parse_via(text: str | None, target: str) -> list[str] | None:
    """The command's words. With none, the target must be one that this machine can run."""
    if target != "host" and not (built := find_target(target)).has_shared_libraries:
        raise _misuse("--target", f"{built.platform} code runs only as a part of your own program, even with --via")
    if text is None:
        if target != "host" and (platform := find_target(target).platform) != this_platform():
            raise _misuse("--target", f"this is {this_platform()}, so running {platform} code needs --via")
        return None
    try:
        words = system.split_command(text)
    except ValueError as error:
        raise _misuse("--via", f"cannot split {text!r} into words: {error}") from error
    if not words:
        raise _misuse("--via", "expected a command, such as 'qemu-aarch64 -L /usr/aarch64-linux-gnu'")
    return words


def compile_bundle(source: str, options: Options, progress: Progress) -> Bundle:
    # The compiler is imported late, so that --help and running a bundle do not wait for it.
    from tensorkiln.compiler.pipeline import build

    return build(source, options, progress)


def read_bundle(path: str, options: Options) -> Bundle:
    if options != Options():
        raise _misuse("MODEL|DIR", f"{path} is already compiled, so it takes no compile options")
    return Bundle.read(path)


def _assignments(texts: Iterable[str] | None, option: str, example: str) -> dict[str, str]:
    values = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise _misuse(option, f"expected something like {example}, got {text!r}")
        if name in values:
            raise _misuse(option, f"{name!r} is given twice")
        values[name] = value
    return values


def _misuse(option: str, message: str) -> typer.BadParameter:
    return typer.BadParameter(message, param_hint=option)
