"""`precision="half"` on a GPU: the operands of large products become float16, and their sums stay float32.

A tensor that such a product reads is stored only as float16, and its other readers get that too. What no product
or window reads, such as the residual stream of a decoder, keeps the range and the digits of float32.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.core.dtypes import F32, Array
from tensorkiln.core.indexing import static_shape
from tensorkiln.core.symbolic import product, typical
from tensorkiln.graph.graph import Value
from tensorkiln.graph.leaves import Input
from tensorkiln.graph.rewrite import Declined
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.attention import Attention
from tensorkiln.ops.primitives.halves import from_half, keep_their_digits, read_as_half, store_as_half
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.movement import Concat, pad
from tensorkiln.ops.primitives.packed import Unpack
from tensorkiln.ops.primitives.reindex import Reindex
from tensorkiln.ops.primitives.state import Append
from tensorkiln.ops.primitives.window import Conv, Depthwise, Pool

FEWEST_TERMS = 16
"""Shorter sums gain nothing, and are often of positions, such as a rotary embedding's, that need all their digits."""
_COPIED_TOGETHER = (4, 8)
"""Halves in the asynchronous copies that are worth having."""


def multiply_in_half(value: Value) -> Value | Declined | None:
    op, graph = value.op, value.graph
    if value.dtype != F32 or not isinstance(op, MatMul | Conv | Attention) or value.operands[0].op is from_half:
        return None
    if isinstance(op, Attention):
        operands = (from_half(_as_half(x, is_read_once=True)) for x in value.operands[:3])
        return graph.add(op, *operands, *value.operands[3:])
    x, weights = value.operands
    if typical(product(weights.shape[1:-1]) if isinstance(op, Conv) else x.shape[-1]) < FEWEST_TERMS:
        return Declined(f"its sums have under {FEWEST_TERMS} terms, so they stay in float32")
    if weights.data is None:
        weights, scales = _packed_in_range(weights) if isinstance(weights.op, Unpack) else (weights, None)
        halves = _as_half(weights)
    else:
        data, scales = _in_range(weights.data, isinstance(op, Conv))
        if isinstance(_behind_views(x).op, Input) and (isinstance(op, MatMul) or len(data) == 1):
            x, data = _with_whole_copies(x, data)
        halves = graph.constant(data.astype(np.float16))
    layer = graph.add(op, from_half(_as_half(x)), from_half(halves))
    return layer if scales is None else ew.multiply(layer, graph.constant(scales))


def _in_range(weights: Array, has_groups: bool) -> tuple[Array, Array | None]:
    """Weights that float16 can hold, and if they are not the given ones, the power of two that each output lacks."""
    depth = tuple(range(1, weights.ndim - 1)) if has_groups else (weights.ndim - 2,)
    peaks = np.abs(weights).max(depth, keepdims=True, initial=0, where=np.isfinite(weights))
    if keep_their_digits(peaks):
        return weights, None
    exponents = np.frexp(peaks)[1] - 1
    scales = np.ldexp(np.float32(1), exponents)
    return np.ldexp(weights, -exponents), scales.ravel() if has_groups else scales


def _packed_in_range(weights: Value) -> tuple[Value, Array | None]:
    """The same for packed weights, whose blocks' scales then give up the powers of two."""
    op, (words, steps, *zeros) = weights.op, weights.operands
    assert isinstance(op, Unpack) and steps.data is not None
    # A block's largest level is half of those that there are, or all of them if its zero point is at one end.
    _, scales = _in_range(steps.data * 2 ** (op.bits - (not zeros)), has_groups=False)
    if scales is None:
        return weights, None
    return weights.graph.add(op, words, weights.graph.constant(steps.data / scales), *zeros), scales


def _with_whole_copies(x: Value, weights: Array) -> tuple[Value, Array]:
    """An input is rounded by a kernel of its own, which can as well add zeros to a picture's three channels."""
    (channels,), (short, long) = static_shape(weights.shape[-2:-1]), _COPIED_TOGETHER
    extra = -channels % (short if channels <= short else long)
    padded = pad(x, [*[(0, 0)] * (x.rank - 1), (0, extra)])
    return padded, np.pad(weights, [*[(0, 0)] * (weights.ndim - 2), (0, extra), (0, 0)]) if extra else weights


def window_over_halves(value: Value) -> Value | None:
    """Between convolutions, a depthwise layer or a pool reads as much memory as they do."""
    x = value.operands[0]
    if not isinstance(value.op, Depthwise | Pool) or x.dtype != F32 or x.op is from_half or not _follows_product(x):
        return None
    return value.graph.add(value.op, from_half(_as_half(x)), *value.operands[1:])


def _follows_product(value: Value) -> bool:
    """Whether it is one of half precision, or that after some elementwise operations with constants."""
    while isinstance(value.op, ew.Elementwise):
        computed = [x for x in dict.fromkeys(value.operands) if x.data is None]
        if len(computed) != 1:
            return False
        (value,) = computed
    return isinstance(value.op, MatMul | Conv) and value.operands[0].op is from_half


def read_the_stored_halves(value: Value) -> Value | None:
    """So that a tensor is not stored in both types."""

    def stored(x: Value) -> Value:
        is_spare = x.operands and not x.op.has_results and x.graph.results not in x.users
        half = next((user for user in x.users if user.op is store_as_half), None) if is_spare else None
        return x if half is None or half is value else from_half(half)

    operands = tuple(map(stored, value.operands))
    return None if operands == value.operands else value.graph.add(value.op, *operands)


def _as_half(x: Value, is_read_once: bool = False) -> Value:
    """Rounded where it is computed, ahead of any views, so that the kernel that computes it does that too."""
    if x.op is from_half:
        return x.operands[0]
    source = _behind_views(x)
    is_kept = isinstance(source.op, Input | Append) or x.graph.results in source.users
    if isinstance(source.op, Unpack) or (is_kept and is_read_once):
        return read_as_half(x)
    if isinstance(x.op, Reindex | Concat) and not is_kept:
        return x.graph.add(x.op, *(_as_half(operand, is_read_once) for operand in x.operands))
    return store_as_half(x)


def _behind_views(value: Value) -> Value:
    while isinstance(value.op, Reindex):
        value = value.operands[0]
    return value
