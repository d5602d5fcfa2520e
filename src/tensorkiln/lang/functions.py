"""The functions that formulas may call."""

from collections.abc import Callable

from tensorkiln.core import symbolic
from tensorkiln.core.dtypes import BOOL
from tensorkiln.core.symbolic import Size
from tensorkiln.kernel import expr as ir
from tensorkiln.lang import calls
from tensorkiln.lang.expr import Expr, Operand, floats, size_of, values


def select(condition: Operand, yes: Operand, no: Operand) -> Expr:
    """`yes` where the condition holds, else `no`. Both are evaluated, so their reads must be in bounds."""
    return Expr(ir.select(values(condition)[0].cast(BOOL), *values(yes, no)))


def _extreme(function: calls.Function, on_sizes: Callable[[Size, Size], Size], a: Operand, b: Operand) -> Expr:
    x, y = size_of(a), size_of(b)
    return Expr(function(*values(a, b)) if x is None or y is None else on_sizes(x, y))


def maximum(a: Operand, b: Operand) -> Expr:
    """NaN if either is."""
    return _extreme(calls.MAXIMUM, symbolic.maximum, a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    """NaN if either is."""
    return _extreme(calls.MINIMUM, symbolic.minimum, a, b)


def atan2(y: Operand, x: Operand) -> Expr:
    return Expr(calls.ATAN2(*floats(y, x)))


def _on_floats(function: calls.Function) -> Callable[[Operand], Expr]:
    return lambda x: Expr(function(*floats(x)))


def _rounding(function: calls.Function) -> Callable[[Operand], Expr]:
    """An integer stays as it is, since a float might not hold it."""

    def rounded(x: Operand) -> Expr:
        (value,), size = values(x), size_of(x)
        return Expr(size if size is not None else function(value) if value.dtype.is_float else value)

    return rounded


floor = _rounding(calls.FLOOR)
round = _rounding(calls.ROUND)
sqrt = _on_floats(calls.SQRT)
exp = _on_floats(calls.EXP)
log = _on_floats(calls.LOG)
sin = _on_floats(calls.SIN)
cos = _on_floats(calls.COS)
tanh = _on_floats(calls.TANH)
sigmoid = _on_floats(calls.SIGMOID)
erf = _on_floats(calls.ERF)
