"""The kernel language: write an operator once, as an algorithm and, if you like, a schedule.

The names in `__all__` are public, and docs/lang.md describes them. The modules below this one are internal.
"""

from tensorkiln.kernel.schedule import ScheduleError
from tensorkiln.lang.bound import BoundOperator, Input, Kernel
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
from tensorkiln.lang.operators import Operator, operator
from tensorkiln.lang.schedule import Schedule, StageSchedule
from tensorkiln.lang.stages import extend, max, min, stage, sum
from tensorkiln.lang.tensor import Tensor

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
    "round",
    "select",
    "sigmoid",
    "sin",
    "sqrt",
    "stage",
    "sum",
    "tanh",
]
