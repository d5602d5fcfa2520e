"""Pooling in which each region of an image has taps of its own, and as many as it needs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.indexing import unflatten
from tensorkiln.core.symbolic import Shape, Size, index, product
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, alias, axes_of, compute
from tensorkiln.kernel.expr import Expr, Index, lookup, select
from tensorkiln.kernel.updates import add_update
from tensorkiln.ops.primitives.reduce import UFUNCS
from tensorkiln.ops.primitives.stepwise import RowByRow


class _Taps(NamedTuple):
    pixels: Tensor
    weights: Tensor


@dataclass(frozen=True)
class PoolRegions(RowByRow):
    """`[regions, rows, columns, channels]`: the total of weighted pixels of a channels-last image, for each bin.

    After the image comes the number of each region's image. Each of the two axes then has three operands: how many taps
    a region uses, `[regions]`; their pixels, `[regions, bins, taps]`; and their weights. A negative pixel reads as 0.
    """

    reducer: Reducer

    def __str__(self) -> str:
        return f"pool_regions_{self.reducer.value}"

    def infer(self, *operands: TensorType) -> TensorType:
        x, _, _, rows, _, _, columns, _ = operands
        return TensorType(x.dtype, (*rows.shape[:2], columns.shape[1], x.shape[3]))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        x, images, high, rows, down, wide, columns, across = operands
        result = np.empty((*rows.shape[:2], columns.shape[1], x.shape[3]), x.dtype)
        for n, image in enumerate(images.clip(0, len(x) - 1)):
            row, row_weight = (each[n, :, None, : high[n], None] for each in (rows, down))
            column, column_weight = (each[n, :, None, : wide[n]] for each in (columns, across))
            terms = (row_weight * column_weight)[..., None] * x[image, row, column]
            terms = np.where((np.minimum(row, column) < 0)[..., None], 0, terms)
            identity = -np.inf if self.reducer == Reducer.MAX else 0
            result[n] = UFUNCS[self.reducer].reduce(terms, (2, 3), initial=identity)
        return result

    def operations(self, *shapes: Shape) -> Size:
        """At most."""
        return 2 * product(shapes[3]) * product(shapes[6][1:]) * shapes[0][3]

    def row_axes(self, *operands: Tensor) -> int:
        return 1

    def algorithm(self, *operands: Tensor) -> Stage:
        x, images, high, rows, down, wide, columns, across = operands
        rows, down, columns, across = (alias("taps", each) for each in (rows, down, columns, across))
        shape = (*rows.shape[:2], columns.shape[1], x.shape[3])
        pooled = compute("pooled", shape, lambda *_: self.reducer.identity(x.dtype))
        region, i, j, channel = axes_of(shape)
        height, width = index("height", rows.shape[2] + 1), index("width", columns.shape[2] + 1)
        a, b, image, row, column = axes_of(
            {"down": height, "across": width, "image": x.shape[0], "row": x.shape[1], "column": x.shape[2]}
        )
        term = _term(
            _Taps(rows, down), _Taps(columns, across), (region, i, a), (region, j, b), x[image, row, column, channel]
        )
        add_update(
            pooled,
            (region, i, j, a, b, channel),
            (region, i, j, channel),
            lambda total: self.reducer.combine(total, term),
            (region, i, j, channel),
            fetched={
                image: images[region],
                height: high[region],
                width: wide[region],
                row: rows[region, i, a],
                column: columns[region, j, b],
            },
        )
        return pooled

    def parallel_algorithm(self, *operands: Tensor) -> Stage:
        x, images, high, rows, down, wide, columns, across = operands
        a, b = axes_of({"down": rows.shape[2], "across": columns.shape[2]})

        def total(region: Size, i: Size, j: Size, channel: Size) -> Reduction:
            place = (images[region] * Index(x.shape[1]) + rows[region, i, a]) * Index(x.shape[2]) + columns[
                region, j, b
            ]
            pixel = lookup("pixel", place, product(x.shape[:3]), lambda at: x[*unflatten(at, x.shape[:3]), channel])
            is_used = (Index(a) < high[region]) & (Index(b) < wide[region])
            term = _term(_Taps(rows, down), _Taps(columns, across), (region, i, a), (region, j, b), pixel)
            return Reduction(self.reducer, (a, b), select(is_used, term, self.reducer.identity(x.dtype)))

        return compute("pooled", (*rows.shape[:2], columns.shape[1], x.shape[3]), total)


def _term(rows: _Taps, columns: _Taps, row: Shape, column: Shape, pixel: Expr) -> Expr:
    is_outside = (rows.pixels[row] | columns.pixels[column]) < 0
    return select(is_outside, 0, rows.weights[row] * columns.weights[column] * pixel)
