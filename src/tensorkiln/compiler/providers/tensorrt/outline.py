"""A model's ONNX nodes, with what a first import found out about their values."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.compiler.options import Options
from tensorkiln.core.dtypes import BOOL, F32, I32, I64, U8, DType
from tensorkiln.core.symbolic import symbols_of, typical
from tensorkiln.core.traversal import postorder
from tensorkiln.frontend.onnx.editing import EditedOnnx
from tensorkiln.frontend.onnx.importer import STANDARD_DOMAINS, qualified_name
from tensorkiln.frontend.onnx.ordering import names_read, needed_nodes, node_name, stored_tensors
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.leaves import Constant, KnownSizes
from tensorkiln.ops.analysis.flops import nominal_flops
from tensorkiln.passes.state import declare_state

_TYPES = {BOOL, U8, DType.I8, I32, I64, F32, DType.F16, DType.BF16}
"""The parser takes some others, but narrows them without a word, as it does float64."""
_WEIGHT_TYPES = _TYPES | {DType.I4, DType.F8E4M3FN, DType.F4E2M1}
_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


@dataclass(frozen=True, eq=False)
class Node:
    proto: pb.NodeProto
    reads: Sequence[str]
    results: Sequence[str]
    """Those that the model uses."""

    @property
    def name(self) -> str:
        return node_name(self.proto)


class Outline:
    """A value is *known* if it is a constant, or a few formulas of the dimensions, as a shape is."""

    def __init__(self, source: EditedOnnx, graph: Graph, options: Options) -> None:
        """`graph` is what `source` has just been imported as."""
        self.model, self.files, self.values = source.model, source.files, source.values
        self.outputs, self.checks, self._dimensions = set(graph.outputs), graph.checks, set(graph.dimensions)
        self.requirements = {m: text for m, text in graph.requirements.items() if symbols_of(m) <= self._dimensions}
        self.known = {name for name, value in self.values.items() if self._is_known(value)}
        self._operators = options.operators or {}
        self._functions = {(each.domain, each.name, each.overload): each for each in self.model.functions}

        every = self._needed(self.model.graph.node, [*graph.outputs])
        self.folded = [node for node in every if self.known.issuperset(node.results)]
        """The nodes whose results are all known."""
        folded = set(self.folded)
        self.nodes = self._needed((node.proto for node in every if node not in folded), [*graph.outputs])
        """Those of the rest that are still needed, in an order that can run."""
        self.makers = {name: node for node in self.nodes for name in node.results}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                self.readers[name].append(node)

        self._sums: Counter[str] = Counter()
        for value in (value for each in graph.family() for value in each.order() if value.origins):
            self._sums[value.origins[0]] += max(0, typical(nominal_flops(value) - value.type.elements))
        growing = [pair for pair in declare_state(graph, options.state) if pair.growth]
        self._appending = {node for pair in growing for node in self._between(pair.input, pair.output)}

    def _is_known(self, value: Value) -> bool:
        return isinstance(value.op, Constant | KnownSizes) and self._dimensions.issuperset(value.symbols)

    def _needed(self, protos: Iterable[pb.NodeProto], outputs: Sequence[str]) -> list[Node]:
        given = {*self.known, *stored_tensors(self.model.graph), *(value.name for value in self.model.graph.input)}
        needed = needed_nodes(protos, outputs, given)
        reads = [list(dict.fromkeys(names_read(proto))) for proto in needed]
        used = set(outputs).union(*reads)
        return [Node(x, own, [name for name in x.output if name in used]) for x, own in zip(needed, reads, strict=True)]

    def _between(self, first: str, last: str) -> set[Node]:
        after = postorder(self.readers[first], self.successors)
        return set(after).intersection(postorder([self.makers[last]], self.predecessors))

    def predecessors(self, node: Node) -> list[Node]:
        return [self.makers[name] for name in node.reads if name in self.makers]

    def successors(self, node: Node) -> list[Node]:
        return [reader for name in node.results for reader in self.readers[name]]

    def flops_in_sums(self, nodes: Iterable[Node]) -> int:
        """At the typical sizes: the operations beyond one for each element."""
        return sum(self._sums[name] for name in {node.name for node in nodes})

    def functions_called(self, protos: Iterable[pb.NodeProto]) -> list[pb.FunctionProto]:
        def called(nodes: Iterable[pb.NodeProto]) -> list[tuple[str, str, str]]:
            return [key for x in nodes if (key := (x.domain, x.op_type, x.overload)) in self._functions]

        return [
            self._functions[key] for key in postorder(called(protos), lambda key: called(self._functions[key].node))
        ]

    def objections(self, node: Node) -> Iterator[str]:
        """Why TensorRT is not even asked about a node."""
        for proto in (node.proto, *(x for function in self.functions_called([node.proto]) for x in function.node)):
            if qualified_name(proto) in self._operators:
                yield "it is the user's own operator"
            if any(attribute.type == attribute.GRAPH for attribute in proto.attribute):
                yield "it is control flow"
            # The parser ignores domains, so it would take an operator for the standard one of that name.
            if proto.domain not in STANDARD_DOMAINS and not self.functions_called([proto]):
                yield f"TensorRT lacks the operators of {proto.domain}"
            if proto.op_type in _RANDOM:
                yield "it draws random numbers"
        if node in self._appending:
            yield "it appends to a state in place"
        for name in (*node.reads, *node.results):
            if not (value := self.values.get(name)):
                yield "one of its values is no tensor, or comes after a rank that depends on the run"
            elif not self._dimensions.issuperset(value.symbols):
                yield "one of its sizes depends on the data"
            elif value.dtype not in (_WEIGHT_TYPES if name in self.known else _TYPES):
                yield f"TensorRT does not compute with {value.dtype.value}"
        if not self.known.isdisjoint(node.results):
            yield "one of its results is a constant"
