"""An ONNX model whose values can be looked up by name, and whose nodes can give way to parts of a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.frontend.custom import CustomOperator, CustomOperators
from tensorkiln.frontend.inputs import InputOptions
from tensorkiln.frontend.onnx.frontend import OnnxFrontend
from tensorkiln.frontend.onnx.importer import import_onnx, qualified_name
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.graph.graph import Graph, Value

_DOMAIN = "tensorkiln.stand_in"


@dataclass(frozen=True)
class StandIn(CustomOperator):
    """A node that takes the place of those that compute its results. It is imported outside all branches."""

    name: str
    operands: Sequence[str]
    results: Sequence[str]
    build: Callable[[Graph, Sequence[Value]], list[Value]]

    def _translate(
        self, graph: Graph, operands: Sequence[Value | None], attributes: Mapping[str, object]
    ) -> list[Value]:
        return self.build(graph, [operand for operand in operands if operand])


class EditedOnnx(OnnxFrontend):
    def __init__(self, original: OnnxFrontend, stand_ins: Sequence[StandIn] = ()) -> None:
        super().__init__(original.source)
        self._parsed, self._stand_ins = original._parsed, stand_ins
        self.model, self.files = self._parsed
        self.values: dict[str, Value] = {}
        """The tensors outside all branches, as the last import found them."""

    def to_graph(self, options: InputOptions, outputs: Iterable[str] | None, operators: CustomOperators) -> Graph:
        model, own = self.model, {}
        results = dict.fromkeys(name for each in self._stand_ins for name in each.results)
        if results:
            (model := pb.ModelProto()).CopyFrom(self.model)
            del model.graph.node[:]
            model.graph.node.extend(node for node in self.model.graph.node if results.keys().isdisjoint(node.output))
        for number, each in enumerate(self._stand_ins):
            node = model.graph.node.add(
                name=each.name, domain=_DOMAIN, op_type=str(number), input=each.operands, output=each.results
            )
            own[qualified_name(node)] = each
        return import_onnx(
            model, self.files, options, outputs, {**operators, **own}, first=[*results], values=self.values
        )
