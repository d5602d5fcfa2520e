"""Weights with rows and columns of about unit size, which is how a paired layer needs them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.indexing import static_shape
from tensorkiln.core.mapped import release
from tensorkiln.ops.primitives.paired import term_at, third_of

_SMALL_WEIGHT, _MOST_SMALL_SHARE = 1 / 64, 0.25
"""Of balanced weights. About 1% of a normal distribution is that small."""
_SAMPLED_STEPS = 8
_TINY = float(np.finfo(np.float32).tiny)
_FAINTEST_SQUARES = 2.0**-80
"""Below this, squares in float32 may have vanished."""
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Balanced(NamedTuple):
    """The operands of a `PairedLayer`, and the power of two that each of its outputs must be multiplied by."""

    weights: Array
    gains: Array
    excess: Array
    scales: Array


def balanced(filters: Array) -> Balanced | None:
    """Of `[..., outputs]`. None if they are sparse, since a sum would take on the rounding of the terms it ignores."""
    matrix = filters.reshape(-1, filters.shape[-1])
    (depth, outputs), steps = matrix.shape, third_of(len(matrix))
    if not np.isfinite(scales := _units(matrix)).all() or not scales.any():
        return None
    # In the order that the source has in memory, so that each pass reads and writes in sequence.
    weights = np.empty_like(matrix[: depth // 3 * 3].reshape(3, -1, outputs), shape=(3, steps, outputs))
    gains = np.empty((3, steps), np.float32)
    starts = static_shape([term_at(third, 0, depth) for third in range(3)])
    for third, start in enumerate(starts):
        np.multiply(source := matrix[start : start + steps], _reciprocal(scales), out=weights[third])
        release(source)
        gains[third] = _units(weights[third].T) * (1 if third else _scattered_signs(steps))
        weights[third] *= _reciprocal(gains[third])[:, None]
    gains[0, starts[1] :] = 0
    if _small_share(weights, gains, scales) > _MOST_SMALL_SHARE:
        return None
    # The gains take the weights' magnitude, so that the sums overflow only where the results would.
    usual = np.sort(scales[scales > 0])[np.count_nonzero(scales) // 2]
    with np.errstate(all="ignore"):
        gains, scales = gains * usual, scales / usual
    excess = np.einsum("kn,kn->n", weights[0], weights[1])
    return Balanced(weights, gains, excess, scales) if np.isfinite(gains).all() and np.isfinite(scales).all() else None


def _units(matrix: Array) -> Array:
    """For each column, the power of two nearest to its root mean square. Zero only if all of it is."""
    with np.errstate(all="ignore"):
        squares = np.einsum("kn,kn->n", matrix, matrix).astype(np.float64)
        faint = np.flatnonzero(squares < _FAINTEST_SQUARES)
        squares[faint] = np.square(matrix[:, faint], dtype=np.float64).sum(0)
        powers = np.exp2(np.rint(np.log2(squares / len(matrix)) / 2))
    return np.where(squares == 0, 0, np.maximum(powers, _TINY)).astype(np.float32)


def _reciprocal(units: Array) -> Array:
    return np.divide(1, units, out=np.zeros_like(units), where=units != 0)


def _scattered_signs(count: int) -> Array:
    """Inputs after a ReLU are all positive. Without these, their products would add up to far more than the result."""
    return np.where(np.arange(count) * _GOLDEN_RATIO % 1 < 0.5, 1, -1)


def _small_share(weights: Array, gains: Array, scales: Array) -> float:
    """In a sample of the rows. Those of zeros, and such columns, do not count: their results are exact."""
    every = max(gains.shape[1] // _SAMPLED_STEPS, 1) | 1
    sample = weights[:, ::every][gains[:, ::every] != 0][:, scales != 0]
    return float(np.mean(np.abs(sample) < _SMALL_WEIGHT)) if sample.size else 1
