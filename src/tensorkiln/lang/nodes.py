"""An operator's algorithm as nodes of a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from tensorkiln.core.symbolic import Symbol, sorted_symbols, symbols_of
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import TensorType
from tensorkiln.kernel.algorithm import Stage, Tensor, define, extent_of, tensors_behind
from tensorkiln.kernel.copying import copied, digest
from tensorkiln.kernel.expr import Constant, Expr, Operation, Read, substitute, transform
from tensorkiln.kernel.saturation import narrowed
from tensorkiln.kernel.schedule import Scheduler
from tensorkiln.lang.bounds import OutsideResult
from tensorkiln.lang.calls import spelled_out
from tensorkiln.lang.tracing import Trace
from tensorkiln.ops.primitives.custom import Custom, External, PaddedRows, Pointwise, no_meaning
from tensorkiln.ops.primitives.reindex import reindex
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.cpu.stage_loops import channel_axis
from tensorkiln.schedules.sites import reads_each_once


@dataclass(frozen=True)
class Algorithm:
    """A definition, traced for one set of input types."""

    parameters: Sequence[Tensor | None]
    """None for an optional input that was left out."""
    results: Sequence[Stage | None]
    trace: Trace
    scheduler: Scheduler | None = None


def add_nodes(
    graph: Graph, name: str, algorithm: Algorithm, operands: Sequence[Value | None], padded: Sequence[PaddedRows | None]
) -> list[Value]:
    """`padded` says how each result is stored, and may be empty if all are dense."""
    for margin, message in algorithm.trace.requirements.items():
        graph.require(margin, message)
    pairs = zip(algorithm.parameters, operands, strict=True)
    values = {parameter: operand for parameter, operand in pairs if parameter and operand}
    symbols = sorted_symbols(size for parameter in values for size in parameter.shape)

    def value_of(tensor: Tensor) -> Value:
        if tensor not in values:
            values[tensor] = outside(tensor) if isinstance(tensor, OutsideResult) else kernel(tensor)
        return values[tensor]

    def outside(call: OutsideResult) -> Value:
        arguments = tuple(None if isinstance(each, Tensor) else each for each in call.arguments)
        op = External(call.name, arguments, TensorType(call.dtype, call.shape), call.files)
        return graph.add(op, *(value_of(each) for each in call.arguments if isinstance(each, Tensor)))

    def kernel(stage: Tensor, rows: PaddedRows | None = None) -> Value:
        assert isinstance(stage, Stage)
        result = copied(stage, {}, lambda formula: narrowed(spelled_out(formula)))
        read = {tensor: value_of(tensor) for tensor in tensors_behind(result) if not isinstance(tensor, Stage)}
        fusible = None if algorithm.scheduler or rows else _pointwise(name, result, read)
        sizes = sorted_symbols((*symbols, rows.stride)) if rows else symbols
        return fusible or graph.add(Custom(name, result, tuple(read), sizes, algorithm.scheduler, rows), *read.values())

    stored = zip_longest(filter(None, algorithm.results), padded)
    return [kernel(result, rows) if rows else value_of(result) for result, rows in stored]


def _pointwise(name: str, result: Stage, arguments: Mapping[Tensor, Value]) -> Value | None:
    """The result as an elementwise operator on views, if it is plain arithmetic on one element of each argument."""
    if any(isinstance(each, Stage) and (each.reducer or each.updates) for each in tensors_behind(result)):
        return None
    if not reads_each_once(result):
        return None
    access = Access(result)
    is_arithmetic = all(isinstance(node, Operation | Constant | Read) for node in access.nodes)
    fills_result = all(axis in access.body.symbols or axis.high == 0 for axis in result.axes)
    if not (is_arithmetic and fills_result and 0 < len(access.reads) == len({read.tensor for read in access.reads})):
        return None
    if any(_moves_pixels(read, result) for read in access.reads):
        return None
    views = [_view(arguments[read.tensor], read, result.axes) for read in access.reads]
    if result.axes and not any(view.rank for view in views):
        return None
    if access.viewed:
        return views[0]

    def formula(*elements: Expr) -> Expr:
        given: dict[Expr, Expr] = dict(zip(access.reads, elements, strict=True))
        return transform(access.body, lambda node: given.get(node, node) if isinstance(node, Read) else node)

    scalars = [Tensor(f"operand{number}", view.dtype, ())[()] for number, view in enumerate(views)]
    identity = digest(define(name, (), formula(*scalars)))
    return views[0].graph.add(Pointwise(name, no_meaning, formula, result=result.dtype, identity=identity), *views)


def _moves_pixels(read: Read, result: Stage) -> bool:
    """Whether it rearranges interleaved channels within their rows, which only the automatic schedule does well."""
    source, target = channel_axis(read.tensor), channel_axis(result)
    pixels, columns = read.indices[:source], result.axes[:target]
    keeps_rows = bool(pixels and columns) and columns[-1] in symbols_of(pixels[-1])
    return keeps_rows and read.indices != result.axes and (source, target) != (None, None)


def _view(argument: Value, read: Read, axes: Sequence[Symbol]) -> Value:
    def source_of(*position: Symbol) -> Sequence[object]:
        return substitute(read, dict(zip(axes, position, strict=True))).sizes

    shape = [extent_of(axis) if axis in read.symbols else 1 for axis in axes]
    return reindex(argument, shape, source_of) if argument.rank else argument  # type: ignore[arg-type]
