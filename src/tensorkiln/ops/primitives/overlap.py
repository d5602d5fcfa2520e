"""Adding overlapping patches into an image."""

from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.symbolic import Shape, Size, product
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, axes_of, compute
from tensorkiln.kernel.expr import constant, guard
from tensorkiln.kernel.updates import add_update
from tensorkiln.ops.primitives.stepwise import RowByRow


@dataclass(frozen=True)
class OverlapAdd(RowByRow):
    """`[planes, *space]`, from `[planes, *taps, *windows]`. A term goes to `window * stride + tap * dilation`."""

    space: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    @property
    def sizes(self) -> Shape:
        return self.space

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].dtype, (operands[0].shape[0], *self.space))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        (patches,), rank = operands, len(self.space)
        result = np.zeros((len(patches), *dimensions.shape(self.space)), patches.dtype)
        for taps in np.ndindex(patches.shape[1 : 1 + rank]):
            moves = zip(taps, self.dilations, self.strides, patches.shape[1 + rank :], strict=True)
            under = (slice(tap * apart, tap * apart + step * count, step) for tap, apart, step, count in moves)
            result[:, *under] += patches[:, *taps]
        return result

    def operations(self, *shapes: Shape) -> Size:
        return product(shapes[0])

    def row_axes(self, *operands: Tensor) -> int:
        return 1

    def algorithm(self, *operands: Tensor) -> Stage:
        (patches,), rank = operands, len(self.space)
        sums = compute("sums", (patches.shape[0], *self.space), lambda *_: constant(patches.dtype, 0))
        plane, *others = axes = axes_of(patches.shape)
        moves = zip(others[:rank], self.dilations, self.strides, others[rank:], strict=True)
        target = (plane, *(tap * dilation + stride * window for tap, dilation, stride, window in moves))
        add_update(sums, axes, target, lambda total: total + patches[axes], (plane, *others[rank:]))
        return sums

    def parallel_algorithm(self, *operands: Tensor) -> Stage:
        (patches,), rank = operands, len(self.space)
        taps = axes_of(patches.shape[1 : 1 + rank], "tap")

        def total(plane: Size, *pixel: Size) -> Reduction:
            windows, margins = [], []
            for at, tap, dilation, stride, count in zip(
                pixel, taps, self.dilations, self.strides, patches.shape[1 + rank :], strict=True
            ):
                start = at - tap * dilation
                windows.append(start // stride)
                margins += [start, count - 1 - start // stride, -(start % stride)]
            return Reduction(Reducer.SUM, taps, guard(margins, patches[plane, *taps, *windows], 0))

        return compute("sums", (patches.shape[0], *self.space), total)
