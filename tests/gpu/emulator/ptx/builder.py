"""A kernel while it is being translated: its names, registers, memory and blocks."""

import re
from collections import ChainMap, namedtuple

from .flow import Block, lay_out
from .operations import OPERATIONS
from .parser import RefusedError, bits_of
from .program import NARROW_BYTES, SPECIAL_REGISTERS, Constant, Instruction, Kernel, Kind, Origin, Space

Symbol = namedtuple("Symbol", "space origin offset")
"""A variable in memory."""

_ADDRESS = re.compile(r"\[([^+\]]+)(?:\+(-?\w+))?\]")
_MOST_ALIGNMENT = 128


class Register:
    """It gets its place in the register file when it is first used."""

    def __init__(self, is_wide, place=None, is_predicate=False):
        self.is_wide, self.place, self.is_predicate = is_wide, place, is_predicate


class Layout:
    def __init__(self):
        self.bytes = 0

    def add(self, variable):
        offset = -(-self.bytes // variable.alignment) * variable.alignment
        self.bytes = offset + size_of(variable)
        return offset


def size_of(variable):
    return variable.count * bits_of(variable.type) // 8


def literal(text):
    """The bits of a number, or None for another text. Those of a float are written in hexadecimal."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0) if re.fullmatch(r"-?(0[xX][\da-fA-F]+|0|[1-9]\d*)U?", text) else None


class Builder:
    def __init__(self, module_names):
        special = {name: Register(False, number * NARROW_BYTES) for number, name in enumerate(SPECIAL_REGISTERS)}
        self.names = ChainMap(dict(module_names), special)
        self.register_bytes, self.constants = len(special) * NARROW_BYTES, {}
        self.layouts = {space: Layout() for space in (Space.SHARED, Space.LOCAL, Space.PARAMETER)}
        self.entry = self.block = Block()
        self.line = 0

    def finish(self, function, parameters):
        shared, local = self.layouts[Space.SHARED].bytes, self.layouts[Space.LOCAL].bytes
        sizes = (self.register_bytes, -(-shared // _MOST_ALIGNMENT) * _MOST_ALIGNMENT, -(-local // 16) * 16)
        return Kernel(function.name, function.most_threads, *sizes, parameters, self.constants, lay_out(self.entry))

    # Names

    def declare(self, variable, space):
        if variable.count is None:
            return Symbol(Space.SHARED, Origin.DYNAMIC_SHARED, 0)
        return Symbol(space, Origin.ZERO, self.layouts[space].add(variable))

    def find(self, name):
        for scope in self.names.maps:
            if (found := scope.get(name)) is not None:
                if callable(found):  # A module's shared variable takes room only in the kernels that use it.
                    found = scope[name] = found(self)
                return found
        raise RefusedError(f"unknown name {name}")

    # Operands. Each is a Register, a number, or a text of PTX.

    def place(self, register):
        if register.place is None:
            register.place = self.register_bytes
            self.register_bytes += NARROW_BYTES << register.is_wide
        return register.place

    def constant(self, value, is_wide, origin=Origin.ZERO):
        if (constant := Constant(value % 2**64, origin, is_wide)) not in self.constants:
            self.constants[constant] = self.place(Register(is_wide))
        return self.constants[constant]

    def source(self, operand, type_):
        """The place from which an instruction reads `operand` as a `type_`."""
        is_wide = type_.endswith("64")
        if isinstance(operand, str):
            if operand[0] == "!":
                return self.place(self.compute("not.pred", operand[1:]))
            number = None if operand[0] == "%" else 32 if operand == "WARP_SZ" else literal(operand)
            operand = self.find(operand) if number is None else number
        if isinstance(operand, int):
            return self.constant(operand != 0 if type_ == "pred" else operand, is_wide)
        if isinstance(operand, Symbol):
            return self.constant(operand.offset, is_wide, operand.origin)
        if operand.is_wide != is_wide:
            operand = self.compute("cvt.u64.u32" if is_wide else "cvt.u32.u64", operand)
        return self.place(operand)

    def address(self, operand, space):
        """The fields of an instruction that accesses `operand` in `space`."""
        if not (match := _ADDRESS.fullmatch(operand)):
            raise RefusedError(f"unknown address {operand}")
        base = self.find(match[1]) if literal(match[1]) is None else literal(match[1])
        is_wide = not isinstance(base, Register) or base.is_wide
        place = self.source(base, "u64" if is_wide else "u32")
        space = base.space if isinstance(base, Symbol) else space
        return {"space": space, "address": place, "is_address_wide": is_wide, "offset": int(match[2] or "0", 0)}

    # Code

    def emit(self, kind, results=(), type_="b32", sources=(), **fields):
        """Appends an instruction that writes `results`, which are then extended if their registers are wider."""
        is_wide = type_.endswith("64")
        named = [
            Register(is_wide) if each == "_" else self.find(each) if isinstance(each, str) else each for each in results
        ]
        written = [each if each.is_wide == is_wide else Register(is_wide) for each in named]
        self.block.code.append(Instruction(kind, self.line, (*map(self.place, written), *sources), **fields))
        for register, value in zip(named, written, strict=True):
            if register is not value:
                if is_wide:
                    raise RefusedError("a result is wider than its register")
                self.compute("cvt.s64.s32" if type_[0] == "s" else "cvt.u64.u32", value, into=register)

    def compute(self, opcode, *operands, into=None, rounding=0):
        operation = operation_of(opcode)
        if len(operands) != len(operation.sources):
            raise RefusedError(f"{opcode} takes {len(operation.sources)} operands")
        sources, is_wide = [*map(self.source, operands, operation.sources)], operation.result.endswith("64")
        into, kind = into or Register(is_wide), Kind.FUSED if opcode.startswith("fma") else Kind.COMPUTE
        self.emit(kind, [into], operation.result, sources, variant=operation.number, mode=rounding, size=4 << is_wide)
        return into

    def start(self, block):
        """Falls through to `block`."""
        self.block.successors.append(block)
        self.block = block

    def jump(self, block):
        self.block.successors.append(block)
        self.block = Block()

    def branch(self, predicate, taken, otherwise):
        if predicate[0] == "!":
            predicate, taken, otherwise = predicate[1:], otherwise, taken
        self.block.condition, self.block.successors = self.source(predicate, "pred"), [taken, otherwise]


def operation_of(opcode):
    if opcode not in OPERATIONS:
        raise RefusedError("unknown instruction")
    return OPERATIONS[opcode]
