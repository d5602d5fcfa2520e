"""Positions that are used as values and differ between lanes, as vector arithmetic."""

from __future__ import annotations

from functools import reduce

from tensorkiln.core.dtypes import I32, I64, DType
from tensorkiln.core.symbolic import (
    Atom,
    Binary,
    Maximum,
    Minimum,
    Remainder,
    Size,
    Symbol,
    from_terms,
    highest,
    lowest,
    terms_of,
)
from tensorkiln.kernel.expr import Expr, Index, Opcode, apply


def fits_int32(size: Size) -> bool:
    return I32.limits[0] <= lowest(size) and highest(size) <= I32.limits[1]


def as_arithmetic(size: Size, lane: Symbol) -> Expr:
    """An int64 value in which, as far as there are instructions for it, each `Index` is the lane or ignores it."""
    return _sum(size, lane, I32 if fits_int32(size) else I64).cast(I64)


def _sum(size: Size, lane: Symbol, dtype: DType) -> Expr:
    """It wraps around, so its terms need not fit the type."""
    terms = terms_of(size)
    moving = {atoms: [atom for atom in atoms if lane in atom.symbols] for atoms in terms}
    total = Index(from_terms({atoms: factor for atoms, factor in terms.items() if not moving[atoms]})).cast(dtype)
    for atoms, factor in terms.items():
        if moving[atoms]:
            scale = Index(from_terms({tuple(atom for atom in atoms if atom not in moving[atoms]): factor})).cast(dtype)
            total = total + reduce(Expr.__mul__, (_atom(atom, lane).cast(dtype) for atom in moving[atoms]), scale)
    return total


def _atom(atom: Atom, lane: Symbol) -> Expr:
    if not isinstance(atom, Binary):
        return Index(atom)
    left, right = atom.left, atom.right
    dtype = I32 if fits_int32(left) and fits_int32(right) else I64
    if isinstance(atom, Minimum | Maximum):
        opcode = Opcode.MIN if isinstance(atom, Minimum) else Opcode.MAX
        return apply(opcode, _sum(left, lane, dtype), _sum(right, lane, dtype))
    if isinstance(right, int) and right.bit_count() == 1 and fits_int32(right):
        is_remainder = isinstance(atom, Remainder)
        return _sum(left, lane, I32) & right - 1 if is_remainder else _sum(left, lane, dtype) >> right.bit_length() - 1
    if isinstance(right, int) and lowest(left) >= 0:
        whole = _sum(left, lane, dtype)
        return whole - whole / right * right if isinstance(atom, Remainder) else whole / right
    return Index(atom)
