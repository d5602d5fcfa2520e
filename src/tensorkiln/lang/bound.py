"""An operator with the types of its inputs: a source for `compile`, and a plain C function."""

from __future__ import annotations

import copy
import ctypes
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tensorkiln.compiler.bundling import load_kernels
from tensorkiln.compiler.direct import archived, compile_direct, direct_target
from tensorkiln.core.dtypes import BF16, F16, F32, DType
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.target import Target
from tensorkiln.frontend.custom import OperatorSource
from tensorkiln.frontend.inputs import InputOptions
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import TensorType
from tensorkiln.kernel.traced import TracedOperator
from tensorkiln.lang.definition import Attributes, Definition, Gradient, Written
from tensorkiln.lang.inputs import Ports, as_port
from tensorkiln.lang.nodes import Algorithm, add_nodes
from tensorkiln.lang.standalone import Standalone
from tensorkiln.ops.primitives.conversions import held_as, widened
from tensorkiln.ops.primitives.custom import PaddedRows
from tensorkiln.support.atomic import replacing_file


@dataclass(frozen=True)
class Kernel:
    """An operator as one C function, with no handles, threads or allocation."""

    symbol: str
    header: str
    source: str
    """A whole C file, which needs only the flags for the target's instructions."""
    address: int
    """Of the function, loaded into this process for good. Zero unless it is for the target `host`."""
    workspace_size_address: int
    _library: ctypes.CDLL | None = field(repr=False)
    _target: Target = field(repr=False)
    _files: Sequence[Path] = field(repr=False)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `SYMBOL.h`, `SYMBOL.c` and, unless the target is `portable`, the static library `libSYMBOL.a`."""
        files = {f"{self.symbol}.h": self.header.encode(), f"{self.symbol}.c": self.source.encode()}
        if self._target.triple:
            files[f"lib{self.symbol}.a"] = archived(self.source, f"lib{self.symbol}.a", self._target, self._files)
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            with replacing_file(Path(folder, name)) as file:
                file.write(content)


class BoundOperator(OperatorSource):
    """What `Operator.bind` returns. `tensorkiln.compile` takes it in place of a model."""

    def __init__(
        self, definition: Definition, inputs: Sequence[object], attributes: Attributes, outs: Sequence[object] = ()
    ) -> None:
        self.name = definition.name if definition.name.isascii() and definition.name[:1].isalpha() else "op"
        self._definition, self._attributes = definition, attributes
        self._names = [definition.input_name(number) for number in range(len(inputs))]
        pairs = zip(self._names, inputs, strict=True)
        self._inputs = {name: as_port(name, given) for name, given in pairs if given is not None}
        self._out_names = output_names(len(outs))
        pairs = zip(self._out_names, outs, strict=True)
        self._outs = {name: as_port(name, given) for name, given in pairs if given is not None}
        self._is_plain_function = False

    def kernel(self, symbol: str | None = None, *, target: str = "host") -> Kernel:
        """The raw kernel. The default symbol is the operator's name with `_kernel` after it."""
        symbol, tier, plain = symbol or f"{self.name}_kernel", direct_target(target), copy.copy(self)
        plain._is_plain_function = True
        header, source, files = compile_direct(plain, symbol, tier)
        if target != "host":
            return Kernel(symbol, header, source, 0, 0, None, tier, files)
        library = load_kernels(source, tier, files)
        call, size = (
            ctypes.cast(library[name], ctypes.c_void_p).value for name in (symbol, f"{symbol}_workspace_size")
        )
        assert call and size
        return Kernel(symbol, header, source, call, size, library, tier, files)

    def _build(self, options: InputOptions, outputs: Iterable[str] | None) -> Graph:
        options.check_names(list(self._inputs))
        if options.shapes or outputs is not None:
            raise ModelError("an operator takes its shapes from bind, and gives all of its results")
        graph, ports = Graph(), Ports(self._inputs, self._outs, options.constants, not self._is_plain_function)
        values = ports.values(graph)
        with graph.deriving_from([self._definition.name]):
            outs = [ports.outs.get(name) for name in self._out_names]
            results = apply(self._definition, graph, [*map(values.get, self._names)], self._attributes, outs)
        for name, result in zip(output_names(len(results)), results, strict=True):
            graph.add_output(name, result)
        return graph

    def _trace(self) -> TracedOperator:
        return self._standalone.operator([each.dtype for each in self._result_types if each])

    def _trace_gradient(self, input: str) -> TracedOperator:
        if not isinstance(forward := self._definition, Written):
            raise ModelError("it is a gradient itself, and there is no second derivative")
        gradient = Gradient(f"{self.name}_gradient", forward.signature, forward, self._names.index(input))
        types = [*self._standalone.types, *self._result_types]
        return Standalone.trace(gradient, types, self._attributes).operator([self._inputs[input].dtype])

    @cached_property
    def _standalone(self) -> Standalone:
        if self._outs or any(each.row_stride is not None for each in self._inputs.values()):
            raise UnsupportedError("this target has only dense tensors, so it takes no out= and no row_stride")
        values = Ports(self._inputs, {}, {}, passes_shapes=False).values(Graph())
        types = [values[name].type if name in values else None for name in self._names]
        return Standalone.trace(self._definition, types, self._attributes)

    @property
    def _result_types(self) -> list[TensorType | None]:
        dtypes, results = [each.dtype for each in self._inputs.values()], self._standalone.algorithm.results
        return [TensorType(result_type(x.dtype, dtypes), x.shape) if x else None for x in results]


def output_names(count: int) -> list[str]:
    return ["output"] if count == 1 else [f"output_{number}" for number in range(count)]


def apply(
    definition: Definition,
    graph: Graph,
    operands: Sequence[Value | None],
    attributes: Attributes,
    outs: Sequence[tuple[TensorType, PaddedRows | None] | None] = (),
) -> list[Value]:
    """`outs` has what the caller has said of each result's buffer, if it has spoken of any."""
    wide = [operand and widened(operand) for operand in operands]
    algorithm = definition.trace([operand.type if operand else None for operand in wide], attributes)
    dtypes = [operand.dtype for operand in operands if operand]
    if outs:
        _check_outs(algorithm, outs, dtypes)
    results = add_nodes(graph, definition.name, algorithm, wide, [out and out[1] for out in outs])
    return [held_as(x, result_type(x.dtype, dtypes)) for x in results]


def _check_outs(
    algorithm: Algorithm, outs: Sequence[tuple[TensorType, PaddedRows | None] | None], inputs: Sequence[DType]
) -> None:
    results = [result for result in algorithm.results if result]
    if len(results) != len(outs):
        raise ModelError(f"there are {len(results)} results, and out has {len(outs)}")
    for result, (given, rows) in ((result, out) for result, out in zip(results, outs, strict=True) if out):
        wanted = TensorType(result_type(result.dtype, inputs), result.shape)
        message = f"out must be {wanted}, not {given}"
        if given.dtype != wanted.dtype or len(given.shape) != len(wanted.shape):
            raise ModelError(message)
        if rows and wanted.dtype != result.dtype:
            raise ModelError(f"a result of {wanted.dtype.value} cannot have padded rows")
        for size, other in zip(given.shape, wanted.shape, strict=True):
            algorithm.trace.require_equal(size, other, message)


def result_type(computed: DType, inputs: Sequence[DType]) -> DType:
    """Half-precision inputs are computed with in float32, and the result is rounded back."""
    floats = {dtype for dtype in inputs if dtype.is_float}
    return floats.pop() if computed == F32 and floats in ({F16}, {BF16}) else computed
