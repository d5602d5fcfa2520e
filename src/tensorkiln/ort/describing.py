"""Reads a session's model, and what it declares."""

import onnx

from tensorkiln.core.errors import DamagedModelError
from tensorkiln.frontend.onnx.ordering import stored_tensors
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.onnx.reader import DataFiles, read_content
from tensorkiln.frontend.onnx.tensors import data_locations
from tensorkiln.ort import errors
from tensorkiln.ort.interface import Interface, ModelMetadata, Port
from tensorkiln.ort.options import Settings
from tensorkiln.ort.source import Source

_CLASSIFIERS = {
    "TreeEnsembleClassifier": "classlabels_int64s",
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
}
"""Each with its attribute for labels that are integers."""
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
    outputs = [_port(value, names, _labels(graph, value.name)) for value in _inferred_outputs(model)]
    can_override = model.ir_version >= _FIRST_IR_WITH_OVERRIDES
    return Interface(
        [_port(value, names) for value in graph.input if value.name not in stored],
        [_port(value, names) for value in graph.input if value.name in stored and can_override],
        outputs,
        ModelMetadata(
            _text(model.producer_name),
            _text(graph.name),
            _text(graph.doc_string),
            _text(model.domain),
            _text(model.doc_string),
            model.model_version if model.HasField("model_version") else 2**63 - 1,
            {_text(entry.key): _text(entry.value) for entry in model.metadata_props},
        ),
        list(locations),
    )


def tensor_type_of(type: pb.TypeProto) -> pb.TypeProto.Tensor:
    return type.optional_type.elem_type.tensor_type if type.HasField("optional_type") else type.tensor_type


def number_the_labels(graph: pb.GraphProto) -> None:
    """Make each classifier whose labels are strings, and an output, give their positions instead."""
    for node in filter(None, [_producer(graph, value.name) for value in graph.output]):
        for attribute in node.attribute:
            if node.op_type in _CLASSIFIERS and attribute.name == "classlabels_strings":
                attribute.CopyFrom(
                    onnx.helper.make_attribute(_CLASSIFIERS[node.op_type], range(len(attribute.strings)))
                )


def _inferred_outputs(model: pb.ModelProto) -> list[pb.ValueInfoProto]:
    """ONNX Runtime adds what the standard's rules infer to what is declared."""
    try:
        return list(onnx.shape_inference.infer_shapes(model).graph.output)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return list(model.graph.output)  # The import says what is wrong, if anything is.


def _port(value: pb.ValueInfoProto, names: set[str], labels: list[int] | list[str] | None = None) -> Port:
    """`names` are those of the dimensions that the model declares."""
    tensor = tensor_type_of(value.type)
    axes = tuple(_axis(axis, names) for axis in tensor.shape.dim) if tensor.HasField("shape") else None
    return Port(_text(value.name), _type_name(value.type), tensor.elem_type, axes, labels or [])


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


def _producer(graph: pb.GraphProto, name: str) -> pb.NodeProto | None:
    """The node whose first result this is, behind any that only pass it on."""
    producers = {node.output[0]: node for node in graph.node if node.output}
    while (node := producers.pop(name, None)) and node.op_type == "Identity" and node.input:
        name = node.input[0]
    return node


def _labels(graph: pb.GraphProto, output: str) -> list[int] | list[str]:
    node = _producer(graph, output)
    for attribute in node.attribute if node and node.op_type in (*_CLASSIFIERS, "ZipMap") else ():
        if attribute.name == "classlabels_strings":
            return [*map(_text, attribute.strings)]
        if node and node.op_type == "ZipMap" and attribute.name == "classlabels_int64s":
            return list(attribute.ints)
    return []


def _text(text: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return text.decode(errors="replace") if isinstance(text, bytes) else text
