"""The distribution of an activation, in bounded memory, and the 8-bit grid that suits it."""

import math
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import numpy as np

from tensorkiln.core.dtypes import Array

Method: TypeAlias = Literal["minmax", "percentile", "mse"]

STEPS = 255
SMALLEST_SCALE = 2.0**-60
"""The product of two scales is a bias's scale, and must be a normal float32 too."""

_TAIL = 1e-5
"""The share of the elements that `percentile` cuts off at each end."""
_SHRINKS = 2 ** -(np.arange(128) / 16)
"""What `mse` tries for each end, as a share of the extreme: down to one step of the whole range, 4% at a time."""
_BINS = 1 << 16
_CHUNK = 1 << 16
"""Elements counted at a time, so that their 64-bit indices stay in the cache."""


@dataclass(frozen=True)
class Grid:
    """The numbers that a uint8 stands for."""

    scale: float
    zero: int

    @classmethod
    def over(cls, low: float, high: float) -> Self:
        """It always holds zero exactly, which padding needs. Nothing but zeros gets the range 0 to 1."""
        low, high = min(low, 0), max(high, 0)
        scale = float(np.float32(max(((high - low) or 1) / STEPS, SMALLEST_SCALE)))
        return cls(scale, min(round(-low / scale), STEPS))

    @property
    def low(self) -> float:
        return -self.zero * self.scale

    @property
    def high(self) -> float:
        return (STEPS - self.zero) * self.scale

    def clamps_to(self, low: float, high: float) -> bool:
        """Whether saturating to the grid makes a clamp with these bounds idle, as far as half a step can tell."""
        return low <= self.low + self.scale / 2 and self.high - self.scale / 2 <= high


class Histogram:
    """Counts float32s by their upper 16 bits.

    So a bin is at most 1/128 of its value wide. No range is needed beforehand, and an outlier costs no resolution.
    """

    def __init__(self) -> None:
        self.low, self.high = math.inf, -math.inf
        self._counts = np.zeros(_BINS, np.int64)

    def add(self, values: Array) -> None:
        """They must be finite."""
        if values.size:
            self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
        bits = values.reshape(-1).view(np.uint32)
        for start in range(0, bits.size, _CHUNK):
            self._counts += np.bincount(bits[start : start + _CHUNK] >> 16, minlength=_BINS)

    def grid(self, method: Method) -> Grid:
        if method == "minmax" or self.low >= self.high:
            return Grid.over(self.low, self.high)
        bins = np.flatnonzero(self._counts)
        middles = (bins << 16 | 1 << 15).astype(np.uint32).view(np.float32).astype(np.float64)
        order = np.argsort(middles)
        values, counts = middles[order].clip(self.low, self.high), self._counts[bins][order]
        values[[0, -1]] = self.low, self.high
        low, high = (_percentiles if method == "percentile" else _least_error)(values, counts)
        # A sparse tensor can have all that is not zero in its tails.
        return Grid.over(low, high) if max(-low, high) > SMALLEST_SCALE else Grid.over(self.low, self.high)


def _percentiles(values: Array, counts: Array) -> tuple[float, float]:
    below = np.cumsum(counts)
    cut = _TAIL * below[-1]
    return float(values[np.searchsorted(below, cut, "right")]), float(values[np.searchsorted(below, below[-1] - cut)])


def _least_error(values: Array, counts: Array) -> tuple[float, float]:
    """The ends with the least squared error, which is that of clipping at each plus that of rounding."""
    lows, highs = min(values[0], 0) * _SHRINKS, max(values[-1], 0) * _SHRINKS
    clipped_below = np.maximum(lows[:, None] - values, 0) ** 2 @ counts
    clipped_above = np.maximum(values - highs[:, None], 0) ** 2 @ counts
    # Rounding costs step² / 12 on average, but a number near zero loses no more than itself.
    noise = ((highs - lows[:, None]) / STEPS) ** 2 / 12
    order = np.argsort(values**2)
    squares, counts = values[order] ** 2, counts[order]
    small = np.searchsorted(squares, noise)
    lost, left = np.append(0, np.cumsum(squares * counts)), counts.sum() - np.append(0, np.cumsum(counts))
    errors = clipped_below[:, None] + clipped_above + lost[small] + left[small] * noise
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[low]), float(highs[high])
