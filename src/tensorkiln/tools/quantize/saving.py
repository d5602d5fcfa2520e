"""Writes a model so that its path holds either the old file or the whole new one."""

import os
import tempfile
from pathlib import Path

import onnx

from tensorkiln.core.errors import RunError

_LARGEST_FILE = onnx.checker.MAXIMUM_PROTOBUF - (1 << 26)
"""Bytes of weights. Protobuf stops at 2 GB, and the nodes need some room."""


def data_path(path: Path) -> Path:
    """Where the weights go if they do not fit in the model's file."""
    return path.with_name(f"{path.name}.data")


def save_model(model: onnx.ModelProto, path: Path) -> int:
    """Returns the bytes written. A model that is too large for one file is left without its weights."""
    apart = sum(tensor.ByteSize() for tensor in model.graph.initializer) > _LARGEST_FILE
    path = Path(os.path.realpath(path))
    files = [data_path(path), path] if apart else [path]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".tensorkiln-", dir=path.parent) as staging:
            if apart:
                for tensor in model.graph.initializer:
                    if tensor.ByteSize() > 1024:
                        onnx.external_data_helper.set_external_data(tensor, files[0].name)
            onnx.save(model, Path(staging, path.name), "protobuf")
            for file in files:
                Path(staging, file.name).replace(file)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error
    return sum(file.stat().st_size for file in files)
