"""Decomposing a program one node at a time, where that is safe.

PyTorch decomposes by tracing the whole program again, which for a transformer takes longer than the rest of the
compile. That also makes it functional. But most programs write to nothing that is read again, and all but a few kinds
of their nodes have translations. Here only those kinds are traced, once each.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tensorkiln.frontend.torch.decompositions import decompositions
from tensorkiln.frontend.torch.layouts import formulas, share_storage
from tensorkiln.frontend.torch.names import ORIGIN
from tensorkiln.frontend.torch.operators import OPERATORS
from tensorkiln.frontend.torch.registry import operator_name
from tensorkiln.frontend.torch.synonyms import synonym

_READS_LAYOUT = ("stride", "storage", "view.dtype")


class _NeedsWholeTrace(Exception):
    pass


def decomposed_piecewise(module: fx.GraphModule, kept_whole: Collection[str]) -> fx.GraphModule | None:
    """With the same inputs and outputs. None if a result may depend on more than the values of its operands."""
    if torch.is_autocast_enabled("cpu"):  # Only a trace shows the casts that it makes.
        return None
    copier = _Copier(kept_whole)
    try:
        inputs = [copier.graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")]
        copier.graph.output(copier.inline(module, inputs))
    except _NeedsWholeTrace:
        return None
    return fx.GraphModule(torch.nn.Module(), copier.graph)


class _Copier:
    def __init__(self, kept_whole: Collection[str]) -> None:
        self.graph, self._kept_whole = fx.Graph(), kept_whole
        self._traces: dict[str, fx.GraphModule] = {}

    def inline(self, module: fx.GraphModule, inputs: Sequence[Any], origin: str | None = None) -> Any:
        """Its results. It has an `origin` if it is the decomposition of that node."""
        copies: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                copies[node] = operator.attrgetter(str(node.target))(module)
                if not isinstance(copies[node], fx.GraphModule):
                    raise _NeedsWholeTrace
            elif node.op == "call_function":
                copies[node] = self._copy(node, copies, origin)
        return _replaced(module.graph.output_node().args[0], copies)

    def _copy(self, node: fx.Node, copies: dict[fx.Node, Any], origin: str | None) -> Any:
        target, arguments, keywords = node.target, node.args, node.kwargs
        if call := synonym(node):
            (target, arguments), keywords = call, {}
        elif isinstance(target, OpOverload) and target._schema.is_mutable:
            target = _out_of_place(node, target)
        given, named = _replaced((arguments, keywords), copies)
        if target is operator.getitem and not isinstance(given[0], fx.Node):
            return given[0][given[1]]
        if isinstance(target, HigherOrderOperator):
            body, *operands = _without_modes(target, given)
            return self.inline(body, operands, origin)
        if isinstance(target, OpOverload) and not self._is_translated(target):
            if origin:
                raise _NeedsWholeTrace
            return self.inline(self._trace(node, target), [copies[x] for x in node.all_input_nodes], node.name)
        copy = self.graph.create_node("call_function", target, given, named, node.name)
        copy.meta = {"val": node.meta.get("val"), ORIGIN: origin or node.name}
        return copy

    def _is_translated(self, target: OpOverload) -> bool:
        name = operator_name(target)
        if any(word in name for word in _READS_LAYOUT):
            raise _NeedsWholeTrace
        return name in OPERATORS or target._schema.name in self._kept_whole

    def _trace(self, node: fx.Node, target: OpOverload) -> fx.GraphModule:
        """It has an input for each node that this one reads."""
        sources = node.all_input_nodes
        examples = [source.meta.get("val") for source in sources]
        places = {source: (number, _signature(examples[number])) for number, source in enumerate(sources)}
        key = repr((target, _replaced((node.args, node.kwargs), places)))

        def call(*values: Any) -> Any:
            given, named = _replaced((node.args, node.kwargs), dict(zip(sources, values, strict=True)))
            return target(*given, **named)

        if key not in self._traces:
            try:
                # A size that depends on the data would get a symbol that the rest of the program does not know.
                if free_unbacked_symbols([*examples, node.meta.get("val")]):
                    raise _NeedsWholeTrace
                with torch.no_grad():
                    self._traces[key] = make_fx(call, self._table, tracing_mode="symbolic")(*examples)
            except Exception as error:  # If the whole trace fails too, it says why.
                raise _NeedsWholeTrace from error
        return self._traces[key]

    @cached_property
    def _table(self) -> Any:
        return decompositions(self._kept_whole).materialize()


def _replaced(arguments: Any, replacements: Mapping[fx.Node, Any]) -> Any:
    return fx.node.map_arg(arguments, replacements.__getitem__)


def _signature(example: object) -> object:
    if isinstance(example, torch.Tensor):
        return example.dtype, formulas(example.shape), formulas(example.stride())
    return repr(example)


def _without_modes(target: HigherOrderOperator, arguments: Sequence[Any]) -> Sequence[Any]:
    """The graph and the operands of a block that only turns gradients on or off, or autocasting off."""
    if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
        return arguments[1:]
    if target is torch.ops.higher_order.wrap_with_autocast and not arguments[2]:
        return arguments[4:]
    raise _NeedsWholeTrace


def _out_of_place(node: fx.Node, target: OpOverload) -> OpOverload:
    """`add` for `add_`, if nothing else can see the tensor that it writes to."""
    written, schema = node.args[0], target._schema
    packet = getattr(torch.ops.aten, schema.name.removeprefix("aten::").removesuffix("_"), None)
    pure = getattr(packet, schema.overload_name or "default", None)
    types = {x.dtype for source in node.all_input_nodes if torch.is_tensor(x := source.meta.get("val"))}
    is_plain = isinstance(pure, OpOverload) and torch.Tag.pointwise in pure.tags and not pure._schema.is_mutable
    if not (is_plain and len(types) == 1 and isinstance(written, fx.Node) and _is_private(written)):
        raise _NeedsWholeTrace
    assert isinstance(pure, OpOverload)
    return pure


def _is_private(node: fx.Node) -> bool:
    """Whether it is new memory that one node reads. An earlier write has passed this test itself."""
    if len(node.users) != 1 or not isinstance(target := node.target, OpOverload) or synonym(node):
        return False
    if target._schema.is_mutable:
        return True
    if any(result.alias_info for result in target._schema.returns):
        return False
    # A schema does not say it if the result may be an operand, or a view of one, as that of `einsum` may.
    examples = {source: source.meta["val"] for source in node.all_input_nodes}
    if not any(map(torch.is_tensor, examples.values())):
        return True
    if free_unbacked_symbols(node.meta["val"]):
        return False
    given, named = _replaced((node.args, node.kwargs), examples)
    result = target(*given, **named)
    return not any(share_storage(result, example) for example in examples.values())
