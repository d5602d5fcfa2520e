"""The operands of a layer on scaled float16, as a tier with or without such arithmetic takes them."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.core.dtypes import F32
from tensorkiln.core.symbolic import Shape, Size
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Tensor, compute
from tensorkiln.kernel.expr import Expr
from tensorkiln.kernel.float16_scaling import HEADROOM, LANES, scale_of
from tensorkiln.kernel.instructions import FLOAT16_MULTIPLY_ADD, Instruction, multiply_add_for, widened
from tensorkiln.schedules.family import Epilogue


class Factors(NamedTuple):
    epilogue: Epilogue
    instruction: Instruction
    left: Tensor
    right: Tensor


def float16_factors(target: Target, epilogue: Epilogue, x: Tensor, weights: Tensor, scales: Tensor) -> Factors:
    """Without the arithmetic it is a float32 layer, whose weights are widened when the model opens."""

    def apply(position: Shape, element: Expr) -> tuple[Expr, Size]:
        return epilogue.apply(position, element * scales[position[-1]].bitcast(F32))

    if FLOAT16_MULTIPLY_ADD.needs in target.features:
        return Factors(Epilogue(apply, epilogue.operations + 1), FLOAT16_MULTIPLY_ADD, x, weights)
    gain = HEADROOM / 2  # The largest floats were rounded up to 2 ** 128.
    shape = (*x.shape[:-1], x.shape[-1] - LANES)
    left = compute("rows", shape, lambda *i: widened(x[i]) * (scale_of(x, i[:-1]) * gain))
    right = compute("widened", weights.shape, lambda *i: widened(weights[i]) * (scales[i[-1]].bitcast(F32) / gain))
    return Factors(epilogue, multiply_add_for(target), left, right)
