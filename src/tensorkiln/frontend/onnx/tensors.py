"""ONNX's element types, stored tensors and declared inputs."""

import math
from collections.abc import Iterator

import numpy as np
from google.protobuf.message import Message

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import BOOL, F32, F64, I64, U32, U64, Array, DType
from tensorkiln.core.errors import DamagedModelError, UnsupportedError
from tensorkiln.frontend.inputs import Axis, DeclaredInput
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.onnx.reader import DataFiles
from tensorkiln.frontend.onnx.wire import OWN_BYTES

_IRREGULAR_NAMES = {
    F32: "FLOAT",
    F64: "DOUBLE",
    DType.F8E8M0: "FLOAT8E8M0",
    DType.F6E2M3: "FLOAT6E2M3",
    DType.F6E3M2: "FLOAT6E3M2",
    DType.F4E2M1: "FLOAT4E2M1",
}
_NAMES = {_IRREGULAR_NAMES.get(dtype, dtype.value.upper().replace("_", "")): dtype for dtype in DType}
TYPE_CODES: dict[DType, int] = {_NAMES[name]: code for name, code in pb.TensorProto.DataType.items() if name in _NAMES}
_DTYPES = {code: dtype for dtype, code in TYPE_CODES.items()}
_NUMBER_FIELDS = {F32: "float_data", F64: "double_data", I64: "int64_data", U32: "uint64_data", U64: "uint64_data"}


def read_dtype(code: int) -> DType:
    if code in _DTYPES:
        return _DTYPES[code]
    names = {number: name.lower() for name, number in pb.TensorProto.DataType.items()}
    raise UnsupportedError(f"the element type {names.get(code, code)} is not implemented")


def read_input(declared: pb.ValueInfoProto) -> DeclaredInput:
    """An optional input is taken to be present."""
    type = declared.type.optional_type.elem_type if declared.type.HasField("optional_type") else declared.type
    kind, tensor = type.WhichOneof("value"), type.tensor_type
    if kind != "tensor_type":
        raise UnsupportedError(f"inputs must be tensors, not of {kind or 'no type'}".replace("_", " "))
    axes = tuple(map(_read_axis, tensor.shape.dim)) if tensor.HasField("shape") else None
    return DeclaredInput(declared.name, read_dtype(tensor.elem_type), axes)


def _read_axis(axis: pb.TensorShapeProto.Dimension) -> Axis:
    """Exporters have many ways to write "any size"."""
    if axis.dim_value > LARGEST_DIMENSION:
        raise UnsupportedError(f"an axis of {axis.dim_value} elements is above the limit of {LARGEST_DIMENSION}")
    if axis.dim_value > 0:
        return axis.dim_value
    return None if axis.dim_param in ("", "?", "-1", "0", "None") else str(axis.dim_param)


def _unpacked(content: Array, bits: int) -> Array:
    """A byte for each element of a stream of bits, lowest first."""
    stream = np.unpackbits(content, count=8 * content.size // bits * bits, bitorder="little")
    return np.packbits(stream.reshape(-1, bits), axis=1, bitorder="little").ravel()


def external_tensors(model: pb.ModelProto) -> Iterator[pb.TensorProto]:
    """Tensors occur in attributes, subgraphs and functions as well as among the initializers."""
    unvisited: list[Message] = [model]
    while unvisited:
        message = unvisited.pop()
        if not isinstance(message, pb.TensorProto):
            for field, value in message.ListFields():
                if field.message_type:
                    unvisited.extend([value] if isinstance(value, Message) else value)
        elif message.data_location == pb.TensorProto.EXTERNAL:
            yield message


def data_locations(model: pb.ModelProto, files: DataFiles) -> list[str]:
    """Those of its files of external data."""
    entries = (entry for tensor in external_tensors(model) for entry in tensor.external_data)
    locations = sorted({entry.value for entry in entries if entry.key == "location"} - {OWN_BYTES})
    for location in locations:
        files(location)  # fetches it, and refuses one that leads out of the folder
    return locations


def external_bytes(tensor: pb.TensorProto, files: DataFiles) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    needed = -(-math.prod(tensor.dims) * read_dtype(tensor.data_type).bits // 8)
    offset, length = entries.get("offset", "0"), entries.get("length", str(needed))
    if not (offset.isdecimal() and length.isdecimal() and entries.get("location")):
        raise DamagedModelError(f"its external data is described wrongly: {entries}")
    location, start, end = entries["location"], int(offset), int(offset) + int(length)
    content = files(location)
    if end > content.size:
        raise DamagedModelError(
            f"its external data, {location!r}, is truncated: {content.size} bytes of at least {end}"
        )
    return content[start:end]


class TensorReader:
    """Reads a model's tensors, as views of its bytes or of its mapped data files wherever it can."""

    def __init__(self, files: DataFiles) -> None:
        self._files = files

    def read(self, tensor: pb.TensorProto | pb.SparseTensorProto) -> Array:
        if isinstance(tensor, pb.SparseTensorProto):
            return self._read_sparse(tensor)
        dtype, shape = read_dtype(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise DamagedModelError(f"a tensor cannot have the shape {list(shape)}")
        count, bits = math.prod(shape), dtype.bits
        is_raw = tensor.data_location == pb.TensorProto.EXTERNAL or tensor.HasField("raw_data")
        if not is_raw and bits == 6:
            bits = 8  # In a list of numbers, only the widths that divide a byte are packed.
        needed = -(-count * bits // 8)
        if tensor.data_location == pb.TensorProto.EXTERNAL:
            content = external_bytes(tensor, self._files)
        elif is_raw:
            content = np.frombuffer(tensor.raw_data, np.uint8)
        else:
            numbers = np.array(getattr(tensor, _NUMBER_FIELDS.get(dtype, "int32_data")))
            content = numbers.astype(dtype.storage.numpy).view(np.uint8)
        if content.size != needed:
            raise DamagedModelError(f"{dtype}{list(shape)} takes {needed} bytes, but the model holds {content.size}")
        content = _unpacked(content, bits)[:count] if bits < 8 else content
        return (content != 0 if dtype == BOOL else content.view(dtype.numpy)).reshape(shape)

    def _read_sparse(self, tensor: pb.SparseTensorProto) -> Array:
        values, indices = self.read(tensor.values), self.read(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        np.put(dense, indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values)
        return dense
