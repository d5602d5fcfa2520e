"""LSTM, GRU and plain recurrent layers, as loops. PyTorch's decompositions would unroll them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.torch.operators.layers import linear
from tensorkiln.frontend.torch.registry import TRAINING, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.activations import relu
from tensorkiln.ops.composites.recurrent import Activation, gates, gru_gates, lstm_cell, lstm_totals, recur
from tensorkiln.ops.composites.shaping import squeeze, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reindex import move_axis, respell, slice_axis


class _Weights(NamedTuple):
    """What a cell uses, of one layer and direction."""

    recurrent: Value
    bias: Value | None
    projection: Value | None

    def share_of(self, hidden: Value) -> Value:
        return linear(hidden, hidden.graph.adopt(self.recurrent), self.bias and hidden.graph.adopt(self.bias))


def _plain_cell(activation: Activation, weights: _Weights, x: Value, state: Sequence[Value]) -> list[Value]:
    return [activation(ew.add(x, weights.share_of(state[0])))]


def _gru_cell(weights: _Weights, x: Value, state: Sequence[Value]) -> list[Value]:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = gates(x, 3), gates(weights.share_of(state[0]), 3)
    update, candidate = gru_gates((x_z, x_r, x_n), (h_z, h_r), lambda reset: ew.multiply(reset, h_n))
    return [ew.add(candidate, ew.multiply(update, ew.subtract(state[0], candidate)))]


def _lstm_cell(weights: _Weights, x: Value, state: Sequence[Value]) -> list[Value]:
    i, f, g, o = lstm_totals(x, weights.share_of(state[0]))
    hidden, cell = lstm_cell((i, f, o, g), state[1])
    return [linear(hidden, x.graph.adopt(weights.projection), None) if weights.projection else hidden, cell]


def stacked_layers(
    cell: Callable[[_Weights, Value, Sequence[Value]], list[Value]],
    x: Value,
    initial: Value | Sequence[Value],
    parameters: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    """The outputs at each time, then the last state of every layer and direction."""
    if training and dropout and layers > 1:
        raise UnsupportedError(TRAINING)
    x = move_axis(x, 1, 0) if batch_first else x
    states, ways = [initial] if isinstance(initial, Value) else initial, 1 + bidirectional
    each = len(parameters) // (layers * ways)
    finals = []
    for layer in range(layers):
        outputs = []
        for number in range(layer * ways, (layer + 1) * ways):
            own, recurrent, *rest = parameters[number * each : (number + 1) * each]
            own_bias, bias = rest[:2] if has_biases else (None, None)
            weights = _Weights(recurrent, bias, rest[-1] if len(rest) % 2 else None)
            first = [squeeze(slice_axis(state, 0, number, 1), [0]) for state in states]
            first = [respell(state, (x.shape[1], state.shape[1])) for state in first]
            *last, output = recur(linear(x, own, own_bias), first, partial(cell, weights), None, number % ways == 1)
            outputs.append(output)
            finals.append([unsqueeze(state, [0]) for state in last])
        x = concat(outputs, 2)
    return [move_axis(x, 0, 1) if batch_first else x, *(concat(parts, 0) for parts in zip(*finals, strict=True))]


translates("lstm.input")(partial(stacked_layers, _lstm_cell))
translates("gru.input")(partial(stacked_layers, _gru_cell))
translates("rnn_tanh.input")(partial(stacked_layers, partial(_plain_cell, ew.tanh)))
translates("rnn_relu.input")(partial(stacked_layers, partial(_plain_cell, relu)))
