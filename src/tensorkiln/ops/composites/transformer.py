"""The parts of a transformer layer, spelled out in the form that the passes recognise.

Queries, keys and values are `[batch, heads, length, size]`.
"""

import math
from collections.abc import Sequence

from tensorkiln.core.dtypes import I64
from tensorkiln.core.errors import ModelError, SymbolicSizeError
from tensorkiln.core.symbolic import Size
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.grids import diagonals, positions
from tensorkiln.ops.composites.indexing import pick
from tensorkiln.ops.composites.shaping import split, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.movement import concat
from tensorkiln.ops.primitives.reduce import reduce, softmax
from tensorkiln.ops.primitives.reindex import move_axis, reindex, reshape, transpose, with_shape
from tensorkiln.ops.primitives.state import Extend


def split_heads(x: Value, heads: Size) -> Value:
    """From `[batch, length, heads * size]`."""
    if x.rank != 3 or (isinstance(heads, int) and heads < 1):
        raise ModelError(f"cannot split {x.type} into {heads} heads")
    batch, length, width = x.shape
    return transpose(reshape(x, (batch, length, heads, width // heads)), (0, 2, 1, 3))


def merge_heads(x: Value) -> Value:
    batch, heads, length, size = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), (batch, length, heads * size))


def repeat_heads(x: Value, heads: Size, group: Size) -> Value:
    """Keys or values for grouped-query attention: of the `heads` in the result, each `group` in a row are one."""
    return reindex(x, (*x.shape[:-3], heads, *x.shape[-2:]), lambda *i: (*i[:-3], i[-3] // group, *i[-2:]))


def scores(
    queries: Value, keys: Value, biases: Sequence[Value], scale: Value | float = 0, soft_cap: float = 0
) -> Value:
    """The logits of scaled dot-product attention over the last two axes.

    A scale of the number zero stands for one over the root of the head size. The biases are added after the cap.
    """
    factor = scale if isinstance(scale, Value) else scale or default_scale(queries)
    logits = ew.multiply(matmul(queries, move_axis(keys, -1, -2)), factor)
    if soft_cap:
        logits = ew.multiply(ew.tanh(ew.divide(logits, soft_cap)), soft_cap)
    for bias in biases:
        logits = ew.add(logits, bias)
    return logits


def default_scale(queries: Value) -> float:
    if not isinstance(size := queries.shape[-1], int):
        raise SymbolicSizeError(f"the size of a head must be fixed, not {size}; fix it with shapes=")
    return 1 / math.sqrt(size)


def attend(
    queries: Value,
    keys: Value,
    values: Value,
    biases: Sequence[Value],
    scale: Value | float = 0,
    zero_if_all_masked: bool = False,
) -> Value:
    """A query from which the biases hide every key gives NaNs, or zeros with `zero_if_all_masked`."""
    logits = scores(queries, keys, biases, scale)
    weights = softmax(logits, logits.rank - 1)
    return matmul(ew.where(ew.is_nan(weights), 0, weights) if zero_if_all_masked else weights, values)


def bias_unless(is_visible: Value, penalty: float, like: Value) -> Value:
    return ew.where(is_visible, like.graph.constant(0, like.dtype), penalty)


def causal_bias(queries: Value, keys: Value, past: Size) -> Value:
    """The first query goes with the key at the position `past`, and each sees no key after its own."""
    graph = queries.graph
    is_visible = ew.less_equal(diagonals(graph, queries.shape[-2], keys.shape[-2]), graph.sizes(past))
    return bias_unless(is_visible, -math.inf, queries)


def rotate(x: Value, cosines: Value, sines: Value, interleaved: bool) -> Value:
    """Turns pairs from the start of each head by angles that are given as `[batch, length, pairs]`.

    A pair is two neighbours if `interleaved`, and else an element from each half of what is turned.
    """
    pairs = cosines.shape[-1]
    turned, rest = split(x, 3, (2 * pairs, x.shape[3] - 2 * pairs))
    cos, sin = unsqueeze(cosines, [1]), unsqueeze(sines, [1])
    if interleaved:
        # One formula for both of a pair, so that they can share a vector.
        cos, sin = (reindex(each, (*each.shape[:3], 2 * pairs), lambda *i: (*i[:3], i[3] // 2)) for each in (cos, sin))
        partners = reindex(turned, turned.shape, lambda *i: (*i[:3], i[3] + 1 - 2 * (i[3] % 2)))
        is_first = ew.equal(ew.bit_and(positions(x.graph, 2 * pairs), 1), 0)
        crossed = ew.multiply(partners, sin)
        return concat([ew.add(ew.multiply(turned, cos), ew.where(is_first, ew.negate(crossed), crossed)), rest], 3)
    first, second = split(turned, 3, (pairs, pairs))
    parts = [
        ew.subtract(ew.multiply(first, cos), ew.multiply(second, sin)),
        ew.add(ew.multiply(first, sin), ew.multiply(second, cos)),
    ]
    return concat([*parts, rest], 3)


def appended(cache: Value, new: Value, filled: Value, length: Size) -> Value:
    """For each sequence `n`, the first `filled[n]` entries of a cache, then the new ones, then zeros up to `length`."""
    graph, (batch, heads, count, size), capacity = cache.graph, new.shape, cache.shape[2]
    message = f"cannot add {new.type} to the cache {cache.type}"
    if cache.dtype != new.dtype:
        raise ModelError(message)
    start = reshape(ew.cast(filled, I64), (batch,))
    end = ew.add(start, graph.sizes(count))
    fits = ew.bit_and(ew.less_equal(start, graph.sizes(capacity)), ew.less_equal(end, graph.sizes(length)))
    is_valid = reduce(Reducer.MIN, ew.bit_and(ew.less_equal(0, start), fits), [0])
    graph.add_check(is_valid, "the length of a sequence does not fit its cache")
    return graph.add(Extend(length), with_shape(cache, (batch, heads, capacity, size), message), new, start)


def extended_by_gathering(cache: Value, new: Value, filled: Value, length: Size) -> Value:
    """`Extend`, as a copy of the cache."""
    graph, (batch, heads, capacity, _), count = cache.graph, cache.shape, new.shape[2]
    start, at = reshape(filled, (batch, 1, 1)), positions(graph, length, 2, 3)
    source = ew.where(ew.less(at, start), at, ew.add(ew.subtract(at, start), graph.sizes(capacity)))
    entries = pick(concat([cache, new], 2), [positions(graph, batch, 0, 3), positions(graph, heads, 1, 3), source])
    return ew.where(unsqueeze(ew.less(at, ew.add(start, graph.sizes(count))), [3]), entries, 0)
