"""The files that commands write: none may be an input, and each appears whole or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO

import typer

from tensorkiln.core.errors import RunError, TensorkilnError
from tensorkiln.frontend import hub
from tensorkiln.runtime.manifest import FILE as MANIFEST_FILE
from tensorkiln.runtime.manifest import Manifest
from tensorkiln.support.atomic import writing_file
from tensorkiln.tools.model_files import ModelFiles


def check_destination(
    option: str, file: Path | None, *inputs: str | Path, models: Iterable[str] = (), makes_folders: bool = False
) -> None:
    """Before the work is done: that it will be possible to write the file, and that no input is lost by it."""
    if file is None:
        return
    if file.is_dir():
        raise typer.BadParameter(f"{file} is a folder; name the file to write", param_hint=option)
    refuse_inputs(option, file, *inputs, models=models)
    needed = [file] if file.exists() else []
    if file.is_file() or not file.exists():  # A device or a pipe is written in place, and all else beside it.
        place = Path(os.path.realpath(file)) if file.is_symlink() else file
        folder = next(filter(Path.exists, place.parents)) if makes_folders else place.parent
        if not folder.is_dir():
            raise typer.BadParameter(f"cannot write {file}: there is no folder {folder}", param_hint=option)
        needed.append(folder)
    if denied := [path for path in needed if not os.access(path, os.W_OK)]:
        raise typer.BadParameter(f"cannot write {file}: permission denied for {denied[0]}", param_hint=option)


def refuse_inputs(option: str, file: Path, *inputs: str | Path, models: Iterable[str] = ()) -> None:
    """Each of `models`, a model's file or a bundle, stands for all the files that it is made of."""
    read = chain(inputs, chain.from_iterable(map(_parts_of, models)))
    if file.is_file() and any(os.path.exists(other) and file.samefile(other) for other in read):
        raise typer.BadParameter(f"{file} is an input of this command; write to another file", param_hint=option)


def refuse_outputs(option: str, file: Path | None, *outputs: Path | None) -> None:
    """These are the command's other results, which need not exist yet."""
    if file and os.path.realpath(file) in [os.path.realpath(other) for other in outputs if other]:
        raise typer.BadParameter(f"{file} is another output of this command; write to another file", param_hint=option)


def _parts_of(model: str) -> Iterator[str | Path]:
    yield model
    with suppress(TensorkilnError, OSError):  # The command will say why it cannot be read.
        if hub.names_bundle(model):
            manifest = Manifest.parse(Path(model, MANIFEST_FILE).read_bytes())
            yield from (Path(model, name) for name in manifest.file_names)
        else:
            yield from ModelFiles.of(model).paths.values()


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    try:
        with writing_file(path) as file:
            yield file
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error


def write_text(path: Path, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode())
