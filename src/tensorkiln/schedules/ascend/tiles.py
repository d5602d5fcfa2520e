"""Tile programs: what an Ascend core does, with every copy, queue and barrier explicit.

A kernel is a sequence of phases. In each, the cores of one kind share out tasks, and move tiles from global memory
through their own buffers and back. Sizes and offsets count elements. Each statement is one call of Ascend C.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from enum import Enum
from typing import TypeAlias

from tensorkiln.core.dtypes import DType
from tensorkiln.core.symbolic import Shape, Size, Symbol
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.kernel.statements import Buffer
from tensorkiln.kernel.traced import TracedOperator


class Unit(Enum):
    VECTOR = "vector"
    CUBE = "cube"


class Scope(Enum):
    """Where a buffer lies, and between which two pipes its queue hands tiles over."""

    VECIN = "VECIN"
    VECOUT = "VECOUT"
    VECCALC = "VECCALC"
    """A temporary in the unified buffer. It has no queue, and synchronises nothing."""
    A1 = "A1"
    B1 = "B1"
    A2 = "A2"
    B2 = "B2"
    CO1 = "CO1"


@dataclass(eq=False)
class LocalBuffer:
    name: str
    scope: Scope
    bytes: int

    @property
    def copies(self) -> int:
        """Every queue is double-buffered, so that one tile moves while another is worked on."""
        return 1 if self.scope == Scope.VECCALC else 2


@dataclass(frozen=True)
class Tile:
    """The contents of a temporary, or of one of a queue's buffers from `Allocate` to `Free`. Booleans are bits."""

    name: str
    dtype: DType
    buffer: LocalBuffer


@dataclass(frozen=True)
class View:
    tile: Tile
    offset: Size = 0


@dataclass(frozen=True)
class Element:
    """The first of a view, which the scalar unit reads. It needs a `Barrier.SCALAR` after the write."""

    view: View


@dataclass(frozen=True)
class Converted:
    """An integer as a float."""

    size: Size


Scalar: TypeAlias = float | Element | Converted


@dataclass(frozen=True)
class Window:
    """Rows of consecutive elements in global memory."""

    buffer: Buffer
    offset: Size
    rows: Size
    columns: Size
    stride: Size


class VectorOp(Enum):
    """Each works element by element, so its result may take the place of an operand of the same type."""

    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    DIV = "div"
    MIN = "min"
    MAX = "max"
    ABS = "absolute"
    SQRT = "sqrt"
    EXP = "exp"
    LOG = "log"
    FLOOR = "floor"
    ROUND = "round"
    TRUNCATE = "truncate"
    CONVERT = "convert"
    LT = "lt"
    LE = "le"
    EQ = "eq"
    NE = "ne"
    SELECT = "select"
    FILL = "fill"


TAKE_A_SCALAR = frozenset({VectorOp.ADD, VectorOp.MUL, VectorOp.MIN, VectorOp.MAX})
"""As their second operand. All of them commute."""


@dataclass(frozen=True)
class Vector:
    op: VectorOp
    result: View
    operands: tuple[View | Scalar, ...]
    count: Size


@dataclass(frozen=True)
class Iota:
    """0, 1, 2 and so on. The scalar unit writes the first block, so nothing may have used the buffer before."""

    result: View
    count: Size


@dataclass(frozen=True)
class Assign:
    """The scalar unit writes one integer, between a `Barrier.SCALAR` and a `Barrier.ASSIGNED`."""

    result: View
    value: Size


@dataclass(frozen=True)
class Gather:
    result: View
    source: View
    byte_offsets: View
    count: Size


@dataclass(frozen=True)
class Reduce:
    """To one element."""

    reducer: Reducer
    result: View
    source: View
    work: View
    count: Size


@dataclass(frozen=True)
class CopyIn:
    result: View
    source: Window
    pitch: Size
    """How far apart the rows start in the tile."""


@dataclass(frozen=True)
class CopyOut:
    target: Window
    source: View
    pitch: Size


@dataclass(frozen=True)
class CopyMatrix:
    """To L1, cut into strips that are one block wide."""

    result: View
    source: Window
    strip_rows: Size


@dataclass(frozen=True)
class LoadFractals:
    """From L1 to consecutive places in L0A or L0B."""

    result: View
    source: View
    count: Size
    stride: Size
    """In fractals."""
    transposes: bool


@dataclass(frozen=True)
class Multiply:
    result: View
    left: View
    right: View
    rows: Size
    columns: Size
    depth: Size
    earlier: Size
    """Where it is zero the product replaces the result, and elsewhere it is added."""


@dataclass(frozen=True)
class CopyProduct:
    target: Window
    source: View
    strip_rows: Size


class Step(Enum):
    ALLOCATE = "allocate"
    ENQUEUE = "enqueue"
    DEQUEUE = "dequeue"
    FREE = "free"


@dataclass(frozen=True)
class Queue:
    step: Step
    tile: Tile


class Barrier(Enum):
    VECTOR = "vector"
    CUBE = "cube"
    SCALAR = "scalar"
    """The scalar unit waits for the vector unit."""
    ASSIGNED = "assigned"
    """The vector unit waits for the scalar unit."""


@dataclass(frozen=True)
class Let:
    variable: Symbol
    value: Size


@dataclass(frozen=True)
class For:
    variable: Symbol
    extent: Size
    body: Block
    step: Size = 1
    is_disjoint: bool = False
    """No iteration touches what another writes."""


VectorWork: TypeAlias = Vector | Iota | Gather | Reduce
Transfer: TypeAlias = CopyIn | CopyOut | CopyMatrix | LoadFractals | CopyProduct
Line: TypeAlias = VectorWork | Assign | Transfer | Multiply | Queue | Barrier | Let
Statement: TypeAlias = Line | For
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class Phase:
    name: str
    """That of the stage that it stores."""
    unit: Unit
    parameters: Mapping[Symbol, Size]
    """What the host works out, in order, from the dimensions and the numbers of cores."""
    setup: Block
    task: Symbol
    tasks: Symbol
    """One of the parameters. It is zero where another phase computes the same stage in another way."""
    body: Block

    @property
    def statements(self) -> Iterator[Statement]:
        return statements_in(self.setup + self.body)

    @property
    def tiles(self) -> list[Tile]:
        return list(dict.fromkeys(tile for statement in self.statements for tile in tiles_of(statement)))

    @property
    def buffers(self) -> list[LocalBuffer]:
        return list(dict.fromkeys(tile.buffer for tile in self.tiles))

    @property
    def local_bytes(self) -> int:
        return sum(buffer.copies * buffer.bytes for buffer in self.buffers)

    @property
    def reads(self) -> list[Window]:
        return [each.source for each in self.statements if isinstance(each, CopyIn | CopyMatrix)]

    @property
    def writes(self) -> list[Window]:
        return [each.target for each in self.statements if isinstance(each, CopyOut | CopyProduct)]


@dataclass(frozen=True)
class Kernel:
    operator: TracedOperator
    arguments: tuple[Buffer, ...]
    """For the inputs, and then the outputs."""
    workspace: Mapping[Buffer, Shape]
    rounds: tuple[tuple[Phase, ...], ...]
    """All the cores meet between two rounds. No phase reads what another of its round writes."""
    requirements: Mapping[Size, str]

    @property
    def phases(self) -> list[Phase]:
        return [phase for phases in self.rounds for phase in phases]

    @property
    def uses_cube(self) -> bool:
        return any(phase.unit == Unit.CUBE for phase in self.phases)


def statements_in(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, For):
            yield from statements_in(statement.body)


def tiles_of(statement: Statement) -> list[Tile]:
    """Those that it names itself, with its result first."""
    found: list[Tile] = []

    def note(tile: Tile) -> Tile:
        found.append(tile)
        return tile

    if not isinstance(statement, For):
        with_tiles(statement, note)
    return found


def with_tiles(statement: Statement, change: Callable[[Tile], Tile]) -> Statement:
    def changed(part: object) -> object:
        match part:
            case Tile():
                return change(part)
            case tuple():
                return tuple(map(changed, part))
            case _ if isinstance(part, View | Element | Statement) and not isinstance(part, Barrier):
                values = {field.name: changed(getattr(part, field.name)) for field in fields(part)}
                return replace(part, **values)  # type: ignore[arg-type]
        return part

    result = changed(statement)
    assert isinstance(result, Statement)
    return result
