"""Winograd's minimal filtering with no rounding, on words that hold two 16-bit channels.

The transforms of the input and the filters have whole coefficients, and are done on both halves of a word at once.
The divisions all move to the end: the sums come out a constant times too large, modulo 2^32, and a multiplication by
the inverse of its odd part and a shift recover them. That needs as many spare bits as the shift.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from tensorkiln.algorithms.bilinear import ToomCook, combination
from tensorkiln.kernel.expr import Expr

POINT_COUNTS = (4, 6)
_INPUT_GAIN = {1: 1, 4: 2, 6: 10}
"""By the number of points: the largest sum of the magnitudes of a row of the input transform."""


@dataclass(frozen=True)
class IntegerTransform(ToomCook):
    whole_scale: int = 0
    """For the last axis to be transformed: the product of all axes' scales. For the others, zero."""

    @property
    def scale(self) -> int:
        return math.lcm(*(int(self.weight(point)) for point in self.finite)) if self.points > 1 else 1

    @property
    def filter_gain(self) -> int:
        return sum(int(max(self.finite)) ** n for n in range(self.taps))

    def of_filter(self, taps: Sequence[Expr]) -> list[Expr]:
        values = [combination([point**n for n in range(self.taps)], taps) for point in self.finite]
        return self._as_pairs([*values, taps[-1]])

    def of_input(self, pixels: Sequence[Expr]) -> list[Expr]:
        return self._as_pairs(super().of_input(pixels))

    def _as_pairs(self, words: list[Expr]) -> list[Expr]:
        """A negative low half has borrowed one from the high half, which the instruction must not see."""
        return [word + ((word & 0x8000) << 1) for word in words] if self.whole_scale else words

    def share_of(self, point: Fraction | None) -> Fraction:
        return Fraction(self.scale) / (1 if point is None else self.weight(point))

    def to_outputs(self, products: Sequence[Expr]) -> list[Expr]:
        outputs = super().to_outputs(products)
        if not self.whole_scale:
            return outputs
        shift = _twos_in(self.whole_scale)
        inverse = (pow(self.whole_scale >> shift, -1, 1 << 32) + (1 << 31)) % (1 << 32) - (1 << 31)
        return [(output if inverse == 1 else output * inverse) >> shift for output in outputs]


def exact_transforms(points: int, window: Sequence[int], result_bits: int) -> list[ToomCook] | None:
    """One for each axis, unless some value could outgrow its bits."""
    plain = [IntegerTransform(points - taps + 1 if taps > 1 else 1, taps) for taps in window]
    scale = math.prod(each.scale for each in plain)
    largest_input = 255 * math.prod(_INPUT_GAIN[each.points] for each in plain)
    largest_filter = 128 * math.prod(each.filter_gain for each in plain)
    if max(largest_input, largest_filter) >= 1 << 15 or result_bits + _twos_in(scale) > 32:
        return None
    last = max(axis for axis, taps in enumerate(window) if taps > 1)
    return [IntegerTransform(each.outputs, each.taps, scale * (axis == last)) for axis, each in enumerate(plain)]


def _twos_in(number: int) -> int:
    return (number & -number).bit_length() - 1
