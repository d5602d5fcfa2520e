"""With `strict_math`, the passes leave every bit of a result as it was."""

import numpy as np
import pytest

from passes.optimized import Optimized
from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.options import Options
from tensorkiln.core.target import AVX2
from tensorkiln.selection.operands import Operands

RESIZE = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">'
BODIES = {
    "scale": "m = MatMul(x, w) y = Mul(m, b)",
    "biases": "m = MatMul(x, w) a = Add(m, b) y = Add(a, c)",
    "merged layers": "m = MatMul(x, w) y = MatMul(m, narrow)",
    "sub-pixel": f"p = MaxPool<kernel_shape=[2,2]>(x) e = {RESIZE}(p, , scales) y = Conv<pads=[1,1,1,1]>(e, filters)",
    "attention": "q = Mul(x, third) t = Neg(x) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, x)",
}


def optimized(body, strict_math):
    weights = {"w": (8, 8), "b": (8,), "c": (8,), "narrow": (8, 2), "filters": (8, 8, 3, 3)}
    text = f"(float[1,8,8,8] x) => (float[] y) {{ {body} }}"
    return Optimized(text, strict_math, third=1 / 3, scales=[1.0, 1.0, 2.0, 2.0], **weights)


@pytest.mark.parametrize("strict_math", [False, True])
@pytest.mark.parametrize("rewrite", BODIES)
def test_a_rewrite_that_changes_rounding_is_left_out(rewrite, strict_math):
    result = optimized(BODIES[rewrite], strict_math)
    assert np.array_equal(result.before["y"], result.after["y"]) == strict_math


@pytest.mark.parametrize("strict_math", [False, True])
def test_winograd_is_no_candidate(strict_math):
    (group,) = optimized("y = Conv(x, filters)", strict_math).groups
    options = backend_for(AVX2).candidates(Operands(group), Options(strict_math=strict_math).techniques)
    assert any(option.label.startswith("winograd") for option in options) != strict_math
