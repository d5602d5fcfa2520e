"""Operators: a definition, and the ways to use it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError, ModelError
from tensorkiln.core.target import check_target_pattern
from tensorkiln.frontend.custom import CustomOperator
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.lang.bound import BoundOperator, apply, output_names
from tensorkiln.lang.definition import Definition, Gradient, ScheduleFunction, Written
from tensorkiln.lang.inputs import Padding
from tensorkiln.lang.variants import Variants


class Operator(CustomOperator):
    """What `lang.operator` makes. It never changes: the `with_` methods return a new one."""

    def __init__(self, definition: Definition) -> None:
        self.name: str = definition.name
        self._definition, self._variants = definition, Variants(definition)

    def __call__(self, *inputs: Any, out: Any = None, **attributes: Any) -> Any:
        """Run on NumPy or DLPack arrays. Returns an array or a tuple.

        Arrays are read and written in place if they are dense, or are so but for the padding of their rows.
        """
        given, attributes = self._definition.bind(inputs, attributes)
        arrays = _as_arrays(given)
        kinds = tuple([None if array is None else (array.dtype, array.ndim) for array in arrays])
        shapes = [() if array is None else array.shape for array in arrays]
        buffers = () if out is None else _as_buffers(out)
        padding = Padding.of(arrays, buffers)
        model = self._variants.find(kinds, shapes, attributes, padding).model
        if out is None and not padding:
            return model(*[array for array in arrays if array is not None])
        if out is not None and len(buffers) != len(model.outputs):
            raise InputError(f"{self.name} has {len(model.outputs)} results, and out has {len(buffers)}")
        feed: dict[str, Any] = {self._definition.input_name(number): array for number, array in enumerate(arrays)}
        written = dict(zip(output_names(len(buffers)), buffers, strict=True))
        if padding:
            feed, written = padding.expose(feed, written)
        if out is None:
            return model(*[feed[tensor.name] for tensor in model.inputs])
        model.run({tensor.name: feed[tensor.name] for tensor in model.inputs}, out=written)
        return out

    def bind(self, *inputs: Any, **attributes: Any) -> BoundOperator:
        """Fix the attributes and the inputs' types, given as `Input`s or arrays, to compile a library or a C kernel.

        `out=` describes the results' buffers in the same way, which is of use if their rows are padded.
        """
        out = attributes.pop("out", None)
        outs = () if out is None else out if isinstance(out, tuple) else (out,)
        return BoundOperator(self._definition, *self._definition.bind(inputs, attributes), outs)

    def with_schedule(self, schedule: ScheduleFunction, target: str | None = None) -> Operator:
        """With a schedule for all CPUs, or for `avx2`, `aarch64`, `gpu` and the like. The last that fits counts."""
        written = self._written("a schedule")
        if not callable(schedule):
            raise ModelError(f"a schedule is a function that takes a lang.Schedule, not {schedule!r}")
        if target is not None:
            check_target_pattern(target)
        return Operator(replace(written, schedules=(*written.schedules, (target, schedule))))

    def with_backward(self, backward: Operator) -> Operator:
        """With an operator that takes the inputs and the results' gradients, and gives each input's gradient."""
        if not isinstance(backward, Operator):
            raise ModelError(f"the backward pass must be made with lang.operator, but is {backward!r}")
        return Operator(replace(self._written("a backward pass"), backward=backward._definition))

    def gradient(self, input: str) -> Operator:
        """The operator that takes this one's inputs and the gradient for each result, and gives that for one input."""
        forward = self._written("a gradient")
        if input not in forward.inputs:
            raise ModelError(f"{self.name} has no input {input!r}; its inputs are {', '.join(forward.inputs)}")
        parameters = list(forward.signature.parameters.values())
        parameters.insert(len(forward.inputs), inspect.Parameter("_gradients", inspect.Parameter.VAR_POSITIONAL))
        signature = forward.signature.replace(parameters=parameters)
        return Operator(Gradient(f"{self.name}_gradient_{input}", signature, forward, forward.inputs.index(input)))

    def __repr__(self) -> str:
        return f"<Operator {self.name}{self._definition.signature}>"

    def _written(self, wanted: str) -> Written:
        if not isinstance(self._definition, Written):
            raise ModelError(f"{self.name} is a gradient, so it cannot have {wanted} of its own")
        return self._definition

    def _translate(
        self, graph: Graph, operands: Sequence[Value | None], attributes: Mapping[str, object]
    ) -> list[Value]:
        try:
            bound = self._definition.bind(operands, attributes)
        except InputError as error:
            raise ModelError(f"the node does not fit {error}") from None
        return apply(self._definition, graph, *bound)


def operator(function: Callable[..., object]) -> Operator:
    """Decorates a definition. Its positional parameters are tensors, and its keyword-only ones are attributes."""
    signature = inspect.signature(function)
    for name, parameter in signature.parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) or name == "out":
            raise ModelError(f"an operator's parameters must be plain ones, and not be called out; {parameter} is not")
        is_optional = parameter.default is None or parameter.default is parameter.empty
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD and not is_optional:
            raise ModelError(f"{name} has a default, so it must be an attribute: put it after a * in the parameters")
    name = getattr(function, "__name__", "")
    made = Operator(Written(name if name.isidentifier() else "op", signature, function))
    made.__doc__ = function.__doc__
    return made


def _as_arrays(inputs: Sequence[object]) -> list[Array | None]:
    """A Python float takes the precision of the arrays beside it."""
    arrays = [None if x is None or type(x) is float else _shared(x) for x in inputs]
    if float in map(type, inputs):
        dtype = np.float64 if any(x is not None and x.dtype == np.float64 for x in arrays) else np.float32
        return [np.array(x, dtype) if type(x) is float else array for x, array in zip(inputs, arrays, strict=True)]
    return arrays


def _as_buffers(out: Any) -> list[Array]:
    buffers = out if isinstance(out, tuple) else (out,)
    if strays := [x for x in buffers if not hasattr(x, "__dlpack__")]:
        raise InputError(f"out must be an array or a tuple of arrays, not a {type(strays[0]).__name__}")
    return [_shared(buffer) for buffer in buffers]


def _shared(given: Any) -> Array:
    if isinstance(given, np.ndarray):
        return given
    try:
        return np.from_dlpack(given) if hasattr(given, "__dlpack__") else np.asarray(given)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"cannot read a {type(given).__name__} as an array in this process's memory: {error}"
        ) from error
