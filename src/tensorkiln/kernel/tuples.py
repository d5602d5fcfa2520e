"""Tuples: the several values that one element of a reduction may hold, such as a maximum and its position.

A tuple is an expression, so whatever moves, inlines or bounds a formula treats it as any other. In memory its parts
lie in the planes of one buffer, as *words* of one type, so a kernel still writes a single buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln.core.dtypes import DType
from tensorkiln.core.symbolic import Size
from tensorkiln.kernel.expr import Application, Expr


@dataclass(frozen=True, eq=False)
class Tuple(Application):
    """Only ever the whole of a reduction's term or of a stored value. Its `dtype` is that of the words."""

    dtype: DType
    operands: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Part(Application):
    """One value of the tuple that a read gives. It vanishes when lowering puts a `Tuple` in place of that read."""

    dtype: DType
    number: int
    operands: tuple[Expr, ...]

    def rebuilt(self, children: Sequence[Expr], sizes: Sequence[Size]) -> Expr:
        return part(children[0], self.number, self.dtype)


def tuple_of(*parts: Expr) -> Expr:
    """A single value is its own tuple. The words are of the parts' type, or else integers as wide as the widest."""
    if len(parts) == 1:
        return parts[0]
    word, *others = dtypes = {each.dtype for each in parts}
    return Tuple(integer_like(max(dtypes, key=lambda dtype: dtype.bytes)) if others else word, parts)


def parts_of(value: Expr) -> tuple[Expr, ...]:
    return value.operands if isinstance(value, Tuple) else (value,)


def each_part(change: Callable[[Expr], Expr], value: Expr) -> Expr:
    return tuple_of(*map(change, parts_of(value)))


def part(whole: Expr, number: int, dtype: DType) -> Expr:
    """A value of this type from a tuple, which may hold it as a word."""
    if not isinstance(whole, Tuple):
        return Part(dtype, number, (whole,))
    held = whole.operands[number]
    if held.dtype == dtype:
        return held
    return held.cast(integer_like(dtype)).bitcast(dtype) if dtype.is_float else held.cast(dtype)


def as_word(value: Expr, word: DType) -> Expr:
    """What `part` gets the value back from, bit for bit."""
    if value.dtype == word:
        return value
    return (value.bitcast(integer_like(value.dtype)) if value.dtype.is_float else value).cast(word)


def integer_like(dtype: DType) -> DType:
    return DType(f"int{8 * dtype.bytes}")
