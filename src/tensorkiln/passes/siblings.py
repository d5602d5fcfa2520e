"""Layers that read one tensor, such as those for an attention's queries, keys and values, become one wider layer.

On a GPU each launch costs as much as a small layer does, and a wider one fills more of the GPU.
"""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.reindex import Reindex, slice_axis
from tensorkiln.passes.affine import per_channel, split_bias, weights_of
from tensorkiln.passes.patterns import is_only_used_once

_ALIGNMENT = 8
"""Each layer's columns must start where its readers can load a vector."""


class _Layer(NamedTuple):
    result: Value
    weights: Array
    bias: Array | None


def merge_sibling_layers(value: Value) -> Value | None:
    if not isinstance(value.op, MatMul) or not _as_layer(value):
        return None
    graph, x = value.graph, value.operands[0]
    layers = [layer for user in x.users if user.operands[:1] == (x,) and (layer := _as_layer(user))]
    if len(layers) < 2:
        return None
    merged = graph.add(value.op, x, graph.constant(np.concatenate([layer.weights for layer in layers], 1)))
    if any(layer.bias is not None for layer in layers):
        # Adding a negative zero changes nothing, not even the sign of a zero.
        biases = [np.full(each.weights.shape[1], -0.0) if each.bias is None else each.bias for each in layers]
        merged = ew.add(merged, graph.constant(np.concatenate(biases), value.dtype))
    for layer, start in zip(layers, accumulate((layer.weights.shape[1] for layer in layers), initial=0), strict=False):
        graph.replace(layer.result, slice_axis(merged, merged.rank - 1, start, layer.weights.shape[1]))
    return None


def _as_layer(product: Value) -> _Layer | None:
    """If nothing but a bias and views follows it, so that merging takes no work out of its epilogue."""
    weights = weights_of(product) if isinstance(product.op, MatMul) else None
    if weights is None or weights.shape[1] % _ALIGNMENT or not is_only_used_once(product.operands[1]):
        return None
    user = next(iter(product.users))
    inner, constant = split_bias(user) if is_only_used_once(product) else (user, None)
    bias = per_channel(constant, product) if constant is not None and inner is product else None
    result = product if bias is None else user
    return _Layer(result, weights, bias) if all(isinstance(each.op, Reindex) for each in result.users) else None
