"""Which sums are matrix products, and which of their operands the cube unit can read as they lie."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import permutations
from typing import NamedTuple

from tensorkiln.core.dtypes import F16, F32
from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Symbol, at_most
from tensorkiln.kernel.expr import Expr, Load, Opcode, Operation


class Factors(NamedTuple):
    left: Expr
    right: Expr
    row: Symbol
    column: Symbol
    depth: Symbol


def as_product(term: Expr, kept: Sequence[Symbol], reduced: Sequence[Symbol]) -> Factors | None:
    """The last axes that can be the row and the column are. Any other kept ones make a batch."""
    factors = _factors(term) if term.dtype == F32 else []
    for column, row in permutations(reversed(kept), 2):
        sides = [[each for each in factors if (column in each.symbols) == is_right] for is_right in (False, True)]
        if all(sides):
            left, right = (reduce(operator.mul, side) for side in sides)
            shared = [axis for axis in reduced if axis in left.symbols & right.symbols]
            if shared and row in left.symbols - right.symbols:
                return Factors(left, right, row, column, shared[-1])
    return None


def _factors(term: Expr) -> list[Expr]:
    """A square stays whole, so that a high power is not spelled out."""
    match term:
        case Operation(opcode=Opcode.MUL, operands=(a, b)) if a is not b:
            return _factors(a) + _factors(b)
    return [term]


def is_matrix(load: Load, side: Symbol, depth: Symbol) -> bool:
    """The terms must be consecutive. Only float16 can be transposed on its way in, and so lie the other way."""
    across, along = stride_along(load.offset, side), stride_along(load.offset, depth)
    if across is None or along is None:
        return False
    return (along == 1 and at_most(0, across)) or (load.buffer.dtype == F16 and across == 1 and at_most(0, along))
