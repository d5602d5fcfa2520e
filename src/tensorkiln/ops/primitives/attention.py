"""Attention as one primitive, so that its scores never have to be stored whole."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorkiln.core.dtypes import F32, Array
from tensorkiln.core.symbolic import Shape, Size, ceil_div, index, maximum, minimum
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.kernel import maths
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, Tensor, TupleReducer, Values, alias, axes_of, compute
from tensorkiln.kernel.attention_stages import AttentionStages, ChunkStages, KeyWindow, hidden_outside
from tensorkiln.kernel.expr import Expr, Opcode, apply, constant, fma, guard, select
from tensorkiln.kernel.tuples import tuple_of
from tensorkiln.ops.primitives.elementwise import Elementwise, read_broadcast
from tensorkiln.ops.primitives.matmul import MatMul, product_shape
from tensorkiln.ops.primitives.primitive import Primitive
from tensorkiln.ops.primitives.reduce import numpy_softmax, softmax_parts

Product: TypeAlias = Callable[[Tensor, Tensor], Stage]
_MATMUL: Product = MatMul().algorithm
_LOWEST = float(np.finfo(np.float32).min)
"""The peak of a softmax that sees no key. With minus infinity, its weights would be NaN and not zero."""


class Adjustment(NamedTuple):
    """An elementwise operation between the scores and the softmax, such as a scale or a mask."""

    op: Elementwise
    operands: tuple[int | None, ...]
    """The number of an extra operand, or None for the scores so far."""


class _OnlineSoftmax(TupleReducer):
    """A peak, and the sums of the weights and of the weighted values, both taken relative to that peak."""

    @property
    def identities(self) -> Values:
        return constant(F32, _LOWEST), constant(F32, 0), constant(F32, 0)

    def combine_values(self, totals: Values, terms: Values) -> Values:
        peak = apply(Opcode.MAX, totals[0], terms[0])
        old, new = (maths.exp_nonpositive(side[0] - peak) for side in (totals, terms))
        return peak, *(fma(a, old, b * new) for a, b in zip(totals[1:], terms[1:], strict=True))


@dataclass(frozen=True, repr=False)
class Attention(Primitive):
    """`softmax(adjusted(queries @ keys)) @ values`. The extra operands follow those three."""

    adjustments: tuple[Adjustment, ...]
    zeroes_nan: bool
    """A row whose softmax is NaN, as a fully masked one is, gives zeros."""
    window: KeyWindow = field(default_factory=KeyWindow)
    """Applied after the adjustments."""

    def __repr__(self) -> str:
        """Tuning records are keyed by this, and those of attention without a window do not mention one."""
        window = f", window={self.window!r}" if self.window.ends else ""
        return f"{type(self).__name__}(adjustments={self.adjustments!r}, zeroes_nan={self.zeroes_nan}{window})"

    def __str__(self) -> str:
        first, last = ("" if end is None else end for end in (self.window.first, self.window.last))
        notes = [f"window {first}..{last}"] * bool(self.window.ends) + ["zeroes_nan"] * self.zeroes_nan
        return f"attention<{', '.join([each.op.label for each in self.adjustments] + notes)}>"

    @property
    def sizes(self) -> Shape:
        return self.window.ends

    def infer(self, *operands: TensorType) -> TensorType:
        queries, keys, values = (operand.shape for operand in operands[:3])
        return TensorType(operands[0].dtype, product_shape(product_shape(queries, keys), values))

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        queries, keys, values, *extras = operands
        logits = queries @ keys
        for op, numbers in self.adjustments:
            logits = op.meaning(*(logits if number is None else extras[number] for number in numbers))
        if self.window.ends:
            diagonals = np.arange(logits.shape[-1]) - np.arange(logits.shape[-2])[:, None]
            first, last = (
                None if end is None else dimensions.size(end) for end in (self.window.first, self.window.last)
            )
            logits = logits if first is None else np.where(diagonals >= first, logits, -np.inf)
            logits = logits if last is None else np.where(diagonals <= last, logits, -np.inf)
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
            return self.window.applied(value, i[-2], i[-1], scores.shape[-1])

        logits = compute("logits", scores.shape, logit)
        weights, scale = softmax_parts(logits)
        mixed = mix(weights, values)

        result = compute("attended", mixed.shape, lambda *i: self._normalized(mixed[i], scale[i[:-1]], keys.shape[-1]))
        return AttentionStages(
            queries=queries,
            keys=keys,
            values=values,
            scores=scores,
            logits=logits,
            scale=scale,
            mixed=mixed,
            result=result,
            window=self.window,
        )

    def in_chunks(self, whole: AttentionStages, length: int) -> ChunkStages:
        """The same from its logits on, with each query's window cut into chunks of so many keys."""
        *rows, keys = whole.logits.shape
        features, first, last = whole.result.shape[-1], self.window.first, self.window.last
        widest = keys if first is None or last is None else minimum(keys, maximum(last + 1 - first, 0))
        shape = (*rows, ceil_div(widest, length))
        key, chunk, merging = index("key", keys), index("chunk", shape[-1]), _OnlineSoftmax()

        def start(*i: Size) -> Size:
            return maximum(self.window.bounds(i[-2], keys)[0], 0) + i[-1] * length

        def logit(*i: Size) -> Expr:
            return hidden_outside(whole.logits[*i[:-2], i[-1]], i[-1], start(*i[:-1]), start(*i[:-1]) + length)

        def weighted_value(*i: Size) -> Reduction:
            position = (*i[:-3], key, i[-1])[-len(whole.values.shape) :]
            return Reduction(Reducer.SUM, (key,), weights[*i[:-1], key] * read_broadcast(whole.values, position))

        def floored_peak(*i: Size) -> Expr:
            return apply(Opcode.MAX, peak[i], _LOWEST)

        def all_chunks(*i: Size) -> Reduction:
            return Reduction(merging, (chunk,), tuple_of(*merging.values(parts[*i[:-1], chunk, i[-1]])))

        def result(*i: Size) -> Expr:
            _, total, mixed = merging.values(merged[i])
            return self._normalized(mixed, 1 / total, keys)

        logits = compute("logits", (*shape, keys), logit)
        peak = compute("peak", shape, lambda *i: Reduction(Reducer.MAX_NUMBER, (key,), logits[*i, key]))
        weights = compute("weight", logits.shape, lambda *i: maths.exp_nonpositive(logits[i] - floored_peak(*i[:-1])))
        total = compute("total", shape, lambda *i: Reduction(Reducer.SUM, (key,), weights[*i, key]))
        mixed = compute("mixed", (*shape, features), weighted_value)
        parts = compute("parts", mixed.shape, lambda *i: tuple_of(floored_peak(*i[:-1]), total[i[:-1]], mixed[i]))
        merged = compute("merged", whole.result.shape, all_chunks)
        return ChunkStages(
            start=start(*axes_of(shape)),
            logits=logits,
            peak=peak,
            weights=weights,
            total=total,
            mixed=mixed,
            parts=parts,
            merged=merged,
            result=compute("attended", merged.shape, result),
        )

    def _normalized(self, mixed: Expr, factor: Expr, keys: Size) -> Expr:
        value = mixed * factor
        return select(factor < np.inf, value, 0) if self.zeroes_nan else guard([keys - 1], value, 0)


@dataclass(frozen=True, repr=False)
class RoundableAttention(Attention):
    """A CPU's kernel may round the operands of both products to 16 bits. The depth of its queries is fixed."""

    name = "attention"
