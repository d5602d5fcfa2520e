"""The matrix product."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import numpy as np

from tensorkiln.core.dtypes import BOOL, Array
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, index
from tensorkiln.graph.graph import Value
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, Times, compute
from tensorkiln.ops.primitives.elementwise import common_shape, read_broadcast
from tensorkiln.ops.primitives.primitive import Primitive
from tensorkiln.ops.primitives.reindex import broadcast_shapes, reshape, respell, stretch


def product_shape(a: Shape, b: Shape) -> Shape:
    return (*common_shape([a[:-2], b[:-2]]), a[-2], b[-1])


@dataclass(frozen=True)
class MatMul(Primitive):
    """`[..., m, k]` times `[k, n]`, or times `[..., k, n]` of the same rank. Leading axes of size 1 broadcast."""

    def infer(self, *operands: TensorType) -> TensorType:
        a, b = operands
        if a.dtype != b.dtype or a.dtype == BOOL:
            raise ModelError(f"cannot multiply {a} by {b}")
        return TensorType(a.dtype, product_shape(a.shape, b.shape))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        return np.asarray(np.matmul(*operands))

    def algorithm(self, *operands: Tensor, times: Times = operator.mul) -> Stage:
        a, b = operands
        k = index("k", a.shape[-1])

        def element(*i: Size) -> Reduction:
            right = read_broadcast(b, (*i[:-2], k, i[-1])[-len(b.shape) :])
            return Reduction(Reducer.SUM, (k,), times(read_broadcast(a, (*i[:-1], k)), right))

        return compute("product", product_shape(a.shape, b.shape), element)


def matmul(a: Value, b: Value, op: MatMul | None = None) -> Value:
    """As `numpy.matmul`."""
    message = f"cannot multiply {a.type} by {b.type}"
    if not a.rank or not b.rank:
        raise ModelError(message)
    if a.rank == 1:
        row = matmul(reshape(a, (1, *a.shape)), b, op)
        return reshape(row, row.shape[:-2] + row.shape[-1:] if b.rank > 1 else ())
    if b.rank == 1:
        return reshape(matmul(a, reshape(b, (*b.shape, 1))), a.shape[:-1])
    a.graph.require_equal(a.shape[-1], b.shape[-2], message)
    a = respell(a, (*a.shape[:-1], b.shape[-2]))
    if b.rank > 2:
        batch = broadcast_shapes(a.graph, a.shape[:-2], b.shape[:-2])
        a, b = stretch(a, batch + a.shape[-2:]), stretch(b, batch + b.shape[-2:])
        if all(size == 1 for size in b.shape[:-2]):
            b = reshape(b, b.shape[-2:])
    return a.graph.add(op or MatMul(), a, b)
