"""Large layers with dense weights become paired layers, on targets where those are faster."""

from __future__ import annotations

import math

from tensorkiln.core.dtypes import F32
from tensorkiln.core.symbolic import product, typical
from tensorkiln.graph.graph import Value
from tensorkiln.graph.rewrite import Declined
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.movement import Gather, concat
from tensorkiln.ops.primitives.paired import PairedConv, PairedLayer, PairedMatMul, term_at
from tensorkiln.ops.primitives.reindex import reshape, slice_axis
from tensorkiln.ops.primitives.window import Conv
from tensorkiln.passes.affine import weights_of
from tensorkiln.passes.balancing import balanced

_FEWEST_ROWS = 24
"""With fewer, a layer waits for its weights and not for arithmetic."""
_FEWEST_CHANNELS = 16
"""With fewer, a window's copy would be made in part-empty vectors."""
_BREAK_EVEN_OUTPUTS, _BREAK_EVEN_DEPTH = 90, 45
"""Preparing a term takes what pairing saves over this many outputs, and correcting an output, over this many terms."""


def pair_products(value: Value) -> Value | Declined | None:
    if (op := _paired_form(value)) is None:
        return None
    graph, matrix = value.graph, value.operands[1]
    assert matrix.data is not None
    others = {user: _paired_form(user) for user in matrix.users if user is not value}
    if not all(form or user.op == Gather(1) for user, form in others.items()):
        return Declined("the weights are shared with an operator that needs them as they are")
    if (found := balanced(matrix.data)) is None:
        return Declined("the weights are too sparse or too extreme to pair their products accurately")
    weights, gains, excess, scales = map(graph.weights, found)
    for user, form in others.items():
        with graph.deriving_from(user.origins):
            if form:
                graph.replace(user, ew.multiply(graph.add(form, user.operands[0], weights, gains, excess), scales))
            else:
                graph.replace(user, _gathered(weights, gains, scales, len(matrix.data), user.operands[1]))
    return ew.multiply(graph.add(op, value.operands[0], weights, gains, excess), scales)


def _paired_form(value: Value) -> PairedLayer | None:
    if (weights := weights_of(value)) is None or value.dtype != F32:
        return None
    outputs, depth = weights.shape[-1], math.prod(weights.shape[:-1])
    if typical(product(value.shape[:-1])) < _FEWEST_ROWS or not weights.size:
        return None
    if _BREAK_EVEN_OUTPUTS / outputs + _BREAK_EVEN_DEPTH / depth > 1:
        return None
    if isinstance(value.op, Conv) and len(weights) == 1 and weights.shape[-2] >= _FEWEST_CHANNELS:
        window = value.op.window
        # With steps of one, Winograd's convolution saves more.
        return PairedConv(window) if max(window.strides + window.dilations) > 1 else None
    return PairedMatMul() if isinstance(value.op, MatMul) else None


def _gathered(weights: Value, gains: Value, scales: Value, depth: int, columns: Value) -> Value:
    """Columns of the matrix as it was, for an embedding that is tied to the layer."""
    graph, steps = weights.graph, weights.shape[1]
    thirds = ew.multiply(graph.add(Gather(2), weights, columns), reshape(gains, (3, steps, *[1] * columns.rank)))
    thirds = ew.multiply(thirds, graph.add(Gather(0), scales, columns))
    lengths = (term_at(1, 0, depth), steps, steps)
    parts = [slice_axis(slice_axis(thirds, 0, third, 1), 1, 0, length) for third, length in enumerate(lengths)]
    return reshape(concat(parts, 1), (depth, *columns.shape))
