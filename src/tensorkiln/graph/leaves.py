"""The operators that take no operands, and the one that holds a graph's results."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from tensorkiln.core.dtypes import BOOL, Array, dtype_of
from tensorkiln.core.symbolic import Shape
from tensorkiln.graph.types import Dimensions, Op, TensorType, TypedOp

_COMPARED_BY_CONTENT_BYTES = 4096
"""Larger constants are equal only to themselves, so that weights are never hashed."""


@dataclass(frozen=True)
class Input(TypedOp):
    port: str
    type: TensorType = field(repr=False)

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        raise AssertionError("an input's value comes from the caller")


class Constant(Op):
    """Its array may be any view, and is never written to."""

    def __init__(self, data: Array, may_merge: bool = True) -> None:
        self.data = data
        is_small = may_merge and data.nbytes <= _COMPARED_BY_CONTENT_BYTES
        self._key = (data.dtype, data.shape, data.tobytes()) if is_small else id(data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __str__(self) -> str:
        return f"constant<{self.data.ravel().tolist()}>" if self.data.size <= 8 else "constant"

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(dtype_of(self.data), self.data.shape)

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        return self.data


@dataclass(frozen=True)
class KnownSizes(TypedOp):
    """An integer tensor, such as a shape, whose elements are formulas in the symbolic dimensions."""

    elements: Shape
    type: TensorType = field(repr=False)

    @property
    def sizes(self) -> Shape:
        return self.elements

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        numbers = np.array(dimensions.shape(self.elements), np.int64).astype(self.type.dtype.numpy)
        return numbers.reshape(dimensions.shape(self.type.shape))


@dataclass(frozen=True)
class Results(Op):
    """Uses every output and every run-time check, so that they count as live and follow each replacement."""

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(BOOL, (0,))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        raise AssertionError("the results are not a tensor")
