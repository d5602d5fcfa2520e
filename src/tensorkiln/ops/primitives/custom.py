"""The operators that users write. They have no NumPy meaning, so they are never folded."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.indexing import flatten
from tensorkiln.core.symbolic import Shape, Size
from tensorkiln.graph.types import Dimensions, TensorType, TypedOp
from tensorkiln.kernel.algorithm import Stage, Tensor
from tensorkiln.kernel.copying import copied, digest
from tensorkiln.kernel.schedule import Scheduler
from tensorkiln.ops.primitives.elementwise import Mixed
from tensorkiln.ops.primitives.primitive import Primitive


def no_meaning(*operands: object) -> Array:
    raise UnsupportedError("the interpreter cannot run a custom operator")


@dataclass(frozen=True)
class PaddedRows:
    """How a tensor lies in memory if there is a gap after each position on one axis."""

    axis: int
    stride: Size

    def stored_shape(self, shape: Shape) -> Shape:
        return (*shape[: self.axis + 1], self.stride)

    def position(self, indices: Shape, shape: Shape) -> Shape:
        return (*indices[: self.axis + 1], flatten(indices[self.axis + 1 :], shape[self.axis + 1 :]))


@dataclass(frozen=True, eq=False, repr=False)
class Custom(Primitive):
    """An algorithm over `parameters`, which stand for the operands."""

    folds = False
    label: str
    result: Stage
    parameters: tuple[Tensor, ...]
    symbols: Shape
    scheduler: Scheduler | None
    rows: PaddedRows | None = None
    """The result is stored so, and nothing is written to the gaps."""

    @property
    def name(self) -> str:
        return self.label

    @property
    def sizes(self) -> Shape:
        return self.symbols

    @cached_property
    def _identity(self) -> str:
        # What a schedule function will do cannot be read off it, so no cached kernel may stand for it.
        return uuid.uuid4().hex if self.scheduler else digest(self.result)

    def __str__(self) -> str:
        return self.label

    def __repr__(self) -> str:
        return f"{self.label}<{self._identity}>{self.rows or ''}"

    def infer(self, *operands: TensorType) -> TensorType:
        shape = self.result.shape
        return TensorType(self.result.dtype, self.rows.stored_shape(shape) if self.rows else shape)

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        return no_meaning()

    def algorithm(self, *operands: Tensor) -> Stage:
        return copied(self.result, dict(zip(self.parameters, operands, strict=True)))


@dataclass(frozen=True, eq=False, repr=False)
class Pointwise(Mixed):
    """A formula of one element of each operand, which fuses as any elementwise operator does."""

    folds = False
    identity: str = ""

    def __repr__(self) -> str:
        return f"{self.label}<{self.identity}>"


@dataclass(frozen=True)
class External(TypedOp):
    """A call of a C function, which gets whole tensors and so fuses with nothing."""

    folds = False
    function: str
    arguments: tuple[Size | float | None, ...]
    """None stands for the next operand."""
    type: TensorType
    files: tuple[Path, ...]

    @property
    def name(self) -> str:
        return self.function

    @property
    def sizes(self) -> Shape:
        return tuple(each for each in self.arguments if isinstance(each, Size))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        return no_meaning()
