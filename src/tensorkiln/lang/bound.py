"""An operator with the types of its inputs: a source for `compile`, and a plain C function."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.compiler.bundling import load_kernels
from tensorkiln.compiler.direct import compile_direct
from tensorkiln.core.dim import Dim
from tensorkiln.core.dtypes import BF16, F16, F32, DType
from tensorkiln.core.errors import InputError, ModelError
from tensorkiln.core.target import host
from tensorkiln.frontend.custom import OperatorSource
from tensorkiln.frontend.inputs import DeclaredInput, InputOptions
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import TensorType
from tensorkiln.kernel.traced import TracedOperator
from tensorkiln.lang.definition import Attributes, Definition, Gradient, Written
from tensorkiln.lang.nodes import add_nodes
from tensorkiln.lang.standalone import Standalone
from tensorkiln.ops.primitives.conversions import held_as, widened


@dataclass(frozen=True)
class Input:
    """Stands for an array in `Operator.bind`. A size is an int, a name or a `Dim`."""

    shape: Sequence[int | str | Dim]
    dtype: DTypeLike = "float32"


@dataclass(frozen=True)
class Kernel:
    """An operator as one C function for this CPU, with no handles, threads or allocation."""

    symbol: str
    header: str
    source: str
    """A whole C file, which needs only the flags for this CPU's instructions."""
    address: int
    """Of the function, loaded into this process for good."""
    workspace_size_address: int
    _library: ctypes.CDLL = field(repr=False)


class BoundOperator(OperatorSource):
    """What `Operator.bind` returns. `tensorkiln.compile` takes it in place of a model."""

    def __init__(self, definition: Definition, inputs: Sequence[object], attributes: Attributes) -> None:
        self.name = definition.name if definition.name.isascii() and definition.name[:1].isalpha() else "op"
        self._definition, self._attributes = definition, attributes
        self._names = [definition.input_name(number) for number in range(len(inputs))]
        pairs = zip(self._names, inputs, strict=True)
        self._inputs = {name: _checked(name, given) for name, given in pairs if given is not None}

    def kernel(self, symbol: str | None = None) -> Kernel:
        """The raw kernel. The default symbol is the operator's name with `_kernel` after it."""
        symbol = symbol or f"{self.name}_kernel"
        header, source, files = compile_direct(self, symbol)
        library = load_kernels(source, host(), files)
        call, size = (
            ctypes.cast(library[name], ctypes.c_void_p).value for name in (symbol, f"{symbol}_workspace_size")
        )
        assert call and size
        return Kernel(symbol, header, source, call, size, library)

    def _build(self, options: InputOptions, outputs: Iterable[str] | None) -> Graph:
        options.check_names(list(self._inputs))
        graph = Graph()
        declared = [DeclaredInput(name, dtype, None) for name, (dtype, _) in self._inputs.items()]
        if options.shapes or outputs is not None:
            raise ModelError("an operator takes its shapes from bind, and gives all of its results")
        shapes = {name: shape for name, (_, shape) in self._inputs.items() if name not in options.constants}
        values = InputOptions(shapes, options.constants).bind(graph, declared)
        with graph.deriving_from([self._definition.name]):
            results = apply(self._definition, graph, [*map(values.get, self._names)], self._attributes)
        for number, result in enumerate(results):
            graph.add_output("output" if len(results) == 1 else f"output_{number}", result)
        return graph

    def _trace(self) -> TracedOperator:
        return self._standalone.operator([each.dtype for each in self._result_types if each])

    def _trace_gradient(self, input: str) -> TracedOperator:
        if not isinstance(forward := self._definition, Written):
            raise ModelError("it is a gradient itself, and there is no second derivative")
        gradient = Gradient(f"{self.name}_gradient", forward.signature, forward, self._names.index(input))
        types = [*self._standalone.types, *self._result_types]
        return Standalone.trace(gradient, types, self._attributes).operator([self._inputs[input][0]])

    @cached_property
    def _standalone(self) -> Standalone:
        declared = [DeclaredInput(name, dtype, None) for name, (dtype, _) in self._inputs.items()]
        shapes = {name: shape for name, (_, shape) in self._inputs.items()}
        values = InputOptions(shapes, None).bind(Graph(), declared)
        types = [values[name].type if name in values else None for name in self._names]
        return Standalone.trace(self._definition, types, self._attributes)

    @property
    def _result_types(self) -> list[TensorType | None]:
        dtypes, results = [dtype for dtype, _ in self._inputs.values()], self._standalone.algorithm.results
        return [TensorType(result_type(x.dtype, dtypes), x.shape) if x else None for x in results]


def apply(
    definition: Definition, graph: Graph, operands: Sequence[Value | None], attributes: Attributes
) -> list[Value]:
    wide = [operand and widened(operand) for operand in operands]
    algorithm = definition.trace([operand.type if operand else None for operand in wide], attributes)
    dtypes = [operand.dtype for operand in operands if operand]
    return [held_as(x, result_type(x.dtype, dtypes)) for x in add_nodes(graph, definition.name, algorithm, wide)]


def result_type(computed: DType, inputs: Sequence[DType]) -> DType:
    """Half-precision inputs are computed with in float32, and the result is rounded back."""
    floats = {dtype for dtype in inputs if dtype.is_float}
    return floats.pop() if computed == F32 and floats in ({F16}, {BF16}) else computed


def _checked(name: str, given: object) -> tuple[DType, Sequence[int | str | Dim]]:
    if not isinstance(given, Input | np.ndarray):
        raise InputError(f"{name} must be a lang.Input or an array, not {type(given).__name__}")
    try:
        return (BF16 if str(given.dtype) == BF16.value else DType(np.dtype(given.dtype).name)), given.shape
    except (TypeError, ValueError):
        raise ModelError(f"{name} cannot have the element type {given.dtype!r}") from None
