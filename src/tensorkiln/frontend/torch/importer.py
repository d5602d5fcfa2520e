"""Walks a functional FX graph of ATen operators, translating each node that the outputs need."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.custom import REGISTERED_WITH_TORCH, CustomOperator, CustomOperators
from tensorkiln.frontend.refusals import Refusals, Refused, Unknown
from tensorkiln.frontend.torch import scalars
from tensorkiln.frontend.torch.complex_numbers import Complex, translate_complex
from tensorkiln.frontend.torch.keys import Keys
from tensorkiln.frontend.torch.names import origin
from tensorkiln.frontend.torch.operators import OPERATORS
from tensorkiln.frontend.torch.registry import HIGHER_ORDER, Node, Operator, Scope, gives_complex, operator_name
from tensorkiln.frontend.torch.rounding import always_rounded, rounded_nodes, rounded_now
from tensorkiln.frontend.torch.tensors import as_array, element_type
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.primitives.conversions import convert, held_as, widened

_ASSERTIONS = ("aten::_assert_scalar", "aten::_assert_async", "aten::_assert_async.msg", "aten::_linalg_check_errors")
_PLACEMENT = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit")
"""Keyword arguments that change no value, but for the type, which the recorded result shows."""
_SIZE_TYPES = ("int", "List[int]", "Optional[int]", "Optional[List[int]]")


def returned(module: fx.GraphModule) -> list[Any]:
    return tree_leaves(module.graph.output_node().args)


class Importer:
    def __init__(self, operators: CustomOperators, keys: Keys) -> None:
        self._custom = {**REGISTERED_WITH_TORCH, **operators}
        self._keys = keys
        self._weights: dict[object, Any] = {}
        self._refusals = Refusals()
        self._always_rounded = frozenset[torch.dtype]()

    def import_module(
        self, graph: Graph, module: fx.GraphModule, inputs: Sequence[object], wanted: Sequence[Any]
    ) -> list[Value]:
        """An input that is a torch.Tensor is a weight."""
        self._always_rounded = always_rounded(module, graph.strict_math)
        with self._refusals.reporting():
            return self._walk(graph, module, inputs, wanted)

    def _body(self, module: fx.GraphModule, inputs: Sequence[object], graph: Graph) -> list[Value]:
        return self._walk(graph, module, inputs, returned(module))

    def _walk(
        self, graph: Graph, module: fx.GraphModule, inputs: Sequence[object], wanted: Sequence[Any]
    ) -> list[Value]:
        given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        known: dict[fx.Node, Any] = {}
        scope, needed = Scope(known, self._keys, self._body), _needed(module, wanted)
        rounded = rounded_nodes(needed, wanted, self._always_rounded)
        for node in needed:
            known[node] = Unknown.REFUSED
            kind = operator_name(node.target) if node.op == "call_function" else "tensor"
            with self._refusals.blaming(kind, origin(node)), graph.deriving_from([origin(node)]):
                if node.op == "call_function":
                    result = self._call(Node(graph, node, scope))
                    known[node] = tree_map_only(Value, rounded_now, result) if node in rounded else result
                else:
                    leaf = given[node] if node in given else operator.attrgetter(str(node.target))(module)
                    known[node] = self._leaf(graph, leaf)
        results = _read(wanted, known)
        if any(isinstance(result, Complex) for result in results):
            raise UnsupportedError("a result cannot be complex; return torch.view_as_real of it")
        return [scalars.as_tensor(graph, result) for result in results]

    def _leaf(self, graph: Graph, leaf: object) -> object:
        if isinstance(leaf, Complex):
            return Complex(graph.adopt(leaf.real), graph.adopt(leaf.imag))
        if isinstance(leaf, torch.Tensor) and leaf.is_complex():
            return Complex.of_pairs(graph.constant(as_array(torch.view_as_real(leaf.resolve_conj()))))
        if isinstance(leaf, torch.Tensor):
            # Large constants are equal only if they are one array, and tied weights come under two names.
            array = as_array(leaf)
            place = (array.ctypes.data, array.shape, array.strides, array.dtype)
            return graph.constant(self._weights.setdefault(place, array))
        return graph.adopt(leaf) if isinstance(leaf, Value) else leaf

    def _call(self, node: Node) -> object:
        graph, source, known = node.graph, node.source, node.scope.known
        target = source.target
        if isinstance(target, OpOverload):
            if custom := self._custom.get(target._schema.name):
                return _call_custom(custom, graph, target, _arguments(target, source, known))
            found = OPERATORS.get(operator_name(target))
            if target.namespace == "aten" and any(map(gives_complex, (source, *source.all_input_nodes))):
                return _translate_complex(found, node, target, _arguments(target, source, known))
            if found:
                return _translate(found, node, target, _arguments(target, source, known))
            hint = "" if target.namespace in ("aten", "prims") else "; see operators="
            raise UnsupportedError(f"this operator is not implemented{hint}")
        if target is operator.getitem:
            results, number = _read(source.args, known)
            if number >= len(results) or results[number] is None:
                raise UnsupportedError(f"result {number} of its operator cannot be computed")
            return results[number]
        if scalars.is_arithmetic(target):
            return scalars.calculate(graph, target, *_read(source.args, known))
        if isinstance(target, HigherOrderOperator) and (translate := HIGHER_ORDER.get(operator_name(target))):
            return translate(node, *_read(source.args, known))
        if inner := next((x for x in source.args if isinstance(x, OpOverload)), None):
            raise UnsupportedError(f"{operator_name(inner)} changes its arguments or has other effects")
        raise UnsupportedError("this function is not implemented")


def _needed(module: fx.GraphModule, wanted: Sequence[Any]) -> list[fx.Node]:
    needed = {node for node in wanted if isinstance(node, fx.Node)}
    for node in reversed(module.graph.nodes):
        if node in needed or operator_name(node.target) in _ASSERTIONS:
            needed.update((node, *node.all_input_nodes))
    return [node for node in module.graph.nodes if node in needed]


def _read(arguments: Any, known: Mapping[fx.Node, Any]) -> Any:
    def look_up(node: fx.Node) -> Any:
        if known[node] is Unknown.REFUSED:
            raise Refused
        return known[node]

    return fx.node.map_arg(arguments, look_up)


def _arguments(target: OpOverload, node: fx.Node, known: Mapping[fx.Node, Any]) -> dict[str, Any]:
    """All that the schema has, in its order. An integer that was read from a tensor becomes a size here."""
    parameters = target._schema.arguments
    given = dict(zip((each.name for each in parameters), _read(node.args, known), strict=False))
    given |= _read(node.kwargs, known)
    arguments = {}
    for each in parameters:
        value = given.get(each.name, each.default_value)
        arguments[each.name] = tree_map_only(Value, scalars.as_size, value) if str(each.type) in _SIZE_TYPES else value
    return arguments


def _call_custom(custom: CustomOperator, graph: Graph, target: OpOverload, arguments: Mapping[str, Any]) -> object:
    operands: list[Value | None] = []
    attributes: dict[str, object] = {}
    for each in target._schema.arguments:
        value = arguments[each.name]
        if "Tensor" in str(each.type):
            operands += value if isinstance(value, list | tuple) else [value]
        else:
            attributes[each.name] = tuple(value) if isinstance(value, list) else value
    results = custom._translate(graph, operands, attributes)
    return results[0] if [str(each.type) for each in target._schema.returns] == ["Tensor"] else results


def _translate(found: Operator, node: Node, target: OpOverload, arguments: dict[str, Any]) -> object:
    if found.narrow.widens(tree_leaves(arguments)):
        arguments = tree_map_only(Value, widened, arguments)
    positional, keywords = [], {"node": node} if "node" in found.parameters else {}
    for each in target._schema.arguments:
        value = arguments[each.name]
        if not each.kwarg_only:
            positional.append(value)
        elif each.name in found.parameters:
            keywords[each.name] = value
        elif each.name not in _PLACEMENT and value != each.default_value:
            raise UnsupportedError(f"the argument {each.name!r} is not implemented")
    return _typed(found.translate(*positional, **keywords), node.source.meta.get("val"))


def _translate_complex(found: Operator | None, node: Node, target: OpOverload, arguments: dict[str, Any]) -> object:
    def on_reals(values: list[Any]) -> object:
        assert found
        return _translate(found, node, target, dict(zip(arguments, values, strict=True)))

    name = target._schema.name.removeprefix("aten::")
    return translate_complex(name, node, list(arguments.values()), on_reals if found else None)


def _typed(result: Any, example: object) -> Any:
    """With the element types of PyTorch's example."""
    if isinstance(example, list | tuple):
        return list(map(_typed, result, example))
    if result is None or not isinstance(example, torch.Tensor):
        return result
    dtype = element_type(example.dtype.to_real())
    return result if result.dtype == dtype else held_as(convert(result, dtype.wide), dtype)
