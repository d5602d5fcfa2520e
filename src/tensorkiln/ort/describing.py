"""Reads a session's model, and what it declares."""

import onnx

from tensorkiln.core.errors import DamagedModelError, UnsupportedError
from tensorkiln.frontend.onnx.ordering import stored_tensors
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.onnx.reader import DataFiles, read_content
from tensorkiln.frontend.onnx.tensors import data_locations, read_input
from tensorkiln.ort import errors
from tensorkiln.ort.interface import Interface, Labels, ModelMetadata, Port
from tensorkiln.ort.labels import as_text, number_the_labels
from tensorkiln.ort.options import Settings
from tensorkiln.ort.source import Source

_MADE_UP = "unk__"
"""How inference starts the name of a size that it cannot infer."""
_FIRST_IR_WITH_OVERRIDES = 4
"""Before it, every initializer had to be listed among the inputs."""


def read(source: Source, settings: Settings) -> tuple[pb.ModelProto, DataFiles]:
    """A copy of the model, with the sizes and the initializers of the session's options."""
    try:
        model, files = read_content(source.content(), str(source.path or "the data"), source.beside)
    except DamagedModelError as error:
        raise errors.InvalidProtobuf(str(error)) from None
    for value in model.graph.input:
        for axis in tensor_type_of(value.type).shape.dim:
            size = settings.sizes_by_denotation.get(axis.denotation.lower(), settings.sizes_by_name.get(axis.dim_param))
            if size is not None:
                axis.dim_value = size
    for tensor in model.graph.initializer:
        if tensor.name in settings.initializers:
            tensor.CopyFrom(onnx.numpy_helper.from_array(settings.initializers[tensor.name], tensor.name))
    return model, files


def describe(source: Source, settings: Settings) -> Interface:
    model, files = read(source, settings)
    graph, stored, locations = model.graph, stored_tensors(model.graph), data_locations(model, files)
    names = {axis.dim_param for value in (*graph.input, *graph.output) for axis in tensor_type_of(value.type).shape.dim}
    inputs = [value for value in graph.input if value.name not in stored]
    can_override = model.ir_version >= _FIRST_IR_WITH_OVERRIDES
    overridable = [value for value in graph.input if value.name in stored and can_override]
    for value in (*inputs, *overridable):
        try:
            read_input(value)  # The import would refuse it too, but without a declared rank that waits for a run.
        except UnsupportedError as error:
            raise UnsupportedError(f"input {value.name!r}: {error}") from None
    outputs, labels = _inferred_outputs(model), number_the_labels(graph)
    return Interface(
        [_port(value, names) for value in inputs],
        [_port(value, names) for value in overridable],
        [_port(value, names, labels.get(value.name)) for value in outputs],
        ModelMetadata(
            as_text(model.producer_name),
            as_text(graph.name),
            as_text(graph.doc_string),
            as_text(model.domain),
            as_text(model.doc_string),
            model.model_version if model.HasField("model_version") else 2**63 - 1,
            {as_text(entry.key): as_text(entry.value) for entry in model.metadata_props},
        ),
        list(locations),
    )


def tensor_type_of(type: pb.TypeProto) -> pb.TypeProto.Tensor:
    return type.optional_type.elem_type.tensor_type if type.HasField("optional_type") else type.tensor_type


def _inferred_outputs(model: pb.ModelProto) -> list[pb.ValueInfoProto]:
    """ONNX Runtime adds what the standard's rules infer to what is declared."""
    try:
        return list(onnx.shape_inference.infer_shapes(model).graph.output)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return list(model.graph.output)  # The import says what is wrong, if anything is.


def _port(value: pb.ValueInfoProto, names: set[str], labels: Labels | None = None) -> Port:
    """`names` are those of the dimensions that the model declares."""
    tensor = tensor_type_of(value.type)
    axes = tuple(_axis(axis, names) for axis in tensor.shape.dim) if tensor.HasField("shape") else None
    return Port(as_text(value.name), _type_name(value.type), tensor.elem_type, axes, labels or [])


def _axis(axis: pb.TensorShapeProto.Dimension, names: set[str]) -> int | str | None:
    if axis.HasField("dim_value"):
        return axis.dim_value if axis.dim_value >= 0 else None
    is_made_up = axis.dim_param.startswith(_MADE_UP) and axis.dim_param not in names
    return None if is_made_up else axis.dim_param or None


def _type_name(type: pb.TypeProto) -> str:
    match type.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(type.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(type.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element_name(type.map_type.key_type)},{_type_name(type.map_type.value_type)})"
    return f"tensor({_element_name(type.tensor_type.elem_type)})"


def _element_name(code: int) -> str:
    return pb.TensorProto.DataType.Name(code).lower()
