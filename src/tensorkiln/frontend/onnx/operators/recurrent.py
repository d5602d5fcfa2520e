"""RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.symbolic import Shape, Size
from tensorkiln.frontend.onnx.registry import Floats, Strings, translates, with_attributes_of
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites import activations
from tensorkiln.ops.composites.grids import full
from tensorkiln.ops.composites.recurrent import Activation, gates, gru_gates, lstm_cell, lstm_totals, recur
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reindex import move_axis, reindex, reshape, slice_axis, transpose, with_shape

Direction = Literal["forward", "reverse", "bidirectional"]

_ACTIVATIONS: dict[str, tuple[Callable[..., Value], Floats]] = {
    "relu": (activations.relu, ()),
    "tanh": (ew.tanh, ()),
    "sigmoid": (ew.sigmoid, ()),
    "softsign": (activations.softsign, ()),
    "softplus": (activations.softplus, ()),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "elu": (activations.elu, (1.0,)),
    "thresholdedrelu": (lambda x, alpha: ew.where(ew.less(alpha, x), x, 0), (1.0,)),
    "hardsigmoid": (activations.hard_sigmoid, (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: ew.add(ew.multiply(x, alpha), beta), (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: ew.multiply(ew.tanh(ew.multiply(x, beta)), alpha), (1.0, 1.0)),
}
"""Each with the defaults of its alpha and beta."""


@dataclass(frozen=True)
class Matrices:
    """`[directions, inputs, gates * hidden]`. Quantised ones have a scale and a zero point, per column or for all."""

    elements: Value
    encoding: Sequence[Value] = ()
    multiply: Callable[..., Value] = matmul
    """It takes the left factor, the matrix, and then the encoding."""

    @staticmethod
    def of_rows(x: Value) -> "Matrices":
        return Matrices(transpose(x, (0, 2, 1)))

    def times(self, x: Value, direction: int, start: Size = 0, count: Size | None = None) -> Value:
        """The product of `x` and some columns of one direction's matrix."""

        def part(whole: Value) -> Value:
            own = _row(whole, direction)
            return x.graph.adopt(slice_axis(own, own.rank - 1, start, count) if own.rank and count else own)

        return self.multiply(x, part(self.elements), *map(part, self.encoding))


@dataclass(frozen=True)
class _Weights:
    """Those of one direction, for a cell to use."""

    number: int
    recurrent: Matrices
    recurrent_bias: Value | None
    activations: Sequence[Activation]

    def of(self, hidden: Value, first: int, count: int) -> Value:
        """The hidden state's share in some of the gates, without its bias."""
        width = hidden.shape[-1]
        return self.recurrent.times(hidden, self.number, first * width, count * width)


@dataclass(frozen=True)
class Layer:
    x: Value
    w: Matrices
    r: Matrices
    bias: Value | None
    lengths: Value | None
    direction: Direction
    batch_first: bool
    clip: float | None
    activations: Sequence[Activation]
    """Those of all the directions."""

    def run(
        self,
        initial: Sequence[Value | None],
        cell: Callable[[_Weights, Value, Sequence[Value]], Sequence[Value]],
        late_bias_gates: int = 0,
    ) -> Sequence[Value]:
        """The outputs at each time, then the last state. The cell adds the recurrent bias of the late gates itself."""
        x = move_axis(self.x, 1, 0) if self.batch_first else self.x
        ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[self.direction]
        shape = (len(ways), x.shape[1], self.r.elements.shape[1])
        if self.w.elements.shape[0] != len(ways) or self.r.elements.shape[0] != len(ways):
            raise ModelError(f"the weights must have {len(ways)} directions")
        states = [self._initial(state, shape) for state in initial]
        results = []
        for number, backwards in enumerate(ways):
            projected, late = self.w.times(x, number), None
            if self.bias:
                own, recurrent = gates(_row(self.bias, number), 2)
                early = recurrent.shape[0] - late_bias_gates * shape[2]
                late = slice_axis(recurrent, 0, early, late_bias_gates * shape[2])
                projected = ew.add(
                    projected, ew.add(own, concat([slice_axis(recurrent, 0, 0, early), ew.multiply(late, 0)], 0))
                )
            share = len(self.activations) // len(ways)
            own_activations = self.activations[number * share : (number + 1) * share]
            weights = _Weights(number, self.r, late, own_activations)
            first = [_row(state, number) for state in states]
            results.append(recur(projected, first, partial(cell, weights), self.lengths, backwards))
        *last, outputs = (concat([reshape(x, (1, *x.shape)) for x in parts], 0) for parts in zip(*results, strict=True))
        if self.batch_first:
            return [transpose(outputs, (2, 1, 0, 3)), *(move_axis(state, 1, 0) for state in last)]
        return [move_axis(outputs, 0, 1), *last]

    def _initial(self, state: Value | None, shape: Shape) -> Value:
        if state is None:
            return full(self.x.graph.constant(0, self.x.dtype), shape)
        state = move_axis(state, 1, 0) if self.batch_first else state
        return with_shape(state, shape, f"the initial state must have the shape {list(shape)}")

    def clipping(self, activation: Activation) -> Activation:
        clip = self.clip
        return activation if clip is None else lambda x: activation(ew.minimum(ew.maximum(x, -clip), clip))


def _row(x: Value, number: int) -> Value:
    return reindex(x, x.shape[1:], lambda *i: (number, *i))


def make_layer(
    usual: Strings,
    x: Value,
    w: Matrices,
    r: Matrices,
    bias: Value | None,
    lengths: Value | None,
    *,
    activations: Strings | None = None,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: bool = False,
) -> Layer:
    """`usual` are the default activations. Those that have an alpha or a beta take the next one from its list."""
    wanted = usual * (2 if direction == "bidirectional" else 1)
    if activations is not None and len(activations) < len(wanted):
        raise ModelError(f"it needs {len(wanted)} activations, not {len(activations)}")
    supplies = iter(activation_alpha), iter(activation_beta)

    def make(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not implemented")
        function, defaults = _ACTIVATIONS[name.lower()]
        settings = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        return lambda x: function(x, *settings)

    functions = [make(name) for name in (activations or wanted)[: len(wanted)]]
    return Layer(x, w, r, bias, lengths, direction, layout, clip, functions)


@translates("RNN")
@with_attributes_of(make_layer)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    **attributes: Any,
) -> Sequence[Value]:
    layer = make_layer(("Tanh",), x, Matrices.of_rows(w), Matrices.of_rows(r), bias, lengths, **attributes)

    def cell(weights: _Weights, projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        return [layer.clipping(weights.activations[0])(ew.add(projected, weights.of(state[0], 0, 1)))]

    return layer.run([initial_h], cell)


@translates("GRU")
@with_attributes_of(make_layer)
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: bool = False,
    **attributes: Any,
) -> Sequence[Value]:
    layer = make_layer(("Sigmoid", "Tanh"), x, Matrices.of_rows(w), Matrices.of_rows(r), bias, lengths, **attributes)

    def cell(weights: _Weights, projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        (hidden,), bias, count = state, weights.recurrent_bias, 3 if linear_before_reset else 2
        inputs, shares = gates(projected, 3), gates(weights.of(hidden, 0, count), count)

        def recall(reset: Value) -> Value:
            if linear_before_reset:
                return ew.multiply(reset, ew.add(shares[2], hidden.graph.adopt(bias)) if bias else shares[2])
            return weights.of(ew.multiply(reset, hidden), 2, 1)

        update, candidate = gru_gates(inputs, shares, recall, [*map(layer.clipping, weights.activations)])
        return [ew.add(ew.multiply(ew.subtract(1, update), candidate), ew.multiply(update, hidden))]

    return layer.run([initial_h], cell, late_bias_gates=linear_before_reset)


@translates("LSTM")
@with_attributes_of(make_layer)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: bool = False,
    **attributes: Any,
) -> Sequence[Value]:
    layer = make_layer(
        ("Sigmoid", "Tanh", "Tanh"), x, Matrices.of_rows(w), Matrices.of_rows(r), bias, lengths, **attributes
    )
    return run_lstm(layer, initial_h, initial_c, peepholes, input_forget)


def run_lstm(
    layer: Layer, initial_h: Value | None, initial_c: Value | None, peepholes: Value | None, input_forget: bool
) -> Sequence[Value]:
    def cell(weights: _Weights, projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        on_gate, on_candidate, on_cell = weights.activations
        i, o, f, c = lstm_totals(projected, weights.of(state[0], 0, 4))
        p_i, p_o, p_f = gates(_row(peepholes, weights.number), 3) if peepholes else (None, None, None)
        functions = layer.clipping(on_gate), layer.clipping(on_candidate), on_cell
        return lstm_cell((i, f, o, c), state[1], functions, (p_i, p_f, p_o), coupled=input_forget)

    return layer.run([initial_h, initial_c], cell)
