"""Brings a model to the plain form that the quantiser edits: no functions, no aliases, and opset 13 or later."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx
import onnx.inliner
import onnx.version_converter
from onnx import helper, numpy_helper

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.inputs import SizeOption
from tensorkiln.frontend.onnx.ordering import names_read, needed_nodes
from tensorkiln.frontend.source import import_model
from tensorkiln.tools.quantize.source import FloatModel, all_nodes, attribute, operator_of, split_model

PER_CHANNEL_OPSET = 13
CANNOT_UPGRADE = f"export the model again with opset {PER_CHANNEL_OPSET} or later, since ONNX's converter fails on it"
_LARGEST_SETTING = 64
"""Elements. Converting an opset needs the values of axes, pads and sizes, but only the types of weights."""
_CONVERTER_ERRORS = (RuntimeError, ValueError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError)


def plain_model(source: FloatModel, shapes: Mapping[str, Sequence[SizeOption]]) -> FloatModel:
    if source.opset < PER_CHANNEL_OPSET or source.frame.functions:
        source = _converted(source, shapes)
    return replace(source, nodes=_without_aliases(source))


def _converted(source: FloatModel, shapes: Mapping[str, Sequence[SizeOption]]) -> FloatModel:
    """The weights stand in as inputs meanwhile, since ONNX's tools copy a model and stop at 2 GB."""
    model = source.with_inputs(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in source.constants.items()
    ).frame
    model.graph.node.extend(source.nodes)
    settings = {name: array for name, array in source.constants.items() if array.size <= _LARGEST_SETTING}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in settings.items())
    model.ir_version = max(
        model.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", PER_CHANNEL_OPSET)])
    )
    try:
        model = onnx.inliner.inline_local_functions(model, convert_version=True) if model.functions else model
        if source.opset < PER_CHANNEL_OPSET:
            _name_last_axes(model.graph, source, shapes)
            model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    except _CONVERTER_ERRORS as error:
        raise UnsupportedError(f"{CANNOT_UPGRADE}: {error}") from error
    if source.opset < 11:
        # The converter leaves an old Resize or Upsample with the defaults of opset 11, which sample other points.
        for node in (node for node in all_nodes(model.graph.node) if operator_of(node) == "Resize"):
            _set_attributes(node, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | source.constants
    del model.graph.input[len(source.frame.graph.input) :]
    model.graph.ClearField("initializer")
    return split_model(model, constants, source.files)


def _name_last_axes(graph: onnx.GraphProto, source: FloatModel, shapes: Mapping[str, Sequence[SizeOption]]) -> None:
    """Unless it can tell that a softmax is over the last axis, the converter flattens it, which hides attention."""
    if names := [node.output[0] for node in source.nodes if operator_of(node) == "Softmax"]:
        results = import_model(source.assemble(source.nodes, source.constants, names), shapes, outputs=names).outputs
        for node in graph.node:
            if node.output[0] in results and attribute(node, "axis", 1) == results[node.output[0]].rank - 1:
                _set_attributes(node, axis=-1)


def _set_attributes(node: onnx.NodeProto, **values: int | str) -> None:
    kept = [each for each in node.attribute if each.name not in values]
    node.ClearField("attribute")
    node.attribute.extend([*kept, *(helper.make_attribute(name, value) for name, value in values.items())])


def _without_aliases(source: FloatModel) -> list[onnx.NodeProto]:
    """Readers of an Identity read its operand instead. The node stays, for outputs and subgraphs that name it."""
    nodes = onnx.GraphProto(node=source.nodes).node
    originals: dict[str, str] = {}
    for node in nodes:
        node.input[:] = [originals.get(name, name) for name in node.input]
        if operator_of(node) == "Identity" or (operator_of(node) == "Dropout" and len(node.input) < 3):
            originals[node.output[0]] = node.input[0]
    return needed_nodes(nodes, source.outputs, {*source.outputs, *(n for node in nodes for n in names_read(node))})
