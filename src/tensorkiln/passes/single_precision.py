"""Keeps float64 out of a graph for a GPU, where it is slow or emulated. `kernel.single_maths` does so for formulas."""

import numpy as np

from tensorkiln.core.dtypes import F32, F64, I32
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.conversions import rounded_to_odd


def round_integers_directly(value: Value) -> Value | None:
    """On its way to a narrow float, a wide integer is rounded to odd. That needs no float64."""
    if value.op is not ew.where or value.operands[1].op is not ew.cast_to(F32):
        return None
    (wide,) = value.operands[1].operands
    if wide.op is not ew.cast_to(F64) or not wide.operands[0].dtype.is_integer or rounded_to_odd(wide) is not value:
        return None
    (x,) = wide.operands
    highest_convertible = float(np.nextafter(np.float32(x.dtype.limits[1]), np.float32(0)))
    near = ew.minimum(ew.cast(x, F32), highest_convertible)
    back = ew.cast(near, x.dtype)
    overshoots = ew.where(ew.less(x, 0), ew.less(back, x), ew.less(x, back))
    truncated = ew.subtract(ew.bitcast(near, I32), ew.cast(overshoots, I32))
    return ew.where(ew.equal(back, x), near, ew.bitcast(ew.bit_or(truncated, 1), F32))
