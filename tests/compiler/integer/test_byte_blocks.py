"""`precision="int8"`: activations rounded in blocks at run time, against packed weights."""

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from compiler.targets.runners import run_elsewhere
from models import load, normal, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model, optimize
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import PLATFORMS, host
from tensorkiln.graph.interpreter import interpret
from tensorkiln.ops.primitives.byte_blocks import ByteMatMul, ByteRows

NATIVE = [target.name for target in PLATFORMS[host().platform] if target.tier in host().features]
DEPTH, OUTPUTS = 256, 75


def with_blocks(bits, has_zeros, accuracy_level):
    """A MatMulNBits. Its first column is at the highest level throughout, and its second at the lowest."""
    random, count = np.random.default_rng(bits), DEPTH // 64
    levels = random.integers(0, 256, (OUTPUTS, count, 8 * bits), np.uint8)
    levels[0], levels[1] = 255, 0
    arrays = {"b": levels, "s": random.uniform(0.5, 1, OUTPUTS * count).astype(np.float32) / 2**bits}
    arrays |= {"z": random.integers(0, 256, OUTPUTS * count * bits // 8, np.uint8)} if has_zeros else {}
    settings = f"K={DEPTH}, N={OUTPUTS}, bits={bits}, block_size=64, accuracy_level={accuracy_level}"
    node = f"y = com.microsoft.MatMulNBits<{settings}>(x, {', '.join(arrays)})"
    model = parse(f"(float[1,n,{DEPTH}] x) => (float[1,n,{OUTPUTS}] y) {{ {node} }}", **arrays)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def rows(count):
    """The first two make every product as large as it can be."""
    x = normal(1, count, DEPTH)
    x[0, :1], x[0, 1:2] = 3, -3
    return {"x": x}


def kinds(model, **options):
    return {type(value.op) for value in optimize(model, Options(**options), Progress()).graph.order()}


def assert_has_its_meaning(result, model, feed):
    meant = interpret(optimize(model, Options(), Progress()).graph, feed)["y"]
    np.testing.assert_allclose(result, meant, atol=1e-5 * np.abs(meant).max(initial=1), strict=True)
    exact = load(model)(feed)["y"]
    assert np.linalg.norm(result - exact) <= 0.01 * np.linalg.norm(exact)


@pytest.mark.parametrize("target", NATIVE)
@pytest.mark.parametrize(("bits", "has_zeros"), [(4, False), (8, True)])
def test_every_tier_gives_the_meaning(target, bits, has_zeros):
    model = with_blocks(bits, has_zeros, accuracy_level=4)
    with tk.compile(model, target=target) as compiled:
        for feed in map(rows, (1, 15, 0)):
            assert_has_its_meaning(compiled.run(feed)["y"], model, feed)


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "has_zeros"), [(4, True), (8, False)])
@pytest.mark.parametrize(
    ("target", "cpus"),
    [("aarch64-linux", ("cortex-a53", "cortex-a76", "max")), ("x86_64-linux", ("Haswell", None)), ("wasm32", (None,))],
)
def test_other_targets_do_too(tmp_path, target, cpus, bits, has_zeros):
    model = with_blocks(bits, has_zeros, accuracy_level=4)
    bundle = compile_model(model, Options(target=target, name="net")).bundle
    for cpu in cpus:
        for feed in map(rows, (1, 9)):
            _, results = run_elsewhere(bundle, feed, [load(model)(feed)["y"]], tmp_path / f"{cpu}{feed['x'].size}", cpu)
            assert_has_its_meaning(results["y"], model, feed)


def test_activations_are_rounded_only_if_the_model_or_the_caller_allows_it():
    assert ByteMatMul not in kinds(with_blocks(4, False, accuracy_level=0))
    assert ByteMatMul in kinds(with_blocks(4, False, accuracy_level=0), precision="int8")
    assert ByteMatMul in kinds(with_blocks(4, False, accuracy_level=4))
    assert ByteMatMul not in kinds(with_blocks(4, False, accuracy_level=4), strict_math=True)
    assert ByteMatMul not in kinds(with_blocks(4, False, accuracy_level=4), target="opencl")
    with pytest.raises(tk.UnsupportedError, match="precision int8 is for CPUs"):
        kinds(with_blocks(4, False, accuracy_level=4), target="opencl", precision="int8")


def test_float_weights_are_packed_and_their_layers_share_one_rounding():
    text = "(float[5,256] x) => (float[5,128] y) { a = MatMul(x, v) b = MatMul(x, w) y = Mul(a, b) }"
    model = parse(text, v=normal(256, 128, seed=1), w=normal(256, 128, seed=2))
    compilation, feed = compile_model(model, Options(precision="int8")), {"x": normal(5, 256)}
    assert sum(isinstance(value.op, ByteRows) for value in compilation.optimized.graph.order()) == 1
    assert compilation.planned.plan.weights.size < 9.1 / 8 * 2 * 256 * 128
    result, exact = tk.Model(compilation.bundle).run(feed)["y"], load(model)(feed)["y"]
    assert np.linalg.norm(result - exact) <= 0.02 * np.linalg.norm(exact)


def test_an_outlier_costs_only_its_block_and_a_nan_stays_one():
    weights = normal(256, 128)
    weights[:32] = 0
    model = parse("(float[6,256] x) => (float[6,128] y) { y = MatMul(x, w) }", w=weights)
    x = normal(6, 256) * np.float32([1, 0, 1e-30, 1e30, 1, 1])[:, None]
    x[0, 3], x[4, 100], x[5, 200] = 1e6, np.nan, np.inf
    result, exact = tk.compile(model, precision="int8")(x), x[:4].astype(float) @ weights
    assert (np.linalg.norm(result[:4] - exact, axis=1) <= 0.02 * np.linalg.norm(exact, axis=1)).all()
    assert np.isnan(result[4:]).all()
