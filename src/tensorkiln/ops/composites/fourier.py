"""Fourier transforms of any length, from those that one kernel makes.

A signal's last axis holds a real number, or the two parts of a complex one.
"""

import math
from itertools import count

import numpy as np

from tensorkiln.algorithms.fourier import odd_factors
from tensorkiln.core.dtypes import F64, DType
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Size, maximum, minimum, product
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites.arithmetic import remainder
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.composites.shaping import pad_or_crop, split, unsqueeze
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.fourier import Fourier, Signal, cosine_of_turns
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.movement import concat, pad
from tensorkiln.ops.primitives.reindex import move_axis, reindex, reshape, slice_axis, transpose

_LONGEST_PRODUCT = 32
"""Up to this length, a product with the basis takes less time than moving the signals into the lanes of vectors."""
_LONGEST_ROUGH_PRODUCT = 256
"""With a large prime factor, it also beats the two transforms of twice the length that would be needed."""
_LONGEST_KERNEL = 2048
"""Complex points. A vector of such signals has 512 KiB of scratch, which most L2 caches hold."""
_LARGEST_TABLE = 1 << 22
"""A table for a longer transform is made in each run."""
_LANES = 16


def dft(x: Value, axis: int, length: Size, inverse: bool, onesided: bool) -> Value:
    """The signal is cut or filled with zeros to the length. A one-sided spectrum ends at half the length."""
    graph, parts, half = x.graph, x.shape[-1], length // 2 + 1
    if parts not in ((1, 2) if not onesided else (2,) if inverse else (1,)) or axis == x.rank - 1:
        raise ModelError(f"cannot make this transform of {x.type} along axis {axis}")
    graph.require(length - 1, f"the length of a transform must be positive, not {length}")
    signals, terms = move_axis(x, axis, -2), half if inverse and onesided else length
    batch = signals.shape[:-2]
    # Neighbours in memory are the signals that go into one vector.
    columns = product(batch[axis:]) if product(batch[axis:]) != 1 else product(batch)
    outer = product(batch[:axis]) if product(batch[axis:]) != 1 else 1
    signals = _with_length(reshape(signals, (outer, columns, x.shape[axis], parts)), terms)
    if inverse and onesided:
        y = _to_real(signals, length)
    else:
        y = _transform(signals, half if onesided else length, inverse)
    y = move_axis(reshape(y, (*batch, *y.shape[2:])), -2, axis)
    return ew.divide(y, ew.cast(graph.sizes(length), y.dtype)) if inverse else y


def _transform(x: Value, results: Size, inverse: bool) -> Value:
    """The first frequencies of `[outer, columns, length, parts]`. An inverse one is not divided by the length."""
    length, is_real = x.shape[2], x.shape[3] == 1
    if isinstance(length, int) and length <= (_LONGEST_PRODUCT if _is_smooth(length) else _LONGEST_ROUGH_PRODUCT):
        return _by_product(x, results, inverse)
    if _fits_kernel(length, is_real):
        return _by_kernel(x, results, inverse)
    if isinstance(length, int) and _is_smooth(length):
        y = slice_axis(_in_two_steps(x, _first_factor(length), inverse), 2, 0, results)
    else:
        y = _by_convolution(x, results, inverse)
    if not is_real:
        return y
    # Its two ends must come out real, or rounding decides between the phases pi and -pi.
    at = positions(x.graph, results, 0, 2)
    is_end = ew.bit_or(ew.equal(at, 0), ew.equal(ew.add(at, at), x.graph.sizes(length)))
    real, imaginary = split(y, 3, (1, 1))
    return concat([real, ew.where(is_end, 0, imaginary)], 3)


def _to_real(spectrum: Value, length: Size) -> Value:
    graph, (outer, columns, half, _) = spectrum.graph, spectrum.shape
    if length % 2 == 0 and _fits_kernel(length, is_real=True):
        op, flat = Fourier(Signal.TO_REAL, True, length), reshape(spectrum, (outer, columns, 2 * half))
        return unsqueeze(graph.add(op, flat, _roots(graph, length, True, spectrum.dtype)), [3])
    # The other frequencies are the conjugates of their mirror images.
    whole = reindex(spectrum, (outer, columns, length, 2), lambda *i: (*i[:2], minimum(i[2], length - i[2]), i[3]))
    is_mirrored = ew.less_equal(graph.sizes(half), positions(graph, length, 0, 2))
    is_negated = ew.bit_and(is_mirrored, ew.equal(positions(graph, 2), 1))
    return slice_axis(_transform(ew.where(is_negated, ew.negate(whole), whole), length, True), 3, 0, 1)


def _is_smooth(length: int) -> bool:
    """Whether there is a butterfly for each of its prime factors."""
    return odd_factors(length)[1].bit_count() == 1


def _fits_kernel(length: Size, is_real: bool) -> bool:
    if not isinstance(length, int) or length < 4:
        return False
    return _is_smooth(length) and length <= _LONGEST_KERNEL * (2 if is_real and length % 2 == 0 else 1)


def _by_product(x: Value, results: Size, inverse: bool) -> Value:
    graph, (outer, columns, length, parts) = x.graph, x.shape
    roots = _powers(remainder(_products(graph, length, results), graph.sizes(length)), length, inverse, x.dtype)
    cos, sin = split(roots, 2, (1, 1))
    times_i = concat([ew.negate(sin), cos], 2)
    basis = reshape(concat([roots] if parts == 1 else [roots, times_i], 1), (length * parts, 2 * results))
    return reshape(matmul(reshape(x, (outer, columns, length * parts)), basis), (outer, columns, results, 2))


def _by_kernel(x: Value, results: Size, inverse: bool) -> Value:
    graph, (outer, columns, length, parts) = x.graph, x.shape
    kind = Signal.FROM_REAL if parts == 1 and isinstance(length, int) and length % 2 == 0 else Signal.COMPLEX
    x = x if kind == Signal.FROM_REAL else _as_complex(x)
    flat, roots = reshape(x, (outer, columns, length * x.shape[3])), _roots(graph, length, inverse, x.dtype)
    return reshape(graph.add(Fourier(kind, inverse, 2 * results), flat, roots), (outer, columns, results, 2))


def _first_factor(length: int) -> int:
    """Near the square root. Each factor counts the signals of the other's step, so both should fill whole vectors."""
    factors = [n for n in range(2, math.isqrt(length) + 1) if length % n == 0]
    near = [n for n in factors if 4 * n > factors[-1]]
    return max(near, key=lambda n: (n % _LANES == 0, length // n % _LANES == 0, n))


def _in_two_steps(x: Value, first: Size, inverse: bool, second: Size | None = None) -> Value:
    """Cooley and Tukey's: the signal is a matrix, whose columns are transformed, and then its rows."""
    graph, (outer, columns, length, parts) = x.graph, x.shape
    second = second or length // first

    def down_columns(matrix: Value) -> Value:
        signals = transpose(matrix, (0, 2, 1, 3))
        return (_transform if isinstance(length, int) else _by_kernel)(signals, matrix.shape[1], inverse)

    halfway = down_columns(reshape(x, (outer * columns, first, second, parts)))
    y = down_columns(_times(halfway, _powers(_products(graph, second, first), length, inverse, x.dtype)))
    return reshape(transpose(y, (0, 2, 1, 3)), (outer, columns, length, 2))


def _by_convolution(x: Value, results: Size, inverse: bool) -> Value:
    """Bluestein's: as `2 * t * k` is `t² + k² - (k - t)²`, a transform is a convolution with a chirp."""
    graph, length = x.graph, x.shape[2]
    first, second = _room_to_convolve(length)

    def transform(signals: Value) -> Value:
        if isinstance(length, int):
            return _transform(signals, first * second, False)
        return _in_two_steps(signals, first, False, second)

    room, at = first * second, _counting(graph, first * second)
    at = ew.minimum(at, ew.subtract(graph.sizes(room), at))
    taps = _powers(remainder(ew.multiply(at, at), graph.sizes(2 * length)), 2 * length, not inverse, x.dtype)
    response = transform(reshape(taps, (1, 1, room, 2)))
    cos, sin = split(slice_axis(taps, 0, 0, length), 1, (1, 1))
    factors = concat([cos, ew.negate(sin)], 1)
    spectrum = transform(_with_length(_times(x, factors), room))
    backwards = transform(_times(spectrum, response))  # The same transform again reverses, and shares its tables.
    y = reindex(backwards, (*x.shape[:2], results, 2), lambda *i: (*i[:2], (room - i[2]) % room, i[3]))
    return ew.divide(_times(y, slice_axis(factors, 0, 0, results)), ew.cast(graph.sizes(room), x.dtype))


def _room_to_convolve(length: Size) -> tuple[Size, Size]:
    """Two factors of a length in which the ends of the signal do not meet. If it is symbolic, they are powers of two.

    A power of two needs no room, since the chirp then has that period.
    """
    if isinstance(length, int):
        unit = _LANES if 2 * length <= _LONGEST_KERNEL else _LANES**2
        return unit, next(filter(_is_smooth, count(math.ceil(2 * length / unit))))
    last = length * (1 + minimum(2**31 % maximum(length, 1), 1)) - 1

    def factor(unit: int) -> Size:
        doublings = (2**n * minimum(last // (unit * 4**n), 1) for n in range(12))
        return _LANES * maximum(1 + sum(doublings), 1)

    return factor(_LANES**2), factor(2 * _LANES**2)


def _with_length(x: Value, length: Size) -> Value:
    return pad_or_crop(x, [(0, 0), (0, 0), (0, length - x.shape[2]), (0, 0)])


def _as_complex(x: Value) -> Value:
    return pad(x, [(0, 0), (0, 0), (0, 0), (0, 2 - x.shape[3])])


def _times(x: Value, factors: Value) -> Value:
    if x.shape[-1] == 1:
        return ew.multiply(x, factors)
    (a, b), (c, d) = (split(each, each.rank - 1, (1, 1)) for each in (x, factors))
    parts = ew.subtract(ew.multiply(a, c), ew.multiply(b, d)), ew.add(ew.multiply(a, d), ew.multiply(b, c))
    return concat(parts, x.rank - 1)


def _counting(graph: Graph, length: Size) -> Value:
    """Folding makes no large constant out of small ones, but it does carry on from a large one."""
    if isinstance(length, int) and length <= _LARGEST_TABLE:
        return graph.constant(np.arange(length))
    return positions(graph, length)


def _products(graph: Graph, rows: Size, columns: Size) -> Value:
    """`row * column`."""
    if isinstance(rows, int) and isinstance(columns, int) and rows * columns <= _LARGEST_TABLE:
        return graph.constant(np.outer(np.arange(rows), np.arange(columns)))
    return ew.multiply(positions(graph, rows, 0, 2), positions(graph, columns, 1, 2))


def _roots(graph: Graph, length: Size, inverse: bool, dtype: DType) -> Value:
    return _powers(_counting(graph, length), length, inverse, dtype)


def _powers(exponents: Value, order: Size, inverse: bool, dtype: DType) -> Value:
    """Of the root of unity of this order, with a new last axis for the parts. Each exponent is below the order."""
    turns = ew.divide(ew.cast(exponents, F64), ew.cast(exponents.graph.sizes(order), F64))
    parts = cosine_of_turns(turns), cosine_of_turns(ew.add(turns, -0.25 if inverse else 0.25))
    return concat([unsqueeze(ew.cast(part, dtype), [part.rank]) for part in parts], exponents.rank)


def frames(signal: Value, length: Size, step: Size) -> Value:
    """From `[batch, samples, parts]` to `[batch, frames, length, parts]`."""
    batch, samples, parts = signal.shape
    signal.graph.require(step - 1, f"the step between frames must be positive, not {step}")
    signal.graph.require(samples - length, f"{signal.type} is shorter than a frame of {length}")
    shape = (batch, (samples - length) // step + 1, length, parts)
    return reindex(signal, shape, lambda n, frame, at, part: (n, frame * step + at, part))
