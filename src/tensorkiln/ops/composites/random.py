"""Random numbers with no state: each is a hash of a key and of its position."""

import math
import operator

import numpy as np

from tensorkiln.core.dtypes import F32, F64, U64, DType
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, product
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.composites.shaping import require_sizes
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reindex import reshape, slice_axis
from tensorkiln.ops.primitives.scan import scan
from tensorkiln.ops.primitives.search import Search

_FRACTION_BITS = {F32: 23, F64: 52}
# The constants of SplitMix64 (Steele, Lea and Flood).
_STEP = 0x9E37_79B9_7F4A_7C15
_ROUNDS = ((30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB), (31, 1))
_OTHER_STREAM = 1 << 63
"""Added to a key, this moves half way round the generator's cycle."""

_shift_right = ew.Elementwise("drop_bits", np.right_shift, operator.rshift, frozenset({U64}))


def hashed(key: Value | int, counters: Value) -> Value:
    """The outputs of the generator that starts at `key`, after these numbers of steps. All are uint64."""
    state = ew.add(ew.multiply(counters, _STEP), key)
    for shift, factor in _ROUNDS:
        state = ew.multiply(ew.bit_xor(state, _shift_right(state, shift)), factor)
    return state


def bits(graph: Graph, key: Value | int, shape: Shape) -> Value:
    """64 of them in each element."""
    require_sizes(graph, shape)
    return reshape(hashed(key, ew.cast(positions(graph, product(shape)), U64)), shape)


def uniform(graph: Graph, key: Value | int, shape: Shape, dtype: DType) -> Value:
    """Between 0 and 1, and never either."""
    if dtype not in _FRACTION_BITS:
        raise ModelError(f"random numbers must be floats, not {dtype.value}")
    kept = _FRACTION_BITS[dtype]
    return ew.multiply(ew.add(ew.cast(_shift_right(bits(graph, key, shape), 64 - kept), dtype), 0.5), 2.0**-kept)


def normal(graph: Graph, key: Value | int, shape: Shape, dtype: DType) -> Value:
    """By the Box-Muller transform."""
    radius = ew.sqrt(ew.multiply(ew.log(uniform(graph, key, shape, dtype)), -2))
    other = ew.bit_xor(key, _OTHER_STREAM) if isinstance(key, Value) else key ^ _OTHER_STREAM
    return ew.multiply(radius, ew.cos(ew.multiply(uniform(graph, other, shape, dtype), 2 * math.pi)))


def categorical(key: Value | int, weights: Value, count: Size) -> Value:
    """`count` classes for each row, in proportion to its weights: where fractions of their total fall among them."""
    graph, (batch, classes) = weights.graph, weights.shape
    graph.require(classes - 1, "there must be a class to draw")
    running = scan(Reducer.SUM, ew.cast(weights, F64), 1)
    points = ew.multiply(uniform(graph, key, (batch, count), F64), slice_axis(running, 1, classes - 1, 1))
    return graph.add(Search(counts_equal=False), running, points)
