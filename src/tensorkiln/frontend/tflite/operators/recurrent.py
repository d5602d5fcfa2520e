"""The fused recurrent layers. Each gives its outputs and then its last state, which its variable tensors keep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorkiln.core.dtypes import I16, I32
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.indexing import static_shape
from tensorkiln.frontend.tflite.operators.activations import activated
from tensorkiln.frontend.tflite.operators.layers import Options, as_signed, dense, dense_layer, finished, require_rank
from tensorkiln.frontend.tflite.registry import Node, Operand, levels, on_levels, real, translates
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites import recurrent
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.composites.norms import standardize
from tensorkiln.ops.composites.quantized import recurrent as quantized
from tensorkiln.ops.composites.quantized.fixed_point import ALMOST_ONE, Multiplier, rescale
from tensorkiln.ops.composites.quantized.tensors import Quantized
from tensorkiln.ops.composites.shaping import reshape_inferring, squeeze, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import move_axis, reshape, slice_axis

Inputs: TypeAlias = Sequence[Operand | None]
Direction: TypeAlias = Callable[[Operand, bool], list[Value]]
"""From `[time, batch, features]`, and whether to go backwards, to the last state and then the outputs."""

_NORM_EPSILON = 1e-8
_NO_AUXILIARY = "An auxiliary input is not implemented."


def _given(inputs: Inputs) -> list[Operand]:
    present = [x for x in inputs if x is not None]
    if len(present) < len(inputs):
        raise ModelError("an input is missing")
    return present


def _inside(graph: Graph, x: Operand) -> Operand:
    return x.with_levels(graph.adopt(x.levels)) if isinstance(x, Quantized) else graph.adopt(x)


def _stacked(matrices: Inputs) -> Operand:
    """The gates' weights as those of one layer. Each keeps its scale."""
    present = [x for x in matrices if x is not None]
    require_rank(2, *present)
    parts = [as_signed(x) for x in present if isinstance(x, Quantized)]
    if len(parts) < len(present):
        return concat(list(map(real, present)), 0)
    scales = np.concatenate([np.full((*static_shape(x.levels.shape[:1]), 1), x.scale) for x in parts])
    return Quantized(concat([x.levels for x in parts], 0), replace(parts[0].encoding, scales=scales))


def _times(x: Value, weights: Operand, options: Options) -> Value:
    return dense(x, _inside(x.graph, weights), options.get("asymmetric_quantize_inputs", False))


def _along_time(x: Operand, directions: Sequence[Direction], options: Options) -> list[Value]:
    """An input with no time axis is a single step."""
    time = int(not options.get("time_major", True))
    steps = levels(x)
    if steps.rank not in (2, 3):
        raise ModelError(f"its input must have rank 2 or 3, unlike {steps.type}")
    first = unsqueeze(steps, [0]) if steps.rank == 2 else move_axis(steps, time, 0)
    sequence = x.with_levels(first) if isinstance(x, Quantized) else first
    runs = [direction(sequence, bool(backwards)) for backwards, direction in enumerate(directions)]
    outputs = [squeeze(run[-1], [0]) if steps.rank == 2 else move_axis(run[-1], 0, time) for run in runs]
    merged = [concat(outputs, steps.rank - 1)] if options.get("merge_outputs") else outputs
    return [*merged, *(state for run in runs for state in run[:-1])]


def _simple(inputs: Inputs, options: Options) -> Direction:
    weights, recurrent_weights, bias, state = _given(inputs)

    def cell(term: Value, before: Sequence[Value]) -> list[Value]:
        return [
            finished(ew.add(term, _times(before[0], recurrent_weights, options)), _inside(term.graph, bias), options)
        ]

    return lambda x, backwards: recurrent.recur(_times(real(x), weights, options), [real(state)], cell, None, backwards)


@on_levels("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
@translates("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(x: Operand, *inputs: Operand | None, node: Node) -> Sequence[Value]:
    return _along_time(x, [_simple(inputs, node.operator.options)], node.operator.options)


def _refuse_auxiliary(inputs: Inputs) -> None:
    if any(x is not None and 0 not in levels(x).shape for x in inputs):
        raise UnsupportedError("an auxiliary input is not implemented")


@on_levels("BIDIRECTIONAL_SEQUENCE_RNN")
@translates("BIDIRECTIONAL_SEQUENCE_RNN", limits=_NO_AUXILIARY)
def bidirectional_rnn(x: Operand, *inputs: Operand | None, node: Node) -> Sequence[Value]:
    _refuse_auxiliary(inputs[8:])
    options = node.operator.options
    return _along_time(x, [_simple(inputs[:4], options), _simple(inputs[4:8], options)], options)


class _Gates(NamedTuple):
    """Without the first, the input gate is one minus the forget gate."""

    input: Operand | None
    forget: Operand | None
    candidate: Operand | None
    output: Operand | None


@dataclass(frozen=True)
class _Lstm:
    node: Node
    weights: _Gates
    recurrent_weights: _Gates
    peepholes: _Gates
    biases: _Gates
    projection: Inputs
    """Its weights and its bias."""
    state: Sequence[Operand]
    norms: _Gates

    @classmethod
    def of(cls, node: Node, parameters: Inputs, state: Inputs, norms: Inputs = ()) -> "_Lstm":
        if len(parameters) != 17 or len(state) != 2 or len(norms) not in (0, 4):
            raise ModelError("it has the wrong number of inputs")
        _given([*parameters[1:4], *parameters[5:8], *parameters[12:15]])
        weights, recurrent_weights, biases = (_Gates(*parameters[start : start + 4]) for start in (0, 4, 11))
        peepholes = _Gates(parameters[8], parameters[9], None, parameters[10])
        norms = _Gates(*norms or [None] * 4)
        return cls(node, weights, recurrent_weights, peepholes, biases, parameters[15:], _given(state), norms)

    def __call__(self, x: Operand, backwards: bool) -> list[Value]:
        if self.node.operator.options.get("diagonal_recurrent_tensors"):
            raise UnsupportedError("diagonal recurrent weights are not implemented")
        return self._on_levels(x, backwards) if isinstance(x, Quantized) else self._on_floats(x, backwards)

    def _by_gate(self, totals: Value) -> list[Value | None]:
        return [*recurrent.gates(totals, 4)] if self.weights.input else [None, *recurrent.gates(totals, 3)]

    def _on_floats(self, x: Value, backwards: bool) -> list[Value]:
        options, recurrent_weights = self.node.operator.options, _stacked(self.recurrent_weights)

        def limited(y: Value, option: str) -> Value:
            return clip(y, -options[option], options[option]) if options.get(option, 0) > 0 else y

        def activation(y: Value) -> Value:
            return activated(y, options.get("fused_activation_function", "NONE"))

        def cell(term: Value, before: Sequence[Value]) -> list[Value]:
            graph, (hidden, memory) = term.graph, before
            totals = self._by_gate(ew.add(term, _times(hidden, recurrent_weights, options)))

            def gate(number: int, seen: Value) -> Value:
                parameters = self.peepholes[number], self.norms[number], self.biases[number]
                (peephole, norm, bias), total = (y and real(_inside(graph, y)) for y in parameters), totals[number]
                assert total
                total = ew.add(total, ew.multiply(peephole, seen)) if peephole else total
                total = ew.multiply(standardize(total, [1], _NORM_EPSILON).result, norm) if norm else total
                return finished(total, bias, {})

            forget = ew.sigmoid(gate(1, memory))
            admit = ew.sigmoid(gate(0, memory)) if totals[0] else ew.subtract(1, forget)
            memory = limited(
                ew.add(ew.multiply(forget, memory), ew.multiply(admit, activation(gate(2, memory)))), "cell_clip"
            )
            hidden, (weights, bias) = ew.multiply(ew.sigmoid(gate(3, memory)), activation(memory)), self.projection
            if weights:
                hidden = limited(
                    finished(_times(hidden, weights, options), bias and _inside(graph, bias), {}), "proj_clip"
                )
            return [hidden, memory]

        terms = _times(x, _stacked(self.weights), options)
        return recurrent.recur(terms, list(map(real, self.state)), cell, None, backwards)

    def _on_levels(self, x: Quantized, backwards: bool) -> list[Value]:
        if any((*self.peepholes, *self.projection, *self.norms)):
            raise UnsupportedError("on integers, peepholes, a projection and norms are not implemented")
        weights, recurrent_weights, hidden, memory = _quantized(
            _stacked(self.weights), _stacked(self.recurrent_weights), *self.state
        )
        intermediates, limit = self.node.operator.intermediates, self.node.operator.options.get("cell_clip", 0)
        if len(intermediates) != 5 or not intermediates[4].read_encoding or memory.levels.dtype != I16:
            raise UnsupportedError("on integers, only the form with 16-bit gates and five intermediates is implemented")
        shown = replace(intermediates[4].read_encoding(), dtype=hidden.levels.dtype)

        def cell(term: Value, before: Sequence[Value]) -> list[Value]:
            layer = dense_layer(recurrent_weights.with_levels(term.graph.adopt(recurrent_weights.levels)))
            totals = ew.add(term, quantized.gate_terms(layer, hidden.with_levels(before[0]), None))
            return quantized.lstm_cell(self._by_gate(totals), memory.with_levels(before[1]), limit, shown)

        bias = concat([levels(each) for each in self.biases if each], 0)
        terms = clip(quantized.gate_terms(dense_layer(weights), x, bias), *I16.limits)
        return recurrent.recur(terms, [hidden.levels, memory.levels], cell, None, backwards)


def _quantized(*operands: Operand) -> list[Quantized]:
    found = [x for x in operands if isinstance(x, Quantized)]
    if len(found) < len(operands):
        raise UnsupportedError("its weights and its state must be quantised, as its input is")
    return found


@on_levels("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
@translates(
    "LSTM",
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    limits="The full kernel, with no diagonal weights. On integers: 16-bit gates, and no peephole, projection or norm.",
)
def lstm(x: Operand, *inputs: Operand | None, node: Node, kernel_type: str = "FULL") -> Sequence[Value]:
    if kernel_type != "FULL":
        raise UnsupportedError(f"the kernel {kernel_type} is not implemented")
    return _along_time(x, [_Lstm.of(node, inputs[:17], inputs[17:19], inputs[19:])], node.operator.options)


@on_levels("BIDIRECTIONAL_SEQUENCE_LSTM")
@translates("BIDIRECTIONAL_SEQUENCE_LSTM", limits=_NO_AUXILIARY)
def bidirectional_lstm(x: Operand, *inputs: Operand | None, node: Node) -> Sequence[Value]:
    _refuse_auxiliary(inputs[38:])
    directions = _Lstm.of(node, inputs[:17], inputs[34:36]), _Lstm.of(node, inputs[17:34], inputs[36:38])
    return _along_time(x, directions, node.operator.options)


@on_levels("SVDF")
@translates("SVDF")
def svdf(*inputs: Operand | None, node: Node, rank: int) -> Sequence[Value]:
    """Each filter is a product over the features, and then one over its last results. `rank` filters make an output."""
    x, features, times, state = _given([*inputs[:3], *inputs[4:]])
    bias, options = inputs[3], node.operator.options
    require_rank(2, x, features, times, state)
    batch, (filters, memory) = levels(x).shape[0], levels(times).shape

    def advanced(newest: Value) -> Value:
        older = slice_axis(reshape(levels(state), (batch, filters, memory)), 2, 1, memory - 1)
        return concat([older, unsqueeze(newest, [2])], 2)

    def summed(products: Value) -> Value:
        return squeeze(reduce(Reducer.SUM, reshape_inferring(products, (batch, -1, rank * memory)), [2]), [2])

    if isinstance(x, Quantized):
        features, times, kept = _quantized(features, times, state)
        newest = rescale(dense_layer(features).sums(x), Multiplier.between(kept.scale, x.scale, features.scale))
        history = advanced(ew.cast(clip(newest, *I16.limits), I16))
        sums = summed(ew.multiply(ew.cast(history, I32), times.steps()))
        by = Multiplier.between(node.encoding.scale, kept.scale, times.scale)
        result = node.encoding.rescaled(ew.add(sums, levels(bias)) if bias else sums, by, ALMOST_ONE)
    else:
        history = advanced(_times(x, features, options))
        result = finished(summed(ew.multiply(history, real(times))), bias, options)
    return result, reshape(history, levels(state).shape)
