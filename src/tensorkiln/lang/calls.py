"""Calls of elementary functions. They stay whole until gradients have been taken, and are then spelled out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln.kernel.algorithm import greater, lesser
from tensorkiln.kernel.expr import Application, Expr, constant, equal, select, transform
from tensorkiln.ops.primitives import elementwise as ew


@dataclass(frozen=True, eq=False)
class Function:
    formula: Callable[..., Expr]
    slopes: Callable[..., Sequence[Expr | None]]
    """Given the result and the operands: the partial derivative for each operand, or None where it is zero."""

    def __call__(self, *operands: Expr) -> Expr:
        return Call(self, operands)


@dataclass(frozen=True, eq=False)
class Call(Application):
    function: Function
    operands: tuple[Expr, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "dtype", self.operands[0].dtype)


def spelled_out(formula: Expr) -> Expr:
    return transform(formula, lambda node: node.function.formula(*node.operands) if isinstance(node, Call) else node)


def _share(wins: Expr, a: Expr, b: Expr) -> Expr:
    """At a tie each operand gets half of the gradient, as in PyTorch."""
    return select(equal(a, b), constant(a.dtype, 0.5), wins.cast(a.dtype))


def _power_slopes(y: Expr, base: Expr, exponent: Expr) -> Sequence[Expr]:
    along_base = select(equal(exponent, 0), 0, exponent * POWER(base, exponent - 1))
    return along_base, select(equal(base, 0) & (exponent >= 0), 0, y * LOG(base))


ABSOLUTE = Function(ew.absolute.formula, lambda y, x: [(x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)])
MAXIMUM = Function(greater, lambda y, a, b: [_share(a > b, a, b), _share(b > a, a, b)])
MINIMUM = Function(lesser, lambda y, a, b: [_share(a < b, a, b), _share(b < a, a, b)])
FLOOR = Function(ew.floor.formula, lambda y, x: [None])
ROUND = Function(ew.round_even.formula, lambda y, x: [None])
SQRT = Function(ew.sqrt.formula, lambda y, x: [0.5 / y])
EXP = Function(ew.exp.formula, lambda y, x: [y])
LOG = Function(ew.log.formula, lambda y, x: [1 / x])
POWER = Function(ew.power.formula, _power_slopes)
SIN: Function = Function(ew.sin.formula, lambda y, x: [COS(x)])
COS: Function = Function(ew.cos.formula, lambda y, x: [-SIN(x)])
ATAN2 = Function(ew.atan2.formula, lambda _, y, x: [x / (x * x + y * y), -y / (x * x + y * y)])
TANH = Function(ew.tanh.formula, lambda y, x: [1 - y * y])
SIGMOID = Function(ew.sigmoid.formula, lambda y, x: [y * (1 - y)])
ERF = Function(ew.erf.formula, lambda y, x: [2 / math.sqrt(math.pi) * EXP(-x * x)])
