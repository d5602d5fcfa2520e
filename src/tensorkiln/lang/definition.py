"""What an operator is made of, and how it is traced: a user's function, or the gradient of another definition."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.core.dtypes import F32, F64
from tensorkiln.core.errors import InputError, ModelError
from tensorkiln.core.target import Target
from tensorkiln.graph.types import TensorType
from tensorkiln.kernel import algorithm as ir
from tensorkiln.kernel import schedule as ir_schedule
from tensorkiln.lang.bounds import infer_bounds
from tensorkiln.lang.gradient import derive
from tensorkiln.lang.nodes import Algorithm
from tensorkiln.lang.schedule import Schedule
from tensorkiln.lang.sources import Argument, exactly
from tensorkiln.lang.tensor import Tensor, source_of
from tensorkiln.lang.tracing import Trace

Attributes: TypeAlias = Mapping[str, object]
Types: TypeAlias = Sequence[TensorType | None]
ScheduleFunction: TypeAlias = Callable[[Schedule], object]


@dataclass(frozen=True, eq=False)
class Definition(ABC):
    name: str
    signature: inspect.Signature
    """Its positional parameters are tensors, and its keyword-only ones attributes."""

    @cached_property
    def inputs(self) -> list[str]:
        return [name for name, each in self.signature.parameters.items() if each.kind == each.POSITIONAL_OR_KEYWORD]

    @cached_property
    def _float_attributes(self) -> list[str]:
        return [
            name
            for name, each in self.signature.parameters.items()
            if each.kind == each.KEYWORD_ONLY and (each.annotation in (float, "float") or type(each.default) is float)
        ]

    def bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The inputs in order, with None for one that is left out, and the attributes."""
        try:
            bound = self.signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise InputError(f"{self.name}{self.signature}: {error}") from None
        bound.apply_defaults()
        for name, given in zip(self.inputs, bound.args, strict=False):
            if given is None and self.signature.parameters[name].default is not None:
                raise InputError(f"{self.name}{self.signature}: {name} is not optional")
        attributes = bound.kwargs
        for name in self._float_attributes:
            # `rate=2` must mean 2.0: an int would choose integer arithmetic, and reach a C function as another type.
            if isinstance(attributes[name], int | np.integer):
                attributes[name] = float(attributes[name])
        return list(bound.args), attributes

    def input_name(self, number: int) -> str:
        return self.inputs[number] if number < len(self.inputs) else f"gradient{number - len(self.inputs)}"

    def placeholders(self, types: Types) -> list[ir.Tensor | None]:
        return [ir.Tensor(self.input_name(n), t.dtype, t.shape) if t else None for n, t in enumerate(types)]

    @abstractmethod
    def trace(self, types: Types, attributes: Attributes) -> Algorithm: ...


@dataclass(frozen=True, eq=False)
class Written(Definition):
    function: Callable[..., object]
    schedules: tuple[tuple[str | None, ScheduleFunction], ...] = ()
    """Each with the target that it is for. The last one that fits applies."""
    backward: Definition | None = None

    def trace(self, types: Types, attributes: Attributes) -> Algorithm:
        parameters = self.placeholders(types)
        inputs = [
            p and Tensor(Argument(p.name, p.dtype, p.shape, extents=exactly(p.shape), tensor=p)) for p in parameters
        ]
        trace = Trace(F64 if any(each and each.dtype == F64 for each in types) else F32)
        with trace.active():
            returned = self.function(*inputs, **attributes)
            listed = returned if isinstance(returned, tuple | list) else [returned]
            sources = [None if x is None else source_of(x, f"what {self.name} returns") for x in listed]
            if not any(sources):
                raise ModelError(f"{self.name} must return a stage, or a tuple of them")
            stages = iter(infer_bounds([source for source in sources if source]))
        results = [next(stages) if source else None for source in sources]
        tensors = ir.tensors_behind(*filter(None, results))
        names = {each.name for tensor in tensors for each in (tensor, *getattr(tensor, "updates", ()))}
        return Algorithm(parameters, results, trace, partial(self._schedule, names) if self.schedules else None)

    def _schedule(
        self, names: set[str], schedule: ir_schedule.Schedule, stages: Mapping[str, ir.Stage], target: Target
    ) -> set[ir.Stage]:
        moves = Schedule(schedule, stages, names, target)
        if fitting := [f for wanted, f in self.schedules if target.is_a(wanted or "")]:
            fitting[-1](moves)
        return moves._finish()


@dataclass(frozen=True, eq=False)
class Gradient(Definition):
    """It takes the inputs of `forward` and then the gradient for each of its results."""

    forward: Definition
    wanted: int

    def trace(self, types: Types, attributes: Attributes) -> Algorithm:
        count = len(self.forward.inputs)
        forward, wanted = self.forward.trace(types[:count], attributes), self.inputs[self.wanted]
        if not (parameter := forward.parameters[self.wanted]) or not parameter.dtype.is_float:
            raise ModelError(f"{self.forward.name} has no gradient for {wanted}, which must be given and be a float")
        if len(types) - count != len(forward.results):
            raise ModelError(
                f"{self.name} takes a gradient for each of {len(forward.results)} results after the inputs"
            )
        seeds = self.placeholders(types)[count:]
        pairs = [(result, seed) for result, seed in zip(forward.results, seeds, strict=True) if result and seed]
        backward = self.forward.backward if isinstance(self.forward, Written) else None
        algorithm = forward if backward is None else backward.trace(types, attributes)
        for result, seed in pairs:
            _require_shape(algorithm.trace, seed, result)
        if backward is None:
            return Algorithm([*forward.parameters, *seeds], [derive(pairs, parameter)], forward.trace)
        if len(algorithm.results) != count or not (gradient := algorithm.results[self.wanted]):
            raise ModelError(f"{backward.name} must return {count} gradients, and that for {wanted} cannot be None")
        _require_shape(algorithm.trace, gradient, parameter)
        return replace(algorithm, results=[gradient])


def _require_shape(trace: Trace, gradient: ir.Tensor, tensor: ir.Tensor) -> None:
    message = f"the gradient for {tensor.name} must have the shape {list(tensor.shape)}, not {list(gradient.shape)}"
    trace.require(-abs(len(gradient.shape) - len(tensor.shape)), message)
    for size, wanted in zip(gradient.shape, tensor.shape, strict=True):
        trace.require_equal(size, wanted, message)
