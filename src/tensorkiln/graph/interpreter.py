"""Runs a graph with NumPy: a reference for tests and debugging, never a fallback."""

from collections.abc import Mapping, Sequence, Set

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError, RunError
from tensorkiln.core.symbolic import Symbol, symbols_of
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import Dimensions


def interpret(graph: Graph, feed: Mapping[str, Array]) -> dict[str, Array]:
    axes = (pair for name, value in graph.inputs.items() for pair in zip(value.shape, feed[name].shape, strict=True))
    dimensions = Dimensions({size: extent for size, extent in axes if isinstance(size, Symbol)})
    for margin, message in graph.requirements.items():
        if dimensions.knows(margin) and dimensions.size(margin) < 0:
            raise InputError(message)
    return dict(zip(graph.outputs, evaluate(graph, dimensions, [feed[name] for name in graph.inputs]), strict=True))


def evaluate(graph: Graph, dimensions: Dimensions, inputs: Sequence[Array]) -> list[Array]:
    """The outputs of a model, or of the body of a branch or a loop."""
    arrays: dict[Value, Array] = dict(zip(graph.inputs.values(), inputs, strict=True))
    order, undefined = graph.order(), graph.definitions
    last_user = {operand: value for value in (*order, graph.results) for operand in value.operands}
    _require(graph, dimensions, undefined.keys())
    for value in order:
        if value not in arrays:
            with np.errstate(all="ignore"):
                result = value.op.evaluate(dimensions, *(arrays[operand] for operand in value.operands))
                arrays[value] = result if value.op.bodies else np.asarray(result, value.dtype.numpy)
        assert value.op.bodies or arrays[value].shape == dimensions.shape(value.shape), f"{value} has another shape"
        for unknown in [unknown for unknown, source in undefined.items() if source is value]:
            if not value.op.bodies:
                low, high = dimensions.shape((unknown.low, unknown.high))
                if not low <= (size := arrays[value].item()) <= high:
                    raise RunError(f"{unknown.name} came out as {size}, which is not a possible size")
                dimensions.bind(unknown, size)
            del undefined[unknown]
            _require(graph, dimensions, undefined.keys())
        for operand in set(value.operands):
            if last_user[operand] is value:
                del arrays[operand]
    for passed, message in graph.checks:
        if not arrays[passed].all():
            raise RunError(message)
    return [arrays[value] for value in graph.outputs.values()]


def _require(graph: Graph, dimensions: Dimensions, undefined: Set[Symbol]) -> None:
    for margin, message in graph.requirements.items():
        if undefined.isdisjoint(symbols_of(margin)) and dimensions.size(margin) < 0:
            raise RunError(message)
