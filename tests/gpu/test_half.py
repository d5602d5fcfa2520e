"""`precision="half"`: what it rounds, what it leaves alone, and how its kernels use a GPU."""

from functools import cache

import numpy as np
import pytest

import tensorkiln as tk
from compiler.integer.layers import integer_model
from compiler.networks import feed_of, network
from gpu import emulator
from gpu.environment import CUDA, TARGETS, has_nvidia_gpu, needs_cuda_wheels
from gpu.llama import STATE, conversation, llama, reference
from models import normal, onnxruntime_outputs, parse
from tensorkiln.codegen.text import device_prelude
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model, optimize
from tensorkiln.core.dtypes import F16, F32
from tensorkiln.core.progress import Progress
from tensorkiln.graph.interpreter import interpret
from tensorkiln.graph.verify import verify
from tensorkiln.toolchain import nvrtc

ERROR = 3e-3
"""Of the peak: a few of float16's steps, which are 1e-3."""


def assert_close(results, expected):
    for result, wanted in zip(results.values(), expected, strict=True):
        np.testing.assert_allclose(result, wanted, 0, ERROR * np.abs(wanted).max(initial=0), strict=True)


def optimized(model, **options):
    result = optimize(model, Options(target="cuda", precision="half", **options), Progress())
    verify(result.graph)
    return result


def stored_types(model):
    return [group.output.dtype for group in optimized(model).groups]


def weights(*shape, seed=0):
    return normal(*shape, seed=seed) / shape[-2 if len(shape) == 2 else 1] ** 0.5


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_network_of_every_family_agrees_at_any_size(target):
    with tk.compile(network(), target=target, precision="half") as model:
        for seed, sizes in enumerate([(1, 1, 1, 1), (2, 13, 18, 37), (3, 8, 5, 130)]):
            feed = feed_of(*sizes, seed)
            assert_close(model.run(feed), onnxruntime_outputs(network(), feed))


@pytest.mark.cuda
def test_a_llama_with_a_cache_agrees():
    with tk.compile(llama(), target=CUDA, state=STATE, precision="half") as model:
        for results, expected in zip(conversation(model.run), conversation(reference), strict=True):
            assert_close(results, expected.values())


@pytest.mark.cuda
def test_integer_layers_are_exact_at_extreme_values():
    model, feed, expected = integer_model()
    np.testing.assert_equal(tk.compile(model, target=CUDA).run(feed), expected)


@pytest.mark.cuda
def test_packed_weights_are_rounded_as_they_are_read():
    model, feed = parse("(float[n,128] x) => (float[] y) { y = MatMul(x, w) }", w=weights(128, 136)), normal(5, 128)
    expected = tk.compile(model, weights="int4")(feed)
    assert_close(tk.compile(model, target=CUDA, weights="int4", precision="half").run({"x": feed}), [expected])


def test_what_products_read_is_stored_once_as_float16_and_a_residual_stream_is_not():
    layers = {name: weights(32, 32, seed=seed) for seed, name in enumerate("uvw")}
    after_norm = "(float[4,32] x) => (float[] y) { a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) y = Add(b, c) }"
    assert stored_types(parse(after_norm, **layers)) == [F16, F16, F32]
    before_norm = """(float[4,32] x) => (float[] y) {
        a = MatMul(x, u) b = LayerNormalization(a, gain) c = MatMul(b, v) y = Add(a, c) }"""
    assert stored_types(parse(before_norm, gain=normal(32), **layers)) == [F16, F32, F16, F32]


def test_an_output_keeps_its_digits_although_a_product_reads_it():
    model = parse("(float[4,32] x) => (float[] y, float[] z) { y = Neg(x) z = MatMul(y, w) }", w=weights(32, 32))
    np.testing.assert_array_equal(interpret(optimized(model).graph, {"x": (x := normal(4, 32))})["y"], -x)


def test_a_short_product_stays_in_float32_and_says_why():
    model = parse("(float[9,1] positions) => (float[] y) { y = MatMul(positions, w) }", w=normal(1, 32))
    assert stored_types(model) == [F32]
    assert any("under 16 terms" in miss.reason for miss in optimized(model).near_misses)


@pytest.mark.parametrize("text", ["y = MatMul(x, w)", "y = Conv<group=2>(x, w)"])
def test_each_output_keeps_its_digits_however_large_or_small_its_weights(text):
    scales = np.float32([1e-30, 1e-8, 1, 0, 1e8, 1e30])
    w = weights(32, 6) * scales if "MatMul" in text else weights(6, 16, 2) * scales[:, None, None]
    model, feed = parse(f"(float[3,32,32] x) => (float[] y) {{ {text} }}", w=w), {"x": normal(3, 32, 32)}
    axis = 2 if "MatMul" in text else 1
    results = interpret(optimized(model).graph, feed)["y"], *onnxruntime_outputs(model, feed)
    for result, wanted in zip(*(np.moveaxis(each, axis, 0) for each in results), strict=True):
        assert_close({"y": result}, [wanted])


@pytest.mark.parametrize(("packing", "error"), [("int8", 0.02), ("int4", 0.25)])
def test_so_does_each_output_of_packed_weights(packing, error):
    w = weights(256, 64) * np.logspace(-20, 20, 64, dtype=np.float32)
    w[:128, 0] = 0
    model, x = parse("(float[40,256] x) => (float[] y) { y = MatMul(x, w) }", w=w), normal(40, 256)
    result = interpret(optimized(model, weights=packing).graph, {"x": x})["y"]
    assert (np.abs(result - x @ w).max(0) < error * np.abs(x @ w).max(0)).all()


def test_sibling_layers_become_one_unless_that_would_cost_an_epilogue():
    text = """(float[4,32] x) => (float[] qt, float[] kt, float[] gt) {
        a = MatMul(x, u) q = Add(a, bias) k = MatMul(x, v) c = MatMul(x, w) g = Relu(c)
        qt = Transpose(q) kt = Transpose(k) gt = Transpose(g) }"""
    model = parse(text, bias=normal(32), **{name: weights(32, 32, seed=seed) for seed, name in enumerate("uvw")})
    graph, feed = optimized(model).graph, {"x": normal(4, 32)}
    assert sorted(value.shape[-1] for value in graph.order() if value.op.name == "matmul") == [32, 64]
    assert_close(interpret(graph, feed), onnxruntime_outputs(model, feed))


def test_an_unknown_precision_is_refused():
    with pytest.raises(tk.ModelError, match="must be one of float32, half, int8, not 'fp16'"):
        tk.compile(network(), target="cuda", precision="fp16")


@cache
def bottleneck():
    """Layers with the few pixels and many channels that the end of an image classifier has, then an attention."""
    text = """(float[1,512,8,8] x) => (float[] y) {
        a = Conv(x, narrow) b = Relu(a) c = Conv<pads=[1,1,1,1]>(b, square) d = Relu(c)
        heads = Reshape(d, by_head) v = Transpose<perm=[0,2,1]>(heads)
        scores = MatMul(v, heads) p = Softmax(scores) y = MatMul(p, v) }"""
    constants = {"narrow": weights(512, 512, 1, 1), "square": weights(512, 512, 3, 3) / 12}
    return parse(text, by_head=np.array([16, 32, 64]), **constants)


@pytest.mark.cuda
@pytest.mark.skipif(has_nvidia_gpu(), reason="only the emulator counts")
def test_at_batch_one_tensor_cores_fill_the_gpu_with_no_bank_conflicts():
    bundle, feed = (
        compile_model(bottleneck(), Options(target="cuda:sm_80", precision="half")).bundle,
        normal(1, 512, 8, 8),
    )
    with emulator.recording() as launches:
        assert_close(tk.Model(bundle).run({"x": feed}), onnxruntime_outputs(bottleneck(), {"x": feed}))
    assert sum(each.mma_products for each in launches) > 100 * sum(each.fma_products for each in launches)
    assert [each.kernel for each in launches if each.conflicts_in_loops or each.uninitialised_reads] == []
    assert min(each.blocks for each in launches) >= 108
    assert bundle.weights.size < 0.51 * 4 * 512 * 512 * 10


@pytest.mark.cuda
@pytest.mark.skipif(has_nvidia_gpu(), reason="only the emulator counts")
def test_attention_in_float32_has_no_bank_conflicts_either():
    text = """(float[2,32,32] x) => (y) {
        t = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, t)  w = Softmax(s)  y = MatMul(w, x)
    }"""
    with emulator.recording() as launches:
        tk.compile(parse(text), target="cuda:sm_80")(normal(2, 32, 32))
    assert [each.conflicts_in_loops for each in launches] == [0]


@needs_cuda_wheels
def test_windows_of_any_size_leave_registers_for_the_sums():
    text = """(float[n,64,h,w] x) => (y) {
        a = Conv<pads=[1,1,1,1]>(x, first)  b = Relu(a)  c = Concat<axis=1>(a, b)
        d = Conv<pads=[1,1,1,1]>(c, second)  y = Add(a, d)
    }"""
    model = parse(text, first=weights(64, 64, 3, 3), second=weights(64, 128, 3, 3))
    compilation = compile_model(model, Options(target="cuda:sm_75", precision="half", emit="source"))
    sources = [routine.source for each in compilation.planned.step_groups for routine in each.kernel.routines]
    kernels = nvrtc.compile_all([f"{device_prelude('cuda')}\n{source}" for source in sources], compilation.target)
    assert {kernel.spilled_bytes for (kernel,) in kernels} == {0}
