"""Keras files and SavedModels as sources. TensorFlow never enters this process."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from textwrap import shorten
from typing import NamedTuple, Self

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import DamagedModelError, ModelError, UnsupportedError
from tensorkiln.frontend import hub
from tensorkiln.frontend.files import map_source
from tensorkiln.frontend.keras import converter
from tensorkiln.frontend.tflite.frontend import TfliteFrontend
from tensorkiln.frontend.tflite.model import Model, Tensor, distinct_names
from tensorkiln.support.processes import describe_exit

_HDF5, _ZIP = b"\x89HDF", b"PK\x03\x04"
_STARTS = {".keras": _ZIP, ".h5": _HDF5, ".hdf5": _HDF5}
"""Keras tells its formats apart by these suffixes."""
_LONGEST_REASON = 500
"""Keras's messages may hold a model's whole configuration."""


class _Converted(NamedTuple):
    content: bytes
    inputs: list[str]
    outputs: list[str]
    """Keras's names, in its order. A SavedModel has none."""


class KerasFrontend(TfliteFrontend):
    format = "TensorFlow"
    reader_bytes = 1_000_000_000

    @classmethod
    def recognize(cls, source: object) -> Self | None:
        if any(kind.__module__.partition(".")[0] in ("keras", "tf_keras") for kind in type(source).__mro__):
            raise ModelError(
                "a Keras model must be saved first: compile the file that model.save('model.keras') writes"
            )
        if not isinstance(source, str | os.PathLike):
            return None
        path = Path(os.fsdecode(source))
        is_saved_model = path.name == hub.SAVED_MODEL or os.path.isfile(path / hub.SAVED_MODEL)
        return cls(source) if is_saved_model or path.suffix in _STARTS else None

    @cached_property
    def _file(self) -> Path:
        assert isinstance(self.source, str | os.PathLike)
        return hub.locate(os.fsdecode(self.source)).absolute()

    @property
    def _is_saved_model(self) -> bool:
        return self._file.name == hub.SAVED_MODEL

    @property
    def name(self) -> str:
        return Path(os.path.abspath(self._file.parent)).name if self._is_saved_model else super().name

    def data_files(self) -> Sequence[str]:
        folder = self._file.parent
        files = (path for part in ("variables", "assets") for path in (folder / part).rglob("*") if path.is_file())
        return sorted(path.relative_to(folder).as_posix() for path in files) if self._is_saved_model else ()

    @cached_property
    def _converted(self) -> _Converted:
        if not map_source(self._file)[:4].tobytes().startswith(_STARTS.get(self._file.suffix, b"")):
            raise DamagedModelError(f"{self._file} is not a Keras file of the kind that its name says, or is damaged")
        if not all(map(importlib.util.find_spec, ("tensorflow", "ai_edge_litert"))):
            raise UnsupportedError(
                "a Keras file or a SavedModel needs TensorFlow's converter: pip install 'tensorkiln[tensorflow]'"
            )
        files = [self._file, *(self._file.parent / name for name in self.data_files())]
        versions = tuple((status.st_mtime_ns, status.st_size) for status in map(Path.stat, files))
        return _convert(self._file.parent if self._is_saved_model else self._file, versions)

    def content(self) -> Array:
        return np.frombuffer(self._converted.content, np.uint8)

    @cached_property
    def model(self) -> Model:
        model, (_, inputs, outputs) = super().model, self._converted
        main = model.signatures.get(converter.MAIN_SIGNATURE, model.main)
        if not inputs:
            return replace(model, main=main)
        main = replace(main, inputs=_renamed(main.inputs, inputs), outputs=_renamed(main.outputs, outputs))
        return replace(model, main=main, signatures={})


def _renamed(ports: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
    """A last layer with several results has one name for them all."""
    padded = (names[min(n, len(names) - 1)] for n in range(len(ports)))
    return {name: ports[f"port_{n}"] for n, name in enumerate(distinct_names(padded))}


@lru_cache(1)
def _convert(source: Path, versions: object) -> _Converted:
    """A command may import a model several times, and TensorFlow takes seconds to start."""
    environment = os.environ | {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "-1"}
    with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
        command = [sys.executable, "-P", converter.__file__, str(source), folder]
        status = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True).returncode
        written = Path(folder, converter.REPORT_FILE)
        report = json.loads(written.read_text()) if written.exists() else {}
        if reason := report.get("error", None if written.exists() else f"it {describe_exit(status)}"):
            raise ModelError(f"TensorFlow cannot convert {source}: {shorten(reason, _LONGEST_REASON)}")
        content = Path(folder, converter.MODEL_FILE).read_bytes()
    return _Converted(content, report.get("inputs", []), report.get("outputs", []))
