"""Parses a model without copying its weights.

Protobuf would copy each weight twice, on parsing and on access, which takes most of the time of an import. So the
large ones are cut out of the encoded message first, and described as external data that lies in the model's own bytes.
"""

from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

from tensorkiln.frontend.onnx.proto import pb

OWN_BYTES = "\0"
"""The location of such data. No file has this name."""

_SMALLEST_CUT_BYTES = 4096
_PATH_TO_WEIGHTS = (
    pb.ModelProto.GRAPH_FIELD_NUMBER,
    pb.GraphProto.INITIALIZER_FIELD_NUMBER,
    pb.TensorProto.RAW_DATA_FIELD_NUMBER,
)
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class _Field(NamedTuple):
    key: int
    start: int
    payload: int
    end: int


def parse_model(content: memoryview) -> pb.ModelProto:
    """Raises DecodeError if this is not a whole message."""
    return pb.ModelProto.FromString(_without_weights(content, 0, len(content), _PATH_TO_WEIGHTS))


def _without_weights(content: memoryview, start: int, end: int, path: tuple[int, ...]) -> bytes:
    if not path:
        entries = {"location": OWN_BYTES, "offset": str(start), "length": str(end - start)}
        described = [pb.StringStringEntryProto(key=key, value=value) for key, value in entries.items()]
        return pb.TensorProto(data_location=pb.TensorProto.EXTERNAL, external_data=described).SerializeToString()
    kept: list[bytes | memoryview] = []
    changed: list[bytes] = []
    for field in _fields(content, start, end):
        if field.key == path[0] << 3 | _LENGTH_DELIMITED and field.end - field.payload >= _SMALLEST_CUT_BYTES:
            inner = _without_weights(content, field.payload, field.end, path[1:])
            kept.append(content[start : field.start])
            if path[1:]:
                kept += [_encode_varint(field.key), _encode_varint(len(inner)), inner]
            else:
                changed.append(inner)
            start = field.end
    # Of two values for a field the later wins, and a tensor may spell out its default `data_location`.
    return b"".join([*kept, content[start:end], *changed])


def _fields(content: memoryview, at: int, end: int) -> Iterator[_Field]:
    while at < end:
        start, (key, at) = at, _decode_varint(content, at, end)
        if key & 7 in _FIXED_BYTES:
            length = _FIXED_BYTES[key & 7]
        elif key & 7 in (_VARINT, _LENGTH_DELIMITED):
            number, at = _decode_varint(content, at, end)
            length = number if key & 7 == _LENGTH_DELIMITED else 0
        else:
            raise DecodeError("a field has a wire type that ONNX does not use")
        if at + length > end:
            raise DecodeError("a field is longer than its message")
        yield _Field(key, start, at, at + length)
        at += length


def _decode_varint(content: memoryview, at: int, end: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(content[at : min(at + 10, end)]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    raise DecodeError("a number does not end")


def _encode_varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encode_varint(number >> 7)
