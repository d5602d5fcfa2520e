"""Nested C blocks, and index arithmetic hoisted to the outermost one that can compute it."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tensorkiln.core.symbolic import (
    Atom,
    Binary,
    Minimum,
    Quotient,
    Remainder,
    Size,
    Symbol,
    at_most,
    format_terms,
    lowest,
    terms_of,
)


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    atoms: dict[Atom, str] = field(default_factory=dict)
    last_if: int = 0


class Scopes:
    """Collects the lines of one C function."""

    def __init__(self) -> None:
        self._stack = [_Scope()]
        self._names: dict[Hashable, str] = {}
        self._counts: dict[str, int] = {}

    @property
    def lines(self) -> list[str]:
        return self._stack[-1].lines

    def line(self, text: str) -> None:
        self.lines.append(text)

    @contextmanager
    def block(self, *head: str) -> Iterator[None]:
        """Lines go inside braces. What is hoisted meanwhile lands before `head`, or before the `if` of an `else`."""
        start = len(self.lines)
        self._stack.append(_Scope())
        yield
        inner, outer = self._stack.pop().lines, self._stack[-1]
        if head[-1].startswith("else"):
            hoisted, outer.lines[start:] = outer.lines[start:], []
            outer.lines[outer.last_if : outer.last_if] = hoisted
            outer.last_if += len(hoisted)
        else:
            outer.last_if = len(outer.lines)
        outer.lines += [*head[:-1], f"{head[-1]} {{".lstrip(), *(f"  {line}" for line in inner), "}"]

    def fresh(self, hint: str) -> str:
        """A new identifier. It ends in a number, so it is never a keyword or a name from the prelude."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")[:32]
        stem = stem if stem[:1].islower() and not stem.startswith("tk") else f"x{stem}"
        self._counts[stem] = self._counts.get(stem, -1) + 1
        return f"{stem}_{self._counts[stem]}"

    def name(self, thing: Hashable, hint: str) -> str:
        """The same identifier each time for the same thing."""
        if thing not in self._names:
            self._names[thing] = self.fresh(hint)
        return self._names[thing]

    def bind(self, symbol: Symbol, name: str) -> None:
        """From here on in this block, the C variable `name` holds the symbol."""
        self._stack[-1].atoms[symbol] = name

    def type_of(self, size: Size) -> str:
        """The C type of a variable that holds it."""
        return "int64_t"

    def size(self, size: Size) -> str:
        return format_terms(size, self._atom)

    def _atom(self, atom: Atom) -> str:
        # A symbol may be bound again further in, which hides what was derived from it further out.
        home = next(
            (scope for scope in reversed(self._stack) if not atom.symbols.isdisjoint(scope.atoms)), self._stack[0]
        )
        if atom not in home.atoms:
            assert isinstance(atom, Binary), f"{atom} is not in scope"
            text = self._binary(atom)
            home.atoms[atom] = self.fresh("at")
            home.lines.append(f"const {self.type_of(atom)} {home.atoms[atom]} = {text};")
        return home.atoms[atom]

    def _binary(self, atom: Binary) -> str:
        left, right = self.size(atom.left), self.size(atom.right)
        if not isinstance(atom, Quotient | Remainder):
            return f"tk_{'min' if isinstance(atom, Minimum) else 'max'}({left}, {right})"
        if lowest(atom.right) < 1:
            right = f"tk_max({right}, 1)"  # A hoisted division may run although its loop is empty.
        kind = "quotient" if isinstance(atom, Quotient) else "remainder"
        return f"tk_{'' if at_most(0, atom.left) else 'floor_'}{kind}({left}, {right})"


class NarrowScopes(Scopes):
    """For a GPU or a 32-bit CPU, where 64 bits take several instructions: an index has 32 where its bounds allow."""

    def type_of(self, size: Size) -> str:
        terms = terms_of(size).items()
        reach = sum(abs(factor) * math.prod(max(-a.lowest, a.highest, 1) for a in atoms) for atoms, factor in terms)
        return "int32_t" if reach < 2**31 - 1024 else "int64_t"  # A thread loop steps a little past its end.

    def size(self, size: Size) -> str:
        if self.type_of(size) == "int32_t" or isinstance(size, Atom):
            return super().size(size)
        return format_terms(size, lambda atom: f"(int64_t){self._atom(atom)}")
