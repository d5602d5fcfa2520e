"""Indices as values. The scalar unit works out a tile's first column exactly, and the vector unit the others."""

from __future__ import annotations

from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Atom, Binary, Maximum, Minimum, Quotient, Size, symbols_of, terms_of
from tensorkiln.schedules.ascend.chip import NoAscendForm
from tensorkiln.schedules.ascend.tiles import Converted, VectorOp
from tensorkiln.schedules.ascend.values import Operand, TileValues, Value


def position_value(values: TileValues, size: Size) -> Operand:
    if (column := values.frame.column) is None or column not in symbols_of(size):
        return _first_column(values, size)
    if (slope := stride_along(size, column)) is not None:
        return _ramp(values, size, slope)
    if isinstance(size, Atom):
        return _atom(values, size)
    total: Operand = float(terms_of(size).get((), 0))
    for monomial, factor in terms_of(size).items():
        term: Operand = float(factor)
        for atom in monomial:
            term = values.apply(VectorOp.MUL, term, position_value(values, atom))
        total = values.apply(VectorOp.ADD, total, term) if monomial else total
    return total


def _first_column(values: TileValues, size: Size) -> Operand:
    if values.frame.row not in symbols_of(size):
        return Converted(size)
    return values.by_row(VectorOp.FILL, False, lambda row: (Converted(values.frame.in_row(size, row)),))


def _ramp(values: TileValues, first: Size, slope: Size) -> Value:
    steps = values.iota if slope == 1 else values.apply(VectorOp.MUL, values.iota, _first_column(values, slope))
    return values.apply(VectorOp.ADD, steps, _first_column(values, first))


def _atom(values: TileValues, atom: Atom) -> Value:
    column = values.frame.column
    assert column and isinstance(atom, Binary)
    if isinstance(atom, Minimum | Maximum):
        op = VectorOp.MIN if isinstance(atom, Minimum) else VectorOp.MAX
        return values.apply(op, position_value(values, atom.left), position_value(values, atom.right))
    if (slope := stride_along(atom.left, column)) is None or column in symbols_of(atom.right):
        raise NoAscendForm("a quotient or remainder of indices whose dividend does not rise evenly along the last axis")
    # Only what is left after the first column's whole quotient is divided in floats. The half keeps the quotient
    # clear of whole numbers, where a division that is off by an ulp would round down too far.
    rest, divisor = _ramp(values, atom.left % atom.right, slope), _first_column(values, atom.right)
    quotient = values.apply(VectorOp.FLOOR, values.apply(VectorOp.DIV, values.apply(VectorOp.ADD, rest, 0.5), divisor))
    if isinstance(atom, Quotient):
        return values.apply(VectorOp.ADD, quotient, _first_column(values, atom))
    return values.apply(VectorOp.SUB, rest, values.apply(VectorOp.MUL, quotient, divisor))
