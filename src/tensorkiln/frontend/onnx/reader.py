"""Finds and parses a model, and says what a file is when it is not one."""

import os
import posixpath
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from typing import TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import DamagedModelError
from tensorkiln.frontend import hub
from tensorkiln.frontend.files import map_source
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.onnx.wire import OWN_BYTES, parse_model

DataFiles: TypeAlias = Callable[[str], Array]
"""The bytes of a file of external data, by the location that the model gives for it."""

_PICKLE = "a pickle, such as a PyTorch checkpoint; export the model with torch.export.export and torch.export.save"
_IMPOSTORS = {
    b"PK\x03\x04": "a zip archive; if it is a PyTorch program, it is truncated or damaged",
    b"\x80\x02": _PICKLE,
    b"\x80\x04": _PICKLE,
    b"<": "a web page; download the raw file",
}


def read_model(source: object) -> tuple[pb.ModelProto, DataFiles]:
    if isinstance(source, pb.ModelProto):
        if not source.HasField("graph"):
            raise DamagedModelError("the ModelProto has no graph")
        return source, lambda location: map_source(_nowhere(location))
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(np.frombuffer(bytes(source), np.uint8), "the data", _nowhere)
    if isinstance(source, str) and source.startswith(hub.PREFIX):
        return _parse(map_source(hub.fetch(source)), source, partial(_fetch_beside, source))
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source))
        return _parse(map_source(path), str(path), partial(_find_beside, path))
    raise DamagedModelError(
        f"a model is a path, bytes or an onnx.ModelProto, or a program from torch.export, not {type(source).__name__}"
    )


def read_content(content: Array, label: str, beside: Path | None) -> tuple[pb.ModelProto, DataFiles]:
    """For a caller that has the bytes. Any external data is in the same folder as `beside`."""
    return _parse(content, label, partial(_find_beside, beside) if beside else _nowhere)


def _starts_with(content: Array, start: bytes) -> bool:
    return content[: len(start)].tobytes() == start


def _parse(content: Array, label: str, find: Callable[[str], Path]) -> tuple[pb.ModelProto, DataFiles]:
    if not content.size:
        raise DamagedModelError(f"{label} is empty")
    for start, description in _IMPOSTORS.items():
        if _starts_with(content, start):
            raise DamagedModelError(f"{label} is not an ONNX model but {description}")
    if _starts_with(content[4:], b"ORTM"):
        raise DamagedModelError(f"{label} is in ONNX Runtime's own format; use the ONNX file that it was made from")
    try:
        model = parse_model(content.data)
    except DecodeError:
        raise DamagedModelError(f"{label} is not an ONNX model, or is truncated or damaged") from None
    if not model.HasField("graph"):
        raise DamagedModelError(f"{label} holds no graph: it is not an ONNX model, or is truncated")
    return model, cache(lambda location: content if location == OWN_BYTES else map_source(find(location)))


def _nowhere(location: str) -> Path:
    raise DamagedModelError(f"its data is in the file {location!r}; pass the model's path, so that this can be found")


def _confined(location: str) -> str:
    # Windows' rules for paths take in those of POSIX.
    path = PureWindowsPath(location)
    if path.anchor or ".." in path.parts or "\0" in location:
        raise DamagedModelError(f"its external data, {location!r}, is outside the model's folder")
    return location


def _fetch_beside(spec: str, location: str) -> Path:
    return hub.fetch(posixpath.join(posixpath.dirname(spec), _confined(location)))


def _find_beside(model: Path, location: str) -> Path:
    found = Path(os.path.realpath(model.parent / _confined(location)))
    # Most download caches link both the model and its data into one other folder. The Hub's spreads them over several.
    is_beside = any(found.is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent))
    if not (is_beside or hub.cache_holding(found) in model.resolve().parents):
        raise DamagedModelError(f"its external data, {location!r}, links to a file outside the model's folder")
    if not os.path.isfile(found):
        raise DamagedModelError(
            f"its external data, {model.parent / location}, is missing; copy it along with the model"
        )
    return found
