"""TFLite models as sources. LiteRT's schema is imported only once one is read."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import DamagedModelError
from tensorkiln.frontend import hub
from tensorkiln.frontend.custom import CustomOperators
from tensorkiln.frontend.files import map_source, start_of
from tensorkiln.frontend.inputs import InputOptions
from tensorkiln.frontend.protocol import Frontend, Port, SourceNode
from tensorkiln.frontend.tflite.model import Model, Tensor
from tensorkiln.graph.graph import Graph

_IDENTIFIER = b"TFL3"
"""It follows the four bytes that lead to the root table."""
_SUFFIXES = (".tflite", ".lite")


class TfliteFrontend(Frontend):
    format = "TFLite"
    onnx_converter = "tf2onnx"
    has_signatures = True

    @classmethod
    def recognize(cls, source: object) -> Self | None:
        """A file that is named as one and is empty or cut short counts too, unless it is an ONNX model."""
        start = start_of(source, 8)
        is_named = isinstance(source, str | os.PathLike) and os.fsdecode(source).lower().endswith(_SUFFIXES)
        return cls(source) if start[4:] == _IDENTIFIER or (is_named and not start.startswith(b"\x08")) else None

    def content(self) -> Array:
        """The bytes of the TFLite file."""
        if isinstance(self.source, bytes | bytearray | memoryview):
            return np.frombuffer(bytes(self.source), np.uint8)
        assert isinstance(self.source, str | os.PathLike)
        return map_source(hub.locate(self.source) if isinstance(self.source, str) else Path(os.fsdecode(self.source)))

    @cached_property
    def model(self) -> Model:
        from tensorkiln.frontend.tflite.reader import read_model

        content = self.content()
        label = os.fsdecode(self.source) if isinstance(self.source, str | os.PathLike) else "the data"
        if content[4:8].tobytes() != _IDENTIFIER:
            fault = "is not a TFLite model, or is truncated or damaged" if content.size else "is empty"
            raise DamagedModelError(f"{label} {fault}")
        return read_model(content, label)

    @property
    def engines(self) -> tuple[str, ...]:
        """LiteRT's Python package lacks the operators that run in TensorFlow."""
        return () if any(name.startswith("Flex") for name in self.operator_names()) else ("ai_edge_litert",)

    def to_graph(self, options: InputOptions, outputs: Iterable[str] | None, operators: CustomOperators) -> Graph:
        from tensorkiln.frontend.tflite.importer import import_tflite

        return import_tflite(self.model, options, outputs, operators)

    def operator_names(self) -> Iterable[str]:
        return [operator.kind for subgraph in self.model.subgraphs for operator in subgraph.operators]

    def declared_ports(self) -> tuple[list[Port], list[Port]]:
        return _ports(self.model.main.inputs), _ports(self.model.main.outputs)

    def nodes_behind(self, outputs: Sequence[str]) -> Sequence[SourceNode]:
        from tensorkiln.frontend.tflite.importer import named_tensors
        from tensorkiln.frontend.tflite.scope import needed_operators

        tensors = named_tensors(self.model.main)
        wanted = {tensors[name]: name for name in outputs if name in tensors}

        def names(each: Iterable[Tensor]) -> list[str]:
            return [wanted.get(tensor, tensor.name) for tensor in each]

        operators = needed_operators(self.model.main.subgraph, wanted)
        return [SourceNode(each.name, each.kind, names(each.reads), names(each.outputs)) for each in operators]


def _ports(tensors: Mapping[str, Tensor]) -> list[Port]:
    return [
        Port(name, tensor.type_name, tuple("?" if size is None else size for size in tensor.axes))
        for name, tensor in tensors.items()
    ]
