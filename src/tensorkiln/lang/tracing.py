"""What is collected while an operator's definition runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import DType
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Size, Substitution, Symbol, at_most, symbol
from tensorkiln.kernel.expr import Expr

_CURRENT: ContextVar[Trace] = ContextVar("trace")


class SizesNeeded(ModelError):
    """Python code asked for the value of a symbolic size. A direct call answers by tracing again with it fixed."""

    def __init__(self, message: str, symbols: Set[Symbol] = frozenset()) -> None:
        super().__init__(message)
        self.symbols = symbols


@dataclass
class Trace:
    float_type: DType
    """That of a fraction made from sizes and Python numbers alone."""
    variables: dict[Symbol, str] = field(default_factory=dict)
    """The indices of formulas, oldest first, with the names that the user gave them."""
    requirements: dict[Size, str] = field(default_factory=dict)
    """Margins that must not be negative, each with what to say if it is."""
    equalities: list[tuple[Size, Size]] = field(default_factory=list)
    lookups: int = 0
    assignments: list[tuple[Expr, Expr]] | None = None
    """While an update's function runs: each element that it has assigned, with the value."""

    @staticmethod
    def current() -> Trace:
        if (trace := _CURRENT.get(None)) is None:
            raise ModelError("formulas can only be built inside a function decorated with lang.operator")
        return trace

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    @contextmanager
    def collecting_assignments(self) -> Iterator[list[tuple[Expr, Expr]]]:
        outer, self.assignments = self.assignments, []
        try:
            yield self.assignments
        finally:
            self.assignments = outer

    def variable(self, name: str) -> Symbol:
        """An index whose range is still to be inferred, so that nothing is simplified on the strength of one."""
        made = symbol(f"{name}#{len(self.variables)}", -LARGEST_DIMENSION, LARGEST_DIMENSION)
        self.variables[made] = name
        return made

    def require(self, margin: Size, message: str) -> None:
        if at_most(margin, -1):
            raise ModelError(message)
        if not at_most(0, margin):
            self.requirements.setdefault(margin, message)

    def require_equal(self, a: Size, b: Size, message: str) -> None:
        self.require(a - b, message)
        self.require(b - a, message)
        self.equalities.append((a, b))

    def first_merge(self, sizes: Sequence[Size]) -> Substitution | None:
        """What gives one of the inputs' sizes the place of a later one that must equal it."""
        for pair in self.equalities:
            if pair[0] != pair[1] and all(isinstance(size, int) or size in sizes for size in pair):
                kept, dropped = sorted(pair, key=lambda size: -1 if isinstance(size, int) else sizes.index(size))
                if isinstance(dropped, Symbol):
                    return Substitution({dropped: kept})
        return None
