"""Symbolic sizes that pass through floating point, as in `int(floor(float(height) * 0.5))`.

Exporters write scaled shapes this way. The floats are followed in fixed point, as long as every step is exact.
"""

import math

import numpy as np

from tensorkiln.core.dtypes import F32, F64, Array, DType
from tensorkiln.core.indexing import is_static
from tensorkiln.core.symbolic import Size, at_most, terms_of
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.movement import Concat
from tensorkiln.ops.primitives.reindex import Reindex

_ONE = 1 << 10
"""The fixed-point unit."""
_EXACT_IN_FLOAT32 = 1 << 24
_LONGEST_CHAIN = 24
"""A "same" padding takes about a dozen steps."""
_MOST_ELEMENTS = 16
_ARITHMETIC = (ew.add, ew.subtract, ew.multiply, ew.divide, ew.maximum, ew.minimum)


def truncated_sizes(x: Value, dtype: DType) -> Value | None:
    """A float tensor cast to an integer type, if that gives known sizes."""
    follower = _Follower()
    whole = follower.rounded_down(x, 1, _LONGEST_CHAIN)
    if whole is None:
        return None
    # A cast rounds towards zero, which is down unless the number is negative and not whole.
    if not all(at_most(0, size) for size in whole.flat):
        negated = follower.rounded_down(x, -1, _LONGEST_CHAIN)
        if negated is None or any(size != 0 for size in _objects(whole + negated).flat):
            return None
    for size in follower.seen:
        mantissa = size // math.gcd(_ONE, *terms_of(size).values())
        for margin in (_EXACT_IN_FLOAT32 - mantissa, _EXACT_IN_FLOAT32 + mantissa):
            x.graph.require(margin, f"the size {mantissa} is too large to pass through float32")
    return x.graph.sizes(whole, dtype)


def _objects(sizes: Size | Array) -> Array:
    """NumPy gives a bare element for arithmetic on arrays of rank 0."""
    return np.array(sizes, object)


def _exactly_divided(numerators: Array, divisors: Array | int) -> Array | None:
    return None if any(_objects(numerators % divisors).ravel() != 0) else _objects(numerators // divisors)


class _Follower:
    def __init__(self) -> None:
        self.seen: list[Size] = []
        """Every fixed-point number on the way. Each must fit a mantissa."""
        self._followed: dict[Value, Array | None] = {}

    def rounded_down(self, x: Value, sign: int, depth: int) -> Array | None:
        """`floor(sign * x)`. A last division need not be exact, as it never rounds across a whole number."""
        if x.op is ew.divide and (divisor := x.operands[1].scalar) and divisor > 0 and divisor % 1 == 0:
            x, unit = x.operands[0], _ONE * int(divisor)
        else:
            unit = _ONE
        numerators = self.fixed_point(x, depth)
        return None if numerators is None else _objects(sign * numerators // unit)

    def fixed_point(self, x: Value, depth: int) -> Array | None:
        if x not in self._followed:
            is_small = isinstance(x.type.elements, int) and x.type.elements <= _MOST_ELEMENTS
            result = self._followed[x] = self._follow(x, depth - 1) if depth and is_small else None
            self.seen += [] if result is None else result.flat
        return self._followed[x]

    def _follow(self, x: Value, depth: int) -> Array | None:
        if x.data is not None:
            scaled = x.data.astype(np.float64) * _ONE
            is_exact = (np.abs(x.data) < _EXACT_IN_FLOAT32).all() and (scaled % 1 == 0).all()
            return _objects(np.asarray(scaled, np.int64)) if is_exact else None
        if x.op in (ew.cast_to(F32), ew.cast_to(F64)):
            sizes = x.operands[0].known_sizes
            return None if sizes is None else _objects(sizes * _ONE)
        if x.op in (ew.floor, ew.ceil):
            sign = 1 if x.op is ew.floor else -1
            whole = self.rounded_down(x.operands[0], sign, depth)
            return None if whole is None else _objects(whole * sign * _ONE)
        if x.op not in _ARITHMETIC and not isinstance(x.op, Reindex | Concat):
            return None
        operands = [known for operand in x.operands if (known := self.fixed_point(operand, depth)) is not None]
        if len(operands) < len(x.operands):
            return None
        if x.op is ew.multiply:
            return _exactly_divided(_objects(operands[0] * operands[1]), _ONE)
        if x.op is ew.divide:
            divisors = operands[1].ravel().tolist()
            is_plain = is_static(divisors) and min(divisors) > 0
            return _exactly_divided(_objects(operands[0] * _ONE), operands[1]) if is_plain else None
        if x.op in (ew.maximum, ew.minimum):
            # Taken out first, the unit stays a factor that a later division can cancel.
            unit = math.gcd(
                _ONE, *(factor for each in operands for size in each.flat for factor in terms_of(size).values())
            )
            extremes = x.op.evaluate_sizes(*(_objects(each // unit) for each in operands))
            return None if extremes is None else _objects(extremes * unit)
        return x.op.evaluate_sizes(*operands)
