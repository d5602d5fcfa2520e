"""Primitives: the few operators that have an algorithm. Every other operator is a function that composes them."""

from abc import abstractmethod
from collections.abc import Iterable

from tensorkiln.core.errors import ModelError
from tensorkiln.graph.types import Op
from tensorkiln.kernel.algorithm import Stage, Tensor


class Primitive(Op):
    @abstractmethod
    def algorithm(self, *operands: Tensor) -> Stage:
        """The result in the kernel language."""


def normalize_axis(axis: int, rank: int) -> int:
    """An axis that may count from the end."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    normal = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(normal)) < len(normal):
        raise ModelError(f"the axes {list(normal)} name one axis twice")
    return normal
