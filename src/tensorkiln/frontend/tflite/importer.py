"""Walks a TFLite subgraph, translating each operator that the outputs or the variables need."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn, TypeAlias

import numpy as np

from tensorkiln.core.dtypes import BOOL, Array, DType
from tensorkiln.core.errors import DamagedModelError, ModelError, UnsupportedError
from tensorkiln.frontend.custom import CustomOperators
from tensorkiln.frontend.inputs import DeclaredInput, InputOptions, chosen_outputs, quoted
from tensorkiln.frontend.refusals import Refusals, Refused, Unknown
from tensorkiln.frontend.tflite.model import Entry, Model, Operator, Subgraph, Tensor
from tensorkiln.frontend.tflite.operators import meaning_of, translate
from tensorkiln.frontend.tflite.reader import flexible_options
from tensorkiln.frontend.tflite.registry import Node, Operand
from tensorkiln.frontend.tflite.variables import Handle, Variable, accesses
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites.quantized.tensors import Quantized
from tensorkiln.ops.primitives import control
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reindex import with_shape

Binding: TypeAlias = Value | Handle | Unknown

STRUCTURAL = ("ASSIGN_VARIABLE", "CALL_ONCE", "IF", "READ_VARIABLE", "STABLEHLO_COMPOSITE", "VAR_HANDLE", "WHILE")
"""The operators that the importer handles itself."""
_HIGHEST_RANK = 16


def entry_of(model: Model, signature: str | None) -> Entry:
    if signature is not None and signature not in model.signatures:
        raise ModelError(f"the model has no signature {signature!r}; it has {quoted(model.signatures)}")
    return model.main if signature is None else model.signatures[signature]


def named_tensors(entry: Entry) -> dict[str, Tensor]:
    """All that `outputs=` can name."""
    return {tensor.name: tensor for tensor in entry.subgraph.tensors} | dict(entry.outputs)


def needed_operators(subgraph: Subgraph, wanted: Iterable[Tensor]) -> list[Operator]:
    needed, operators = set(wanted), []
    for operator in reversed(subgraph.operators):
        may_assign = (
            operator.kind == "ASSIGN_VARIABLE" or operator.callees or any(x.is_variable for x in operator.reads)
        )
        if may_assign or not needed.isdisjoint(operator.outputs):
            needed.update(operator.reads)
            operators.append(operator)
    return operators[::-1]


def import_tflite(model: Model, options: InputOptions, outputs: Iterable[str] | None, custom: CustomOperators) -> Graph:
    entry, graph, refusals = entry_of(model, options.signature), Graph(strict_math=options.strict_math), Refusals()
    scope = _Scope(model, custom, refusals, graph)
    with refusals.reporting():
        states = _initial_states(scope, entry)
        tensors = named_tensors(entry)
        declared = [*entry.outputs, *(state.output for state in states)]
        if outputs is None and not declared:
            raise DamagedModelError("the model has no outputs")
        names = declared if outputs is None else chosen_outputs(outputs, {*tensors, *declared}, declared)

        options.check_names([*entry.inputs, *(state.input for state in states)])
        given = {name: _with_stored_batch(x) if options.fixes_batch else x for name, x in entry.inputs.items()}
        ports = [port for name, tensor in given.items() if (port := _port(refusals, "input", name, tensor))]
        inputs = options.bind(graph, [*ports, *(state.port for state in states)])
        scope.variables |= {state.variable: state.flipped(inputs[state.input]) for state in states}

        wanted = {name: tensors[name] for name in names if name in tensors}
        for name, tensor in wanted.items():
            _port(refusals, "output", name, tensor)
        arguments = [inputs.get(name, Unknown.REFUSED) for name in entry.inputs]
        results = dict(zip(wanted, _values(scope.run(entry.subgraph, arguments, wanted.values())), strict=True))
        for state in (state for state in states if state.output in names):
            with refusals.blaming("variable", state.name), graph.deriving_from([state.output]):
                (last,) = _values([scope.variables[state.variable]])
                results[state.output] = state.flipped(last)
                if state.input in graph.inputs:
                    graph.variables[state.input] = state.output
        if not refusals:
            for name in names:
                graph.add_output(name, results[name])
    return graph


def _with_stored_batch(tensor: Tensor) -> Tensor:
    is_open = len(tensor.axes) >= 2 and tensor.axes[0] is None
    return replace(tensor, axes=(max(tensor.shape[0], 1), *tensor.axes[1:])) if is_open else tensor


def _port(refusals: Refusals, kind: str, name: str, tensor: Tensor) -> DeclaredInput | None:
    with refusals.blaming(kind, name):
        if tensor.type_name != tensor.dtype.value:
            raise UnsupportedError(f"{tensor.type_name} is implemented only inside a model")
        if len(tensor.axes) > _HIGHEST_RANK:
            raise UnsupportedError(f"a tensor may have at most {_HIGHEST_RANK} axes")
        return DeclaredInput(name, tensor.dtype, tensor.axes)
    return None


@dataclass(frozen=True)
class _State:
    """A variable as a state pair. That holds the bits in which it differs from its first value, so zeros reset it."""

    variable: Variable
    name: str
    first: Array

    @property
    def input(self) -> str:
        return f"past.{self.name}"

    @property
    def output(self) -> str:
        return f"present.{self.name}"

    @property
    def port(self) -> DeclaredInput:
        return DeclaredInput(self.input, DType(self.first.dtype.name), self.first.shape)

    def flipped(self, x: Value) -> Value:
        dtype, bits = self.port.dtype, self.first.view(f"u{self.first.itemsize}")
        message = f"it starts as {dtype}{list(bits.shape)}, and cannot become {x.type}"
        if x.dtype != dtype:
            raise ModelError(message)
        x = with_shape(x, bits.shape, message)
        if not bits.any():
            return x
        mask = x.graph.constant(bits.flat[0] if (bits == bits.flat[0]).all() else bits)
        return ew.bitcast(ew.bit_xor(ew.bitcast(x, mask.dtype), mask), dtype)


def _initial_states(scope: _Scope, entry: Entry) -> list[_State]:
    """Runs the model's initialisation. The variables that it sets and nothing changes are then constants."""
    model = scope.model
    for operator in (each for each in entry.subgraph.operators if each.kind == "CALL_ONCE"):
        for number in operator.callees.values():
            scope.run(model.subgraphs[number], [], [])
    found = accesses(model, entry.subgraph)
    written, states = {access.variable for access in found if access.writes}, dict[Variable, _State]()
    for variable, tensor, _ in found:
        if variable in states or (variable in scope.variables and variable not in written):
            continue
        name = variable.name or "variable"
        with scope.refusals.blaming("variable", name, DamagedModelError):
            first = _values([scope.variables[variable]])[0].data if variable in scope.variables else _zeros_like(tensor)
            scope.variables[variable] = Unknown.REFUSED
            if first is None:
                raise UnsupportedError("its first value must be known at compile time")
            is_taken = any(state.name == name for state in states.values())
            states[variable] = _State(variable, f"{name}.{len(states)}" if is_taken else name, first)
    return list(states.values())


def _zeros_like(tensor: Tensor) -> Array:
    zero = tensor.read_encoding().zero if tensor.read_encoding else 0
    return np.broadcast_to(np.array(zero, tensor.dtype.numpy), tensor.shape)


def _values(bindings: Iterable[Binding]) -> list[Value]:
    found = list(bindings)
    if Unknown.REFUSED in found:
        raise Refused
    if any(isinstance(binding, Handle) for binding in found):
        raise UnsupportedError("a variable's handle cannot be used as a tensor")
    return [binding for binding in found if isinstance(binding, Value)]


@dataclass
class _Scope:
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
                inputs = [tensor and self._read(tensor, bindings) for tensor in operator.inputs]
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
                bindings[tensor] = self.graph.constant(tensor.read() if tensor.read else _zeros_like(tensor))
        return self._adopted(bindings[tensor])

    def _adopted(self, binding: Binding) -> Binding:
        return self.graph.adopt(binding) if isinstance(binding, Value) else binding

    def _translate(self, operator: Operator, inputs: Sequence[Binding | None]) -> Sequence[Binding]:
        if not operator.is_custom and operator.kind in STRUCTURAL:
            return self._structural(operator, [binding for binding in inputs if binding is not None])
        own = self.custom.get(operator.kind)
        meaning = None if own else meaning_of(operator)
        values = [None if binding is None else _values([binding])[0] for binding in inputs]
        if own:
            attributes = (
                flexible_options(operator.options["custom_options"]) if operator.is_custom else operator.options
            )
            return own._translate(self.graph, values, attributes)
        assert meaning
        operands = [_operand(tensor, value) for tensor, value in zip(operator.inputs, values, strict=True)]
        results = translate(meaning, Node(self.graph, operator), operands)
        held = [tensor for tensor in operator.reads if tensor.is_variable]
        self.variables.update(zip(held, results[len(operator.outputs) :], strict=False))
        return results[: len(operator.outputs)]

    def _structural(self, operator: Operator, inputs: Sequence[Binding]) -> Sequence[Binding]:
        callees = {
            name.removesuffix("_subgraph_index"): self.model.subgraphs[n] for name, n in operator.callees.items()
        }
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
            case "IF", [condition, *arguments]:
                return self._branch(condition, callees["then"], callees["else"], arguments)
            case "WHILE", _:
                return self._loop(callees["cond"], callees["body"], inputs)
        if Unknown.REFUSED in inputs:
            raise Refused
        raise DamagedModelError("its inputs are of the wrong number or kind")

    def _written_by(self, subgraphs: Iterable[Subgraph], arguments: Sequence[Binding]) -> list[Variable]:
        passed = [binding if isinstance(binding, Handle) else None for binding in arguments]
        found = (access for subgraph in subgraphs for access in accesses(self.model, subgraph, passed))
        return list(dict.fromkeys(access.variable for access in found if access.writes))

    def _inside(self, graph: Graph, changed: Mapping[Variable, Binding]) -> _Scope:
        return replace(self, graph=graph, variables={**self.variables, **changed})

    def _list_refusals(self, subgraphs: Iterable[Subgraph], arguments: Sequence[Binding]) -> NoReturn:
        """Where an operand was refused, the operators in the subgraphs can still be looked up."""
        for subgraph in subgraphs:
            self._inside(self.graph, {}).run(subgraph, [Unknown.REFUSED] * len(arguments), subgraph.outputs)
        raise Refused

    def _branch(
        self, condition: Binding, then: Subgraph, otherwise: Subgraph, arguments: Sequence[Binding]
    ) -> list[Value]:
        if Unknown.REFUSED in (condition, *arguments):
            self._list_refusals((then, otherwise), arguments)
        written = self._written_by((then, otherwise), arguments)

        def side(subgraph: Subgraph, graph: Graph) -> list[Value]:
            inner = self._inside(graph, {})
            results = inner.run(subgraph, arguments, subgraph.outputs)
            return _values([*results, *(inner._adopted(inner.variables[variable]) for variable in written)])

        try:
            results = control.branch(_truth(condition), partial(side, then), partial(side, otherwise))
        except Refused:
            self._list_refusals((otherwise,), arguments)
        count = len(results) - len(written)
        self.variables.update(zip(written, results[count:], strict=True))
        return results[:count]

    def _loop(self, condition: Subgraph, body: Subgraph, first: Sequence[Binding]) -> list[Binding]:
        if Unknown.REFUSED in first:
            self._list_refusals((condition, body), first)
        if len(body.outputs) != len(first):
            raise DamagedModelError(f"its body gives {len(body.outputs)} values for {len(first)}")
        written = self._written_by((condition, body), first)
        # What the body hands on unchanged stays outside the loop. So weights are still constants inside it.
        carried = [n for n, (old, new) in enumerate(zip(body.inputs, body.outputs, strict=False)) if old is not new]

        def unpacked(state: Sequence[Value]) -> tuple[list[Binding], dict[Variable, Binding]]:
            changed = dict(zip(carried, state, strict=False))
            contents = dict[Variable, Binding](zip(written, state[len(carried) :], strict=True))
            return [changed.get(n, binding) for n, binding in enumerate(first)], contents

        def tested(scope: _Scope, arguments: Sequence[Binding]) -> tuple[Value, list[Value]]:
            (goes_on,) = scope.run(condition, arguments, condition.outputs)
            state = [*(arguments[n] for n in carried), *(scope.variables[variable] for variable in written)]
            return _truth(goes_on), _values(map(scope._adopted, state))

        def one_pass(number: Value, state: Sequence[Value]) -> control.Pass:
            arguments, contents = unpacked(state)
            inner = self._inside(number.graph, contents)
            goes_on, after = tested(inner, inner.run(body, arguments, body.outputs))
            return control.Pass(after, (), goes_on)

        starts, state = tested(self, first)
        results, contents = unpacked(control.loop(self.graph, state, one_pass, None, starts))
        self.variables |= contents
        return results


def _truth(condition: Binding) -> Value:
    (flag,) = _values([condition])
    if flag.dtype != BOOL or flag.type.elements != 1:
        raise ModelError(f"a condition must be one boolean, not {flag.type}")
    return flag


def _operand(tensor: Tensor | None, value: Value | None) -> Operand | None:
    return Quantized(value, tensor.read_encoding()) if value and tensor and tensor.read_encoding else value


def _checked(operator: Operator, results: Sequence[Binding]) -> Sequence[Binding]:
    if len(results) != len(operator.outputs):
        raise DamagedModelError(f"it has {len(results)} results, and the file lists {len(operator.outputs)}")
    for tensor, result in zip(operator.outputs, results, strict=True):
        if isinstance(result, Value) and result.dtype != tensor.dtype:
            raise DamagedModelError(f"its result is {result.type}, and the file says {tensor.type_name}")
        if isinstance(result, Value) and result.rank > _HIGHEST_RANK:
            raise UnsupportedError(f"a tensor may have at most {_HIGHEST_RANK} axes")
    return results
