"""Value expressions: what one element of a tensor is.

Expressions are immutable, interned DAGs, so equal means identical and every walk is linear in the
number of distinct nodes. Positions are `Size`s; only `Index` and `Lookup` cross between the two.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from tensorkiln.core.dtypes import BOOL, I64, DType
from tensorkiln.core.symbolic import Size, Substitution, Symbol, at_most, index, symbols_of
from tensorkiln.core.traversal import postorder

if TYPE_CHECKING:
    from tensorkiln.kernel.algorithm import Tensor
    from tensorkiln.kernel.statements import Buffer

Operand: TypeAlias = "Expr | float"


class Opcode(Enum):
    """The operations that a backend must print. Everything else is built from them."""

    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    DIV = "div"
    """Integers round towards zero. A zero divisor gives zero, and no divisor traps."""
    FMA = "fma"
    """`a * b + c`, rounded once where the target can."""
    NEG = "neg"
    MIN = "min"
    """`a if a < b else b`, as one instruction does it: a NaN in `b` is kept, and one in `a` is lost."""
    MAX = "max"
    """`a if a > b else b`."""
    SQRT = "sqrt"
    LT = "lt"
    LE = "le"
    EQ = "eq"
    NE = "ne"
    AND = "and"
    OR = "or"
    XOR = "xor"
    SHL = "shl"
    """The count must be below the width of the type."""
    SHR = "shr"
    """Arithmetic on signed types."""
    SELECT = "select"
    """Evaluates both sides."""
    CAST = "cast"
    """As in C. A float that the integer type cannot hold gives an unspecified value."""
    BITCAST = "bitcast"


COMPARISONS = frozenset({Opcode.LT, Opcode.LE, Opcode.EQ, Opcode.NE})


class _Interned(type):
    _nodes: ClassVar[WeakValueDictionary[Hashable, Any]] = WeakValueDictionary()

    def __call__(cls, *fields: Hashable) -> Any:
        # Floats are keyed by their bits, since 0.0 == -0.0 and NaN != NaN.
        key = (cls, *(struct.pack("d", field) if isinstance(field, float) else field for field in fields))
        node = cls._nodes.get(key)
        return cls._nodes.setdefault(key, super().__call__(*fields)) if node is None else node


class Expr(metaclass=_Interned):
    """`==` is identity; compare values with `equal`. Python numbers take the other operand's type."""

    dtype: DType
    symbols: frozenset[Symbol]

    def __post_init__(self) -> None:
        parts = [child.symbols for child in self.children] + [symbols_of(size) for size in self.sizes]
        object.__setattr__(self, "symbols", frozenset().union(*parts))

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @property
    def sizes(self) -> tuple[Size, ...]:
        return ()

    def rebuilt(self, children: Sequence[Expr], sizes: Sequence[Size]) -> Expr:
        """The same operation on other operands, simplified."""
        return self

    def __add__(self, other: Operand) -> Expr:
        return apply(Opcode.ADD, self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply(Opcode.ADD, other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply(Opcode.SUB, self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply(Opcode.SUB, other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply(Opcode.MUL, self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply(Opcode.MUL, other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply(Opcode.DIV, self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply(Opcode.DIV, other, self)

    def __neg__(self) -> Expr:
        return apply(Opcode.NEG, self)

    def __lt__(self, other: Operand) -> Expr:
        return apply(Opcode.LT, self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply(Opcode.LE, self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply(Opcode.LT, other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply(Opcode.LE, other, self)

    def __and__(self, other: Operand) -> Expr:
        return apply(Opcode.AND, self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply(Opcode.OR, self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply(Opcode.XOR, self, other)

    def __invert__(self) -> Expr:
        return self ^ (self.dtype.limits[1] if not self.dtype.is_signed else -1)

    def __lshift__(self, other: Operand) -> Expr:
        return apply(Opcode.SHL, self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return apply(Opcode.SHR, self, other)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until the kernel runs; use select")

    def cast(self, dtype: DType) -> Expr:
        if dtype == self.dtype:
            return self
        return not_equal(self, 0) if dtype == BOOL else Operation(Opcode.CAST, dtype, (self,))

    def bitcast(self, dtype: DType) -> Expr:
        assert dtype.bytes == self.dtype.bytes
        return self if dtype == self.dtype else Operation(Opcode.BITCAST, dtype, (self,))


@dataclass(frozen=True, eq=False)
class Constant(Expr):
    dtype: DType
    value: float


@dataclass(frozen=True, eq=False)
class Index(Expr):
    """A position or a size, as an int64 value."""

    size: Size
    dtype = I64

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.size,)

    def rebuilt(self, children: Sequence[Expr], sizes: Sequence[Size]) -> Expr:
        return Index(sizes[0])


class Application(Expr):
    """A function of values alone. Its last field is `operands`, and the fields before that say which function."""

    __match_args__: ClassVar[tuple[str, ...]]
    operands: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands

    def rebuilt(self, children: Sequence[Expr], sizes: Sequence[Size]) -> Expr:
        make: Callable[..., Expr] = type(self)
        return make(*[getattr(self, name) for name in self.__match_args__[:-1]], tuple(children))


@dataclass(frozen=True, eq=False)
class Operation(Application):
    opcode: Opcode
    dtype: DType
    operands: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Read(Expr):
    """An element of a tensor. Lowering turns it into a `Load`."""

    dtype: DType
    tensor: Tensor
    indices: tuple[Size, ...]

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.indices

    def rebuilt(self, children: Sequence[Expr], sizes: Sequence[Size]) -> Expr:
        return Read(self.dtype, self.tensor, tuple(sizes))


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """An element of a flat buffer."""

    dtype: DType
    buffer: Buffer
    offset: Size

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.offset,)

    def rebuilt(self, children: Sequence[Expr], sizes: Sequence[Size]) -> Expr:
        return Load(self.dtype, self.buffer, sizes[0])

    def at(self, values: Mapping[Symbol, Size]) -> Load:
        return Load(self.dtype, self.buffer, Substitution(values)(self.offset))


@dataclass(frozen=True, eq=False)
class Guard(Expr):
    """`inside` if `margin >= 0`, else `outside`. Only that side is evaluated, so it may protect a read.

    Every predicate on positions is written in this way, as a margin: a size that is negative where the predicate fails.
    """

    dtype: DType
    margin: Size
    inside: Expr
    outside: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.inside, self.outside

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.margin,)

    def rebuilt(self, children: Sequence[Expr], sizes: Sequence[Size]) -> Expr:
        return guard(sizes, *children)


@dataclass(frozen=True, eq=False)
class Case(Expr):
    """The option at a position. It costs nothing once the loop over that position is unrolled."""

    dtype: DType
    position: Size
    options: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.options

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.position,)

    def rebuilt(self, children: Sequence[Expr], sizes: Sequence[Size]) -> Expr:
        return case(sizes[0], children)


@dataclass(frozen=True, eq=False)
class Lookup(Expr):
    """`body`, with `position` taken from data. The value is clamped to the axis, so no read leaves a buffer."""

    dtype: DType
    position: Symbol
    value: Expr
    body: Expr

    def __post_init__(self) -> None:
        free = self.value.symbols | (self.body.symbols - {self.position}) | symbols_of(self.position.high)
        object.__setattr__(self, "symbols", free)

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.value, self.body

    def rebuilt(self, children: Sequence[Expr], sizes: Sequence[Size]) -> Expr:
        return Lookup(self.dtype, self.position, *children)

    @property
    def chain(self) -> tuple[dict[Symbol, Expr], Expr]:
        """The value of each position in this and in the lookups directly inside it, and the body of the last."""
        positions, body = self.body.chain if isinstance(self.body, Lookup) else ({}, self.body)
        return {self.position: self.value} | positions, body


class Accumulating(Expr):
    """A term that one instruction can both compute and add to an accumulator."""

    def onto(self, total: Expr) -> Expr:
        raise NotImplementedError


def constant(dtype: DType, value: float) -> Constant:
    with np.errstate(over="ignore"):
        return Constant(dtype, dtype.numpy.type(value).item())


def apply(opcode: Opcode, *operands: Operand) -> Expr:
    typed = _of_one_type(operands)
    assert not typed[0].dtype.is_narrow, "a narrow type has to be widened first"
    return Operation(opcode, BOOL if opcode in COMPARISONS else typed[0].dtype, typed)


def _of_one_type(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    if len(dtypes) != 1:
        raise TypeError(f"the operands need exactly one type, and have {sorted(map(str, dtypes))}")
    (dtype,) = dtypes
    return tuple(operand if isinstance(operand, Expr) else constant(dtype, operand) for operand in operands)


def equal(a: Operand, b: Operand) -> Expr:
    return apply(Opcode.EQ, a, b)


def not_equal(a: Operand, b: Operand) -> Expr:
    return apply(Opcode.NE, a, b)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    x, y, z = _of_one_type((a, b, c))
    return apply(Opcode.FMA, x, y, z) if x.dtype.is_float else x * y + z


def select(condition: Expr, yes: Operand, no: Operand) -> Expr:
    assert condition.dtype == BOOL
    sides = _of_one_type((yes, no))
    return Operation(Opcode.SELECT, sides[0].dtype, (condition, *sides))


def guard(margins: Sequence[Size], inside: Operand, outside: Operand) -> Expr:
    """`inside` where no margin is negative, else `outside`."""
    result, other = _of_one_type((inside, outside))
    for margin in reversed(margins):
        if at_most(margin, -1):
            return other
        if not at_most(0, margin) and result is not other:
            result = Guard(result.dtype, margin, result, other)
    return result


def case(position: Size, options: Sequence[Expr]) -> Expr:
    if isinstance(position, int):
        return options[min(max(position, 0), len(options) - 1)]
    return Case(options[0].dtype, position, tuple(options))


def lookup(name: str, value: Expr, extent: Size, body: Callable[[Symbol], Expr]) -> Expr:
    """`body` at the position `value` on an axis of `extent`. The name must differ from those of enclosing lookups."""
    position = index(name, extent)
    inner = body(position)
    return Lookup(inner.dtype, position, value.cast(I64), inner)


def walk(*roots: Expr, enter: Callable[[Expr], bool] = lambda _: True) -> Iterator[Expr]:
    """Each node once, operands first. The operands of a node that `enter` refuses are left out."""
    return postorder(roots, lambda node: node.children if enter(node) else ())


def transform(root: Expr, change: Callable[[Expr], Expr], enter: Callable[[Expr], bool] = lambda _: True) -> Expr:
    """Rebuild bottom-up, passing each node through `change`, after its operands unless `enter` refuses it."""
    done: dict[Expr, Expr] = {}
    for node in walk(root, enter=enter):
        children = tuple(done[child] for child in node.children) if enter(node) else node.children
        done[node] = change(node if children == node.children else node.rebuilt(children, node.sizes))
    return done[root]


def substitute(root: Expr, values: Mapping[Symbol, Size]) -> Expr:
    """Replace symbols all at once."""
    replace = Substitution(values)

    def is_affected(node: Expr) -> bool:
        return not replace.symbols.isdisjoint(node.symbols)

    done: dict[Expr, Expr] = {}
    for node in walk(root, enter=is_affected):
        if is_affected(node):
            done[node] = node.rebuilt([done[child] for child in node.children], [replace(s) for s in node.sizes])
        else:
            done[node] = node
    return done[root]
