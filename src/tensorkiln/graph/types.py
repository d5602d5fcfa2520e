"""The types of values, and what every operator must say about itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, ClassVar

from tensorkiln.core.dtypes import Array, DType
from tensorkiln.core.indexing import static_shape
from tensorkiln.core.symbolic import Shape, Size, Substitution, Symbol, product, symbols_of

if TYPE_CHECKING:
    from tensorkiln.graph.graph import Graph


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def elements(self) -> Size:
        return product(self.shape)

    @property
    def bytes(self) -> Size:
        return self.elements * self.dtype.bytes

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Dimensions:
    """The sizes that the symbolic dimensions have in one evaluation."""

    def __init__(self, sizes: Mapping[Symbol, int]) -> None:
        self._sizes = dict(sizes)
        self.substitute = Substitution(sizes)

    def bind(self, unknown: Symbol, size: int) -> None:
        """Note a size that the evaluation has found out."""
        self._sizes[unknown] = size
        self.substitute = Substitution(self._sizes)

    def knows(self, size: Size) -> bool:
        return symbols_of(size) <= self._sizes.keys()

    def size(self, size: Size) -> int:
        return self.shape((size,))[0]

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return static_shape([self.substitute(size) for size in shape])


class Op(ABC):
    """An operator with its attributes. Instances are immutable, and equal when they compute the same."""

    computes: ClassVar[bool] = True
    """False if it only renumbers elements. When such a node goes, no other takes over the work of its source node."""

    folds: ClassVar[bool] = True
    """False if it has no meaning in NumPy, so that even on constants it runs as a kernel."""

    has_results: ClassVar[bool] = False
    """True if it gives several tensors, which `Result` nodes pick. It is no kernel, and its operands are stored."""

    @abstractmethod
    def infer(self, *operands: TensorType) -> TensorType:
        """The result's type. Raises ModelError if the operands do not fit."""

    @abstractmethod
    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        """The meaning, in NumPy. It serves constant folding and debugging, never a compiled model."""

    def evaluate_sizes(self, *operands: Array) -> Array | None:
        """The meaning on object arrays of symbolic integers, or None if there is none."""
        return None

    @property
    def sizes(self) -> Shape:
        """The attributes that may be symbolic, beyond the shapes of the operands and of the result."""
        return ()

    @property
    def bodies(self) -> tuple[Graph, ...]:
        """The graphs that it runs, if it is a branch or a loop."""
        return ()

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def __str__(self) -> str:
        shown: list[str] = [f.name for f in fields(self) if f.repr] if is_dataclass(self) else []
        attributes = [f"{name}={getattr(self, name)}" for name in shown]
        return f"{self.name}<{', '.join(attributes)}>" if attributes else self.name


class TypedOp(Op):
    """It has its result's type as an attribute."""

    type: TensorType

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type
