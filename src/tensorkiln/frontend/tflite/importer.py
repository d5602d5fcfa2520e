"""A TFLite model as a graph: its inputs and outputs, and its variables as state pairs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tensorkiln.core.dtypes import Array, DType
from tensorkiln.core.errors import DamagedModelError, ModelError, UnsupportedError
from tensorkiln.frontend.custom import CustomOperators
from tensorkiln.frontend.inputs import DeclaredInput, InputOptions, chosen_outputs, quoted
from tensorkiln.frontend.refusals import Refusals, Unknown
from tensorkiln.frontend.tflite.model import Entry, Model, Tensor
from tensorkiln.frontend.tflite.scope import HIGHEST_RANK, Scope, tensors_among, zeros_like
from tensorkiln.frontend.tflite.variables import Variable, accesses
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reindex import with_shape


def entry_of(model: Model, signature: str | None) -> Entry:
    if signature is not None and signature not in model.signatures:
        raise ModelError(f"the model has no signature {signature!r}; it has {quoted(model.signatures)}")
    return model.main if signature is None else model.signatures[signature]


def named_tensors(entry: Entry) -> dict[str, Tensor]:
    """All that `outputs=` can name."""
    return {tensor.name: tensor for tensor in entry.subgraph.tensors} | dict(entry.outputs)


def import_tflite(model: Model, options: InputOptions, outputs: Iterable[str] | None, custom: CustomOperators) -> Graph:
    entry, graph, refusals = entry_of(model, options.signature), Graph(strict_math=options.strict_math), Refusals()
    scope = Scope(model, custom, refusals, graph)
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
        bound = {tensor: inputs.get(name, Unknown.REFUSED) for name, tensor in entry.inputs.items()}
        arguments = [bound[tensor] for tensor in entry.subgraph.inputs]
        results = dict(zip(wanted, tensors_among(scope.run(entry.subgraph, arguments, wanted.values())), strict=True))
        for state in (state for state in states if state.output in names):
            with refusals.blaming("variable", state.name), graph.deriving_from([state.output]):
                (last,) = tensors_among([scope.variables[state.variable]])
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
        if len(tensor.axes) > HIGHEST_RANK:
            raise UnsupportedError(f"a tensor may have at most {HIGHEST_RANK} axes")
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


def _initial_states(scope: Scope, entry: Entry) -> list[_State]:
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
            first = (
                tensors_among([scope.variables[variable]])[0].data
                if variable in scope.variables
                else zeros_like(tensor)
            )
            scope.variables[variable] = Unknown.REFUSED
            if first is None:
                raise UnsupportedError("its first value must be known at compile time")
            is_taken = any(state.name == name for state in states.values())
            states[variable] = _State(variable, f"{name}.{len(states)}" if is_taken else name, first)
    return list(states.values())
