"""A complex64 as the uint64 that has its bits, which any operator that only moves elements can take."""

from tensorkiln.core.dtypes import F32, U32, U64
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.arithmetic import shift_left, shift_right
from tensorkiln.ops.primitives import elementwise as ew


def joined(real: Value, imaginary: Value) -> Value:
    low, high = (ew.cast(ew.bitcast(part, U32), U64) for part in (real, imaginary))
    return ew.bit_or(low, shift_left(high, real.graph.constant(32, U64)))


def parts(x: Value) -> list[Value]:
    """The real one and the imaginary one."""
    return [ew.bitcast(ew.cast(bits, U32), F32) for bits in (x, shift_right(x, x.graph.constant(32, U64)))]
