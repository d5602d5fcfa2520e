"""Some nodes of a model as an ONNX model of their own.

Its inputs and outputs are named by number: the operands, the results, and then the *carriers*. A carrier has the shape
`[dimension, 0]`. It brings a dimension that no operand has, so that shapes are worked out on the host and never cross
as data. The adapters in the runtime rely on these names.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from tensorkiln.compiler.providers.tensorrt.outline import Node, Outline
from tensorkiln.core.dtypes import BOOL, F16, F32, I64, Array, DType
from tensorkiln.core.indexing import static_shape
from tensorkiln.core.symbolic import (
    Maximum,
    Minimum,
    Polynomial,
    Quotient,
    Remainder,
    Shape,
    Size,
    Symbol,
    maximum,
    minimum,
    product,
    typical,
)
from tensorkiln.frontend.onnx.hooks import with_data_inside
from tensorkiln.frontend.onnx.importer import STANDARD_DOMAINS
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.onnx.tensors import TYPE_CODES
from tensorkiln.graph.leaves import KnownSizes
from tensorkiln.graph.types import TensorType
from tensorkiln.ops.primitives.halves import keep_their_digits
from tensorkiln.passes.halves import FEWEST_TERMS

_FIRST_IR_VERSION = 4
"""Before it, an initializer had to be an input too."""


class Subgraph:
    def __init__(self, outline: Outline, nodes: Sequence[Node], results: Sequence[str], in_half: bool) -> None:
        """`nodes` are in an order that can run."""
        self.nodes, self.results, self._outline = nodes, results, outline
        inside = {name for node in nodes for name in node.results} | outline.known
        self.operands = list(dict.fromkeys(name for node in nodes for name in node.reads if name not in inside))
        self.types = [outline.values[name].type for name in (*self.operands, *results)]
        """Of its tensors, by number."""
        self._graph = pb.GraphProto(name="subgraph")
        self._names = {name: str(number) for number, name in enumerate((*self.operands, *results))}
        self._sizes: dict[Size, str] = {}
        self._count = 0
        for node in nodes:
            self._add_source_node(node, in_half and self._is_large_product(node.proto))

    @property
    def inputs(self) -> dict[str, TensorType]:
        return {str(number): type for number, type in enumerate(self.types) if str(number) not in self.outputs}

    @property
    def outputs(self) -> dict[str, TensorType]:
        return {str(n): self.types[n] for n in range(len(self.operands), len(self.operands) + len(self.results))}

    def to_onnx(self) -> bytes:
        source, labels = self._outline.model, dict[Size, str]()

        def declared(name: str, type: TensorType) -> pb.ValueInfoProto:
            shape = [
                size if isinstance(size, int) else labels.setdefault(size, f"n{len(labels)}") for size in type.shape
            ]
            return helper.make_tensor_value_info(name, TYPE_CODES[type.dtype], shape)

        functions = self._outline.functions_called(self._graph.node)
        domains = {*STANDARD_DOMAINS, *(function.domain for function in functions)}
        model = pb.ModelProto(
            ir_version=max(source.ir_version, _FIRST_IR_VERSION),
            opset_import=[entry for entry in source.opset_import if entry.domain in domains],
            functions=functions,
            graph=self._graph,
        )
        model.graph.input.extend(declared(*each) for each in self.inputs.items())
        model.graph.output.extend(declared(*each) for each in self.outputs.items())
        return with_data_inside(model, self._outline.files).SerializeToString()

    def _add_source_node(self, node: Node, in_half: bool) -> None:
        inputs = [name and (self._as_half(name) if in_half else self._read(name)) for name in node.proto.input]
        while inputs and not inputs[-1]:  # The parser takes a last one that is left out for one that it cannot find.
            inputs.pop()
        (copy := self._graph.node.add()).CopyFrom(node.proto)
        copy.name, copy.input[:] = node.name, inputs
        copy.output[:] = [name and self._names.setdefault(name, self._new_name()) for name in node.proto.output]
        if in_half:
            # Only between such casts does TensorRT multiply in float16, and it then keeps the sums in float32.
            result, copy.output[0] = copy.output[0], self._new_name()
            self._cast(self._cast(copy.output[0], F16), F32)
            self._graph.node[-1].output[0] = result

    def _is_large_product(self, node: pb.NodeProto) -> bool:
        if node.op_type not in ("MatMul", "Gemm", "Conv", "ConvTranspose") or node.domain not in STANDARD_DOMAINS:
            return False
        x, weights, *_ = operands = [self._outline.values[name] for name in node.input if name]
        makers = (self._outline.makers.get(name) for name in node.input)
        if x.dtype != F32 or any(maker and maker.proto.op_type == "DequantizeLinear" for maker in makers):
            return False
        is_transposed = any(attribute.name == "transA" and attribute.i for attribute in node.attribute)
        terms = {"Conv": weights.shape[1:], "ConvTranspose": weights.shape[:1]}.get(node.op_type)
        peaks = [np.abs(each.data).max(initial=0) for each in operands if each.data is not None]
        is_long = typical(product(terms or [x.shape[0 if is_transposed else -1]])) >= FEWEST_TERMS
        return is_long and keep_their_digits(np.array(peaks))

    def _as_half(self, name: str) -> str:
        data = self._outline.values[name].data
        half = self._cast(self._read(name), F16) if data is None else self._constant(data.astype(np.float16))
        return self._cast(half, F32)

    def _read(self, name: str) -> str:
        if name not in self._names:
            value = self._outline.values[name]
            if isinstance(value.op, KnownSizes):
                elements = self._add("Concat", *map(self._size, value.op.elements), axis=0)
                if value.rank != 1:
                    shape = self._constant(np.array(static_shape(value.shape), np.int64))
                    elements = self._add("Reshape", elements, shape)
                self._names[name] = elements if value.dtype == I64 else self._cast(elements, value.dtype)
            else:
                assert value.data is not None
                self._names[name] = self._constant(value.data)
        return self._names[name]

    def _size(self, size: Size) -> str:
        """An int64 vector with that one element."""
        if size not in self._sizes:
            self._sizes[size] = (
                self._constant(np.array([size], np.int64)) if isinstance(size, int) else self._formula(size)
            )
        return self._sizes[size]

    def _formula(self, size: Polynomial) -> str:
        for name, type in self.inputs.items():
            if size in type.shape:
                return self._add("Gather", self._add("Shape", name), self._size(type.shape.index(size)))
        match size:
            case Symbol():
                self.types.append(TensorType(BOOL, (size, 0)))
                return self._formula(size)
            case Quotient(left=left, right=right):
                # Div rounds towards zero, so a negative dividend is first lowered by all but one of the divisor.
                return self._add(
                    "Div", self._size(left + (right - 1) * maximum(minimum(left, 0), -1)), self._size(right)
                )
            case Remainder(left=left, right=right):
                return self._add(
                    "Sub", self._size(left), self._add("Mul", self._size(left // right), self._size(right))
                )
            case Minimum() | Maximum():  # Min and Max take integers only from opset 12.
                sides = self._size(size.left), self._size(size.right)
                return self._add("Where", self._add("Less", *sides), *sides[:: 1 if isinstance(size, Minimum) else -1])
        terms: list[Shape] = [
            atoms if atoms and factor == 1 else (*atoms, factor) for atoms, factor in size.terms.items()
        ]
        return self._chain("Add", [self._chain("Mul", [*map(self._size, term)]) for term in terms])

    def _chain(self, operator: str, names: Sequence[str]) -> str:
        return reduce(lambda left, right: self._add(operator, left, right), names)

    def _cast(self, name: str, dtype: DType) -> str:
        return self._add("Cast", name, to=TYPE_CODES[dtype])

    def _add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self._graph.node.append(helper.make_node(operator, inputs, [name := self._new_name()], **attributes))
        return name

    def _constant(self, data: Array) -> str:
        self._graph.initializer.append(numpy_helper.from_array(data, name := self._new_name()))
        return name

    def _new_name(self) -> str:
        self._count += 1
        return f"v{self._count}"
