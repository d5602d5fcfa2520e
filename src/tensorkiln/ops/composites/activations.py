"""The activation functions that have no primitive of their own."""

from tensorkiln.core.dtypes import F64
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.transcendental import expm1, log1p
from tensorkiln.ops.primitives import elementwise as ew


def relu(x: Value) -> Value:
    return ew.maximum(x, 0)


def clip(x: Value, low: Value | float | None, high: Value | float | None) -> Value:
    """Where the bounds cross, the upper one wins."""
    x = x if low is None else ew.maximum(x, low)
    return x if high is None else ew.minimum(x, high)


def leaky_relu(x: Value, slope: Value | float) -> Value:
    return ew.where(ew.less(x, 0), ew.multiply(x, slope), x)


def elu(x: Value, alpha: float) -> Value:
    return ew.where(ew.less(x, 0), ew.multiply(expm1(x), alpha), x)


def celu(x: Value, alpha: float) -> Value:
    return ew.where(ew.less(x, 0), ew.multiply(expm1(ew.divide(x, alpha)), alpha), x)


def hard_sigmoid(x: Value, slope: float, offset: float) -> Value:
    return clip(ew.add(ew.multiply(x, slope), offset), 0, 1)


def softplus(x: Value) -> Value:
    """`log(1 + exp(x))`, written so that the exponential cannot overflow."""
    return ew.add(relu(x), log1p(ew.exp(ew.negate(ew.absolute(x)))))


def softsign(x: Value) -> Value:
    return ew.divide(x, ew.add(ew.absolute(x), 1))


def mish(x: Value) -> Value:
    return ew.multiply(x, ew.tanh(softplus(x)))


def swish(x: Value, alpha: float = 1.0) -> Value:
    return ew.multiply(x, ew.sigmoid(x if alpha == 1 else ew.multiply(x, alpha)))


def shrink(x: Value, threshold: float, bias: float) -> Value:
    """Zero within the threshold, and moved towards zero by the bias outside it."""
    real = x if x.dtype.is_float else ew.cast(x, F64)
    above = ew.where(ew.less(threshold, real), ew.subtract(real, bias), 0)
    return ew.cast(ew.where(ew.less(real, -threshold), ew.add(real, bias), above), x.dtype)
