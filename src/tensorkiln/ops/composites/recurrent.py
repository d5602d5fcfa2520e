"""Recurrent layers: one matrix product over all the inputs, then a loop over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorkiln.core.dtypes import I64
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.control import Pass, loop
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.reindex import reindex, reshape, slice_axis

Activation: TypeAlias = Callable[[Value], Value]


def element_at(x: Value, position: Value) -> Value:
    """`x[position]` on the first axis, in the graph of `position`, which must be in range."""
    return position.graph.add(Gather(0), position.graph.adopt(x), position)


def reversed_in_time(x: Value) -> Value:
    return reindex(x, x.shape, lambda time, *rest: (x.shape[0] - 1 - time, *rest))


def gates(x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [slice_axis(x, x.rank - 1, n * width, width) for n in range(count)]


def lstm_totals(inputs: Value, recurrent: Value) -> list[Value]:
    """Gate by gate, so that the cell streams the input's terms. In the product's epilogue, each tile would wait."""
    return [*map(ew.add, gates(inputs, 4), gates(recurrent, 4))]


def lstm_cell(
    totals: Sequence[Value],
    cell: Value,
    activations: Sequence[Activation] = (ew.sigmoid, ew.tanh, ew.tanh),
    peepholes: Sequence[Value | None] = (None, None, None),
    coupled: bool = False,
) -> list[Value]:
    """The next hidden state and cell state, from the `totals` of the input, forget and output gates and the candidate.

    The activations are those of the gates, the candidate and the cell state. Each gate may have a peephole, through
    which it sees the cell state. A `coupled` forget gate is one minus the input gate.
    """
    on_gate, on_candidate, on_cell = activations

    def gate(number: int, seen: Value) -> Value:
        total, peephole = totals[number], peepholes[number]
        return on_gate(ew.add(total, ew.multiply(seen.graph.adopt(peephole), seen)) if peephole else total)

    input_gate = gate(0, cell)
    forget_gate = ew.subtract(1, input_gate) if coupled else gate(1, cell)
    cell = ew.add(ew.multiply(forget_gate, cell), ew.multiply(input_gate, on_candidate(totals[3])))
    return [ew.multiply(gate(2, cell), on_cell(cell)), cell]


def gru_gates(
    inputs: Sequence[Value],
    recurrent: Sequence[Value],
    recall: Callable[[Value], Value],
    activations: Sequence[Activation] = (ew.sigmoid, ew.tanh),
) -> tuple[Value, Value]:
    """The update gate, and the candidate that it blends with the hidden state.

    `inputs` are the input's terms in the update gate, the reset gate and the candidate. `recurrent` are the hidden
    state's in the two gates, and `recall` gives its term in the candidate, from the reset gate.

    The caller blends, since formats arrange that sum differently and so round it differently.
    """
    on_gate, on_candidate = activations
    update, reset = (on_gate(ew.add(inputs[number], recurrent[number])) for number in (0, 1))
    return update, on_candidate(ew.add(inputs[2], recall(reset)))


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
