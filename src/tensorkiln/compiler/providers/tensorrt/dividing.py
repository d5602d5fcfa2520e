"""Divides a model between TensorRT and the compiler.

The model is imported twice. The first import gives every value's type. The second has a stand-in for each partition,
so nothing of the nodes that it replaces is left, and no later node has been merged with one of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tensorkiln.compiler.options import Options
from tensorkiln.compiler.providers.tensorrt.engines import Builder, Declines
from tensorkiln.compiler.providers.tensorrt.outline import Node, Outline
from tensorkiln.compiler.providers.tensorrt.profiles import Range, dimension_ranges, profile_of
from tensorkiln.compiler.providers.tensorrt.subgraph import Subgraph
from tensorkiln.core.symbolic import Symbol
from tensorkiln.core.target import find_target
from tensorkiln.core.traversal import postorder
from tensorkiln.frontend.onnx.editing import EditedOnnx, StandIn
from tensorkiln.frontend.onnx.frontend import OnnxFrontend
from tensorkiln.frontend.protocol import Frontend
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.regions import convex_regions
from tensorkiln.graph.rewrite import NearMiss
from tensorkiln.ops.primitives.offloaded import Offloaded, offload
from tensorkiln.ops.primitives.reindex import with_shape
from tensorkiln.runtime.manifest import TENSORRT

_RULE = "offload_to_TensorRT"
_FEWEST_FLOPS = 1_000_000
"""An engine has its own calls, and its operands and results are stored. A GPU does this much in about one launch."""
_MOST_WEIGHT_BYTES = 2000 << 20
"""A protobuf message is under 2 GiB."""


def divide(
    frontend: OnnxFrontend, load: Callable[[Frontend], Graph], options: Options
) -> tuple[Frontend, list[NearMiss]]:
    builder = Builder(find_target(options.target), options.strict_math)
    outline = Outline(source := EditedOnnx(frontend), load(source), options)
    divider = _Divider(outline, builder, options.precision == "half")
    partitions = divider.partitions()
    misses = [NearMiss(_RULE, (x.name,), divider.reasons[x]) for x in outline.nodes if x in divider.reasons]
    # A shape may be that of a value that now lies inside an engine, so what is known is not worked out again.
    stand_ins = [StandIn(x.name, (), x.results, partial(_known_results, outline, x)) for x in outline.folded]
    for each in partitions:
        nodes, operands, results = each.subgraph.nodes, each.subgraph.operands, each.subgraph.results
        stand_ins.append(StandIn(nodes[-1].name, operands, results, partial(each.add_to, outline)))
    return EditedOnnx(frontend, stand_ins) if partitions else frontend, misses


def _known_results(outline: Outline, node: Node, graph: Graph, operands: Sequence[Value]) -> list[Value]:
    return [graph.add(outline.values[name].op) for name in node.results]


@dataclass(frozen=True)
class _Partition:
    subgraph: Subgraph
    ranges: Mapping[Symbol, Range]
    engine: bytes

    def add_to(self, outline: Outline, graph: Graph, operands: Sequence[Value]) -> list[Value]:
        graph.requirements |= outline.requirements
        for dimension, (_, _, most) in self.ranges.items():
            advice = "compile with a Dim that has a larger max"
            graph.require(most - dimension, f"TensorRT's engine takes {dimension.name} up to {most}; {advice}")
        types, origins = self.subgraph.types, [node.name for node in self.subgraph.nodes]
        message = "an operand of TensorRT's engine has another shape than it was built for"
        operands = [with_shape(x, type.shape, message) for x, type in zip(operands, types, strict=False)]
        given = {outline.values[name]: x for name, x in zip(self.subgraph.operands, operands, strict=True)}
        for passed, message in outline.checks:
            if passed.origins[0] in origins and (copy := _recomputed(passed, given, graph)):
                with graph.deriving_from(()):
                    graph.add_check(copy, message)
        sizes = tuple(size for type in types for size in type.shape)
        op = Offloaded(TENSORRT, tuple(self.subgraph.outputs.values()), sizes, self.engine)
        return offload(graph, op, operands, origins)


def _recomputed(value: Value, given: Mapping[Value, Value], graph: Graph) -> Value | None:
    """A value of the first import in the second, if it takes only integer arithmetic, as a check of token ids does."""
    copies = dict(given)
    needed = [x for x in postorder([value], lambda x: () if x in given else x.operands) if x not in given]
    if any(x.op.has_results or (x.dtype.is_float and x.operands) for x in needed):
        return None
    for x in needed:
        with graph.deriving_from(x.origins):
            copies[x] = graph.add(x.op, *map(copies.__getitem__, x.operands))
    return copies[value]


class _Divider:
    """A node that reads no data, such as one that decodes weights, is *free*: each partition has a copy if need be."""

    def __init__(self, outline: Outline, builder: Builder, in_half: bool) -> None:
        self._outline, self._builder, self._in_half = outline, builder, in_half
        self._free: set[Node] = set()
        self.reasons: dict[Node, str] = {}
        """Why each node that TensorRT does not get is left out."""

    def partitions(self) -> list[_Partition]:
        self.reasons = {x: reason for x in self._outline.nodes if (reason := next(self._outline.objections(x), None))}
        self._ask_about_each(self._outline.nodes, self._builder.check)
        found, failed = self._build_regions()
        # The builder refuses some of what the parser takes, and does not say reliably what.
        if self._ask_about_each([*failed], self._build):
            found, failed = self._build_regions()
        self.reasons |= failed
        return found

    def _ask_about_each(self, nodes: Sequence[Node], ask: Callable[[Subgraph], object]) -> bool:
        """Whether any is left out as a result."""
        outline, asked, before = self._outline, set(nodes), len(self.reasons)
        self._free.clear()
        for node in (node for node in outline.nodes if node not in self.reasons):
            try:
                if any(x in self.reasons and x.proto.op_type == "DequantizeLinear" for x in outline.predecessors(node)):
                    raise Declines("it reads integers that TensorRT cannot decode")
                if node in asked:
                    ask(self._subgraph([node]))
            except Declines as error:
                self.reasons[node] = str(error)
            else:
                if all(name in outline.known or outline.makers.get(name) in self._free for name in node.reads):
                    self._free.add(node)
        return len(self.reasons) > before

    def _build_regions(self) -> tuple[list[_Partition], dict[Node, str]]:
        """With the nodes of the regions that gave no engine, and why."""
        found, failed = [], dict[Node, str]()
        for region in self._regions():
            try:
                found.append(self._build(self._subgraph(region)))
            except Declines as error:
                failed |= dict.fromkeys(region, str(error))
        return found, failed

    def _regions(self) -> Iterator[list[Node]]:
        outline = self._outline
        nodes = [node for node in outline.nodes if node not in self._free]
        regions = convex_regions(nodes, outline.predecessors, self.reasons.__contains__)
        for region in self._joined([region for region in regions if region[0] not in self.reasons]):
            weights = {outline.values[name] for x in self._with_free(region) for name in x.reads}
            if outline.flops_in_sums(region) < _FEWEST_FLOPS:
                self.reasons |= dict.fromkeys(region, "its region has too little arithmetic to be worth an engine")
            elif sum(x.data.nbytes for x in weights if x.data is not None) > _MOST_WEIGHT_BYTES:
                self.reasons |= dict.fromkeys(region, "its region has more weights than an ONNX message holds")
            else:
                yield region

    def _joined(self, regions: Sequence[list[Node]]) -> list[list[Node]]:
        """A region that only one other reads becomes part of that one. No path leads elsewhere, so none comes back."""
        joined: list[list[Node]] = []
        numbers: dict[Node, int] = {}
        for region in reversed(regions):
            readers = {x for node in region for x in self._outline.successors(node)}.difference(region)
            number, *others = {numbers.get(reader) for reader in readers} or {None}
            if number is None or others:
                number = len(joined)
                joined.append([])
            joined[number][:0] = region
            numbers |= dict.fromkeys(region, number)
        return joined[::-1]

    def _with_free(self, nodes: Sequence[Node]) -> list[Node]:
        return list(postorder(nodes, lambda node: [x for x in self._outline.predecessors(node) if x in self._free]))

    def _subgraph(self, nodes: Sequence[Node]) -> Subgraph:
        outline, inside = self._outline, set(nodes)
        made = (name for node in nodes for name in node.results)
        results = [name for name in made if name in outline.outputs or not inside.issuperset(outline.readers[name])]
        return Subgraph(outline, self._with_free(nodes), results, self._in_half)

    def _build(self, subgraph: Subgraph) -> _Partition:
        ranges = dimension_ranges(subgraph, self._outline.requirements)
        return _Partition(subgraph, ranges, self._builder.build(subgraph, profile_of(subgraph, ranges)))
