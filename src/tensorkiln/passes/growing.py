"""A tensor that a loop carries and only adds to, such as a sequence, grows where it lies."""

from __future__ import annotations

import numpy as np

from tensorkiln.core.indexing import is_static, static_shape
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.primitives.control import Branch, Loop, Result
from tensorkiln.ops.primitives.movement import Concat, concat
from tensorkiln.ops.primitives.state import Grow


def grow_in_place(graph: Graph) -> None:
    """It comes after the rewrites, since the plan relies on finding each chain of `Grow` nodes unbroken."""
    for loop in [value.op for each in graph.family() for value in each.order() if isinstance(value.op, Loop)]:
        for number, before in enumerate(list(loop.body.inputs.values())[: loop.state_count]):
            after = loop.body.outputs[str(number)]
            if after is not before and _extends(after, before, is_result=True):
                _rewrite(after, before)
    for each in graph.family():
        each.prune()


def _extends(after: Value, before: Value, is_result: bool = False) -> bool:
    """Whether one value is another with more behind it in memory, on every path, and is no other result as well."""
    if after is before:
        return True
    if after.graph.results.operands.count(after) > is_result:
        return False
    if isinstance(after.op, Concat):
        return all(size == 1 for size in after.shape[: after.op.axis]) and _extends(after.operands[0], before)
    return is_static(after.shape[1:]) and _extended_operand(after, before) is not None


def _extended_operand(after: Value, before: Value) -> Value | None:
    """Of a branch: the one that extends `before`, and that both sides extend to give `after`.

    If neither adds anything, the state may be a scalar or lie in an output of the model, and those cannot grow.
    """
    sides = _sides(after)
    for operand in after.operands[0].operands if sides else ():
        is_extended = all(operand in own and _extends(end, own[operand], is_result=True) for end, own in sides)
        if is_extended and any(end is not own[operand] for end, own in sides) and _extends(operand, before):
            return operand
    return None


def _rewrite(after: Value, before: Value) -> None:
    graph = after.graph
    if after is before:
        return
    if isinstance(after.op, Concat):
        first, *added = after.operands
        with graph.deriving_from(after.origins):
            grown = graph.add(Grow(after.op.axis, first.shape[after.op.axis]), first, concat(added, after.op.axis))
        graph.replace(after, grown)
        _rewrite(first, before)
        return
    source = _extended_operand(after, before)
    assert source and isinstance(after.op, Result)
    for end, starts in _sides(after):
        if end is starts[source]:
            nothing = end.graph.constant(np.empty((0, *static_shape(end.shape[1:])), end.dtype.numpy))
            end.graph.set_output(str(after.op.number), end.graph.add(Grow(0, end.shape[0]), end, nothing))
        else:
            _rewrite(end, starts[source])
    _rewrite(source, before)


_Side = tuple[Value, dict[Value, Value]]
"""What one side of a branch gives for a result, and its input for each of the branch's operands."""


def _sides(value: Value) -> list[_Side]:
    """Empty unless it is a result of a branch."""
    if not (isinstance(value.op, Result) and isinstance(branch := value.operands[0].op, Branch)):
        return []
    operands = iter(value.operands[0].operands[1:])
    return [
        (body.outputs[str(value.op.number)], {next(operands): inner for inner in body.inputs.values()})
        for body in branch.bodies
    ]
