"""A float model, taken apart into nodes and arrays."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import DamagedModelError, ModelError, UnsupportedError
from tensorkiln.frontend import hub
from tensorkiln.frontend.onnx.frontend import OnnxFrontend
from tensorkiln.frontend.onnx.hooks import with_data_inside
from tensorkiln.frontend.onnx.ordering import describe, names_read, needed_nodes, stored_tensors
from tensorkiln.frontend.onnx.reader import read_model
from tensorkiln.frontend.onnx.tensors import TensorReader
from tensorkiln.frontend.onnx.wire import OWN_BYTES
from tensorkiln.frontend.source import frontend_for

_STANDARD = ("", "ai.onnx")
_QUANTIZED_PREFIXES = ("QLinear", "Quantize", "Dequantize", "DynamicQuantize", "MatMulInteger", "ConvInteger")
_QUANTIZED_NAMES = ("QGemm", "QAttention", "MatMulNBits", "GatherBlockQuantized")
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


@dataclass(frozen=True)
class FloatModel:
    frame: onnx.ModelProto
    """The inputs, outputs, opsets and metadata, with no nodes and no tensors."""
    nodes: list[onnx.NodeProto]
    constants: dict[str, Array]
    files: list[Path]
    """Those that it was read from."""

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.frame.graph.output]

    @property
    def opset(self) -> int:
        return max((entry.version for entry in self.frame.opset_import if entry.domain in _STANDARD), default=0)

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
    return node.op_type if node.domain in _STANDARD else ""


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those inside branches and loops."""
    for node in nodes:
        yield node
        for each in node.attribute:
            yield from all_nodes(each.g.node)


def is_constant(node: onnx.NodeProto, fixed: Set[str]) -> bool:
    """Whether its results are the same in every run, given the values that are."""
    is_random = any(inner.op_type.startswith(_RANDOM) for inner in all_nodes([node]))
    return not is_random and all(name in fixed for name in names_read(node))


def read_float_model(source: str) -> FloatModel:
    if not isinstance(found := frontend_for(source), OnnxFrontend):
        raise UnsupportedError(
            f"{source} is a {found.format} file, and quantize reads ONNX; convert it with {found.onnx_converter}"
        )
    original, read_file = read_model(source)
    path, locations = hub.locate(source), set[str]()

    def files(location: str) -> Array:
        locations.add(location)
        return read_file(location)

    _refuse_quantized(original)
    model = onnx.ModelProto()
    model.CopyFrom(original)
    constants = _take_constants(model.graph, TensorReader(files))
    model = with_data_inside(model, files)
    return split_model(model, constants, [path, *(path.parent / location for location in locations - {OWN_BYTES})])


def split_model(model: onnx.ModelProto, constants: dict[str, Array], files: list[Path]) -> FloatModel:
    """The model must have no initializers left."""
    frame = onnx.ModelProto()
    frame.CopyFrom(model)
    frame.graph.ClearField("node")
    frame.graph.ClearField("value_info")
    frame.ir_version = max(frame.ir_version, 4)  # Before that, each initializer had to be an input too.
    frame.graph.name = frame.graph.name or "main"
    return FloatModel(frame, list(model.graph.node), constants, files)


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
