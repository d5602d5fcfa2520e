"""Algorithms: what each element of each tensor is, with no word on order, storage or threads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, TypeAlias

from tensorkiln.core.dtypes import DType
from tensorkiln.core.symbolic import Shape, Size, Symbol, index
from tensorkiln.core.traversal import postorder
from tensorkiln.kernel.expr import (
    Accumulating,
    Constant,
    Expr,
    Opcode,
    Operation,
    Read,
    apply,
    constant,
    fma,
    not_equal,
    select,
    substitute,
    walk,
)
from tensorkiln.kernel.tuples import part, parts_of, tuple_of

if TYPE_CHECKING:
    from tensorkiln.kernel.updates import Update


@dataclass(eq=False)
class Tensor:
    """Something to read elements from. Unless it is a `Stage`, it is an argument of the kernel."""

    name: str
    dtype: DType
    shape: Shape
    is_constant: bool = field(default=False, kw_only=True)
    """Known at compile time, so a schedule may choose its layout."""

    @property
    def planes(self) -> int:
        """How many values each element has."""
        return 1

    def __getitem__(self, indices: Size | Sequence[Size]) -> Expr:
        at = tuple(indices) if isinstance(indices, Sequence) else (indices,)
        if len(at) != len(self.shape):
            raise IndexError(f"{self.name} has {len(self.shape)} axes, and is read with {len(at)} indices")
        return Read(self.dtype, self, at)


Times: TypeAlias = Callable[[Expr, Expr], Expr]
"""How a contraction multiplies its two operands."""


def greater(a: Expr, b: Expr) -> Expr:
    """The maximum, which is NaN if either operand is."""
    return _keeping_nan(Opcode.MAX, a, b)


def lesser(a: Expr, b: Expr) -> Expr:
    """The minimum, which is NaN if either operand is."""
    return _keeping_nan(Opcode.MIN, a, b)


def _seen_through(x: Expr) -> Expr:
    """A literal operand is a stage until it is inlined, which is too late to spare the test for NaN."""
    stage = x.tensor if isinstance(x, Read) and isinstance(x.tensor, Stage) else None
    is_literal = stage and not (stage.axes or stage.reducer or stage.updates) and isinstance(stage.body, Constant)
    return stage.body if stage and is_literal else x


def _keeping_nan(opcode: Opcode, a: Expr, b: Expr) -> Expr:
    a, b = _seen_through(a), _seen_through(b)
    if isinstance(b, Constant):
        a, b = b, a
    if not a.dtype.is_float or (isinstance(a, Constant) and a.value == a.value):
        return apply(opcode, a, b)
    return select(not_equal(a, a), a, apply(opcode, a, b))


class Monoid:
    """An identity, and an associative and commutative way to combine elements, which may be tuples."""

    def identity(self, dtype: DType) -> Expr:
        raise NotImplementedError

    def combine(self, total: Expr, term: Expr) -> Expr:
        raise NotImplementedError

    def extend(self, total: Expr, term: Expr) -> Expr:
        """The same for a term that lies further along the reduced axes than any in the total, which may cost less."""
        return self.combine(total, term)


class Reducer(Monoid, Enum):
    """The monoids of single values."""

    SUM = "sum"
    PRODUCT = "product"
    MAX = "max"
    MIN = "min"
    MAX_NUMBER = "max_number"
    """Skips NaNs, in one instruction."""

    def identity(self, dtype: DType) -> Constant:
        low, high = dtype.limits
        return constant(dtype, {Reducer.SUM: 0, Reducer.PRODUCT: 1, Reducer.MIN: high}.get(self, low))

    def combine(self, total: Expr, term: Expr) -> Expr:
        match self:
            case Reducer.SUM if isinstance(term, Operation) and term.opcode == Opcode.MUL:
                return fma(term.operands[0], term.operands[1], total)
            case Reducer.SUM if isinstance(term, Accumulating):
                return term.onto(total)
            case Reducer.SUM:
                return total + term
            case Reducer.PRODUCT:
                return total * term
            case Reducer.MAX:
                return greater(term, total)
            case Reducer.MIN:
                return lesser(term, total)
            case Reducer.MAX_NUMBER:
                return apply(Opcode.MAX, term, total)


Values: TypeAlias = tuple[Expr, ...]


class TupleReducer(Monoid, ABC):
    """A monoid of tuples, in which each new value may depend on all the old ones."""

    @property
    @abstractmethod
    def identities(self) -> Values:
        """They also give the values their types."""

    @abstractmethod
    def combine_values(self, totals: Values, terms: Values) -> Values: ...

    def extend_values(self, totals: Values, terms: Values) -> Values:
        return self.combine_values(totals, terms)

    def values(self, whole: Expr) -> Values:
        """Takes apart a tuple, or an element of a stage that this reduces."""
        return tuple(part(whole, number, each.dtype) for number, each in enumerate(self.identities))

    def identity(self, dtype: DType) -> Expr:
        return tuple_of(*self.identities)

    def combine(self, total: Expr, term: Expr) -> Expr:
        return tuple_of(*self.combine_values(self.values(total), self.values(term)))

    def extend(self, total: Expr, term: Expr) -> Expr:
        return tuple_of(*self.extend_values(self.values(total), self.values(term)))


@dataclass(frozen=True)
class Reduction:
    """`term`, combined over every value of `axes`."""

    reducer: Monoid
    axes: tuple[Symbol, ...]
    term: Expr

    def __post_init__(self) -> None:
        given, wanted = (
            ", ".join(str(value.dtype) for value in parts_of(each))
            for each in (self.term, self.reducer.identity(self.term.dtype))
        )
        if given != wanted:
            raise TypeError(f"the reducer combines ({wanted}), and its term is ({given})")


@dataclass(frozen=True)
class Scatter:
    """Where an output's elements go when that is not row-major order. Both parts are in terms of its axes."""

    offset: Size
    margins: tuple[Size, ...] = ()
    """An element with a negative margin is neither computed nor stored."""


@dataclass(eq=False)
class Stage(Tensor):
    """A tensor defined by a formula: `body` at each value of `axes`, reduced over `reduced` if there is a reducer."""

    axes: tuple[Symbol, ...]
    body: Expr = field(repr=False)
    reducer: Monoid | None = None
    reduced: tuple[Symbol, ...] = ()
    scatter: Scatter | None = None
    updates: list[Update] = field(default_factory=list, repr=False)
    """What is then done to those elements, in order."""
    is_in_place: bool = False
    """Only the updates run: the kernel's output already holds the first values, or they are never used."""

    def at(self, indices: Sequence[Size]) -> Expr:
        """The body, with these indices in place of the axes."""
        return substitute(self.body, dict(zip(self.axes, indices, strict=True)))

    def regrouped(self, axes: Sequence[Symbol], indices: Sequence[Size]) -> Stage:
        """The stage whose element at `axes` is this one's at `indices`."""
        body = self.at(indices)
        return define(self.name, axes, Reduction(self.reducer, self.reduced, body) if self.reducer else body)

    @property
    def planes(self) -> int:
        """A stage that only copies a tuple has all its values."""
        return self.body.tensor.planes if isinstance(self.body, Read) else len(parts_of(self.body))

    @property
    def formulas(self) -> list[Expr]:
        """All that its own loops evaluate."""
        return [self.body]

    @property
    def sources(self) -> list[Tensor]:
        formulas = (formula for each in (self, *self.updates) for formula in each.formulas)
        return list(dict.fromkeys(read.tensor for read in reads(*formulas) if read.tensor is not self))


def axes_of(extents: Mapping[str, Size] | Sequence[Size], prefix: str = "i") -> tuple[Symbol, ...]:
    """An index for each extent, named by its key or else by its position."""
    named = extents if isinstance(extents, Mapping) else {f"{prefix}{n}": size for n, size in enumerate(extents)}
    return tuple(index(name, extent) for name, extent in named.items())


def extent_of(axis: Symbol) -> Size:
    return axis.high + 1


def define(name: str, axes: Sequence[Symbol], formula: Expr | Reduction, scatter: Scatter | None = None) -> Stage:
    shape = tuple(map(extent_of, axes))
    if isinstance(formula, Expr):
        return Stage(name, formula.dtype, shape, tuple(axes), formula, scatter=scatter)
    assert set(axes).isdisjoint(formula.axes), "an axis is both kept and reduced"
    return Stage(name, formula.term.dtype, shape, tuple(axes), formula.term, formula.reducer, formula.axes, scatter)


def compute(name: str, shape: Sequence[Size], formula: Callable[..., Expr | Reduction]) -> Stage:
    """The stage whose element at each index is `formula(*index)`."""
    axes = axes_of(shape)
    return define(name, axes, formula(*axes))


def reads(*formulas: Expr) -> Iterator[Read]:
    return (node for node in walk(*formulas) if isinstance(node, Read))


def alias(name: str, tensor: Tensor) -> Stage:
    """A stage of the kernel's own with the tensor's elements, for a schedule to store or leave inlined."""
    return compute(name, tensor.shape, lambda *i: tensor[i])


def tensors_behind(*outputs: Tensor) -> list[Tensor]:
    """The outputs and everything they read, producers first."""
    return list(postorder(outputs, lambda tensor: tensor.sources if isinstance(tensor, Stage) else ()))
