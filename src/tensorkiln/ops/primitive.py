"""Primitives: the few operators that have an algorithm. Every other operator is a function that composes them."""

from abc import abstractmethod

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
