"""A sum of products as a typed matrix product: which axes play which part, and which instruction multiplies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.core.dtypes import F16
from tensorkiln.core.gpu import Gpu
from tensorkiln.core.indexing import flatten, stride_along, unflatten
from tensorkiln.core.symbolic import Shape, Size, Symbol, product
from tensorkiln.kernel.algorithm import Reducer, Stage, define, extent_of, reads
from tensorkiln.kernel.builtins import holds_halves, to_half
from tensorkiln.kernel.expr import Expr, Opcode, Operation
from tensorkiln.kernel.instructions import Dot
from tensorkiln.kernel.matrix_instructions import MMA_BYTES, MMA_HALVES, MatrixInstruction, multiply_adds
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import sized

_FEWEST_ROWS = 4
"""With fewer, and terms that lie side by side in both operands, a row of threads for each total is better."""


def extent(axes: Sequence[Symbol]) -> Size:
    return product(map(extent_of, axes))


def digits(axes: Sequence[Symbol], flat: Size) -> dict[Symbol, Size]:
    return dict(zip(axes, unflatten(flat, [extent_of(axis) for axis in axes]), strict=True))


@dataclass(frozen=True)
class Roles:
    """The axes of a result, by their part in a matrix product. Those of each part are flattened into one."""

    axes: tuple[Symbol, ...]
    batch: tuple[Symbol, ...]
    rows: tuple[Symbol, ...]
    columns: tuple[Symbol, ...]

    def position(self, batch: Size, row: Size, column: Size) -> Shape:
        at = digits(self.batch, batch) | digits(self.rows, row) | digits(self.columns, column)
        return tuple(at.get(axis, 0) for axis in self.axes)


@dataclass(frozen=True)
class Contraction:
    """`total` is the sum of `instruction.times(left, right)`. A convolution's `left` gathers its image: im2col."""

    total: Stage
    roles: Roles
    left: Expr
    right: Expr
    instruction: MatrixInstruction

    @property
    def extents(self) -> Shape:
        """The batch, the rows, the columns and the depth."""
        return tuple(map(extent, (self.roles.batch, self.roles.rows, self.roles.columns, self.total.reduced)))


def contraction_of(total: Stage, gpu: Gpu) -> Contraction | None:
    """If it is a sum of products in which one factor alone has the last axis."""
    term, long = total.body, tuple(axis for axis in total.axes if axis.high != 0)
    if total.reducer != Reducer.SUM or not long:
        return None
    if isinstance(term, Dot):
        left, right, instruction = term.left, term.right, MMA_BYTES
    elif isinstance(term, Operation) and term.opcode == Opcode.MUL:
        left, right = sorted(term.operands, key=lambda factor: long[-1] in factor.symbols)
        instruction = instruction_for([inlined(total, factor).body for factor in (left, right)], gpu)
    else:
        return None
    columns = tuple(axis for axis in long if axis in right.symbols - left.symbols)
    rows = tuple(axis for axis in long if axis not in right.symbols)
    is_coalesced = any(read.indices and stride_along(read.indices[-1], long[-1]) == 1 for read in reads(right))
    if long[-1] not in columns or not (is_coalesced or sized(extent(rows)) >= _FEWEST_ROWS):
        return None
    batch = tuple(axis for axis in long if axis not in (*rows, *columns))
    return Contraction(total, Roles(total.axes, batch, rows, columns), left, right, instruction)


def instruction_for(operands: Sequence[Expr], gpu: Gpu) -> MatrixInstruction:
    if all(map(holds_halves, operands)):
        return MMA_HALVES if gpu.has_warps else multiply_adds(F16)
    return multiply_adds(operands[0].dtype)


def as_operand(value: Expr, instruction: MatrixInstruction) -> Expr:
    return to_half(value) if instruction.operand == F16 else value


def inlined(total: Stage, factor: Expr) -> Access:
    return Access(define("factor", (*total.axes, *total.reduced), factor))


def runs_along_lines(operand: Access, lines: Sequence[Symbol], terms: Sequence[Symbol]) -> bool:
    """Whether more of its reads go through memory along the last of its lines than along the last of its terms."""

    def contiguous(axes: Sequence[Symbol]) -> int:
        long = [axis for axis in axes if axis.high != 0]
        offsets = (flatten(read.indices, read.tensor.shape) for read in operand.reads if long)
        return sum(stride_along(offset, long[-1]) == 1 for offset in offsets)

    return contiguous(lines) > contiguous(terms)
