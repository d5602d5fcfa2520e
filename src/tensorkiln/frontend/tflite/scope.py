"""Walks a subgraph, translating each operator that its results or the variables need."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import chain
from typing import NoReturn, TypeAlias

import numpy as np

from tensorkiln.core.dtypes import BOOL, I64, Array
from tensorkiln.core.errors import DamagedModelError, ModelError, UnsupportedError
from tensorkiln.frontend.custom import CustomOperators
from tensorkiln.frontend.refusals import Refusals, Refused, Unknown
from tensorkiln.frontend.tflite.counting import counter_bounds
from tensorkiln.frontend.tflite.flex import as_built_in
from tensorkiln.frontend.tflite.lists import LIST_OPERATORS, TensorList, Writes
from tensorkiln.frontend.tflite.model import Model, Operator, Subgraph, Tensor
from tensorkiln.frontend.tflite.operators import meaning_of, translate
from tensorkiln.frontend.tflite.reader import flexible_options
from tensorkiln.frontend.tflite.registry import Node, Operand
from tensorkiln.frontend.tflite.variables import Handle, Variable, accesses
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites.quantized.tensors import Quantized
from tensorkiln.ops.primitives import control
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reindex import reshape

Binding: TypeAlias = Value | Handle | TensorList | Unknown

STRUCTURAL = ("ASSIGN_VARIABLE", "CALL_ONCE", "IF", "READ_VARIABLE", "STABLEHLO_COMPOSITE", "VAR_HANDLE", "WHILE")
"""The built-in operators that need more than their operands."""
HIGHEST_RANK = 16


def needed_operators(subgraph: Subgraph, wanted: Iterable[Tensor]) -> list[Operator]:
    needed, operators = set(wanted), []
    for operator in reversed(subgraph.operators):
        may_assign = operator.kind == "ASSIGN_VARIABLE" or any(tensor.is_variable for tensor in operator.reads)
        if may_assign or operator.callees or not needed.isdisjoint(operator.outputs):
            needed.update(operator.reads)
            operators.append(operator)
    return operators[::-1]


def zeros_like(tensor: Tensor) -> Array:
    zero = tensor.read_encoding().zero if tensor.read_encoding else 0
    return np.broadcast_to(np.array(zero, tensor.dtype.numpy), tensor.shape)


def tensors_among(bindings: Iterable[Binding]) -> list[Value]:
    """They must all be tensors."""
    found = list(bindings)
    if Unknown.REFUSED in found:
        raise Refused
    if not all(isinstance(binding, Value) for binding in found):
        raise UnsupportedError("a list or a variable's handle cannot be used here")
    return [binding for binding in found if isinstance(binding, Value)]


@dataclass
class Scope:
    """One graph that is being built, with what each variable holds so far."""

    model: Model
    custom: CustomOperators
    refusals: Refusals
    graph: Graph
    variables: dict[Variable, Binding] = field(default_factory=dict)

    def run(self, subgraph: Subgraph, arguments: Sequence[Binding], wanted: Iterable[Tensor]) -> list[Binding]:
        if len(arguments) != len(subgraph.inputs):
            raise DamagedModelError(f"a subgraph with {len(subgraph.inputs)} inputs is given {len(arguments)}")
        bindings, wanted = dict(zip(subgraph.inputs, arguments, strict=True)), list(wanted)
        for operator in needed_operators(subgraph, wanted):
            results: Sequence[Binding] = [Unknown.REFUSED] * len(operator.outputs)
            with (
                self.refusals.blaming(operator.kind, operator.name, DamagedModelError),
                self.graph.deriving_from([operator.name]),
            ):
                inputs = [self._read(tensor, bindings) if tensor else None for tensor in operator.inputs]
                results = _checked(operator, self._translate(operator, inputs))
            bindings.update(zip(operator.outputs, results, strict=True))
        return [self._read(tensor, bindings) for tensor in wanted]

    def _read(self, tensor: Tensor, bindings: dict[Tensor, Binding]) -> Binding:
        if tensor not in bindings and tensor in self.variables:
            return self._adopted(self.variables[tensor])
        if tensor not in bindings:
            bindings[tensor] = Unknown.REFUSED
            with self.refusals.blaming("tensor", tensor.name, DamagedModelError):
                if not tensor.read and 0 not in tensor.shape:
                    raise DamagedModelError("it is read before anything computes it")
                bindings[tensor] = self.graph.constant(tensor.read() if tensor.read else zeros_like(tensor))
        return self._adopted(bindings[tensor])

    def _adopted(self, binding: Binding) -> Binding:
        return self.graph.adopt(binding) if isinstance(binding, Value) else binding

    def _translate(self, operator: Operator, inputs: Sequence[Binding | None]) -> Sequence[Binding]:
        given = [binding for binding in inputs if binding is not None]
        if not operator.is_custom and operator.kind in STRUCTURAL:
            return self._structural(operator, given)
        if operator.kind in LIST_OPERATORS:
            items = [x if isinstance(x, TensorList) else tensors_among([x])[0] for x in given]
            return [LIST_OPERATORS[operator.kind](self.graph, items)]
        own = self.custom.get(operator.kind)
        operator = operator if own else as_built_in(operator)
        meaning = None if own else meaning_of(operator)
        values = [None if binding is None else tensors_among([binding])[0] for binding in inputs]
        if own:
            options = flexible_options(operator.options["custom_options"]) if operator.is_custom else operator.options
            return own._translate(self.graph, values, options)
        assert meaning
        operands = [_operand(tensor, value) for tensor, value in zip(operator.inputs, values, strict=True)]
        results = translate(meaning, Node(self.graph, operator), operands)
        held = [tensor for tensor in operator.reads if tensor.is_variable]
        self.variables.update(zip(held, results[len(operator.outputs) :], strict=False))
        return results[: len(operator.outputs)]

    def _structural(self, operator: Operator, inputs: Sequence[Binding]) -> Sequence[Binding]:
        callees = {name.split("_")[0]: self.model.subgraphs[number] for name, number in operator.callees.items()}
        match operator.kind, inputs:
            case "CALL_ONCE", []:
                return []
            case "VAR_HANDLE", []:
                return [Handle.of(operator)]
            case "READ_VARIABLE", [Handle() as handle]:
                return [self._adopted(self.variables[handle])]
            case "ASSIGN_VARIABLE", [Handle() as handle, content]:
                self.variables[handle] = content
                return []
            case "STABLEHLO_COMPOSITE", _:
                return self.run(callees["decomposition"], inputs, callees["decomposition"].outputs)
            case _ if Unknown.REFUSED in inputs:
                self._list_refusals(callees.values())
            case "IF", [condition, *arguments]:
                return self._branch(condition, callees["then"], callees["else"], arguments)
            case "WHILE", _:
                return self._loop(callees["cond"], callees["body"], inputs)
        raise DamagedModelError("its inputs are of the wrong number or kind")

    def _inside(self, graph: Graph, changed: Mapping[Variable, Binding]) -> Scope:
        return replace(self, graph=graph, variables={**self.variables, **changed})

    def _list_refusals(self, subgraphs: Iterable[Subgraph]) -> NoReturn:
        """After a refusal, the operators in the subgraphs can still be looked up."""
        for subgraph in subgraphs:
            self._inside(self.graph, {}).run(subgraph, [Unknown.REFUSED] * len(subgraph.inputs), subgraph.outputs)
        raise Refused

    def _written_by(self, subgraphs: Iterable[Subgraph], arguments: Sequence[Binding]) -> list[Variable]:
        passed = [binding if isinstance(binding, Handle) else None for binding in arguments]
        found = (access for subgraph in subgraphs for access in accesses(self.model, subgraph, passed))
        return list(dict.fromkeys(access.variable for access in found if access.writes))

    def _branch(self, flag: Binding, then: Subgraph, otherwise: Subgraph, arguments: Sequence[Binding]) -> list[Value]:
        written = self._written_by((then, otherwise), arguments)

        def side(subgraph: Subgraph, graph: Graph) -> list[Value]:
            inner = self._inside(graph, {})
            results = inner.run(subgraph, arguments, subgraph.outputs)
            return tensors_among([*results, *(inner._adopted(inner.variables[variable]) for variable in written)])

        try:
            results = control.branch(_truth(flag), partial(side, then), partial(side, otherwise))
        except Refused:
            self._list_refusals([otherwise])
        count = len(results) - len(written)
        self.variables.update(zip(written, results[count:], strict=True))
        return results[:count]

    def _loop(self, condition: Subgraph, body: Subgraph, first: Sequence[Binding]) -> list[Binding]:
        if {len(condition.inputs), len(body.inputs), len(body.outputs)} != {len(first)}:
            raise DamagedModelError(f"its subgraphs do not all carry its {len(first)} values")
        written, passes = self._written_by((condition, body), first), self._passes(condition, body, first)
        # What the body hands on unchanged stays outside the loop. So weights are still constants inside it.
        changed = [n for n, (old, new) in enumerate(zip(body.inputs, body.outputs, strict=True)) if old is not new]
        lists = {n: each for n in changed if isinstance(each := first[n], TensorList)}
        carried, counts = [n for n in changed if n not in lists], dict[int, int]()

        def unpacked(state: Sequence[Value]) -> tuple[list[Binding], dict[Variable, Binding]]:
            contents = dict[Variable, Binding](zip(written, state[len(carried) :], strict=False))
            values = dict(zip(carried, state, strict=False))
            return [values.get(n, binding) for n, binding in enumerate(first)], contents

        def tested(scope: Scope, arguments: Sequence[Binding]) -> tuple[Value | None, list[Value]]:
            goes_on = None if passes else _truth(*scope.run(condition, arguments, condition.outputs[:1]))
            state = [*(arguments[n] for n in carried), *(scope.variables[variable] for variable in written)]
            return goes_on, tensors_among(map(scope._adopted, state))

        def one_pass(number: Value, state: Sequence[Value]) -> control.Pass:
            arguments, contents = unpacked(state)
            for n, each in lists.items():
                arguments[n] = TensorList(each.length, is_partial=True)
            inner = self._inside(number.graph, contents)
            after = inner.run(body, arguments, body.outputs)
            logs = {n: _writes_in_a_pass(after[n]) for n in lists}
            counts.update({n: len(log) for n, log in logs.items()})
            goes_on, following = tested(inner, after)
            return control.Pass(
                following, [inner.graph.adopt(x) for writes in chain(*logs.values()) for x in writes], goes_on
            )

        try:
            starts, state = tested(self, first)
        except Refused:
            self._list_refusals([body])
        last = control.loop(self.graph, state, one_pass, passes, starts)
        (results, contents), collected = unpacked(last[: len(state)]), iter(last[len(state) :])
        for n, each in lists.items():
            log = [Writes(next(collected), next(collected)) for _ in range(counts[n])]
            results[n] = replace(each, writes=(*each.writes, *log))
        self.variables |= contents
        return results

    def _passes(self, condition: Subgraph, body: Subgraph, first: Sequence[Binding]) -> Value | None:
        """How many there will be, if the loop only counts."""
        if not (bounds := counter_bounds(condition, body)):
            return None
        starts = tensors_among(first[place] for place, _ in bounds)
        ends = tensors_among(self.run(condition, first, [bound for _, bound in bounds]))
        spans = (ew.subtract(*(reshape(ew.cast(x, I64), ()) for x in pair)) for pair in zip(ends, starts, strict=True))
        return reduce(ew.minimum, spans)


def _writes_in_a_pass(binding: Binding) -> tuple[Writes, ...]:
    if binding is Unknown.REFUSED:
        raise Refused
    if not (isinstance(binding, TensorList) and binding.is_partial):
        raise UnsupportedError("a loop may write to a list that it carries, but not replace it")
    return binding.writes


def _truth(*results: Binding) -> Value:
    flags = tensors_among(results)
    if [(flag.dtype, flag.type.elements) for flag in flags] != [(BOOL, 1)]:
        raise ModelError("its condition must be one boolean")
    return flags[0]


def _operand(tensor: Tensor | None, value: Value | None) -> Operand | None:
    return Quantized(value, tensor.read_encoding()) if value and tensor and tensor.read_encoding else value


def _checked(operator: Operator, results: Sequence[Binding]) -> Sequence[Binding]:
    if len(results) != len(operator.outputs):
        raise DamagedModelError(f"it has {len(results)} results, and the file lists {len(operator.outputs)}")
    for tensor, result in zip(operator.outputs, results, strict=True):
        if isinstance(result, Value) and result.dtype != tensor.dtype:
            raise DamagedModelError(f"its result is {result.type}, and the file says {tensor.type_name}")
        if isinstance(result, Value) and result.rank > HIGHEST_RANK:
            raise UnsupportedError(f"a tensor may have at most {HIGHEST_RANK} axes")
    return results
