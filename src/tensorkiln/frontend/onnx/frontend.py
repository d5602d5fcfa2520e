"""ONNX models as sources."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Self

from tensorkiln.core.dtypes import DType
from tensorkiln.frontend.custom import CustomOperators
from tensorkiln.frontend.inputs import InputOptions
from tensorkiln.frontend.onnx.hooks import ModelPass, apply_passes
from tensorkiln.frontend.onnx.importer import import_onnx
from tensorkiln.frontend.onnx.ordering import names_read, needed_nodes, node_name, stored_tensors
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.onnx.reader import DataFiles, read_model
from tensorkiln.frontend.onnx.tensors import TYPE_CODES, data_locations
from tensorkiln.frontend.protocol import Frontend, Port, SourceNode
from tensorkiln.graph.graph import Graph

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class OnnxFrontend(Frontend):
    format = "ONNX"

    @classmethod
    def recognize(cls, source: object) -> Self:
        """Protobuf has no signature, so anything may be a model. The reader says what is wrong if it is not."""
        return cls(source)

    @property
    def engines(self) -> tuple[str, ...]:
        return "onnxruntime", "openvino"

    @cached_property
    def _parsed(self) -> tuple[pb.ModelProto, DataFiles]:
        return read_model(self.source)

    @property
    def _graph(self) -> pb.GraphProto:
        return self._parsed[0].graph

    def run_passes(self, passes: Sequence[ModelPass]) -> None:
        self._parsed = apply_passes(passes, *self._parsed)

    def to_graph(self, options: InputOptions, outputs: Iterable[str] | None, operators: CustomOperators) -> Graph:
        return import_onnx(*self._parsed, options, outputs, operators)

    def operator_names(self) -> Iterable[str]:
        return _operator_names(self._graph)

    def data_files(self) -> Sequence[str]:
        return data_locations(*self._parsed)

    def declared_ports(self) -> tuple[list[Port], list[Port]]:
        graph, weights = self._graph, stored_tensors(self._graph)
        return [_port(value) for value in graph.input if value.name not in weights], [*map(_port, graph.output)]

    def weight_types(self) -> Iterable[DType]:
        codes = {tensor.data_type for tensor in self._graph.initializer}
        return [dtype for dtype, code in TYPE_CODES.items() if code in codes]

    def nodes_behind(self, outputs: Sequence[str]) -> Sequence[SourceNode]:
        leaves = {*stored_tensors(self._graph), *(value.name for value in self._graph.input)}
        return [
            SourceNode(node_name(node), node.op_type, names_read(node), [name for name in node.output if name])
            for node in needed_nodes(self._graph.node, outputs, leaves)
            if node.op_type != "Constant"
        ]


def _operator_names(graph: pb.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        for attribute in node.attribute:
            yield from _operator_names(attribute.g)


def _port(value: pb.ValueInfoProto) -> Port:
    name, kind, tensor = str(value.name), value.type.WhichOneof("value"), value.type.tensor_type
    if kind != "tensor_type":
        return Port(name, (kind or "unknown").removesuffix("_type"), None)
    is_known = tensor.elem_type in pb.TensorProto.DataType.values()
    dtype = pb.TensorProto.DataType.Name(tensor.elem_type).lower() if is_known else "unknown"
    shape = tuple(d.dim_value if d.HasField("dim_value") else str(d.dim_param or "?") for d in tensor.shape.dim)
    return Port(name, _NUMPY_NAMES.get(dtype, dtype), shape if tensor.HasField("shape") else None)
