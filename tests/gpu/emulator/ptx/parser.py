"""PTX text to declarations and statements. It knows the grammar, and the meaning of no instruction."""

import re
from collections import namedtuple


class RefusedError(Exception):
    """The PTX has something that the emulator does not know."""


Variable = namedtuple("Variable", "space name type alignment count values")
"""`count` is None for an array of no stated size, and `values` are the texts of its initialiser."""
Registers = namedtuple("Registers", "type names")
Label = namedtuple("Label", "name")
Statement = namedtuple("Statement", "guard opcode operands line")
Function = namedtuple("Function", "name is_entry results parameters most_threads body")
"""A body is a list of the four above, and of lists, which are inner scopes."""
Module = namedtuple("Module", "variables functions")

_IGNORED = re.compile(r"//.*|^[ \t]*\.(?:version|target|address_size|file|loc)\b.*", re.MULTILINE)
_LINKAGE = r"(?:\.(?:visible|weak|extern)\s+)*"
_HEAD = re.compile(rf"\s*{_LINKAGE}\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{{;]*)([{{;])")
_ITEM = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|([^;]*);)")
_VARIABLE = re.compile(
    rf"{_LINKAGE}\.(shared|local|global|const|param)\s+(?:\.align\s+(\d+)\s+)?\.(\w+)\s+"
    r"(?:\.ptr\s*(?:\.\w+\s*)?\.align\s+\d+\s+)?([\w$]+)(?:\[(\d*)\])?(?:\s*=\s*(.*))?",
    re.DOTALL,
)
_REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+([^.]*)")
_STATEMENT = re.compile(r"(?:@(\S+)\s+)?([a-z][\w.:]*)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,]+")


def bits_of(type_):
    return 1 if type_ == "pred" else int(re.search(r"\d+", type_)[0]) * (2 if type_.endswith("x2") else 1)


def elements_of(operand):
    """Those of a vector or of a list of arguments. Any other operand is its own one element."""
    return [each for each in operand[1:-1].split(",") if each] if operand[0] in "{(" else [operand]


def parse(text):
    return _Parser(_IGNORED.sub("", text)).module()


class _Parser:
    def __init__(self, text):
        self.text, self.position = text.rstrip(), 0
        self.line, self.counted = 1, 0

    def module(self):
        variables, functions = [], {}
        while self.position < len(self.text):
            if not (head := _HEAD.match(self.text, self.position)):
                variables.append(_variable(self.item()[3] or ""))
                continue
            self.position = head.end()
            kind, results, name, parameters, directives, opening = head.groups()
            if opening == "{":
                lists = (_variables(results), _variables(parameters))
                functions[name] = Function(name, kind == "entry", *lists, _most_threads(directives), self.scope())
        return Module(variables, functions)

    def item(self):
        if not (item := _ITEM.match(self.text, self.position)):
            raise RefusedError(f"the text ends early, after line {self.line}")
        start = item.start(item.lastindex)
        self.line += self.text.count("\n", self.counted, start)
        self.counted, self.position = start, item.end()
        return item

    def scope(self):
        body = []
        while True:
            brace, label, text = self.item().groups()
            if brace == "}":
                return body
            if brace:
                body.append(self.scope())
            elif label:
                body.append(Label(label))
            elif statement := _STATEMENT.fullmatch(text):
                guard, opcode, operands = statement.groups()
                body.append(Statement(guard, opcode, _OPERAND.findall("".join(operands.split())), self.line))
            elif registers := _REGISTERS.fullmatch(text):
                body.append(Registers(registers[1], [*_register_names(registers[2])]))
            elif text and not text.startswith(".pragma"):
                body.append(_variable(text))


def _register_names(text):
    for name in text.split(","):
        stem, _, count = name.strip().rstrip(">").partition("<")
        yield from (f"{stem}{number}" for number in range(int(count))) if count else [stem]


def _variables(text):
    return [_variable(each) for each in (text or "").split(",") if each.strip()]


def _variable(text):
    if not (match := _VARIABLE.fullmatch(text.strip())):
        raise RefusedError(f"unknown declaration: {text.strip()}")
    space, alignment, type_, name, count, values = match.groups()
    count = None if count == "" else int(count or 1)
    values = elements_of("".join(values.split())) if values else []
    return Variable(space, name, type_, int(alignment or bits_of(type_) // 8), count, values)


def _most_threads(directives):
    most = 1024
    for name, numbers in re.findall(r"\.(\w+)([^.]*)", directives):
        if name == "maxntid":
            x, y, z, *_ = *map(int, numbers.split(",")), 1, 1
            most = x * y * z
        elif name not in ("minnctapersm", "maxnreg", "noreturn"):
            raise RefusedError(f"unknown directive: .{name}")
    return most
