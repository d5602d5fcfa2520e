"""The kernel language: write an operator once, as an algorithm and, if you like, a schedule.

The names in `__all__` are public, and docs/lang.md describes them. The modules below this one are internal.
"""

from tensorkiln.kernel.schedule import ScheduleError
from tensorkiln.lang.bound import BoundOperator, Kernel
from tensorkiln.lang.expr import Expr
from tensorkiln.lang.external import external
from tensorkiln.lang.functions import (
    atan2,
    cos,
    erf,
    exp,
    floor,
    log,
    maximum,
    minimum,
    round,
    select,
    sigmoid,
    sin,
    sqrt,
    tanh,
)
from tensorkiln.lang.inputs import Input
from tensorkiln.lang.operators import Operator, operator
from tensorkiln.lang.reductions import argmax, argmin, max, min, reduce, sum
from tensorkiln.lang.schedule import Schedule, StageSchedule
from tensorkiln.lang.stages import extend, stage
from tensorkiln.lang.tensor import Tensor
from tensorkiln.lang.updates import update

__all__ = [
    "BoundOperator",
    "Expr",
    "Input",
    "Kernel",
    "Operator",
    "Schedule",
    "ScheduleError",
    "StageSchedule",
    "Tensor",
    "argmax",
    "argmin",
    "atan2",
    "cos",
    "erf",
    "exp",
    "extend",
    "external",
    "floor",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "operator",
    "reduce",
    "round",
    "select",
    "sigmoid",
    "sin",
    "sqrt",
    "stage",
    "sum",
    "tanh",
    "update",
]
