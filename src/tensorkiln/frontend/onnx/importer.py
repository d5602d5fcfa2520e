"""Walks an ONNX graph, translating each node that the outputs need."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

from tensorkiln.core.dtypes import BOOL, I64
from tensorkiln.core.errors import DamagedModelError, ModelError, UnsupportedError
from tensorkiln.core.symbolic import Size
from tensorkiln.frontend.custom import CustomOperators
from tensorkiln.frontend.inputs import DeclaredInput, InputOptions, chosen_outputs, quoted
from tensorkiln.frontend.onnx import arguments
from tensorkiln.frontend.onnx.contrib import CONTRIB_OPERATORS
from tensorkiln.frontend.onnx.functions import standard_body
from tensorkiln.frontend.onnx.hooks import plain_attribute
from tensorkiln.frontend.onnx.ml import ML_OPERATORS
from tensorkiln.frontend.onnx.narrow import translate_widened
from tensorkiln.frontend.onnx.operators import find_operator
from tensorkiln.frontend.onnx.ordering import names_read, needed_nodes, node_name, stored_tensors
from tensorkiln.frontend.onnx.proto import pb
from tensorkiln.frontend.onnx.reader import DataFiles
from tensorkiln.frontend.onnx.registry import ML_DOMAIN, NEWEST_ML_OPSET, IsItOne, Node, Operator, Withheld
from tensorkiln.frontend.onnx.tensors import TensorReader, read_input
from tensorkiln.frontend.refusals import Refusals, Refused, Unknown
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import TensorType
from tensorkiln.ops.composites.optionals import Maybe, maybe, unwrapped
from tensorkiln.ops.composites.sequence_flow import Carried, branch, tensors_only
from tensorkiln.ops.composites.sequences import TensorSequence, common_type
from tensorkiln.ops.primitives.control import RanksDiffer
from tensorkiln.ops.primitives.elementwise import equal
from tensorkiln.ops.primitives.reindex import reshape

DEEPEST_NESTING = 32
"""Of functions and branches. It also ends a function that calls itself."""
MOST_DUPLICATIONS = 64
"""Each If whose results differ in rank doubles what follows it."""
_MOST_QUESTIONS = 8
"""So does each `IsItOne`. Past this many, the answer is no, and a run with a size of 1 is refused."""
HIGHEST_RANK = 16
"""NumPy, which folds constants, broadcasts up to 32 axes, and operators such as Tile double the rank on the way."""
STANDARD_DOMAINS = ("", "ai.onnx")


Binding: TypeAlias = Carried | pb.TensorProto | pb.SparseTensorProto | Unknown | None
"""A stored tensor is read on its first use. None is an optional input that a function's caller left out."""


@dataclass(frozen=True)
class _Scope:
    names: ChainMap[str, Binding]
    opset: int | None
    attributes: Mapping[str, pb.AttributeProto] = field(default_factory=dict)
    """Those of the function that is being inlined."""
    caller: str | None = None
    """The name of the node that the function's nodes stand for."""
    depth: int = 0
    assumed: Mapping[Size, bool] = field(default_factory=dict)
    """Whether each of these sizes is 1."""

    def nested(self, names: ChainMap[str, Binding]) -> _Scope:
        if self.depth == DEEPEST_NESTING:
            raise ModelError(f"functions and branches are nested more than {DEEPEST_NESTING} deep")
        return replace(self, names=names, depth=self.depth + 1)


def import_onnx(
    model: pb.ModelProto,
    files: DataFiles,
    options: InputOptions,
    outputs: Iterable[str] | None,
    operators: CustomOperators,
    *,
    seed_input: str | None = None,
    shapes_output: Callable[[str], str] | None = None,
    first: Sequence[str] = (),
    values: dict[str, Value] | None = None,
) -> Graph:
    """With `seed_input`, a model that draws random numbers gets a last int64 input of that name, which varies them.

    With `shapes_output`, a sequence may be an output. It gives its elements, and its shapes under that second name.
    The values named in `first` are imported before any other, and so before any node that puts the rest in branches.
    `values` is filled with the tensors outside all branches, by name. Some are no longer in the graph.
    """
    wanted = _wanted_outputs(model.graph, outputs)
    if not all(isinstance(name, str) and name for name in (*wanted, *(value.name for value in model.graph.input))):
        raise ModelError("the model is damaged: the name of an input or output is empty, or is not text")
    if not model.opset_import:
        raise ModelError("the model names no opset: it is truncated, or older than ONNX 1.0")
    importer = _Importer(Graph(strict_math=options.strict_math), model, files, operators, seed_input)
    scope = _Scope(ChainMap(dict(stored_tensors(model.graph))), _standard_opset(model.opset_import))
    importer.add_inputs(model.graph.input, options, scope)
    try:
        with importer.refusals.reporting():
            results = importer.import_nodes(model.graph.node, wanted, scope, first)
    except UnsupportedError as error:
        if others := [name for name in wanted if isinstance(scope.names.get(name), Value)]:
            raise type(error)(f"{error}\nTo compile only what does not need that, pass outputs={others}") from None
        raise
    for name, result in zip(wanted, results, strict=True):
        with importer.refusals.blaming("output", name), importer.graph.deriving_from([name]):
            value = unwrapped(result)
        if isinstance(value, TensorSequence):
            if not shapes_output:
                raise UnsupportedError(
                    f"output {name!r}: outputs must be tensors, not sequences; choose others with outputs="
                )
            with importer.graph.deriving_from([name]):
                packed = value.packed(common_type(value.item_types))
            importer.graph.add_output(shapes_output(name), packed.shapes)
            value = packed.elements
        importer.graph.add_output(name, value)
    if values is not None:
        values |= {name: value for name, value in scope.names.items() if isinstance(value, Value)}
    return importer.graph


def _wanted_outputs(graph: pb.GraphProto, outputs: Iterable[str] | None) -> list[str]:
    declared = [value.name for value in graph.output]
    if outputs is not None:
        known = {*stored_tensors(graph), *(v.name for v in graph.input), *(n for i in graph.node for n in i.output)}
        return chosen_outputs(outputs, known, declared)
    if not declared:
        raise ModelError("the model has no outputs; name the values to compute in outputs=")
    return list(dict.fromkeys(declared))


def _standard_opset(imports: Iterable[pb.OperatorSetIdProto]) -> int | None:
    return max((entry.version for entry in imports if entry.domain in STANDARD_DOMAINS), default=None)


def qualified_name(node: pb.NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}::{node.op_type}"


class _Importer:
    def __init__(
        self, graph: Graph, model: pb.ModelProto, files: DataFiles, operators: CustomOperators, seed_input: str | None
    ) -> None:
        self.graph = graph
        self._run_seed = partial(graph.add_input, seed_input, TensorType(I64, ())) if seed_input else None
        self.refusals = Refusals()
        self._duplications = self._questions = 0
        self._declared_ranks = {
            value.name: len(value.type.tensor_type.shape.dim)
            for value in model.graph.output
            if value.type.tensor_type.HasField("shape")
        }
        self._holds_to_ranks = False
        """Declarations are often careless, so they count only once an output's rank has proved to depend on the run."""
        self._ml_opset = max((entry.version for entry in model.opset_import if entry.domain == ML_DOMAIN), default=1)
        self._custom = operators
        self._tensors = TensorReader(files)
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    def add_inputs(self, inputs: Sequence[pb.ValueInfoProto], options: InputOptions, scope: _Scope) -> None:
        options.check_names([value.name for value in inputs])
        declared: dict[str, DeclaredInput] = {}
        for value in inputs:
            if value.type.HasField("optional_type") and options.constants.get(value.name, ...) is None:
                scope.names[value.name] = maybe(self.graph, None)
            # An input with an initializer is a weight, unless an option speaks of it.
            elif value.name not in scope.names or value.name in options.shapes or value.name in options.constants:
                scope.names[value.name] = Unknown.REFUSED
                with self.refusals.blaming("input", value.name, ModelError):
                    declared[value.name] = read_input(value)
        scope.names.update(options.bind(self.graph, list(declared.values())))

    def import_nodes(
        self, nodes: Iterable[pb.NodeProto], wanted: Sequence[str], scope: _Scope, first: Sequence[str] = ()
    ) -> list[Carried]:
        needed = needed_nodes(nodes, [*first, *wanted], scope.names)
        used = {*wanted, *(name for node in needed for name in names_read(node))}
        for place, node in enumerate(needed):  # noqa: B007 (it is read after a break)
            results: dict[str, Binding] = dict.fromkeys(node.output, Unknown.REFUSED)
            origin = scope.caller or node_name(node)
            with self.refusals.blaming(node.op_type, origin, ModelError), self.graph.deriving_from([origin]):
                try:
                    values = self._translate(node, scope)
                except RanksDiffer:
                    import_rest = self._import_in_both_branches
                    break
                except IsItOne as question:
                    import_rest = partial(self._import_for_both_answers, question.size)
                    break
                if any(isinstance(value, Value) and value.rank > HIGHEST_RANK for value in values):
                    raise UnsupportedError(f"a tensor may have at most {HIGHEST_RANK} axes")
                for name, value in zip(node.output, values, strict=False):
                    if not isinstance(value, Withheld):
                        results[name] = value
                    elif name in used:
                        self.refusals.add(node.op_type, origin, UnsupportedError(value.reason))
                if not used.isdisjoint(node.output[len(values) :]):
                    raise UnsupportedError(f"only the first {len(values)} of its outputs can be computed")
            scope.names.update(results)
        else:
            found = [value for value in self._read(wanted, scope) if value is not None]
            if len(found) < len(wanted):
                raise ModelError("an output is an input that was left out")
            return found
        return import_rest(needed[place:], wanted, scope)

    def _read(self, names: Sequence[str], scope: _Scope) -> list[Carried | None]:
        bindings = [self._look_up(name, scope) if name else None for name in names]
        if Unknown.REFUSED in bindings:
            raise Refused
        return [binding if isinstance(binding, Carried) else None for binding in bindings]

    def _look_up(self, name: str, scope: _Scope) -> Binding:
        owner = next(names for names in scope.names.maps if name in names)
        stored = owner[name]
        if isinstance(stored, pb.TensorProto | pb.SparseTensorProto):
            owner[name] = Unknown.REFUSED
            with self.refusals.blaming("initializer", name, DamagedModelError):
                owner[name] = self.graph.constant(self._tensors.read(stored))
        binding = owner[name]
        if isinstance(binding, TensorSequence | Maybe):
            return binding.adopted_by(self.graph)
        return self.graph.adopt(binding) if isinstance(binding, Value) else binding

    def _translate(self, node: pb.NodeProto, scope: _Scope) -> Sequence[Carried | Withheld | None]:
        attributes = {a.name: scope.attributes.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute}
        given = {name: attribute for name, attribute in attributes.items() if attribute is not None}
        if custom := self._custom.get(qualified_name(node)):
            plain = {name: plain_attribute(attribute) for name, attribute in given.items()}
            return custom._translate(self.graph, tensors_only(self._read(node.input, scope), "its inputs"), plain)
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            return self._inline(function, node, given, scope)
        operator, opset = self._operator_of(node, scope)
        if operator.translate is None:
            body = standard_body(node, opset, given, tensors_only(self._read(node.input, scope), "its inputs"))
            return self._inline(body, node, given, scope)

        settings, import_subgraph = {}, partial(self._import_subgraph, scope)
        for name, attribute in given.items():
            try:
                settings[name] = arguments.read_attribute(operator, name, attribute, self._tensors, import_subgraph)
            except UnsupportedError as error:
                self.refusals.add(node.op_type, self.graph.origins[0], error)
        inputs = self._read(node.input, scope)
        if len(settings) < len(given):
            raise Refused
        context = Node(self.graph, opset, len(node.output), scope.assumed, self._run_seed)
        call = partial(arguments.call, operator, context, settings=settings)
        return translate_widened(node.op_type, inputs, call)

    def _operator_of(self, node: pb.NodeProto, scope: _Scope) -> tuple[Operator, int]:
        """With the opset in which it is read."""
        if node.domain == ML_DOMAIN and node.op_type in ML_OPERATORS:
            if self._ml_opset > NEWEST_ML_OPSET:
                raise UnsupportedError(f"{ML_DOMAIN} is implemented only up to opset {NEWEST_ML_OPSET}")
            return ML_OPERATORS[node.op_type], self._ml_opset
        contrib = CONTRIB_OPERATORS.get((node.domain, node.op_type))
        if node.domain not in STANDARD_DOMAINS and not contrib:
            raise UnsupportedError(f"this operator of the domain {node.domain!r} is not implemented; see operators=")
        if scope.opset is None:
            raise ModelError("the model names no opset for the standard operators")
        return contrib or find_operator(node.op_type, scope.opset), scope.opset

    @contextmanager
    def _building(self, graph: Graph) -> Iterator[None]:
        outer, self.graph = self.graph, graph
        try:
            yield
        finally:
            self.graph = outer

    def _import_subgraph(
        self, scope: _Scope, body: pb.GraphProto, graph: Graph, inputs: Sequence[Carried]
    ) -> list[Carried]:
        names: dict[str, Binding] = dict(stored_tensors(body))
        if len(inputs) != len([value for value in body.input if value.name not in names]):
            raise ModelError(f"its subgraph must have {len(inputs)} inputs, not {len(body.input)}")
        names |= zip((value.name for value in body.input), inputs, strict=False)
        with self._building(graph):
            return self.import_nodes(
                body.node, [v.name for v in body.output], scope.nested(scope.names.new_child(names))
            )

    def _import_in_both_branches(
        self, nodes: Sequence[pb.NodeProto], wanted: Sequence[str], scope: _Scope
    ) -> list[Carried]:
        """The first node is an If whose results differ in rank. Import it and all after it once for each outcome."""
        name = nodes[0].input[0]
        (condition,) = (x for x in self._read([name], scope) if isinstance(x, Value))
        self._duplications += 1

        def assuming(outcome: bool, graph: Graph) -> list[Carried]:
            with self._building(graph):
                inner = scope.nested(
                    scope.names.new_child({name: reshape(graph.constant(outcome, BOOL), (1,) * condition.rank)})
                )
                results = self.import_nodes(nodes, wanted, inner)
            for output, x in zip(wanted, results, strict=True) if self._holds_to_ranks and not scope.caller else ():
                if isinstance(x, Value) and self._declared_ranks.get(output, x.rank) != x.rank:
                    raise ModelError(f"output {output!r} would not have its declared rank; fix the sizes with shapes=")
            return results

        try:
            with self.graph.deriving_from([scope.caller or node_name(nodes[0])]):
                if self._duplications > MOST_DUPLICATIONS:
                    raise UnsupportedError(f"more than {MOST_DUPLICATIONS} branches give results of different ranks")
                sides = partial(assuming, True), partial(assuming, False)
                if not self._holds_to_ranks:
                    with suppress(RanksDiffer):
                        return branch(condition, *sides)
                self._holds_to_ranks = True
                return branch(condition, *sides)
        except UnsupportedError as error:
            self.refusals.add("If", node_name(nodes[0]), error)
            raise Refused from None

    def _import_for_both_answers(
        self, size: Size, nodes: Sequence[pb.NodeProto], wanted: Sequence[str], scope: _Scope
    ) -> list[Carried]:
        """Where the two cannot be joined again, as when an output's rank would differ, the size must not be 1."""

        def assuming(is_one: bool, graph: Graph) -> list[Carried]:
            with self._building(graph):
                inner = replace(scope, names=scope.names.new_child(), assumed={**scope.assumed, size: is_one})
                return self.import_nodes(nodes, wanted, inner)

        self._questions += 1
        if self._questions <= _MOST_QUESTIONS:
            earlier, self.refusals = self.refusals, Refusals()
            try:
                with (
                    suppress(UnsupportedError, Refused),
                    self.graph.deriving_from([scope.caller or node_name(nodes[0])]),
                ):
                    results = branch(
                        equal(self.graph.sizes(size), 1), partial(assuming, True), partial(assuming, False)
                    )
                    if not self.refusals:
                        return results
            finally:
                self.refusals = earlier
        return assuming(False, self.graph)

    def _inline(
        self, function: pb.FunctionProto, node: pb.NodeProto, given: dict[str, pb.AttributeProto], scope: _Scope
    ) -> list[Carried | None]:
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        if unknown := [name for name in given if name not in defaults and name not in function.attribute]:
            raise UnsupportedError(f"the attribute {quoted(unknown)} is not implemented")
        if len(node.input) > len(function.input):
            raise ModelError(f"it cannot take {len(node.input)} inputs")
        names: dict[str, Binding] = dict.fromkeys(function.input)
        names |= {
            own: self._look_up(name, scope) for own, name in zip(function.input, node.input, strict=False) if name
        }
        opset = _standard_opset(function.opset_import) or scope.opset
        caller = scope.caller or node_name(node)
        inner = replace(scope.nested(ChainMap(names)), opset=opset, attributes=defaults | given, caller=caller)
        # A body need not compute the outputs that its caller leaves out.
        used = [own for own, name in zip(function.output, node.output, strict=False) if name]
        results = dict(zip(used, self.import_nodes(function.node, used, inner), strict=True))
        return [results.get(own) for own in function.output[: len(node.output)]]
