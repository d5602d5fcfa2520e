"""Users' own passes over a ModelProto, and the attributes of their own operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.onnx.reader import DataFiles
from tensorkiln.frontend.onnx.tensors import external_bytes, external_tensors

ModelPass: TypeAlias = Callable[[pb.ModelProto], pb.ModelProto]


def apply_passes(
    passes: Sequence[ModelPass], model: pb.ModelProto, files: DataFiles
) -> tuple[pb.ModelProto, DataFiles]:
    """The first pass gets a copy of its own, with all the weights inside it."""
    if not (isinstance(passes, Sequence) and all(map(callable, passes))):
        raise ModelError(f"passes must be a list of functions from ModelProto to ModelProto, not {passes!r}")
    if passes:
        model = with_data_inside(model, files)
    for user_pass in passes:
        model = user_pass(model)
        if not (isinstance(model, pb.ModelProto) and model.HasField("graph")):
            name = getattr(user_pass, "__name__", user_pass)
            raise ModelError(
                f"the pass {name} must return a ModelProto with a graph, but gave a {type(model).__name__}"
            )
    return model, files


def with_data_inside(model: pb.ModelProto, files: DataFiles) -> pb.ModelProto:
    copy = pb.ModelProto()
    copy.CopyFrom(model)
    for tensor in external_tensors(copy):
        tensor.raw_data = external_bytes(tensor, files).tobytes()
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return copy


def plain_attribute(attribute: pb.AttributeProto) -> object:
    """As a number, a string or a tuple of them."""
    strings = tuple(text.decode(errors="replace") for text in (attribute.s, *attribute.strings))
    values = {
        attribute.INT: attribute.i,
        attribute.FLOAT: attribute.f,
        attribute.STRING: strings[0],
        attribute.INTS: tuple(attribute.ints),
        attribute.FLOATS: tuple(attribute.floats),
        attribute.STRINGS: strings[1:],
    }
    if attribute.type not in values:
        raise UnsupportedError(f"the attribute {attribute.name!r} of a custom operator must hold numbers or strings")
    return values[attribute.type]
