"""The primitives whose algorithms update a stage in sequence, because an element depends on those before it."""

from abc import abstractmethod

from tensorkiln.core.symbolic import Shape, Size
from tensorkiln.kernel.algorithm import Stage, Tensor
from tensorkiln.ops.primitives.primitive import Primitive


class Stepwise(Primitive):
    @abstractmethod
    def operations(self, *shapes: Shape) -> Size:
        """How much arithmetic it nominally has, on operands of these shapes."""

    def parallel_algorithm(self, *operands: Tensor) -> Stage:
        """The result for a GPU: more work may be done, so that no thread has a long chain of updates."""
        return self.algorithm(*operands)


class RowByRow(Stepwise):
    """It treats each row by itself, and the rows are the leading axes of every stage that it makes.

    So a CPU's task takes its rows through all those stages, in its own scratch.
    """

    @abstractmethod
    def row_axes(self, *operands: Tensor) -> int:
        """How many there are: at least one."""

    def algorithm_across_rows(self, *operands: Tensor) -> Stage | None:
        """One in which all rows take the same steps, so that they can be a vector's lanes, if that is the faster."""
        return None
