"""Expressions as users write them: indices and values behind one set of operators, with types promoted."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.core.dtypes import BOOL, I64, NATIVE_TYPES, DType
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Polynomial, Size, at_most, terms_of
from tensorkiln.kernel import expr as ir
from tensorkiln.lang import calls
from tensorkiln.lang.tracing import SizesNeeded, Trace

Operand: TypeAlias = "Expr | float"
Node: TypeAlias = ir.Expr | Size | float
_LONGEST_PRODUCT = 8
"""A float's whole power up to this is multiplied out."""
_SPLIT_BITS = 20


class Expr:
    """An index, a symbolic size or a value, inside a formula."""

    __array_ufunc__ = None  # So that NumPy's scalars defer to the reflected operators.

    def __init__(self, node: ir.Expr | Size) -> None:
        self._node = node

    @property
    def dtype(self) -> np.dtype[Any]:
        return values(self)[0].dtype.numpy

    def astype(self, dtype: DTypeLike) -> Expr:
        """As a cast in C: a float is cut towards zero, and must fit."""
        return Expr(values(self)[0].cast(native_type(dtype)))

    def __add__(self, other: Operand) -> Expr:
        return _arithmetic(operator.add, self, other)

    def __radd__(self, other: Operand) -> Expr:
        return _arithmetic(operator.add, other, self)

    def __sub__(self, other: Operand) -> Expr:
        return _arithmetic(operator.sub, self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return _arithmetic(operator.sub, other, self)

    def __mul__(self, other: Operand) -> Expr:
        return _arithmetic(operator.mul, self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return _arithmetic(operator.mul, other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return Expr(operator.truediv(*floats(self, other)))

    def __rtruediv__(self, other: Operand) -> Expr:
        return Expr(operator.truediv(*floats(other, self)))

    def __floordiv__(self, other: Operand) -> Expr:
        return _divided(self, other)[0]

    def __rfloordiv__(self, other: Operand) -> Expr:
        return _divided(other, self)[0]

    def __mod__(self, other: Operand) -> Expr:
        return _divided(self, other)[1]

    def __rmod__(self, other: Operand) -> Expr:
        return _divided(other, self)[1]

    def __pow__(self, other: Operand) -> Expr:
        exponent = node_of(other)
        if isinstance(exponent, int) and exponent >= 0 and (exponent <= _LONGEST_PRODUCT or self.dtype.kind != "f"):
            return _multiplied_out(self, exponent)
        return Expr(calls.POWER(*floats(self, other)))

    def __rpow__(self, other: Operand) -> Expr:
        return Expr(calls.POWER(*floats(other, self)))

    def __neg__(self) -> Expr:
        return Expr(-self._node if is_index(self._node) else -numbers(self)[0])

    def __abs__(self) -> Expr:
        return Expr(calls.ABSOLUTE(*numbers(self)))

    def __lt__(self, other: Operand) -> Expr:
        return _compared(operator.lt, self, other)

    def __le__(self, other: Operand) -> Expr:
        return _compared(operator.le, self, other)

    def __gt__(self, other: Operand) -> Expr:
        return _compared(operator.gt, self, other)

    def __ge__(self, other: Operand) -> Expr:
        return _compared(operator.ge, self, other)

    def __eq__(self, other: Operand) -> Expr:  # type: ignore[override]
        return _compared(operator.eq, self, other, ir.equal)

    def __ne__(self, other: Operand) -> Expr:  # type: ignore[override]
        return _compared(operator.ne, self, other, ir.not_equal)

    def __and__(self, other: Operand) -> Expr:
        return Expr(operator.and_(*_bits(self, other)))

    def __or__(self, other: Operand) -> Expr:
        return Expr(operator.or_(*_bits(self, other)))

    def __xor__(self, other: Operand) -> Expr:
        return Expr(operator.xor(*_bits(self, other)))

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Expr:
        return Expr(~_bits(self)[0])

    def __lshift__(self, count: Operand) -> Expr:
        return _shifted(operator.lshift, self, count)

    def __rlshift__(self, other: Operand) -> Expr:
        return _shifted(operator.lshift, other, self)

    def __rshift__(self, count: Operand) -> Expr:
        return _shifted(operator.rshift, self, count)

    def __rrshift__(self, other: Operand) -> Expr:
        return _shifted(operator.rshift, other, self)

    def __index__(self) -> int:
        return self._node if isinstance(self._node, int) else self._unknown()

    def __float__(self) -> float:
        return float(self.__index__())

    def __bool__(self) -> bool:
        return bool(self._node.value if isinstance(self._node, ir.Constant) else self.__index__())

    def __repr__(self) -> str:
        return str(self._node) if is_index(self._node) else f"<Expr {self.dtype}>"

    def _unknown(self) -> NoReturn:
        (value,) = values(self)
        reads_data = any(isinstance(node, ir.Read) for node in ir.walk(value))
        if reads_data or not value.symbols or not value.symbols.isdisjoint(Trace.current().variables):
            raise ModelError(
                "Python cannot use an index or an element, which are known only when the kernel runs; "
                "write lang.select for `if`, & and | for `and` and `or`, and lang's functions for those of math"
            )
        names = ", ".join(sorted(symbol.name for symbol in value.symbols))
        raise SizesNeeded(f"the definition uses the value of the size {names}, so that must be fixed", value.symbols)


def native_type(dtype: DTypeLike) -> DType:
    by_name = {native.value: native for native in NATIVE_TYPES}
    try:
        return by_name[np.dtype(dtype).name]
    except (KeyError, TypeError):
        raise ModelError(f"formulas compute in {', '.join(by_name)}, and not in {dtype!r}") from None


def node_of(operand: object) -> Node:
    if isinstance(operand, Expr):
        return operand._node
    number = operand.item() if isinstance(operand, np.generic) else operand
    if not isinstance(number, int | float):
        raise ModelError(f"a formula holds numbers, indices and elements such as x[i], but got {operand!r}")
    if isinstance(number, int) and number.bit_length() > 64:
        raise ModelError(f"an int of {number.bit_length()} bits fits no integer type; write it as a float")
    return number


def is_index(node: Node) -> bool:
    return isinstance(node, Polynomial) or type(node) is int


def size_of(operand: object) -> Size | None:
    """The operand in the integer algebra, if it is made from indices and sizes alone."""
    node = node_of(operand)
    return node if isinstance(node, Polynomial | int) and is_index(node) else None


def shown(size: Size) -> int | Expr:
    return size if isinstance(size, int) else Expr(size)


def values(*operands: object, at_least_float: bool = False) -> list[ir.Expr]:
    """The operands in one type. A float wins over an integer of any width, and a Python number adapts."""
    nodes = [ir.Index(node) if isinstance(node, Polynomial) else node for node in map(node_of, operands)]
    dtypes = [node.dtype for node in nodes if isinstance(node, ir.Expr)]
    if float_types := [dtype for dtype in dtypes if dtype.is_float]:
        dtype = max(float_types, key=lambda dtype: dtype.bytes)
    elif at_least_float or any(isinstance(node, float) for node in nodes):
        dtype = Trace.current().float_type
    else:
        dtype = DType(np.result_type(bool, *(dtype.numpy for dtype in dtypes)).name)
        dtype = I64 if dtype == BOOL and any(type(node) is int for node in nodes) else dtype
    low, high = dtype.limits
    if misfits := [node for node in nodes if isinstance(node, int) and not low <= node <= high]:
        raise ModelError(f"{misfits[0]} does not fit {dtype.value}; widen the other operand with astype")
    return [node.cast(dtype) if isinstance(node, ir.Expr) else ir.constant(dtype, node) for node in nodes]


def same_type(operand: object, dtype: DType, what: str) -> ir.Expr:
    """The operand in this type, if promotion takes it there. An index fits any integer type, as a number does."""
    node = node_of(operand)
    if isinstance(node, Polynomial) and dtype.is_integer:
        return ir.Index(node).cast(dtype)
    if (value := values(Expr(ir.constant(dtype, 0)), operand)[1]).dtype != dtype:
        raise ModelError(f"{what} must be {dtype.value}, not {value.dtype.value}; convert it with astype")
    return value


def floats(*operands: object) -> list[ir.Expr]:
    return values(*operands, at_least_float=True)


def numbers(*operands: object) -> list[ir.Expr]:
    """Booleans count as 0 and 1."""
    return [value.cast(I64) if value.dtype == BOOL else value for value in values(*operands)]


def _bits(*operands: object) -> list[ir.Expr]:
    typed = values(*operands)
    if typed[0].dtype.is_float:
        raise ModelError("&, |, ^, ~ and shifts take booleans or integers; put comparisons in brackets")
    return typed


def _shifted(shift: Callable[[ir.Expr, ir.Operand], ir.Expr], x: Operand, count: Operand) -> Expr:
    """As in NumPy, a computed count that is negative or too large shifts out every bit. An index widens nothing."""
    places = size_of(count)
    if isinstance(x, Expr) and places is not None:
        (value,), (by,) = _bits(Expr(numbers(x)[0])), values(count)
    else:
        value, by = _bits(*map(Expr, numbers(x, count)))
    last = value.dtype.bits - 1
    if places is not None and at_most(0, places) and at_most(places, last):
        return Expr(shift(value, places if isinstance(places, int) else by.cast(value.dtype)))
    if isinstance(places, int):
        raise ModelError(f"a shift of {value.dtype.value} must be by an int from 0 to {last}")
    is_within = (by >= 0) & (by <= last)
    return Expr(ir.select(is_within, shift(value, by.cast(value.dtype) & last), shift(shift(value, last), 1)))


def _arithmetic(apply: Callable[[Any, Any], Any], a: Operand, b: Operand) -> Expr:
    sizes = size_of(a), size_of(b)
    if None not in sizes and _can_be_split(size := apply(*sizes)):
        return Expr(size)
    return Expr(apply(*numbers(a, b)))


def _can_be_split(size: Size) -> bool:
    """Splitting a loop multiplies its index's coefficients, which must fit int64. A hash of an index is a value."""
    variables = Trace.current().variables
    return all(
        factor.bit_length() + _SPLIT_BITS * sum(not atom.symbols.isdisjoint(variables) for atom in monomial) < 63
        for monomial, factor in terms_of(size).items()
    )


def _compared(
    holds: Callable[[Any, Any], Any], a: Expr, b: Operand, formula: Callable[[ir.Expr, ir.Expr], ir.Expr] | None = None
) -> Expr:
    """What can be proved of two sizes is a constant, so that an `assert` on shapes need not fix them."""
    x, y = size_of(a), size_of(b)
    if x is not None and y is not None:
        possible = {-1: not at_most(y, x), 0: not (at_most(x + 1, y) or at_most(y + 1, x)), 1: not at_most(x, y)}
        if len(outcomes := {holds(sign, 0) for sign, may_be in possible.items() if may_be}) == 1:
            return Expr(ir.constant(BOOL, outcomes.pop()))
    return Expr((formula or holds)(*values(a, b)))


def _multiplied_out(x: Expr, exponent: int) -> Expr:
    if exponent <= 1:
        return x if exponent else Expr(ir.constant(numbers(x)[0].dtype, 1))
    root = _multiplied_out(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _divided(a: Operand, b: Operand) -> tuple[Expr, Expr]:
    """As Python's `divmod`, but that an integer over zero gives zeros."""
    size, divisor = size_of(a), size_of(b)
    if size is not None and divisor is not None and divisor != 0 and at_most(0, divisor):
        return Expr(size // divisor), Expr(size % divisor)
    x, y = numbers(a, b)
    if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1 and x.dtype.is_integer:
        return Expr(x >> divisor.bit_length() - 1), Expr(x & divisor - 1)
    quotient = calls.FLOOR(x / y) if x.dtype.is_float else x / y
    if x.dtype.is_integer and x.dtype.is_signed:
        rest = x - quotient * y
        quotient = quotient - (ir.not_equal(rest, 0) & ir.not_equal(y, 0) & ((rest < 0) ^ (y < 0))).cast(x.dtype)
    rest = x - quotient * y
    return Expr(quotient), Expr(rest if x.dtype.is_float else ir.select(ir.equal(y, 0), 0, rest))
