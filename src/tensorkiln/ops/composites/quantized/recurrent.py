"""Recurrent cells on integers: bytes in and out, and 16 bits for what they remember."""

import math
from collections.abc import Sequence

from tensorkiln.core.dtypes import I16, I32
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.composites.quantized.fixed_point import Multiplier, rescale, rounding_shift, sigmoid16, tanh16
from tensorkiln.ops.composites.quantized.layers import Layer
from tensorkiln.ops.composites.quantized.tensors import Encoding, Quantized
from tensorkiln.ops.primitives import elementwise as ew

_GATE_BITS = 3
"""The integer bits of a gate's total."""


def gate_terms(layer: Layer, x: Quantized, bias: Value | None) -> Value:
    """What an input or the hidden state adds to the gates' totals, in their fixed point."""
    sums = layer.sums(x)
    by = Multiplier.of(layer.scales * x.scale * 2 ** (15 - _GATE_BITS))
    return rescale(sums if bias is None else ew.add(sums, bias), by)


def lstm_cell(totals: Sequence[Value | None], cell: Quantized, limit: float, hidden: Encoding) -> list[Value]:
    """The next hidden state and cell state, from the totals of the input, forget, candidate and output gates.

    Without an input gate it is one minus the forget gate. The scale of the cell state is a power of two.
    """
    input_total, forget_total, candidate_total, output_total = (total and clip(total, *I16.limits) for total in totals)
    assert forget_total and candidate_total and output_total
    cell_bits, forget = 15 + round(math.log2(cell.scale)), sigmoid16(forget_total, _GATE_BITS)
    admit = sigmoid16(input_total, _GATE_BITS) if input_total else ew.subtract(I16.limits[1], forget)
    kept = rounding_shift(ew.multiply(forget, ew.cast(cell.levels, I32)), 15)
    added = rounding_shift(ew.multiply(admit, tanh16(candidate_total, _GATE_BITS)), 15 + cell_bits)
    most = int(min(float(limit / cell.scale), I16.limits[1])) if limit > 0 else 0
    state = clip(ew.add(kept, added), *((-most, most) if most else I16.limits))
    shown = ew.multiply(sigmoid16(output_total, _GATE_BITS), tanh16(state, cell_bits))
    return [hidden.rescaled(shown, Multiplier.of(2.0**-30 / hidden.scale), 1 << 30), ew.cast(state, I16)]
