"""Conversions from and to the narrow types.

`convert` rounds. `held_as` only notes that a result has a narrow type: `widened` gives back the wide value, so the
rounding happens only if the result is stored, and chains of arithmetic stay visible to the passes.
"""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from tensorkiln.core.dtypes import BF16, F16, F32, F64, FLOAT_FORMATS, I32, Array, DType
from tensorkiln.graph.graph import Value
from tensorkiln.kernel import conversions
from tensorkiln.kernel.conversions import Rounding
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.elementwise import Elementwise

__all__ = ["Rounding", "convert", "converts_float16", "held_as", "is_held_wide", "rounded_to_odd", "widened"]


@dataclass(frozen=True, eq=False, repr=False)
class _Held(Elementwise):
    """A narrowing that its users may skip."""


def held_as(x: Value, dtype: DType) -> Value:
    """A result that was computed in `dtype.wide`, as a value of that type. Only 16-bit floats put off the rounding."""
    return _narrowing(dtype, False, _Held)(x) if dtype in (F16, BF16) else convert(x, dtype)


def is_held_wide(x: Value) -> bool:
    return isinstance(x.op, _Held)


def converts_float16(x: Value) -> bool:
    """Whether it is a plain conversion between float32 and float16."""
    return x.op in (_widening(F16), _narrowing(F16, False), _narrowing(F16, False, _Held))


def widened(x: Value) -> Value:
    """In a type that kernels compute with."""
    if not x.dtype.is_narrow:
        return x
    return x.operands[0] if is_held_wide(x) else _widening(x.dtype)(x)


def convert(x: Value, dtype: DType, saturate: bool = False, rounding: Rounding = "nearest") -> Value:
    """A cast between any two types. See `kernel.conversions` for the options, which bear on narrow floats only."""
    if x.dtype == dtype:
        return x
    x = widened(x)
    if not dtype.is_narrow:
        return ew.cast(x, dtype)
    if dtype.is_integer:
        if x.dtype.is_float:
            # The standard leaves a float that does not fit undefined, and its tests expect zero.
            low, high = dtype.limits
            x = ew.where(ew.bit_and(ew.less(low - 1, x), ew.less(x, high + 1)), x, 0)
        return _narrowing(dtype, False)(ew.cast(x, dtype.wide))
    single = ew.cast(x, F32) if x.dtype == F32 or x.dtype.bits < F32.bits else rounded_to_odd(ew.cast(x, F64))
    return (_to_power_of_two(rounding, saturate) if dtype == DType.F8E8M0 else _narrowing(dtype, saturate))(single)


def rounded_to_odd(x: Value) -> Value:
    """A float64 as a float32 whose last bit records an inexact result, so that a second rounding is still right."""
    nearest = ew.cast(x, F32)
    back = ew.cast(nearest, F64)
    truncated = ew.subtract(ew.bitcast(nearest, I32), ew.cast(ew.less(ew.absolute(x), ew.absolute(back)), I32))
    return ew.where(ew.equal(back, x), nearest, ew.bitcast(ew.bit_or(truncated, 1), F32))


@cache
def _widening(dtype: DType) -> Elementwise:
    wide = dtype.wide
    return Elementwise(f"from_{dtype}", lambda x: x.astype(wide.numpy), conversions.widen, frozenset({dtype}), wide)


@cache
def _narrowing(dtype: DType, saturate: bool, kind: type[Elementwise] = Elementwise) -> Elementwise:
    def meaning(x: Array) -> Array:
        largest = FLOAT_FORMATS[dtype].largest if saturate else None
        return np.asarray(x if largest is None else np.clip(x, -largest, largest)).astype(dtype.numpy)

    if dtype.is_integer:
        formula = partial(conversions.narrow_integer, dtype=dtype)
    else:
        formula = partial(conversions.narrow_float, dtype=dtype, saturate=saturate)
    return kind(f"{'saturate_' * saturate}to_{dtype}", meaning, formula, frozenset({dtype.wide}), dtype)


@cache
def _to_power_of_two(rounding: Rounding, saturate: bool) -> Elementwise:
    def meaning(x: Array) -> Array:
        size = np.abs(x).astype(np.float64)
        inside = np.clip(size, 2.0**-127, 2.0**127)
        fraction, exponent = np.frexp(inside)
        goes_up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[rounding]
        is_nan = np.isnan(size) if saturate else size != inside
        return np.where(is_nan, 255, exponent + goes_up + 126).astype(np.uint8).view(DType.F8E8M0.numpy)

    formula = partial(conversions.narrow_to_power_of_two, rounding=rounding, saturate=saturate)
    label = f"{'saturate_' * saturate}{rounding}_to_{DType.F8E8M0}"
    return Elementwise(label, meaning, formula, frozenset({F32}), DType.F8E8M0)
