"""An int32 times a fixed-point number, with both of gemmlowp's roundings, in one multiplication and 32-bit sums.

The definition rounds `x * significand / 2^31` to `h`, with ties upwards, and then `h / 2^n`, with ties away from zero.
The high word of `4 * x * significand` is `h` with one more bit and not yet rounded. So one addend does both:

    (high_word(4 * x * significand) + 1 + 2^n - 2 * (x < 0)) >> (n + 1)

Taking a high word is one instruction on ARM's microcontrollers, and two multiplications a vector on x86.
"""

import numpy as np

from tensorkiln.core.dtypes import I32, I64, Array
from tensorkiln.kernel.expr import Expr
from tensorkiln.ops.primitives.elementwise import Mixed
from tensorkiln.ops.primitives.quantization import CENTER, Decoding


def _rescaled(x: Array, gain: Array, significand: Array, addend: Array, borrow: Array, shift: Array) -> Array:
    high = ((x * gain).astype(np.int64) * significand >> 32).astype(np.int32)
    return np.asarray((high + addend + (x >> 31 & borrow)) >> shift)


def _rescale(x: Expr, gain: Expr, significand: Expr, addend: Expr, borrow: Expr, shift: Expr) -> Expr:
    high = ((x * gain).cast(I64) * significand.cast(I64) >> 32).cast(I32)
    return (high + addend + (x >> 31 & borrow)) >> shift


RESCALE = Mixed("rescale", _rescaled, _rescale, result=I32)
"""It takes `x`, its factor of 4 or more, the significand, the addend, what a negative `x` adds, and the shift."""

CENTER_AND_RESCALE = Decoding(
    "center_and_rescale",
    lambda x, zero, *rest: _rescaled(CENTER.meaning(x, zero), *rest),
    lambda x, zero, *rest: _rescale(CENTER.formula(x, zero), *rest),
    result=I32,
)
"""As a decoding it is computed where it is read, so the bytes are stored and not the int32s."""


WEIGHTED_SUM = Mixed(
    "weighted_sum",
    lambda a, b, p, q: a.astype(np.int32) * p + b.astype(np.int32) * q,
    lambda a, b, p, q: a.cast(I32) * p + b.cast(I32) * q,
    result=I32,
)
"""Of two bytes. It is one node so that neither product joins its operand's kernel, to be stored as an int32."""
