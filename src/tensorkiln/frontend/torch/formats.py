"""Tells what a source is without importing PyTorch, and without unpickling anything."""

from __future__ import annotations

import io
import os
import zipfile
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path

from tensorkiln.core.errors import ModelError
from tensorkiln.frontend import hub

_ZIP_START = b"PK\x03\x04"
_HUB_SUFFIXES = (".pt2", ".pt", ".pth", ".bin")
_HOW_TO_EXPORT = "torch.export.export(model.eval(), example_inputs)"


class Format(Enum):
    EXPORTED = auto()
    TORCHSCRIPT = auto()
    MODULE = auto()
    WEIGHTS = auto()

    def require_program(self, source: object) -> None:
        if self is Format.MODULE:
            raise ModelError(
                f"{type(source).__name__} is a torch.nn.Module, which has no graph yet; compile {_HOW_TO_EXPORT}, "
                'or call torch.compile(model, backend="tensorkiln")'
            )
        if self is Format.WEIGHTS:
            raise ModelError(
                f"{describe(source)} is a PyTorch checkpoint or state_dict, which holds weights but no graph; "
                f"load it into its model, then compile {_HOW_TO_EXPORT} or save that with torch.export.save"
            )


_CLASSES = {"ExportedProgram": Format.EXPORTED, "ScriptModule": Format.TORCHSCRIPT, "Module": Format.MODULE}
_ENTRIES = {"archive_format": Format.EXPORTED, "constants.pkl": Format.TORCHSCRIPT, "data.pkl": Format.WEIGHTS}
"""The first of these that an archive has decides: TorchScript has a data.pkl too."""


def locate(source: object) -> object:
    """A file as a Path, and data as bytes. A file on the Hub is fetched if it is named as PyTorch's are."""
    if isinstance(source, str) and source.startswith(hub.PREFIX):
        return hub.fetch(source) if source.endswith(_HUB_SUFFIXES) else None
    if isinstance(source, bytearray | memoryview):
        return bytes(source) if bytes(source[: len(_ZIP_START)]) == _ZIP_START else None
    return Path(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else source


def describe(source: object) -> str:
    return str(source) if isinstance(source, Path) else "the source"


def format_of(source: object) -> Format | None:
    """Of a located source. None: it is not PyTorch's."""
    if isinstance(source, Path | bytes):
        entries = archive_entries(source)
        return next((found for entry, found in _ENTRIES.items() if entry in entries), None)
    if isinstance(source, Mapping):
        return Format.WEIGHTS if any("Tensor" in _torch_classes(value) for value in source.values()) else None
    return next((_CLASSES[name] for name in _torch_classes(source) if name in _CLASSES), None)


def _torch_classes(thing: object) -> list[str]:
    return [kind.__name__ for kind in type(thing).__mro__ if kind.__module__.partition(".")[0] == "torch"]


def archive_entries(source: Path | bytes) -> set[str]:
    """The names below the archive's one folder."""
    if isinstance(source, Path) and not os.path.isfile(source):
        return set()  # A pipe can be read only once.
    try:
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            names = zipfile.ZipFile(file).namelist() if file.read(len(_ZIP_START)) == _ZIP_START else []
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return set()  # The ONNX reader says what is wrong with it.
    return {name.partition("/")[2] for name in names}
