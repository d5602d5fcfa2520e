"""Weights that stream from their file to the bundle, and weights that are stored as float16."""

import itertools
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from compiler.scaling import graphs
from gpu.environment import needs_opencl
from models import assert_same, normal, onnxruntime_outputs, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build, compile_model
from tensorkiln.core import mapped
from tensorkiln.kernel.layout import Layout
from tensorkiln.plan import halving, storing
from tensorkiln.runtime.model import Model


def resident_bytes(part_of_path):
    total, is_wanted = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if not line.split()[0].endswith(":"):
            is_wanted = part_of_path in line
        elif is_wanted and line.startswith("Rss:"):
            total += 1024 * int(line.split()[1])
    return total


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("form", ["plain", "transposed", "normed"])
def test_only_the_bundle_keeps_the_weights_in_memory(tmp_path, monkeypatch, form):
    monkeypatch.setattr(mapped, "_KEPT_BYTES", 0)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    path, width = graphs.heavy(tmp_path, 48, form, layers=3)
    compilation = compile_model(path, Options())
    assert resident_bytes(str(tmp_path)) < 12e6
    matrices = [x.data for x in compilation.optimized.graph.constants if x.data.size == width * width]
    assert len(matrices) == 3 and not any(data.flags.writeable for data in matrices)
    with Model(compilation.bundle) as model:
        feed = {"x": normal(4, width)}
        assert_same(model.run(feed), onnxruntime_outputs(onnx.load(path), feed))


def test_releasing_leaves_other_memory_alone(tmp_path):
    np.zeros(1 << 18, np.float32).tofile(tmp_path / "zeros")
    private = np.memmap(tmp_path / "zeros", np.float32, "c")
    private[:] = 1
    mapped.release(private)
    assert private.all()


def test_weights_stay_in_memory_if_no_file_can_be_made(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "_KEPT_BYTES", 0)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    data = np.ones(1 << 18, np.float32)
    assert mapped.Spill().hold(data) is data


def test_packing_in_parts_gives_the_same_bytes(monkeypatch):
    monkeypatch.setattr(storing, "_PART_BYTES", 600)
    orders = list(itertools.permutations(range(3)))
    for view, order, panel_axis in itertools.product(orders, orders, [None, 0, 1, 2]):
        data, layout = normal(19, 7, 10).transpose(view), Layout(order, panel_axis, 1 if panel_axis is None else 4)
        whole, parts = (np.zeros(layout.size(data.shape), np.float32) for _ in range(2))
        layout.pack(data, whole)
        storing.store(data, layout, data.dtype, parts.view(np.uint8))
        np.testing.assert_array_equal(parts, whole)


def layers(peak=1.0):
    """A convolution that may use Winograd's transform, a product whose last panel is padded, and a small bias."""
    b = graphs.Builder()
    matrix = b.matrix(32 * 6 * 6, 21)
    matrix[0, 0] = peak
    y = b.Relu(b.Conv("x", b.normal(32, 32, 3, 3) / 17, b.normal(32)))
    return b.model(b.MatMul(b.Flatten(y), matrix), x=(2, 32, 8, 8))


def rounded(model, largest=np.inf):
    for tensor in model.graph.initializer:
        if 1024 <= (data := numpy_helper.to_array(tensor)).size <= largest:
            tensor.CopyFrom(numpy_helper.from_array(data.astype(np.float16).astype(np.float32), tensor.name))
    return model


def results(bundle):
    with Model(bundle) as model:
        return model(normal(2, 32, 8, 8))


def test_float16_halves_the_file_and_only_rounds_the_weights():
    halved, expected = build(layers(), Options(weights="float16")), build(rounded(layers()), Options())
    assert halved.weights.size < 0.51 * expected.weights.size
    np.testing.assert_array_equal(results(halved), results(expected))


def test_a_weight_whose_peak_would_cost_the_others_their_digits_stays_float32():
    expected = build(rounded(layers(1e9), largest=32 * 32 * 9), Options())
    np.testing.assert_array_equal(results(build(layers(1e9), Options(weights="float16"))), results(expected))
    assert halving.halved(np.tile(np.float32([-65519, -np.inf, np.nan, 1]), 256), Layout.row_major(1))


def test_a_mask_stays_float32_if_it_holds_a_bias_or_might_round_to_infinity():
    causal, layout = np.triu(np.ones((64, 64), np.float32), 1), Layout.row_major(2)
    assert halving.halved(causal * -1e9, layout)
    assert not halving.halved(causal * -1e30 + normal(64, 64), layout)
    assert not halving.halved(causal * np.finfo(np.float32).min, layout)


def test_scales_are_the_same_if_they_are_found_in_parts(monkeypatch):
    def pooled(data, layout):
        inputs = halving.halved(data, layout).inputs
        pools = [np.zeros(size, np.uint8) for size, _ in inputs]
        for pool, (_, write) in zip(pools, inputs, strict=True):
            write(pool)
        return np.concatenate(pools)

    data = normal(19, 12, 14) * np.logspace(-20, -5, 14, dtype=np.float32)
    for view, panel_axis in itertools.product(itertools.permutations(range(3)), [None, 0, 1]):
        layout = Layout((0, 1, 2), panel_axis, 1 if panel_axis is None else 4)
        monkeypatch.setattr(storing, "_PART_BYTES", 1 << 20)
        whole = pooled(data.transpose(view), layout)
        monkeypatch.setattr(storing, "_PART_BYTES", 600)
        np.testing.assert_array_equal(pooled(data.transpose(view), layout), whole)


@pytest.mark.parametrize("target", ["host", pytest.param("opencl", marks=[needs_opencl, pytest.mark.slow])])
def test_float16_keeps_the_digits_of_each_channel_at_any_scale(target):
    spread = np.logspace(-12, 12, 100, dtype=np.float32)
    model = parse(
        """(float[9,100] x, float[1,100,6,6] image, int64[100] ids)
        => (float[] tiny, float[] huge, float[] mixed, float[] filtered, float[] rows) {
            a = MatMul(x, w0) tiny = Mul(a, small)
            b = MatMul(x, w1) huge = Mul(b, large)
            uneven = Div(x, spread) mixed = MatMul(uneven, w2)
            c = Conv<group=2>(image, filters) d = Transpose<perm=[0,2,3,1]>(c) filtered = Mul(d, spread)
            e = Gather(table, ids) rows = Transpose(e)
        }""",
        **{f"w{n}": normal(100, 100, seed=n) * (spread[:, None] if n == 2 else 1) for n in range(3)},
        filters=normal(100, 50, 3, 3),
        table=normal(100, 200) * spread[:, None],
        small=np.float32(1e-9),
        large=np.float32(1e9),
        spread=spread,
    )
    feed = {"x": normal(9, 100), "image": normal(1, 100, 6, 6), "ids": np.arange(100)}
    halved, whole = (build(model, Options(target=target, weights=weights)) for weights in ("float16", None))
    assert halved.weights.size < 0.53 * whole.weights.size
    with Model(halved) as opened:
        for (name, got), wanted in zip(opened.run(feed).items(), onnxruntime_outputs(model, feed), strict=True):
            errors, peaks = (np.abs(x).reshape(-1, 100).max(0) for x in (got - wanted, wanted))
            assert (errors < 1e-3 * peaks).all(), name


def test_tiers_share_the_halved_weights():
    sizes = [
        build(layers(), Options(target="x86_64-linux", emit="source", weights=w)).weights.size
        for w in (None, "float16")
    ]
    assert sizes[1] < 0.51 * sizes[0]
