"""Reads a model into the plain form that the quantiser edits: no functions, no aliases, and opset 13 or later."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx.inliner
import onnx.version_converter
from onnx import helper, numpy_helper

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import DamagedModelError, ModelError, UnsupportedError
from tensorkiln.frontend import hub
from tensorkiln.frontend.onnx.hooks import with_data_inside
from tensorkiln.frontend.onnx.ordering import describe, names_read, needed_nodes, stored_tensors
from tensorkiln.frontend.onnx.reader import read_model
from tensorkiln.frontend.onnx.tensors import TensorReader
from tensorkiln.frontend.onnx.wire import OWN_BYTES

PER_CHANNEL_OPSET = 13
CANNOT_UPGRADE = f"export the model again with opset {PER_CHANNEL_OPSET} or later, since ONNX's converter fails on it"
_LARGEST_SETTING = 64
"""Elements. Converting an opset needs the values of axes, pads and sizes, but only the types of weights."""
_QUANTIZED_PREFIXES = ("QLinear", "Quantize", "Dequantize", "DynamicQuantize", "MatMulInteger", "ConvInteger")
_QUANTIZED_NAMES = ("QGemm", "QAttention", "MatMulNBits", "GatherBlockQuantized")


@dataclass(frozen=True)
class FloatModel:
    frame: onnx.ModelProto
    """The inputs, outputs, opsets and metadata, with no nodes and no tensors."""
    nodes: list[onnx.NodeProto]
    constants: dict[str, Array]
    upgraded: bool
    files: list[Path]
    """Those that it was read from."""

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.frame.graph.output]

    def with_inputs(self, inputs: Iterable[onnx.ValueInfoProto]) -> "FloatModel":
        """With these after its own."""
        frame = onnx.ModelProto()
        frame.CopyFrom(self.frame)
        frame.graph.input.extend(inputs)
        return replace(self, frame=frame)

    def assemble(
        self, nodes: Iterable[onnx.NodeProto], constants: dict[str, Array], wanted: list[str]
    ) -> onnx.ModelProto:
        """The frame around those of the nodes and constants that the wanted values need."""
        model = onnx.ModelProto()
        model.CopyFrom(self.frame)
        graph = model.graph
        graph.node.extend(needed_nodes(nodes, wanted, {*constants, *(value.name for value in graph.input)}))
        for name in dict.fromkeys([*(name for node in graph.node for name in names_read(node)), *wanted]):
            if name in constants:
                graph.initializer.add().CopyFrom(numpy_helper.from_array(constants[name], name))
        return model


def operator_of(node: onnx.NodeProto) -> str:
    """Empty unless it is a standard one."""
    return node.op_type if node.domain in ("", "ai.onnx") else ""


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those inside branches and loops."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)


def read_float_model(source: str) -> FloatModel:
    original, read_file = read_model(source)
    path, locations = hub.fetch(source) if source.startswith(hub.PREFIX) else Path(source), set[str]()

    def files(location: str) -> Array:
        locations.add(location)
        return read_file(location)

    _refuse_quantized(original)
    model = onnx.ModelProto()
    model.CopyFrom(original)
    constants = _take_constants(model.graph, TensorReader(files))
    model = with_data_inside(model, files)
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=None)
    if opset is None:
        raise ModelError("the model names no opset for the standard operators")
    if opset < PER_CHANNEL_OPSET or model.functions:
        model = _modernized(model, constants, opset)
    model.ir_version = max(
        model.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", PER_CHANNEL_OPSET)])
    )
    nodes = _without_aliases(model.graph)
    frame = onnx.ModelProto()
    frame.CopyFrom(model)
    frame.graph.ClearField("node")
    frame.graph.ClearField("value_info")
    frame.graph.name = frame.graph.name or "main"
    paths = [path, *(path.parent / location for location in locations - {OWN_BYTES})]
    return FloatModel(frame, nodes, constants, opset < PER_CHANNEL_OPSET, paths)


def _refuse_quantized(model: onnx.ModelProto) -> None:
    for node in all_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)]):
        if node.op_type.startswith(_QUANTIZED_PREFIXES) or node.op_type in _QUANTIZED_NAMES:
            raise ModelError(f"the model is already quantised: it has {describe(node)}; start from the float model")


def _take_constants(graph: onnx.GraphProto, reader: TensorReader) -> dict[str, Array]:
    """Leaves the graph with its true inputs, and with the nodes that its outputs need, in order."""
    stored, outputs = stored_tensors(graph), [value.name for value in graph.output]
    inputs = [value for value in graph.input if value.name not in stored]
    nodes = needed_nodes(graph.node, outputs, {*stored, *(value.name for value in inputs)})
    constants = {}
    for name in dict.fromkeys([*outputs, *(name for node in nodes for name in names_read(node))]):
        if name in stored:
            try:
                constants[name] = reader.read(stored[name])
            except DamagedModelError as error:
                raise DamagedModelError(f"initializer {name!r}: {error}") from None
    for field in ("initializer", "sparse_initializer", "input", "node"):
        graph.ClearField(field)
    graph.input.extend(inputs)
    graph.node.extend(nodes)
    return constants


def _modernized(model: onnx.ModelProto, constants: dict[str, Array], opset: int) -> onnx.ModelProto:
    """The weights stand in as inputs meanwhile, since ONNX's tools copy a model and stop at 2 GB."""
    inputs = len(model.graph.input)
    for name, array in constants.items():
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, code, array.shape))
        if array.size <= _LARGEST_SETTING:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    model.ir_version = max(model.ir_version, 4)  # Before that, the converter's own initializers would become inputs.
    try:
        model = onnx.inliner.inline_local_functions(model, convert_version=True) if model.functions else model
        if opset < PER_CHANNEL_OPSET:
            model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    except (
        RuntimeError,
        ValueError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise UnsupportedError(f"{CANNOT_UPGRADE}: {error}") from error
    if opset < 11:
        _keep_old_resizing(model.graph)
    constants |= {t.name: numpy_helper.to_array(t) for t in model.graph.initializer if t.name not in constants}
    del model.graph.input[inputs:]
    model.graph.ClearField("initializer")
    return model


def _keep_old_resizing(graph: onnx.GraphProto) -> None:
    """The converter leaves an old Resize or Upsample with the defaults of opset 11, which sample other points."""
    old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    for node in all_nodes(graph.node):
        if operator_of(node) == "Resize":
            kept = [attribute for attribute in node.attribute if attribute.name not in old]
            node.ClearField("attribute")
            node.attribute.extend([*kept, *(helper.make_attribute(name, value) for name, value in old.items())])


def _without_aliases(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Readers of an Identity read its operand instead. The node stays, for outputs and subgraphs that name it."""
    originals: dict[str, str] = {}
    for node in graph.node:
        node.input[:] = [originals.get(name, name) for name in node.input]
        if node.input and (operator_of(node) == "Identity" or (operator_of(node) == "Dropout" and len(node.input) < 3)):
            originals[node.output[0]] = node.input[0]
    given = {name for node in graph.node for name in names_read(node)} | {value.name for value in graph.output}
    return needed_nodes(graph.node, [value.name for value in graph.output], given)
