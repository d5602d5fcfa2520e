"""Recurrent layers: one matrix product over all the inputs, then a loop over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.core.dtypes import I64
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.control import Pass, loop
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.reindex import reindex, reshape, slice_axis


def element_at(x: Value, position: Value) -> Value:
    """`x[position]` on the first axis, in the graph of `position`, which must be in range."""
    return position.graph.add(Gather(0), position.graph.adopt(x), position)


def reversed_in_time(x: Value) -> Value:
    return reindex(x, x.shape, lambda time, *rest: (x.shape[0] - 1 - time, *rest))


def gates(x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [slice_axis(x, x.rank - 1, n * width, width) for n in range(count)]


def recur(
    inputs: Value,
    state: Sequence[Value],
    cell: Callable[[Value, Sequence[Value]], Sequence[Value]],
    lengths: Value | None,
    backwards: bool,
) -> list[Value]:
    """The last state, and then its first part at each time. `inputs` is `[time, batch, features]`.

    Past a sequence's length its state stays as it is, and its output is zero.
    """
    steps = inputs.shape[0]

    def one_pass(number: Value, before: Sequence[Value]) -> Pass:
        graph = number.graph
        time = ew.subtract(graph.sizes(steps - 1), number) if backwards else number
        after = cell(element_at(inputs, time), before)
        if lengths is None:
            return Pass(after, after[:1])
        is_live = ew.less(time, reshape(ew.cast(graph.adopt(lengths), I64), (lengths.shape[0], 1)))
        kept = [ew.where(is_live, new, old) for new, old in zip(after, before, strict=True)]
        return Pass(kept, [ew.where(is_live, after[0], 0)])

    if steps == 1 and lengths is None:  # A streaming model takes one step in each call, and needs no loop.
        last = cell(reshape(inputs, inputs.shape[1:]), state)
        return [*last, reshape(last[0], (1, *last[0].shape))]
    *last, outputs = loop(inputs.graph, state, one_pass, inputs.graph.sizes(steps))
    return [*last, reversed_in_time(outputs) if backwards else outputs]
