"""Fourier transforms as products with a basis, and the mel filter bank.

A signal's last axis holds a real number, or the two parts of a complex one.
"""

import math

import numpy as np

from tensorkiln.core.dtypes import F64
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Size, minimum
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.ops.composites.arithmetic import remainder
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.movement import Gather, concat
from tensorkiln.ops.primitives.reindex import move_axis, reindex, reshape, slice_axis, transpose

_LARGEST_STORED_BASIS = 1 << 22
"""Terms times frequencies: enough for a one-sided transform of 2048 samples. A larger basis is made in each run."""


def dft(x: Value, axis: int, length: Size, inverse: bool, onesided: bool) -> Value:
    """The signal is cut or filled with zeros to the length. A one-sided spectrum ends at half the length."""
    graph, parts, half = x.graph, x.shape[-1], length // 2 + 1
    if parts not in ((1, 2) if not onesided else (2,) if inverse else (1,)) or axis == x.rank - 1:
        raise ModelError(f"cannot make this transform of {x.type} along axis {axis}")
    graph.require(length - 1, f"the length of a transform must be positive, not {length}")
    to_real = inverse and onesided
    terms = minimum(x.shape[axis], half if to_real else length)
    results, result_parts = half if onesided and not inverse else length, 1 if to_real else 2

    roots = slice_axis(slice_axis(_roots_of_unity(graph, length, inverse), 1, 0, parts), 2, 0, result_parts)
    roots = ew.divide(roots, ew.cast(graph.sizes(length), F64)) if inverse else roots
    basis = graph.add(Gather(0), ew.cast(roots, x.dtype), _products(graph, terms, results, length))
    signal = slice_axis(move_axis(x, axis, -2), x.rank - 2, 0, terms)
    if to_real:
        # Every frequency but zero and half the length also stands for its mirror image.
        at = positions(graph, terms, 0, 2)
        is_single = ew.bit_or(ew.equal(at, 0), ew.equal(ew.add(at, at), graph.sizes(length)))
        signal = ew.where(is_single, signal, ew.add(signal, signal))
    batch = signal.shape[:-2]
    matrix = reshape(transpose(basis, (0, 2, 1, 3)), (terms * parts, results * result_parts))
    y = matmul(reshape(signal, (*batch, terms * parts)), matrix)
    return move_axis(reshape(y, (*batch, results, result_parts)), -2, axis)


def _roots_of_unity(graph: Graph, count: Size, inverse: bool) -> Value:
    """For each, the 2 by 2 matrix that multiplies a complex number by it from the right."""
    turns = ew.divide(ew.cast(positions(graph, count, 0, 3), F64), ew.cast(graph.sizes(count), F64))
    angle = ew.multiply(turns, 2 * math.pi if inverse else -2 * math.pi)
    # The highest frequency of a real signal must come out real, or rounding decides between the phases pi and -pi.
    cos, sin = ew.cos(angle), ew.where(ew.equal(turns, 0.5), 0, ew.sin(angle))
    return concat([concat([cos, sin], 2), concat([ew.negate(sin), cos], 2)], 1)


def _products(graph: Graph, rows: Size, columns: Size, modulus: Size) -> Value:
    """`row * column % modulus`, in integers so that no large angle loses precision."""
    if isinstance(rows, int) and isinstance(columns, int) and rows * columns <= _LARGEST_STORED_BASIS:
        # Folding makes no large constant out of small ones, but it does carry on from a large one.
        products = graph.constant(np.outer(np.arange(rows), np.arange(columns)))
    else:
        products = ew.multiply(positions(graph, rows, 0, 2), positions(graph, columns, 1, 2))
    return remainder(products, graph.sizes(modulus))


def frames(signal: Value, length: Size, step: Size) -> Value:
    """From `[batch, samples, parts]` to `[batch, frames, length, parts]`."""
    batch, samples, parts = signal.shape
    signal.graph.require(step - 1, f"the step between frames must be positive, not {step}")
    signal.graph.require(samples - length, f"{signal.type} is shorter than a frame of {length}")
    shape = (batch, (samples - length) // step + 1, length, parts)
    return reindex(signal, shape, lambda n, frame, at, part: (n, frame * step + at, part))


def mel_filters(bands: Size, dft_length: Size, sample_rate: Value, lowest: Value, highest: Value) -> Value:
    """`[dft_length // 2 + 1, bands]` in float64: triangles with corners evenly spaced in mels, rounded down."""
    graph = sample_rate.graph
    sample_rate, lowest, highest = (reshape(ew.cast(x, F64), ()) for x in (sample_rate, lowest, highest))
    # A mel is a multiple of log(700 + hertz), plus a constant.
    base, top = ew.add(lowest, 700), ew.add(highest, 700)
    shares = ew.divide(ew.cast(positions(graph, bands + 2), F64), ew.cast(graph.sizes(bands + 2), F64))
    hertz = ew.subtract(ew.multiply(base, ew.power(ew.divide(top, base), shares)), 700)
    corners = ew.floor(ew.divide(ew.multiply(hertz, ew.cast(graph.sizes(dft_length + 1), F64)), sample_rate))
    left, peak, right = (slice_axis(corners, 0, start, bands) for start in range(3))
    at = ew.cast(positions(graph, dft_length // 2 + 1, 0, 2), F64)
    foot = ew.where(ew.less(at, peak), left, right)
    return ew.where(
        ew.equal(at, peak), 1, ew.maximum(ew.divide(ew.subtract(at, foot), _nonzero_span(at, peak, foot)), 0)
    )


def _nonzero_span(at: Value, peak: Value, foot: Value) -> Value:
    """From the foot of a triangle to its peak. An upright side gets a slope, so that what is beyond it is negative."""
    return ew.where(ew.equal(peak, foot), ew.subtract(peak, at), ew.subtract(peak, foot))
