"""A module of PTX to the machine's program: its data, its scopes and its flow of control. Calls are inlined."""

import sys
from collections import ChainMap
from functools import partial

from .builder import Builder, Layout, Register, Symbol, literal, size_of
from .flow import Block
from .instructions import translate_instruction
from .parser import Label, RefusedError, Registers, Statement, Variable, bits_of, elements_of, parse
from .program import Origin, Space, encode_module


def translate(text):
    module, layout, data, names = parse(text), Layout(), b"", {}
    for variable in module.variables:
        if variable.space == "shared":
            names[variable.name] = partial(Builder.declare, variable=variable, space=Space.SHARED)
        else:
            names[variable.name] = symbol = Symbol(Space.GLOBAL, Origin.MODULE_DATA, layout.add(variable))
            data = (data.ljust(symbol.offset, b"\0") + _initial_bytes(variable)).ljust(layout.bytes, b"\0")
    entries = [function for function in module.functions.values() if function.is_entry]
    return encode_module(data, [_Translator(module.functions, names).kernel(entry) for entry in entries])


def _initial_bytes(variable):
    bits, numbers = bits_of(variable.type), [*map(literal, variable.values)]
    if None in numbers:
        raise RefusedError(f"unknown initialiser of {variable.name}")
    return b"".join((number % 2**bits).to_bytes(bits // 8, "little") for number in numbers)


class _Translator:
    def __init__(self, functions, names):
        self.functions, self.builder = functions, Builder(names)
        self.module_scopes = self.builder.names.maps
        self.returns = {}
        """For each function that is being translated, from the kernel inwards, the block after its end."""

    def kernel(self, function):
        symbols = [self.builder.declare(each, Space.PARAMETER) for each in function.parameters]
        self.function(function, symbols)
        parameters = [(symbol.offset, size_of(each)) for symbol, each in zip(symbols, function.parameters, strict=True)]
        return self.builder.finish(function, parameters)

    def function(self, function, symbols):
        builder, outer = self.builder, self.builder.names
        names = [each.name for each in (*function.results, *function.parameters)]
        builder.names = ChainMap(dict(zip(names, symbols, strict=True)), *self.module_scopes)
        self.returns[function.name] = Block()
        self.scope(function.body)
        builder.start(self.returns.pop(function.name))
        builder.names = outer

    def scope(self, body):
        builder, outer = self.builder, self.builder.names
        names = {item.name: Block() for item in body if isinstance(item, Label)}
        builder.names = outer.new_child(names)
        for item in body:
            match item:
                case Statement():
                    self.statement(item)
                case Label():
                    builder.start(names[item.name])
                case Registers():
                    is_wide, is_predicate = bits_of(item.type) == 64, item.type == "pred"
                    names.update((name, Register(is_wide, None, is_predicate)) for name in item.names)
                case Variable(space="shared" | "local" | "param"):  # The arguments of a call are a thread's own.
                    names[item.name] = builder.declare(item, Space.SHARED if item.space == "shared" else Space.LOCAL)
                case Variable():
                    raise RefusedError(f"unknown declaration of {item.name}")
                case _:
                    self.scope(item)
        builder.names = outer

    def statement(self, statement):
        guard, opcode, operands, self.builder.line = statement
        try:
            if guard:
                self.guarded(guard, opcode, operands)
            else:
                self.instruction(opcode, operands)
        except (RefusedError, TypeError) as error:  # The latter comes of a wrong number of operands.
            raise RefusedError(f"line {statement.line}: {opcode} {', '.join(operands)}: {error}") from error

    def guarded(self, guard, opcode, operands):
        """A guard becomes a branch, so the machine has one way for lanes to part."""
        builder, after = self.builder, Block()
        if opcode in ("bra", "bra.uni"):
            builder.branch(guard, builder.find(*operands), after)
            builder.block = after
        else:
            builder.branch(guard, taken := Block(), after)
            builder.block = taken
            self.instruction(opcode, operands)
            builder.start(after)

    def instruction(self, opcode, operands):
        match opcode.removesuffix(".uni"):
            case "bra":
                self.builder.jump(self.builder.find(*operands))
            case "ret":
                self.builder.jump(next(reversed(self.returns.values())))
            case "exit":
                self.builder.jump(next(iter(self.returns.values())))
            case "call":
                (name,) = (each for each in operands if each[0] != "(")
                if name not in self.functions or name in self.returns:
                    raise RefusedError("the function is recursive, or is not in the module")
                lists = [elements_of(each) for each in operands if each[0] == "("]
                self.function(self.functions[name], [self.builder.find(each) for names in lists for each in names])
            case _:
                translate_instruction(self.builder, opcode, operands)


def main():
    """From the standard input to the standard output, which gets the reason instead if the status is not 0."""
    try:
        sys.stdout.buffer.write(translate(sys.stdin.read()))
    except RefusedError as error:
        print(error, end="")
        sys.exit(1)
