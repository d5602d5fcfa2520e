"""Writes a model so that its path holds either the old file or the whole new one."""

import os
from contextlib import nullcontext
from pathlib import Path

import onnx

from tensorkiln.core.errors import RunError
from tensorkiln.support.atomic import replacing_file, writing_file

_LARGEST_FILE = onnx.checker.MAXIMUM_PROTOBUF - (1 << 26)
"""Bytes of weights. Protobuf stops at 2 GB, and the nodes need some room."""


def data_path(path: Path) -> Path:
    """Where the weights go if they do not fit in the model's file."""
    return path.with_name(f"{path.name}.data")


def save_model(model: onnx.ModelProto, path: Path) -> int:
    """Returns the bytes written. A model that is too large for one file is left without its weights."""
    apart = sum(tensor.ByteSize() for tensor in model.graph.initializer) > _LARGEST_FILE
    path = Path(os.path.realpath(path))
    try:
        with writing_file(path) as file, replacing_file(data_path(path)) if apart else nullcontext() as data:
            for tensor in model.graph.initializer:
                if data and tensor.ByteSize() > 1024:
                    offset, length = data.tell(), data.write(tensor.raw_data)
                    onnx.external_data_helper.set_external_data(tensor, data_path(path).name, offset, length)
                    tensor.ClearField("raw_data")
            onnx.save(model, file, "protobuf")
            file.flush()  # A full disk must show before the weights are replaced.
            return file.tell() + (data.tell() if data else 0)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error
