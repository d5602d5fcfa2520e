"""Attention as one primitive, so that its scores never have to be stored whole."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.symbolic import Size
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel.algorithm import Stage, Tensor, alias, compute
from tensorkiln.kernel.attention_stages import AttentionStages
from tensorkiln.kernel.expr import Expr, guard, select
from tensorkiln.ops.primitives.elementwise import Elementwise, read_broadcast
from tensorkiln.ops.primitives.matmul import MatMul, product_shape
from tensorkiln.ops.primitives.primitive import Primitive
from tensorkiln.ops.primitives.reduce import numpy_softmax, softmax_parts

Product: TypeAlias = Callable[[Tensor, Tensor], Stage]
_MATMUL: Product = MatMul().algorithm


class Adjustment(NamedTuple):
    """An elementwise operation between the scores and the softmax, such as a scale or a mask."""

    op: Elementwise
    operands: tuple[int | None, ...]
    """The number of an extra operand, or None for the scores so far."""


@dataclass(frozen=True)
class Attention(Primitive):
    """`softmax(adjusted(queries @ keys)) @ values`. The extra operands follow those three."""

    adjustments: tuple[Adjustment, ...]
    zeroes_nan: bool
    """A row whose softmax is NaN, as a fully masked one is, gives zeros."""

    def __str__(self) -> str:
        return (
            f"attention<{', '.join([each.op.label for each in self.adjustments] + ['zeroes_nan'] * self.zeroes_nan)}>"
        )

    def infer(self, *operands: TensorType) -> TensorType:
        queries, keys, values = (operand.shape for operand in operands[:3])
        return TensorType(operands[0].dtype, product_shape(product_shape(queries, keys), values))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        queries, keys, values, *extras = operands
        logits = queries @ keys
        for op, numbers in self.adjustments:
            logits = op.meaning(*(logits if number is None else extras[number] for number in numbers))
        weights = numpy_softmax(logits)
        return np.asarray((np.where(np.isnan(weights), 0, weights) if self.zeroes_nan else weights) @ values)

    def algorithm(self, *operands: Tensor) -> Stage:
        return self.stages(*operands).result

    def stages(self, *operands: Tensor, score: Product = _MATMUL, mix: Product = _MATMUL) -> AttentionStages:
        (queries, keys, values), extras = map(alias, ("queries", "keys", "values"), operands), operands[3:]
        scores = score(queries, keys)

        def logit(*i: Size) -> Expr:
            value = scores[i]
            for op, numbers in self.adjustments:
                value = op.formula(*(value if n is None else read_broadcast(extras[n], i) for n in numbers))
            return value

        logits = compute("logits", scores.shape, logit)
        weights, scale = softmax_parts(logits)
        mixed = mix(weights, values)

        def result(*i: Size) -> Expr:
            factor = scale[i[:-1]]
            value = mixed[i] * factor
            return select(factor < np.inf, value, 0) if self.zeroes_nan else guard([scores.shape[-1] - 1], value, 0)

        products = {"scores": scores, "mixed": mixed, "result": compute("attended", mixed.shape, result)}
        return AttentionStages(queries=queries, keys=keys, values=values, logits=logits, scale=scale, **products)


@dataclass(frozen=True)
class RoundableAttention(Attention):
    """A CPU's kernel may round the operands of both products to 16 bits. The depth of its queries is fixed."""

    name = "attention"
