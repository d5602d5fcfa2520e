"""What `compile` returns where the result is source code for another toolkit."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from tensorkiln.core.errors import BundleError, RunError
from tensorkiln.runtime.manifest import Tensor
from tensorkiln.runtime.model import Model
from tensorkiln.support.atomic import replacing_folder

_INDEX = "project.json"
"""It lists the generated files, so that a later save can tell them from the user's."""
_FORMAT, _VERSION = "tensorkiln project", 1


class Project(Model):
    """It can be saved, but not run or loaded."""

    def __init__(
        self, name: str, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...], files: Mapping[str, str]
    ) -> None:
        self.name, self.inputs, self.outputs, self.threads = name, inputs, outputs, 1
        index = {"format": _FORMAT, "version": _VERSION, "files": sorted(files)}
        self._files = {**files, _INDEX: json.dumps(index, indent=2) + "\n"}

    def run(self, *arguments: object, **keywords: object) -> NoReturn:
        self._resources()

    __call__ = run

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it, atomically, to a new or empty folder or over an earlier project. Files added to that one stay."""
        try:
            folder = Path(os.path.realpath(path))
            kept = _added_files(folder)
            if clashes := sorted(kept & self._files.keys()):
                raise BundleError(f"it would overwrite {clashes[0]}, which is not part of the project there")
            with replacing_folder(folder, kept) as staging:
                for name, text in self._files.items():
                    (staging / name).parent.mkdir(exist_ok=True)
                    (staging / name).write_bytes(text.encode(errors="backslashreplace"))
        except OSError as error:
            raise BundleError(f"cannot save the project to {path}: {error.strerror}") from error
        except BundleError as error:
            raise BundleError(f"cannot save the project to {path}: {error}") from error

    def close(self) -> None:
        """Nothing was opened."""

    def _resources(self) -> NoReturn:
        raise RunError(f"{self.name} is source code for another toolkit: save it, and follow its README")


def _added_files(folder: Path) -> set[str]:
    if not folder.exists():
        return set()
    if folder.samefile("."):
        raise BundleError("saving replaces the folder, so it cannot be the current one")
    if not os.listdir(folder):
        return set()
    generated = _generated_files(folder / _INDEX)
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in paths} - {_INDEX, *generated}


def _generated_files(path: Path) -> Sequence[str]:
    try:
        index = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        index = None
    match index:
        case {"format": format, "version": version, "files": list(files)} if format == _FORMAT:
            if version != _VERSION:
                raise BundleError(f"the project there has version {version}, and this tensorkiln knows {_VERSION}")
            return [str(file) for file in files]
    raise BundleError("the folder is neither empty nor a project")
