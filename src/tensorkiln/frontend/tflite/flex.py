"""TensorFlow's own operators, which a converter leaves in a model where LiteRT's kernel lacks a type or a rank.

The translations here have no such limits, so those that take the same operands as a built-in operator become that.
"""

from __future__ import annotations

import importlib
from dataclasses import replace
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from tensorkiln.core.errors import DamagedModelError
from tensorkiln.frontend.tflite.model import Operator
from tensorkiln.frontend.tflite.reader import PARSING_ERRORS

TWINS = {
    "FlexAddV2": "ADD",
    "FlexAll": "REDUCE_ALL",
    "FlexAny": "REDUCE_ANY",
    "FlexBroadcastTo": "BROADCAST_TO",
    "FlexCast": "CAST",
    "FlexCumsum": "CUMSUM",
    "FlexFill": "FILL",
    "FlexGatherNd": "GATHER_ND",
    "FlexMax": "REDUCE_MAX",
    "FlexMaximum": "MAXIMUM",
    "FlexMean": "MEAN",
    "FlexMin": "REDUCE_MIN",
    "FlexMinimum": "MINIMUM",
    "FlexMul": "MUL",
    "FlexPad": "PAD",
    "FlexRange": "RANGE",
    "FlexRealDiv": "DIV",
    "FlexReverseV2": "REVERSE_V2",
    "FlexSelectV2": "SELECT_V2",
    "FlexSlice": "SLICE",
    "FlexStridedSlice": "STRIDED_SLICE",
    "FlexSub": "SUB",
    "FlexSum": "SUM",
    "FlexTile": "TILE",
    "FlexTranspose": "TRANSPOSE",
}
"""Their attributes have the names of the built-in operators' options."""

# The numbers of fields, in a NodeDef, in an entry of its map, and in an AttrValue.
_ATTRIBUTES = 5
_KEY, _VALUE = 1, 2
_INTEGER, _BOOLEAN = 3, 5


def as_built_in(operator: Operator) -> Operator:
    if not (operator.is_custom and operator.kind in TWINS):
        return operator
    options = _attributes(operator.options["custom_options"])
    return replace(operator, kind=TWINS[operator.kind], options=options, is_custom=False)


def _attributes(data: bytes) -> dict[str, Any]:
    """The integers and booleans. The data is a FlexBuffer of the operator's name and its serialised NodeDef."""
    try:
        node = importlib.import_module("flatbuffers.flexbuffers").GetRoot(data).AsVector[1].AsStringBytes
        entries = (dict(_fields(entry)) for number, entry in _fields(node) if number == _ATTRIBUTES)
        settings = ((entry[_KEY].decode(), *field) for entry in entries for field in _fields(entry[_VALUE]))
        return {name: int(setting) for name, number, setting in settings if number in (_INTEGER, _BOOLEAN)}
    except (*PARSING_ERRORS, AttributeError, DecodeError):
        raise DamagedModelError("its options are not a node of TensorFlow's") from None


def _fields(message: bytes) -> list[tuple[int, Any]]:
    fields = UnknownFieldSet(Empty.FromString(bytes(message)))
    return [(fields[n].field_number, fields[n].data) for n in range(len(fields))]
