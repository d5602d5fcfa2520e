"""What a kernel's parts are called in a project, and how its numbers are written."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from tensorkiln.core.symbolic import (
    Atom,
    Binary,
    Maximum,
    Minimum,
    Quotient,
    Remainder,
    Size,
    Symbol,
    format_terms,
    lowest,
)
from tensorkiln.schedules.ascend.tiles import Kernel

_SCHEMA_KEYWORDS = frozenset({*keyword.kwlist, "Ellipsis", "NoneType"})

Spelling = Callable[[Binary], str]
"""The format for an atom's two operands."""


def in_cpp(atom: Binary) -> str:
    """Division in C++ rounds towards zero, which is down only for what is not negative."""
    if isinstance(atom, Quotient | Remainder) and lowest(atom.left) >= 0:
        return "({} / {})" if isinstance(atom, Quotient) else "({} % {})"
    functions = {Quotient: "floor_div", Remainder: "floor_mod", Minimum: "smaller", Maximum: "larger"}
    return functions[type(atom)] + "({}, {})"


def in_torch(atom: Binary) -> str:
    operators = {Quotient: "({} // {})", Remainder: "({} % {})"}
    return operators.get(type(atom), f"torch.sym_{'min' if isinstance(atom, Minimum) else 'max'}({{}}, {{}})")


class Names:
    """Users' names become ASCII, with a prefix or a suffix that keeps them apart from keywords and from our own."""

    def __init__(self, kernel: Kernel, name: str) -> None:
        # The toolkit finds a kernel's file and function by turning its type back into lower case. That fails for
        # a word that starts with a digit, and for a single letter.
        words = re.findall(r"[a-z](?:_*[a-z0-9])(?:[a-z]|_*[0-9])*|[a-z]", name.lower()) or ["op"]
        words = [word.replace("_", "") for word in words]
        self.stem = "_".join(words)
        self.title = "".join(word.capitalize() for word in words)
        # The toolkit's headers declare RmsNormTiling and its like outside any namespace.
        self.tiling = f"Tk{self.title}Tiling"
        buffers = [*kernel.arguments, *kernel.workspace]
        self.buffers = dict(zip(buffers, _distinct(buffer.name for buffer in buffers), strict=True))
        inputs = (self.buffers[buffer] for buffer in kernel.arguments[: len(kernel.operator.inputs)])
        self.torch_inputs = [f"{each}_" if each in _SCHEMA_KEYWORDS else each for each in inputs]
        dimensions = kernel.operator.dimensions
        spelled = _distinct(dimension.name for dimension in dimensions)
        self.dimensions = {dimension: f"{own}_size" for dimension, own in zip(dimensions, spelled, strict=True)}

    def size(self, size: Size, spelling: Spelling = in_cpp, others: Mapping[Symbol, str] | None = None) -> str:
        """A symbol that is neither a dimension nor among `others` is one of the schedule's, and keeps its name."""

        def atom_text(atom: Atom) -> str:
            if isinstance(atom, Symbol):
                return self.dimensions.get(atom) or (others or {}).get(atom, atom.name)
            assert isinstance(atom, Binary)
            form = spelling(atom)
            return form.format(*(operand_text(side, form.startswith("(")) for side in (atom.left, atom.right)))

        def operand_text(operand: Size, is_infix: bool) -> str:
            text = format_terms(operand, atom_text)
            return f"({text})" if is_infix and not isinstance(operand, int | Atom) else text

        return format_terms(size, atom_text)


def _distinct(names: Iterable[str]) -> Iterator[str]:
    """They differ in more than case and underscores, since the toolkit respells them in capitals and in camel case."""
    taken: set[str] = set()
    for name in names:
        plain = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
        plain = plain if plain[:1].isalpha() else f"v{plain}"
        while (letters := plain.replace("_", "").upper()) in taken:
            plain += str(len(taken))
        taken.add(letters)
        yield plain


def float_literal(value: float) -> str:
    if math.isnan(value):
        return '__builtin_nanf("")'
    return f"{'-' * (value < 0)}__builtin_inff()" if math.isinf(value) else f"{np.float32(value)!s}f"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def braced(head: str, body: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *indented(body), "}"]
