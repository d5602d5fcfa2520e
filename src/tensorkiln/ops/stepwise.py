"""The primitives whose algorithms update a stage step by step, because an element depends on those before it."""

from abc import abstractmethod

from tensorkiln.core.symbolic import Shape, Size
from tensorkiln.ops.primitive import Primitive


class Stepwise(Primitive):
    @abstractmethod
    def operations(self, *shapes: Shape) -> Size:
        """How much arithmetic it nominally has, on operands of these shapes."""
