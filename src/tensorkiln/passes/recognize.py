"""Finds the operators that exporters spell out: GELU, hard-swish, norms and attention."""

from __future__ import annotations

import itertools
import math

from tensorkiln.core.dtypes import F32
from tensorkiln.graph.graph import Value
from tensorkiln.graph.rewrite import Declined
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.attention import Adjustment, Attention
from tensorkiln.ops.primitives.elementwise import Elementwise
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.reduce import Normalize, Reduce, Softmax
from tensorkiln.passes.patterns import factors, is_close, is_only_used_once, operands_of, with_scalar

_MOST_ADJUSTMENTS = 8


def recognize_activation(value: Value) -> Value | None:
    """`x * gate(x)`, for the gates of GELU and hard-swish."""
    if value.dtype != F32 or value.op not in (ew.multiply, ew.divide):
        return None
    scale, parts = factors(value)
    for x, gate in (parts, parts[::-1]) if len(parts) == 2 else ():
        if x.shape != value.shape:
            continue
        if is_close(scale, 0.5) and (curve := with_scalar(gate, ew.add, 1)):
            if curve.op is ew.erf and _is_multiple(curve.operands[0], x, math.sqrt(0.5)):
                return ew.gelu(x)
            if curve.op is ew.tanh and _is_gelu_cubic(curve.operands[0], x):
                return ew.gelu_tanh(x)
        if is_close(scale, 1 / 6) and (ramp := _clipped(gate, 6)) and with_scalar(ramp, ew.add, 3) is x:
            return ew.hard_swish(x)
        if scale == 1 and (ramp := _clipped(gate, 1)) and _is_multiple(with_scalar(ramp, ew.add, 0.5), x, 1 / 6):
            return ew.hard_swish(x)
    return None


def _is_multiple(value: Value | None, x: Value, number: float, power: int = 1) -> bool:
    scale, parts = factors(value) if value else (0, [])
    return is_close(scale, number) and parts == [x] * power


def _is_gelu_cubic(value: Value, x: Value) -> bool:
    scale, parts = factors(value)
    if not is_close(scale, math.sqrt(2 / math.pi)) or len(parts) != 1:
        return False
    return any(linear is x and _is_multiple(cubic, x, 0.044715, 3) for linear, cubic in operands_of(parts[0], ew.add))


def _clipped(value: Value, top: float) -> Value | None:
    """`x` if the value is `x` clipped to [0, top]."""
    if below := with_scalar(value, ew.minimum, top):
        return with_scalar(below, ew.maximum, 0)
    above = with_scalar(value, ew.maximum, 0)
    return above and with_scalar(above, ew.minimum, top)


def recognize_norm(value: Value) -> Value | None:
    """`d / sqrt(mean(d * d) + epsilon)` along the last axis, where `d` may be `x - mean(x)`."""
    quotients = list(operands_of(value, ew.divide))
    for x, inverse in operands_of(value, ew.multiply):
        quotients += [(x, root) for one, root in operands_of(inverse, ew.divide) if one.scalar == 1]
    for deviation, root in quotients if value.dtype.is_float else ():
        for variance, epsilon in operands_of(root.operands[0], ew.add) if root.op is ew.sqrt else ():
            square = _row_mean_of(variance)
            if epsilon.scalar is None or not square or (deviation, deviation) not in operands_of(square, ew.multiply):
                continue
            source = next((x for x, mean in operands_of(deviation, ew.subtract) if _row_mean_of(mean) is x), None)
            return value.graph.add(Normalize(source is not None, epsilon.scalar), source or deviation)
    return None


def _row_mean_of(value: Value) -> Value | None:
    for total, count in operands_of(value, ew.divide):
        if total.op == Reduce(Reducer.SUM, (total.rank - 1,)):
            (x,) = total.operands
            if count is ew.cast(value.graph.sizes(x.shape[-1]), x.dtype):
                return x
    return None


def recognize_attention(value: Value) -> Value | Declined | None:
    """A product, elementwise operations, a softmax and another product."""
    if not isinstance(value.op, MatMul):
        return None
    weights, values = value.operands
    softmax, zeroes_nan, is_blind = weights, False, None
    for condition, zero, kept in operands_of(weights, ew.where):
        if zero.scalar != 0 or kept.type != weights.type:
            continue
        if condition.op is ew.is_nan and condition.operands == (kept,) and is_only_used_once(condition):
            softmax, zeroes_nan = kept, True
        elif condition.shape[-1:] == (1,):  # Whole rows are zeroed, such as those of queries that see no key.
            softmax, is_blind = kept, condition
    if not isinstance(softmax.op, Softmax) or not (path := _path_to_scores(softmax.operands[0], _MOST_ADJUSTMENTS)):
        return None
    if len(softmax.users) > 1 + zeroes_nan or not all(map(is_only_used_once, (weights, *path))):
        return Declined("the scores or their softmax are used elsewhere too, so they have to be stored")
    if softmax.shape[-1] == 0:
        return Declined("there are no keys")
    if value.shape[:-1] != softmax.shape[:-1]:
        return Declined("the softmax is broadcast over the values")
    extras: list[Value] = []
    adjustments: list[Adjustment] = []
    # Scales move from the operands to the scores, where one serves for all and the operands can be read in place.
    (query_scale, queries), (key_scale, keys) = map(_unscaled, path[0].operands)
    scale = query_scale * key_scale
    for before, node in itertools.pairwise(path):
        assert isinstance(node.op, Elementwise)
        if any(x.data is not None and not x.data.any() for _, x in operands_of(node, ew.add)):
            continue  # A mask of zeros can change only a zero's sign, which a softmax does not see.
        if not adjustments and (scaled := _unscaled(node))[1] is before:
            scale *= scaled[0]
            continue
        extras += [x for x in dict.fromkeys(node.operands) if x is not before and x not in extras]
        adjustments.append(Adjustment(node.op, tuple(None if x is before else extras.index(x) for x in node.operands)))
    if scale != 1:
        adjustments.insert(0, Adjustment(ew.multiply, (None, len(extras))))
        extras.append(value.graph.constant(scale, value.dtype))
    attended = value.graph.add(Attention(tuple(adjustments), zeroes_nan), queries, keys, values, *extras)
    return ew.where(is_blind, 0, attended) if is_blind else attended


def _unscaled(value: Value) -> tuple[float, Value]:
    scale, parts = factors(value, most=1)
    is_mild = len(parts) == 1 and parts[0].type == value.type and 2**-10 <= abs(scale) <= 2**10
    return (scale, parts[0]) if is_mild else (1, value)


def _path_to_scores(value: Value, depth: int) -> list[Value] | None:
    """A matrix product, and the elementwise nodes of its type that lead from it to this value."""
    if isinstance(value.op, MatMul):
        return [value]
    for operand in value.operands if isinstance(value.op, Elementwise) and depth else ():
        if operand.type == value.type and (path := _path_to_scores(operand, depth - 1)):
            return [*path, value]
    return None
