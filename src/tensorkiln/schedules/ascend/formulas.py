"""Formulas in the vector unit's terms: float32 arithmetic, and selections by one comparison.

A boolean becomes 0 or 1, and an integer a float. Reads and loads are left as they are, but for their type.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.core.dtypes import BOOL, F32, I32, I64
from tensorkiln.core.symbolic import Size
from tensorkiln.kernel.builtins import Builtin
from tensorkiln.kernel.expr import (
    COMPARISONS,
    Constant,
    Expr,
    Guard,
    Index,
    Lookup,
    Opcode,
    Operation,
    Read,
    apply,
    constant,
    not_equal,
    select,
    walk,
)
from tensorkiln.schedules.ascend import maths
from tensorkiln.schedules.ascend.chip import NoAscendForm

_ZERO, _ONE = constant(F32, 0), constant(F32, 1)
_ARITHMETIC = frozenset({Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.NEG, Opcode.MIN, Opcode.MAX, Opcode.SQRT})
_INTEGER_OPERATORS = {
    Opcode.DIV: "// or %",
    Opcode.AND: "&",
    Opcode.OR: "|",
    Opcode.XOR: "^ or ~",
    Opcode.SHL: "<<",
    Opcode.SHR: ">>",
}


@dataclass(frozen=True, eq=False)
class Position(Expr):
    """An index or a size, as a float."""

    size: Size
    dtype = F32

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.size,)

    def rebuilt(self, children: Sequence[Expr], sizes: Sequence[Size]) -> Expr:
        return position(sizes[0])


def position(size: Size) -> Expr:
    return constant(F32, size) if isinstance(size, int) else Position(size)


def in_floats(formula: Expr) -> Expr:
    done: dict[Expr, Expr] = {}
    for node in walk(formula):
        if node.dtype not in (F32, BOOL, I32, I64):
            raise NoAscendForm(f"arithmetic in {node.dtype.value}")
        done[node] = _converted(node, [done[child] for child in node.children])
    return done[formula]


def _converted(node: Expr, operands: Sequence[Expr]) -> Expr:
    match node:
        case Constant():
            return constant(F32, node.value)
        case Index() | Position():
            return position(node.size)
        case Read():
            return Read(F32, node.tensor, node.indices)
        case Operation():
            return _operation(node, operands)
        case Builtin() if node.name in maths.INSTRUCTIONS:
            return Builtin(F32, node.name, tuple(operands))
        case Builtin() if node.name in maths.COMPOSED:
            return _composed(node.name, operands)
        case Builtin():
            raise NoAscendForm(f"the function {node.name}")
        case Lookup():
            raise NoAscendForm("a read at an index from data")
        case Guard():
            raise NoAscendForm("a boundary inside a reduction or across several axes, as in a window's gradient,")
    raise NoAscendForm(f"a formula with a {type(node).__name__.lower()}")


def _composed(name: str, operands: Sequence[Expr]) -> Expr:
    """The operands are converted already, and converting again changes nothing."""
    return in_floats(maths.COMPOSED[name](*operands))


def _operation(node: Operation, operands: Sequence[Expr]) -> Expr:
    match node.opcode, operands:
        case opcode, (a, b) if opcode in COMPARISONS:
            if all(isinstance(side, Index | Constant) and side.dtype == I64 for side in node.operands):
                # The difference is rounded, and not each side, so the outcome is right at any size.
                first, second = map(_size_of, node.operands)
                a, b = position(first - second), _ZERO
            return select(apply(opcode, a, b), _ONE, _ZERO)
        case Opcode.SELECT, (condition, yes, no):
            return select(_comparison(condition), yes, no)
        case Opcode.CAST, (x,):
            return maths.truncate(x) if node.operands[0].dtype.is_float and node.dtype.is_integer else x
        case Opcode.FMA, (a, b, c):
            return a * b + c
        case Opcode.AND, (a, b) if node.dtype == BOOL:
            return a * b
        case Opcode.OR, (a, b) if node.dtype == BOOL:
            return maths.maximum(a, b)
        case Opcode.XOR, (a, b) if node.dtype == BOOL:
            return maths.absolute(a - b)
        case opcode, _ if opcode in _ARITHMETIC or (opcode == Opcode.DIV and node.dtype == F32):
            return apply(opcode, *operands)
    raise NoAscendForm(f"{_INTEGER_OPERATORS.get(node.opcode, node.opcode.value)} on {node.dtype.value}")


def _size_of(node: Expr) -> Size:
    assert isinstance(node, Index | Constant)
    return node.size if isinstance(node, Index) else int(node.value)


def _comparison(flag: Expr) -> Expr:
    match flag:
        case Operation(opcode=Opcode.SELECT, operands=(comparison, yes, no)) if yes is _ONE and no is _ZERO:
            return comparison
    return not_equal(flag, 0)
