"""Running totals along an axis."""

from dataclasses import dataclass

from tensorkiln.algorithms.parallel import running_totals
from tensorkiln.core.dtypes import BOOL, F32, F64, Array
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.symbolic import Shape, Size, at_most, maximum, product
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Reducer, Stage, Tensor, axes_of, compute
from tensorkiln.kernel.updates import add_update
from tensorkiln.ops.primitives.elementwise import cast
from tensorkiln.ops.primitives.movement import pad
from tensorkiln.ops.primitives.reduce import UFUNCS
from tensorkiln.ops.primitives.reindex import slice_axis
from tensorkiln.ops.primitives.stepwise import Stepwise

_LONGEST_IN_FLOAT32 = 1024
"""A running sum of so many like terms errs by about 1e-6."""


@dataclass(frozen=True)
class Scan(Stepwise):
    """Each element is combined with the total of those before it, in order."""

    reducer: Reducer
    axis: int

    def __str__(self) -> str:
        return f"scan_{self.reducer.value}<axis={self.axis}>"

    def infer(self, *operands: TensorType) -> TensorType:
        if operands[0].dtype == BOOL:
            raise UnsupportedError(f"a running {self.reducer.value} of booleans is not defined")
        return operands[0]

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        return UFUNCS[self.reducer].accumulate(operands[0], self.axis, operands[0].dtype)

    def evaluate_sizes(self, *operands: Array) -> Array | None:
        is_arithmetic = self.reducer in (Reducer.SUM, Reducer.PRODUCT)
        return self.evaluate(Dimensions({}), *operands) if is_arithmetic else None

    def operations(self, *shapes: Shape) -> Size:
        return product(shapes[0])

    def algorithm(self, *operands: Tensor) -> Stage:
        (x,) = operands
        totals = compute("running", x.shape, lambda *i: x[i])
        axes = axes_of([maximum(size - 1, 0) if axis == self.axis else size for axis, size in enumerate(x.shape)])
        along = axes[self.axis]
        following = [at + 1 if at is along else at for at in axes]
        add_update(totals, axes, following, lambda term: self.reducer.combine(totals[axes], term), set(axes) - {along})
        return totals

    def parallel_algorithm(self, *operands: Tensor) -> Stage:
        return running_totals(self.reducer, operands[0], self.axis)


def scan(reducer: Reducer, x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    """An `exclusive` total leaves out the element itself, and a `reverse` one starts from the end."""
    length = x.shape[axis]

    def directed(value: Value) -> Value:
        return slice_axis(value, axis, length - 1, length, -1) if reverse else value

    terms = directed(x)
    if exclusive:
        padding = [(int(other == axis), 0) for other in range(x.rank)]
        terms = slice_axis(pad(terms, padding, reducer.identity(x.dtype).value), axis, 0, length)
    return directed(terms if at_most(length, 1) else x.graph.add(Scan(reducer, axis), terms))


def precise_running_sum(x: Value, axis: int) -> Value:
    """One that may be long is kept in float64, so that its error does not grow with its length."""
    if x.dtype != F32 or at_most(x.shape[axis], _LONGEST_IN_FLOAT32):
        return scan(Reducer.SUM, x, axis)
    return cast(scan(Reducer.SUM, cast(x, F64), axis), F32)
