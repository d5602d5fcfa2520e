"""Loop nests over flat buffers: what lowering makes of an algorithm and its schedule."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TypeAlias

from tensorkiln.core.dtypes import DType
from tensorkiln.core.symbolic import Size, Substitution, Symbol, at_most, symbols_of
from tensorkiln.kernel.expr import Expr, Load, substitute, walk
from tensorkiln.kernel.tuples import as_word, parts_of, tuple_of

WIDEST_VECTOR_BYTES = 64
"""How local buffers are aligned, and how far a padded buffer may be read past its end."""
STACK_BYTES = 4096
"""Local buffers up to this size go on the stack, from where the C compiler can move them to registers."""
LONGEST_UNROLL = 256


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: DType
    size: Size
    """In elements."""
    is_padded: bool
    """A vector of up to `WIDEST_VECTOR_BYTES` may be read at any element, even the last."""
    is_constant: bool = False
    is_in_registers: bool = False
    planes: int = 1
    """A buffer of tuples is this many equal stretches, one for each part. An offset in the first stands for all."""

    def places(self, offset: Size) -> list[Load]:
        return [Load(self.dtype, self, offset + plane * (self.size // self.planes)) for plane in range(self.planes)]

    def load(self, offset: Size) -> Expr:
        return tuple_of(*self.places(offset))


class LoopKind(Enum):
    SERIAL = "for"
    PARALLEL = "parallel"
    THREAD = "threads"
    """The threads of a GPU's block share its iterations."""
    UNROLLED = "unrolled"
    SEQUENCED = "sequenced"
    """Unrolled, with no load shared between iterations or moved from one to another."""
    BY_LANE = "by lane"
    """Unrolled, with the scalars that its iterations read one after another loaded together, as one vector."""
    TRANSPOSED = "transposed"
    """Around a vector loop. What is contiguous along this one is loaded beforehand, and transposed in registers."""
    VECTOR = "vector"

    @property
    def is_unrolled(self) -> bool:
        return self in (LoopKind.UNROLLED, LoopKind.SEQUENCED, LoopKind.BY_LANE)


@dataclass(frozen=True)
class For:
    """Runs `variable` from 0 up to `extent`. The body of a vector loop is one store."""

    variable: Symbol
    extent: Size
    kind: LoopKind
    width: int
    """The constant bound on `extent` of an unrolled loop, or the lanes of a vector loop."""
    body: Block


@dataclass(frozen=True)
class If:
    """Runs `then` if its predicate holds, which is where no margin is negative."""

    margins: tuple[Size, ...]
    then: Block
    otherwise: Block = ()
    is_guard: bool = False
    """It fails only at an edge, so a copy of the code for the interior can do without it."""


@dataclass(frozen=True)
class Store:
    """All the parts of a tuple are evaluated before any is written."""

    buffer: Buffer
    offset: Size
    value: Expr
    may_overrun: bool = False
    """In a short vector loop, the unused lanes fall on padding, so they need no mask."""
    may_repeat: bool = False
    """It may run twice for one element, so it must not overwrite what it reads."""
    spares_loads: bool = False
    """The stores that follow it in its block read nothing that it writes, so they can share its loads."""

    def at(self, values: Mapping[Symbol, Size]) -> Store:
        return replace(self, offset=Substitution(values)(self.offset), value=substitute(self.value, values))

    def by_plane(self) -> list[Store]:
        pairs = zip(self.buffer.places(self.offset), parts_of(self.value), strict=True)
        return [replace(self, offset=place.offset, value=as_word(value, place.dtype)) for place, value in pairs]


@dataclass(frozen=True)
class Let:
    """Gives a symbol its value for the rest of the block."""

    variable: Symbol
    value: Size


@dataclass(frozen=True)
class Fetch:
    """Gives an index its value for the rest of the block, from data. The value is clamped to the index's axis."""

    variable: Symbol
    value: Expr


@dataclass(frozen=True)
class Allocate:
    """Declares a buffer for the rest of the block: on the stack, or at a byte offset in the task's scratch.

    On a GPU those are registers and shared memory.
    """

    buffer: Buffer
    scratch_offset: Size | None


@dataclass(frozen=True)
class StartPrefetch:
    """Points one of the buffer's prefetch cursors at an offset, which may lie outside it."""

    buffer: Buffer
    offset: Size
    cursor: int = 0


@dataclass(frozen=True)
class Prefetch:
    """Fetches the cache lines of one stride from one of the buffer's cursors, then moves that on."""

    buffer: Buffer
    stride_bytes: int
    cursor: int = 0


@dataclass(frozen=True)
class Barrier:
    """Each thread of a block waits here for all, and then sees what they wrote."""


@dataclass(frozen=True)
class Intrinsic:
    """An instruction of a GPU that works on addresses, or only waits. The prelude defines it."""

    name: str
    numbers: tuple[int, ...] = ()
    places: tuple[Load, ...] = ()
    """The first element that it writes, and then that of each operand."""
    margins: tuple[Size, ...] | None = None
    """If it takes a predicate: that holds where none of these is negative."""
    sizes: tuple[Size, ...] = ()
    """Integers that need not be constant. They follow the places."""


AWAIT_EARLIER_KERNELS = Intrinsic("await_earlier_kernels")
"""A kernel may start before the one before it has ended. Until this, it may touch no memory but the weights."""

Statement: TypeAlias = Barrier | Intrinsic | For | If | Store | Let | Fetch | Allocate | StartPrefetch | Prefetch
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Function:
    """One parallel step: `body` runs once for each `task` below `tasks`, in any order."""

    buffers: tuple[Buffer, ...]
    """What it reads, then the one buffer that it writes and may read back."""
    sizes: tuple[Symbol, ...]
    task: Symbol
    tasks: Size
    scratch_bytes: Size
    body: Block
    threads: int = 0
    """On a GPU: how many run each task."""
    bindings: Mapping[Symbol, Size] = field(default_factory=dict)
    """What to pass for those of `sizes` that are no dimensions of the model."""


def when(margins: Sequence[Size], block: Block, is_guard: bool = False) -> Block:
    """The block, behind a test of those margins that may be negative."""
    open_margins = tuple(margin for margin in margins if not at_most(0, margin))
    return (If(open_margins, block, is_guard=is_guard),) if open_margins else block


def statements_in(block: Block) -> Iterator[Statement]:
    """Every statement at any depth, in program order."""
    for statement in block:
        yield statement
        if isinstance(statement, For):
            yield from statements_in(statement.body)
        elif isinstance(statement, If):
            yield from statements_in(statement.then + statement.otherwise)


def with_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    """The statement with each block that is directly inside it changed."""
    if isinstance(statement, If):
        return replace(statement, then=change(statement.then), otherwise=change(statement.otherwise))
    return replace(statement, body=change(statement.body)) if isinstance(statement, For) else statement


def loads_in(value: Expr) -> Iterator[Load]:
    return (node for node in walk(value) if isinstance(node, Load))


def read_buffers(block: Block) -> set[Buffer]:
    """Those that are loaded from or prefetched."""
    statements = list(statements_in(block))
    values = (statement.value for statement in statements if isinstance(statement, Store | Fetch))
    loaded = {node.buffer for node in walk(*values) if isinstance(node, Load)}
    loaded |= {place.buffer for each in statements if isinstance(each, Intrinsic) for place in each.places[1:]}
    return loaded | {statement.buffer for statement in statements if isinstance(statement, StartPrefetch)}


def free_symbols(block: Block) -> set[Symbol]:
    """The symbols that a block uses and does not define."""
    free: set[Symbol] = set()
    for statement in reversed(block):
        match statement:
            case For():
                free |= (free_symbols(statement.body) - {statement.variable}) | symbols_of(statement.extent)
            case If():
                free = free.union(free_symbols(statement.then), free_symbols(statement.otherwise))
                free = free.union(*map(symbols_of, statement.margins))
            case Store():
                places = statement.buffer.places(statement.offset)
                free = free.union(statement.value.symbols, *(place.symbols for place in places))
            case Let():
                free = (free - {statement.variable}) | symbols_of(statement.value)
            case Fetch():
                free = (free - {statement.variable}) | statement.value.symbols | symbols_of(statement.variable.high)
            case Allocate():
                free |= symbols_of(statement.scratch_offset or 0)
            case StartPrefetch():
                free |= symbols_of(statement.offset)
            case Intrinsic():
                sizes = (*statement.sizes, *(statement.margins or ()))
                free = free.union(*(x.symbols for x in statement.places), *map(symbols_of, sizes))
    return free


def scoped(block: Block) -> Block:
    """Keep a block's declarations from clashing with those of its copies."""
    return (If((), block),) if any(isinstance(s, Allocate | StartPrefetch | Fetch | Let) for s in block) else block
