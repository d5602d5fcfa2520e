"""The `weights` option."""

import numpy as np
import pytest

import tensorkiln as tk
from models import normal, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.ops.primitives.integer import unpacked
from tensorkiln.passes.weights import quantize_blocks

TABLE, HIDDEN = normal(6000, 200), normal(200, 200, seed=1) / 14
DECODER = parse(
    """(int64[n] ids) => (float[n, 6000] logits) {
        a = Gather(table, ids)
        b = MatMul(a, hidden)
        c = Tanh(b)
        head = Transpose(table)
        logits = MatMul(c, head)
    }""",
    table=TABLE,
    hidden=HIDDEN,
)


def rounded(matrix, bits):
    block = {4: 32, 8: 128}[bits]
    words, scales = quantize_blocks(matrix, bits, block)
    return unpacked(words, bits, len(matrix)) * np.repeat(scales, block, 0)[: len(matrix)]


@pytest.mark.parametrize(("bits", "error"), [(4, 0.09), (8, 0.007)])
def test_rounding_costs_what_the_bits_imply_and_keeps_zeros_finite(bits, error):
    matrix = normal(200, 600)
    matrix[:, 0], matrix[:, 1] = 0, 1e-42
    result = rounded(matrix, bits)
    assert np.linalg.norm(result - matrix) < error * np.linalg.norm(matrix)
    assert not result[:, :2].any()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_decoder_computes_with_the_rounded_weights_and_keeps_them_packed(bits):
    compilation = compile_model(DECODER, Options(weights=f"int{bits}"))
    assert compilation.planned.plan.derived_bytes == 0
    assert compilation.bundle.weights.size < 0.3 * TABLE.nbytes
    head, model = rounded(TABLE.T, 8), tk.Model(compilation.bundle)
    for ids in ([7], [2999, 0, 5], range(50)):
        expected = np.tanh(head.T[ids] @ rounded(HIDDEN, bits)) @ head
        np.testing.assert_allclose(model(np.array(ids)), expected, 1e-4, 1e-4)


def test_an_unknown_type_is_refused():
    with pytest.raises(tk.ModelError, match="weights must be one of float16, int8, int4, not 'int3'"):
        tk.compile(DECODER, weights="int3")
