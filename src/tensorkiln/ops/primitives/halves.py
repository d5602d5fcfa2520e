"""The conversions that `precision="half"` puts around the products of a model for a GPU.

A product stays a float32 operator. Its kernel sees that both operands were widened from float16, and multiplies those.
"""

from dataclasses import dataclass, field

import numpy as np

from tensorkiln.core.dtypes import F16, F32, Array
from tensorkiln.kernel import builtins
from tensorkiln.ops.primitives.elementwise import Elementwise

_LEAST_SAFE_PEAK = 2.0**-10
"""Below this, the error of float16's subnormal numbers would begin to show."""
_ROUNDS_TO_INFINITY = 65520


def keep_their_digits(peaks: Array) -> bool:
    """Whether float16 holds, to its full precision, each set of weights whose largest magnitude is one of these."""
    return bool(((peaks == 0) | ((peaks >= _LEAST_SAFE_PEAK) & (peaks < _ROUNDS_TO_INFINITY))).all())


@dataclass(frozen=True, eq=False, repr=False)
class Rounding(Elementwise):
    is_stored: bool = field(kw_only=True)
    """Its readers copy it as it is. Otherwise they round what they read."""


@dataclass(frozen=True, eq=False, repr=False)
class _Widening(Elementwise):
    """It happens wherever it is read, on weights too, so that memory holds only the halves."""

    folds = False


def _rounding(label: str, is_stored: bool) -> Rounding:
    return Rounding(label, lambda x: x.astype(np.float16), builtins.to_half, frozenset({F32}), F16, is_stored=is_stored)


store_as_half = _rounding("store_as_half", is_stored=True)
read_as_half = _rounding("read_as_half", is_stored=False)
from_half = _Widening("from_half", lambda x: x.astype(np.float32), builtins.from_half, frozenset({F16}), F32)
