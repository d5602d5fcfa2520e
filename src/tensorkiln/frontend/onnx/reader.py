"""Finds and parses a model, and says what a file is when it is not one."""

import os
import posixpath
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from typing import TypeAlias

from google.protobuf.message import DecodeError

from tensorkiln.core.errors import ModelError
from tensorkiln.frontend import hub
from tensorkiln.frontend.onnx.proto import pb

DataFiles: TypeAlias = Callable[[str], Path]
"""Finds a file of external data by the location that the model gives for it."""

GIT_LFS_POINTER = b"version https://git-lfs"
_IMPOSTORS = {
    GIT_LFS_POINTER: "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint; export the model with torch.onnx.export",
    b"\x80\x02": "a pickle, such as a PyTorch checkpoint; export the model with torch.onnx.export",
    b"\x80\x04": "a pickle, such as a PyTorch checkpoint; export the model with torch.onnx.export",
    b"<": "a web page; download the raw file",
}


def read_model(source: object) -> tuple[pb.ModelProto, DataFiles]:
    if isinstance(source, pb.ModelProto):
        if not source.HasField("graph"):
            raise ModelError("the ModelProto has no graph")
        return source, _nowhere
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), "the data"), _nowhere
    if isinstance(source, str) and source.startswith(hub.PREFIX):
        return _read_file(hub.fetch(source)), cache(partial(_fetch_beside, source))
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source))
        return _read_file(path), cache(partial(_find_beside, path))
    raise ModelError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")


def _read_file(path: Path) -> pb.ModelProto:
    try:
        content = path.read_bytes()
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return _parse(content, str(path))


def _parse(content: bytes, label: str) -> pb.ModelProto:
    if not content:
        raise ModelError(f"{label} is empty")
    for start, description in _IMPOSTORS.items():
        if content.startswith(start):
            raise ModelError(f"{label} is not an ONNX model but {description}")
    try:
        model = pb.ModelProto.FromString(content)
    except DecodeError:
        raise ModelError(f"{label} is not an ONNX model, or is truncated or damaged") from None
    if not model.HasField("graph"):
        raise ModelError(f"{label} holds no graph: it is not an ONNX model, or is truncated")
    return model


def _nowhere(location: str) -> Path:
    raise ModelError(f"its data is in the file {location!r}; pass the model's path, so that this can be found")


def _confined(location: str) -> str:
    # Windows' rules for paths take in those of POSIX.
    path = PureWindowsPath(location)
    if path.anchor or ".." in path.parts or "\0" in location:
        raise ModelError(f"its external data, {location!r}, is outside the model's folder")
    return location


def _fetch_beside(spec: str, location: str) -> Path:
    return hub.fetch(posixpath.join(posixpath.dirname(spec), _confined(location)))


def _find_beside(model: Path, location: str) -> Path:
    found = Path(os.path.realpath(model.parent / _confined(location)))
    # Download caches link both the model and its data into one other folder.
    if not any(found.is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent)):
        raise ModelError(f"its external data, {location!r}, links to a file outside the model's folder")
    if not os.path.isfile(found):
        raise ModelError(f"its external data, {model.parent / location}, is missing; copy it along with the model")
    return found
