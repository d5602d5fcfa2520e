"""Finds the variables that a model keeps from one run to the next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tensorkiln.frontend.tflite.model import Model, Operator, Subgraph, Tensor


class Handle(NamedTuple):
    """A resource variable, which every subgraph knows by these names."""

    container: str
    name: str

    @classmethod
    def of(cls, operator: Operator) -> Handle:
        return cls(operator.options.get("container", ""), operator.options.get("shared_name", ""))


Variable: TypeAlias = Handle | Tensor
"""The second kind is the state of a recurrent layer."""


class Access(NamedTuple):
    variable: Variable
    tensor: Tensor
    """What is read or written."""
    writes: bool


def accesses(model: Model, subgraph: Subgraph, passed: Sequence[Handle | None] = ()) -> list[Access]:
    """In order, with those of the subgraphs that it calls in each run. `passed` are the handles among its inputs."""
    handles = dict(zip(subgraph.inputs, passed, strict=False))
    return list(dict.fromkeys(x for operator in subgraph.operators for x in _accesses_of(model, operator, handles)))


def _accesses_of(model: Model, operator: Operator, handles: dict[Tensor, Handle | None]) -> Iterator[Access]:
    given = [handles.get(tensor) for tensor in operator.reads]
    yield from (Access(tensor, tensor, True) for tensor in operator.reads if tensor.is_variable)
    match operator.kind, given:
        case "VAR_HANDLE", _:
            handles |= dict.fromkeys(operator.outputs, Handle.of(operator))
        case "READ_VARIABLE", [Handle() as handle]:
            yield from (Access(handle, tensor, False) for tensor in operator.outputs)
        case "ASSIGN_VARIABLE", [Handle() as handle, _]:
            yield Access(handle, operator.reads[1], True)
        case kind, _ if kind != "CALL_ONCE":
            for number in operator.callees.values():
                yield from accesses(model, model.subgraphs[number], given[kind == "IF" :])
            if kind == "WHILE":
                handles.update(zip(operator.outputs, given, strict=False))
