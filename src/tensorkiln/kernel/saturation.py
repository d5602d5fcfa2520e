"""Saturating arithmetic on unsigned integers, which users write as a clamp of a wider sum or difference.

It is rewritten in the narrow type, as `min(a, ~b) + b` and `max(a, b) - b`. clang makes one instruction of each, such
as `paddusb` or `uqsub`. It finds signed saturation, averages and widening products by itself.
"""

from __future__ import annotations

from tensorkiln.core.dtypes import DType
from tensorkiln.kernel.expr import Constant, Expr, Opcode, Operation, apply, constant, transform


def narrowed(formula: Expr) -> Expr:
    return transform(formula, _narrowed)


def _narrowed(node: Expr) -> Expr:
    match node:
        case Operation(Opcode.CAST, dtype, (wide,)) if (narrow := _before_widening(wide)) is not None:
            return narrow if narrow.dtype == dtype else node
        case Operation(Opcode.MIN | Opcode.MAX as opcode, dtype, (Constant(value=limit), value)) if dtype.is_integer:
            result = _clamped(opcode, limit, value)
            return node if result is None else result.cast(dtype)
    return node


def _clamped(opcode: Opcode, limit: float, value: Expr) -> Expr | None:
    """The minimum or maximum of a limit and a value, if it has a narrow form."""
    if (narrow := _before_widening(value)) is not None:
        return narrow if _is_idle(opcode, limit, narrow.dtype) else None
    other_end = None
    match value:
        case Operation(Opcode.MIN | Opcode.MAX as inner, _, (Constant(value=end), within)) if inner != opcode:
            other_end, value = (inner, end), within
    if not isinstance(value, Operation) or value.opcode not in (Opcode.ADD, Opcode.SUB):
        return None
    if not (operands := _narrow_operands(value)) or (other_end and not _is_idle(*other_end, operands[0].dtype)):
        return None
    a, b = operands
    if (opcode, value.opcode, limit) == (Opcode.MIN, Opcode.ADD, a.dtype.limits[1]):
        return apply(Opcode.MIN, a, ~b) + b
    if (opcode, value.opcode, limit) == (Opcode.MAX, Opcode.SUB, 0) and value.dtype.is_signed:
        return apply(Opcode.MAX, a, b) - b
    return None


def _is_idle(opcode: Opcode, limit: float, dtype: DType) -> bool:
    """Whether a clamp changes no value of this unsigned type."""
    return limit >= dtype.limits[1] if opcode == Opcode.MIN else limit <= 0


def _before_widening(node: Expr) -> Expr | None:
    match node:
        case Operation(Opcode.CAST, wide, (narrow,)) if wide.is_integer and narrow.dtype.is_integer:
            return narrow if not narrow.dtype.is_signed and narrow.dtype.bytes < wide.bytes else None
    return None


def _narrow_operands(node: Operation) -> list[Expr] | None:
    """Both in one unsigned type, if each was widened from that or is a number that fits it."""
    dtypes = {narrow.dtype for narrow in map(_before_widening, node.operands) if narrow is not None}
    if len(dtypes) != 1:
        return None
    (dtype,), operands = dtypes, list[Expr]()
    for operand in node.operands:
        if isinstance(operand, Constant) and 0 <= operand.value <= dtype.limits[1]:
            operands.append(constant(dtype, operand.value))
        elif (narrow := _before_widening(operand)) is not None:
            operands.append(narrow)
    return operands if len(operands) == 2 else None
