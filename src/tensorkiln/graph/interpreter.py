"""Runs a graph with NumPy: a reference for tests and debugging, never a fallback."""

from collections.abc import Mapping

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError, RunError
from tensorkiln.core.symbolic import Symbol
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import Dimensions


def interpret(graph: Graph, feed: Mapping[str, Array]) -> dict[str, Array]:
    axes = (pair for name, value in graph.inputs.items() for pair in zip(value.shape, feed[name].shape, strict=True))
    dimensions = Dimensions({size: extent for size, extent in axes if isinstance(size, Symbol)})
    for requirement in graph.requirements.values():
        if dimensions.size(requirement.margin) < 0:
            raise InputError(requirement.message)

    arrays: dict[Value, Array] = {value: feed[name] for name, value in graph.inputs.items()}
    order = graph.order()
    last_user = {operand: value for value in (*order, graph.results) for operand in value.operands}
    for value in order:
        if value not in arrays:
            with np.errstate(all="ignore"):
                result = value.op.evaluate(dimensions, *(arrays[operand] for operand in value.operands))
                arrays[value] = np.asarray(result, value.dtype.numpy)
        assert arrays[value].shape == dimensions.shape(value.shape), f"{value} came out as {arrays[value].shape}"
        for operand in set(value.operands):
            if last_user[operand] is value:
                del arrays[operand]
    for passed, message in graph.checks:
        if not arrays[passed].all():
            raise RunError(message)
    return {name: arrays[value] for name, value in graph.outputs.items()}
