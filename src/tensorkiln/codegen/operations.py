"""How C spells one operation, given the names of its operands."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.core.dtypes import BOOL, F32, I32, DType
from tensorkiln.kernel.expr import COMPARISONS, Opcode, Operation

_INFIX = {
    Opcode.ADD: "+",
    Opcode.SUB: "-",
    Opcode.MUL: "*",
    Opcode.DIV: "/",
    Opcode.LT: "<",
    Opcode.LE: "<=",
    Opcode.EQ: "==",
    Opcode.NE: "!=",
    Opcode.AND: "&",
    Opcode.OR: "|",
    Opcode.XOR: "^",
    Opcode.SHL: "<<",
    Opcode.SHR: ">>",
}


def scalar_operation(node: Operation, a: str, b: str = "", c: str = "") -> str:
    source = node.operands[0].dtype
    match node.opcode:
        case Opcode.DIV if not source.is_float:
            return integer_division(source, a, b)
        case Opcode.MUL | Opcode.SHL if source.is_integer:
            return f"(uint64_t){a} {_INFIX[node.opcode]} {b}"  # Unsigned, so that overflow wraps.
        case Opcode.FMA:
            return f"TK_FMA({a}, {b}, {c})"
        case Opcode.NEG:
            return f"-{a}"
        case Opcode.MIN | Opcode.MAX:
            return f"{a} {'<' if node.opcode == Opcode.MIN else '>'} {b} ? {a} : {b}"
        case Opcode.SQRT:
            return f"TK_SQRT({a})"
        case Opcode.SELECT:
            return f"{a} ? {b} : {c}"
        case Opcode.CAST:
            return f"({node.dtype.c_name}){a}"
        case Opcode.BITCAST:
            return f"TK_BITS({node.dtype.c_name}, {source.c_name}, {a})"
    return f"{a} {_INFIX[node.opcode]} {b}"


def vector_operation(node: Operation, type_of: Callable[[DType], str], a: str, b: str = "", c: str = "") -> str:
    kind, mask, source = type_of(node.dtype), type_of(_mask_of(node.dtype)), node.operands[0].dtype
    match node.opcode:
        case Opcode.FMA:
            return f"TK_FMA({a}, {b}, {c})"
        case Opcode.NEG:
            return f"-{a}"
        case Opcode.MIN | Opcode.MAX if source == BOOL:
            return f"{a} {'&' if node.opcode == Opcode.MIN else '|'} {b}"
        case Opcode.MIN | Opcode.MAX:
            if node.dtype == F32:
                return f"TK_{node.opcode.name}_F32({a}, {b})"
            return f"TK_SELECT({mask}, {a} {'<' if node.opcode == Opcode.MIN else '>'} {b}, {a}, {b})"
        case Opcode.SQRT:
            return f"TK_SQRT({a})"
        case Opcode.SELECT:
            return f"TK_SELECT({mask}, __builtin_convertvector({a}, {mask}), {b}, {c})"
        case Opcode.CAST:
            return f"__builtin_convertvector({a}{' & 1' * (source == BOOL)}, {kind})"
        case Opcode.BITCAST:
            return f"({kind}){a}"
    if node.opcode in COMPARISONS:
        if source == BOOL:
            a, b = f"-{a}", f"-{b}"  # True is -1 in a mask, and must compare as 1.
        return f"__builtin_convertvector({a} {_INFIX[node.opcode]} {b}, {kind})"
    return f"{a} {_INFIX[node.opcode]} {b}"


def integer_division(dtype: DType, a: str, b: str) -> str:
    negated = f"{b} == -1 ? ({dtype.c_name})(0 - (uint64_t){a}) : " * dtype.is_signed
    return f"({b} == 0 ? 0 : {negated}{a} / {b})"


def _mask_of(dtype: DType) -> DType:
    return I32 if dtype == BOOL else DType(f"int{8 * dtype.bytes}")
