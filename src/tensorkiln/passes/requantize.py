"""Shortens the arithmetic between an integer layer's sums and the next bytes. It changes the rounding of near ties."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.core.dtypes import F32, I32, U8
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.activations import clip
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.integer import IntegerLayer
from tensorkiln.ops.primitives.quantization import DEQUANTIZE, QUANTIZE
from tensorkiln.ops.primitives.reindex import Reindex
from tensorkiln.ops.primitives.window import Depthwise
from tensorkiln.passes.affine import split_bias
from tensorkiln.passes.patterns import is_only_used_once, with_constant

_LONGEST_EPILOGUE, _LONGEST_SUM = 12, 6


def multiply_by_reciprocal(value: Value) -> Value | None:
    """In an integer layer's epilogue a division would cost as much as all the rest."""
    scale = value.operands[2].scalar if value.op is QUANTIZE else None
    if scale is None or scale == 1 or not 1e-30 < abs(scale) < 1e30 or not _follows_a_layer(value):
        return None
    x, zero, _ = value.operands
    with np.errstate(all="ignore"):
        scaled = _absorbing(x, 1 / scale, _LONGEST_EPILOGUE) if scale > 0 else None
    return QUANTIZE(scaled or ew.multiply(x, 1 / scale), zero, value.graph.constant(1, F32))


def _absorbing(x: Value, factor: float, budget: int) -> Value | None:
    """`x` times a positive factor, if its own constants can take that up."""
    if x.data is not None:
        scaled = (x.data.astype(np.float64) * factor).astype(np.float32)
        return x.graph.constant(scaled) if np.isfinite(scaled).all() else None
    if x.op is DEQUANTIZE or (budget and x.op is ew.multiply and is_only_used_once(x)):
        last = _absorbing(x.operands[-1], factor, 0) if x.operands[-1].data is not None else None
        return last and x.graph.add(x.op, *x.operands[:-1], last)
    if budget and x.op in (ew.add, ew.maximum, ew.minimum) and is_only_used_once(x):
        parts = [part for operand in x.operands if (part := _absorbing(operand, factor, budget - 1))]
        return x.graph.add(x.op, *parts) if len(parts) == len(x.operands) else None
    return None


def fold_offset_into_bias(value: Value) -> Value | None:
    """`float(sums - offset) * scale + bias`, where the offset is that of a constant zero point."""
    product, bias = with_constant(value, ew.add) or (value, None)
    converted, scale = with_constant(product, ew.multiply) or (value, None)
    if bias is None or scale is None or converted.op is not ew.cast_to(F32):
        return None
    sums, offset = with_constant(converted.operands[0], ew.subtract) or (value, None)
    if offset is None or not isinstance(sums.op, IntegerLayer):
        return None
    # The sums are rounded before they cancel, which is far below a quantisation level but would show in a float result.
    if not all(user.op is QUANTIZE for user in value.users):
        return None
    merged = value.graph.constant(bias - offset * scale.astype(np.float64), F32)
    return ew.add(ew.multiply(ew.cast(sums, F32), value.graph.constant(scale)), merged)


def round_by_truncating(value: Value) -> Value | None:
    """The bias takes up the zero point and a half. What is left is a conversion and a narrowing that saturates."""
    if value.op is not QUANTIZE:
        return None
    x, zero, scale = value.operands
    if zero.scalar is None or scale.scalar != 1 or not _follows_a_layer(value):
        return None
    if not (_largest(x, _LONGEST_SUM) < I32.limits[1] / 2 and _has_many_digits(x, _LONGEST_SUM)):
        return None
    unbiased, bias = split_bias(x) if is_only_used_once(x) else (x, None)
    raised = ew.add(unbiased, value.graph.constant((0 if bias is None else bias) + zero.scalar + 0.5, F32))
    return ew.cast(clip(ew.cast(raised, I32), *U8.limits), U8)


def _largest(x: Value, budget: int) -> float:
    """A bound on the magnitudes."""
    if x.data is not None:
        return float(np.abs(x.data).max(initial=0))
    if x.op is ew.cast_to(F32) and x.operands[0].dtype == I32:
        return I32.limits[1]
    if x.op is DEQUANTIZE:
        return U8.limits[1] * _largest(x.operands[-1], 0)
    if budget and (isinstance(x.op, Depthwise | Reindex) or x.op in (ew.multiply, ew.add, ew.maximum, ew.minimum)):
        parts = [_largest(operand, budget - 1) for operand in x.operands]
        taps = x.op.window.size if isinstance(x.op, Depthwise) else ()
        return math.prod((*parts, *taps)) if taps or x.op is ew.multiply else sum(parts)
    return math.inf


def _has_many_digits(x: Value, budget: int) -> bool:
    """Whether one of its constants does. With scales such as 2^-7, exact ties are common and must go to even."""
    if x.data is not None:
        return x.dtype == F32 and bool((np.frexp(x.data)[0] * 2**16 % 1).any())
    return budget > 0 and x.dtype == F32 and any(_has_many_digits(operand, budget - 1) for operand in x.operands)


def _follows_a_layer(value: Value) -> bool:
    recent = [value]
    for _ in range(_LONGEST_EPILOGUE):
        recent = list(
            {x: None for each in recent if isinstance(each.op, ew.Elementwise | Reindex) for x in each.operands}
        )
        if any(isinstance(each.op, IntegerLayer | Depthwise) for each in recent):
            return True
    return False
