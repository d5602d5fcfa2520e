import pytest

from passes.optimized import Optimized
from tensorkiln.fusion.fusing import LONGEST_CHAIN


def dense(body, outputs="float[] y"):
    text = f"(float[16,16] x, float[16,1] z) => ({outputs}) {{ m = MatMul(x, w) {body} }}"
    return Optimized(text, w=(16, 16), v=(16, 16), b=(16,), first=[0], half=[8])


def test_a_bias_a_gate_and_a_residual_are_one_epilogue():
    result = dense("a = Add(m, b) s = Sigmoid(a) g = Mul(a, s) y = Add(g, x)")
    assert result.kernels == [["matmul", "add", "sigmoid", "multiply", "add"]]


def test_a_sum_of_two_layers_joins_the_later_one():
    assert dense("n = MatMul(x, v) y = Add(m, n)").kernels == [["matmul"], ["matmul", "add"]]


def test_a_value_and_its_transpose_do_not_meet_in_an_epilogue():
    first, _ = dense("t = Transpose(m) y = Add(m, t)").kernels
    assert first == ["matmul"]


@pytest.mark.parametrize(
    ("body", "outputs", "reason"),
    [
        ("y = Neg(m)", "float[] y, float[] m", "an output of the model"),
        ("y = Neg(m) n = MatMul(m, x)", "float[] y, float[] n", "other users"),
        ("s = Slice(m, first, half) y = Neg(s)", "float[] y", "one to one"),
    ],
)
def test_work_that_is_left_out_of_an_epilogue_says_why(body, outputs, reason):
    assert dense(body, outputs).declined(reason)


def test_work_that_a_broadcast_would_repeat_is_stored():
    assert dense("e = Exp(z) y = Mul(m, e)").kernels == [["exp"], ["matmul", "multiply"]]


@pytest.mark.parametrize("start", ["m", "x"])
def test_a_long_chain_is_cut(start):
    steps = " ".join(f"t{n + 1} = Tanh(t{n})" for n in range(3 * LONGEST_CHAIN))
    result = dense(f"t0 = Neg({start}) {steps} y = Neg(t{3 * LONGEST_CHAIN})")
    assert max(map(len, result.kernels)) == LONGEST_CHAIN


def test_every_result_has_a_kernel_of_its_own():
    result = dense("y = Identity(m) i = Identity(x) c = Identity(b)", "float[] m, float[] y, float[] i, float[] c")
    assert [group.output for group in result.groups] == list(result.graph.outputs.values())


@pytest.mark.parametrize(("outputs", "is_fused"), [("float[] y", True), ("float[] y, float[] r", False)])
def test_a_pointwise_layer_joins_the_window_that_alone_reads_it(outputs, is_fused):
    body = "s = Conv(x, stem) t = Relu(s) a = Conv(t, w) r = Relu(a) y = Conv<group=16>(r, d)"
    text = f"(float[1,4,9,9] x) => ({outputs}) {{ {body} }}"
    result = Optimized(text, stem=(4, 4, 3, 3), w=(16, 4, 1, 1), d=(16, 1, 3, 3))
    assert any({"matmul", "depthwise"} <= set(kernel) for kernel in result.kernels) == is_fused
