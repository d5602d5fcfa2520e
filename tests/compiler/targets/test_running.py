"""Each tier gives right answers: natively, under qemu or in Node."""

from functools import cache

import numpy as np
import pytest

import tensorkiln as tk
from compiler.differential import assert_close
from compiler.networks import network
from compiler.targets.mobile_networks import mobilenet_v2
from compiler.targets.runners import FEED, assert_agrees, launcher, layer, needs, network_for, shell
from models import normal, onnxruntime_outputs, parse
from runtime import plans
from tensorkiln.codegen.tiers import Tier
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build, compile_model
from tensorkiln.core.target import PLATFORMS, can_run, host
from tensorkiln.support.machine import this_cpu

only_on_x86 = pytest.mark.skipif(host().platform != "x86_64-linux", reason="needs x86-64 Linux")

_ODDS_AND_ENDS = """(float[n,37] x, uint8[n,37] bytes, float[1,24,40,40] image) => (float[] sums, float[] top,
        int64[] where, float16[] half, float[] waves, double[] exact, int32[] products, int64[] whole, float[] banded) {
    sums = CumSum(x, one) top, where = TopK(x, three) half = Cast<to=10>(x)
    a = Sin(x) b = Erf(a) c = Abs(b) d = Sqrt(c) e = Floor(x) waves = Add(d, e)
    wide = Cast<to=11>(x) exact = Exp(wide)
    products = MatMulInteger(bytes, byte_w, zero_point)
    scaled = Mul(x, thousand) integers = Cast<to=7>(scaled) whole = Div(integers, seven)
    expanded = Conv(image, expand_w) active = Relu(expanded)
    banded = Conv<pads=[1,1,1,1], group=144>(active, depthwise_w)
}"""


def odds_and_ends():
    """The families, types and functions that the network lacks."""
    random = np.random.default_rng(0)
    numbers = {"one": 1, "three": [3], "seven": 7, "thousand": np.float32(1000), "zero_point": np.uint8(3)}
    weights = {"expand_w": normal(144, 24, 1, 1), "depthwise_w": normal(144, 1, 3, 3)}
    model = parse(_ODDS_AND_ENDS, byte_w=random.integers(-128, 128, (37, 21), np.int8), **numbers, **weights)
    return model, {
        "x": normal(5, 37),
        "bytes": random.integers(0, 256, (5, 37), np.uint8),
        "image": normal(1, 24, 40, 40),
    }


@cache
def odds_and_ends_for(target):
    return build(odds_and_ends()[0], Options(name="net", target=target))


@pytest.mark.parametrize("target", ["aarch64-linux:neon", "wasm32"])
def test_the_two_networks_cover_every_family(target):
    compilations = [
        compile_model(model, Options(name="net", target=target)) for model in (network(), odds_and_ends()[0])
    ]
    families = {group.kernel.label.split()[0] for each in compilations for group in each.planned.step_groups}
    assert families >= {"contraction", "winograd", "band", "attention", "map", "reduce", "rows", "steps"}
    assert families & {"window", "rolling_window"}


@only_on_x86
@pytest.mark.parametrize(("cpu", "tier"), [("Nehalem", "sse2"), ("Haswell", "avx2"), (None, None)])
def test_one_x86_library_suits_each_cpu(cpu, tier, tmp_path):
    bundle = network_for("x86_64-linux")
    assert bundle.manifest.tiers == ("sse2", "avx2", "avx512")
    best = [each for each in bundle.manifest.tiers if each in host().features][-1]
    assert assert_agrees(bundle, network(), FEED, tmp_path, cpu) == (tier or best)


@pytest.mark.parametrize(
    ("target", "cpu", "tier"),
    [
        ("aarch64-linux", "cortex-a53", "neon"),
        ("aarch64-linux", "max", "neon"),
        ("aarch64-android", "cortex-a76", "neon"),
        ("wasm32", None, "simd128"),
        pytest.param("armv7-linux", "cortex-a8", "neonv7", marks=pytest.mark.slow),
        pytest.param("riscv64-linux", "rv64", "scalar", marks=pytest.mark.slow),
        pytest.param("cortex-m4", None, "dsp", marks=pytest.mark.slow),
    ],
)
def test_the_network_elsewhere(target, cpu, tier, tmp_path):
    assert assert_agrees(network_for(target), network(), FEED, tmp_path, cpu) == tier


@pytest.mark.parametrize(
    ("target", "cpu"),
    [
        *(("aarch64-linux", cpu) for cpu in ("cortex-a53", "cortex-a76", "max")),
        ("armv7-linux", "cortex-a8"),
        ("riscv64-linux", "rv64"),
        ("wasm32", None),
    ],
)
def test_odds_and_ends_elsewhere(target, cpu, tmp_path):
    assert_agrees(odds_and_ends_for(target), *odds_and_ends(), tmp_path, cpu)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "cpu"), [("armv7-linux", "cortex-a8"), ("riscv64-linux", "rv64")])
def test_mobilenet_v2_elsewhere(target, cpu, tmp_path):
    model, feed = mobilenet_v2(96)
    assert_agrees(build(model, Options(name="net", target=target)), model, feed, tmp_path, cpu)


@only_on_x86
@pytest.mark.parametrize("target", PLATFORMS["x86_64-linux"], ids=lambda target: target.tier)
def test_odds_and_ends_on_each_x86_tier(target):
    if not can_run(this_cpu(), target):
        pytest.skip(f"this CPU lacks {target.tier}")
    model, feed = odds_and_ends()
    with tk.Model(odds_and_ends_for(target.name), 2) as opened:
        assert_close(opened.run(feed), onnxruntime_outputs(model, feed), target.tier)


@pytest.mark.parametrize(("target", "cpu"), [("aarch64-linux:neon", "cortex-a53"), ("armv7-linux", "cortex-a8")])
def test_a_comparison_of_bytes_selects_whole_floats_where_char_is_unsigned(target, cpu, tmp_path):
    model = parse(
        """(bool[19] flags, uint8[19] bytes, float[19] x) => (float[] flagged, float[] small) {
            flagged = Where(flags, x, one) are_small = Less(bytes, nine) small = Where(are_small, x, one) }""",
        one=np.float32(1),
        nine=np.uint8(9),
    )
    feed = {"flags": np.arange(19) % 3 == 0, "bytes": np.arange(19, dtype=np.uint8), "x": normal(19)}
    assert_agrees(build(model, Options(name="net", target=target)), model, feed, tmp_path, cpu)


def every_tier(platform):
    """A library that has them all, as only one with integer kernels otherwise would."""
    plan = plans.layers()
    tiers = [Tier(target, plan, plans.FUNCTIONS) for target in PLATFORMS[platform]]
    return plans.bundle_of(tiers, plans.PRELUDE, Options(name="net", target=platform))


def tier_chosen(bundle, folder, cpu):
    bundle.save(folder)
    plans.rows_of(3).tofile(folder / "in0")
    return shell(f"{launcher(bundle.manifest, folder, cpu)} 3 2>&1 | tail -1", folder).strip()


@pytest.mark.parametrize(("cpu", "tier"), [("cortex-a53", "neon"), ("cortex-a76", "dotprod"), ("max", "i8mm")])
def test_each_arm_cpu_gets_its_best_tier(cpu, tier, tmp_path):
    assert tier_chosen(every_tier("aarch64-linux"), tmp_path, cpu) == tier


def test_this_cpu_gets_the_tier_that_python_would_choose(tmp_path):
    if host().platform != "x86_64-linux":
        pytest.skip("needs x86-64 Linux")
    assert tier_chosen(every_tier("x86_64-linux"), tmp_path, None) == host().tier


@pytest.mark.parametrize(
    ("target", "cpu"),
    [
        pytest.param(PLATFORMS["x86_64-linux"][1], "Nehalem", marks=only_on_x86),
        (PLATFORMS["aarch64-linux"][1], "cortex-a53"),
    ],
    ids=["avx2", "dotprod"],
)
def test_a_cpu_below_the_lowest_tier_gets_an_error(target, cpu, tmp_path):
    assert "lacks instructions" in tier_chosen(plans.build(plans.layers(), target=target), tmp_path, cpu)


def test_tiers_share_one_copy_of_the_weights():
    assert network_for("x86_64-linux").weights.size < 1.05 * network_for("x86_64-linux:avx2").weights.size


def test_webassembly_embeds_weights(tmp_path):
    model, feed = layer()
    assert_agrees(build(model, Options(name="net", target="wasm32", embed_weights=True)), model, feed, tmp_path)
    assert not (tmp_path / "net.weights").exists()


def test_the_webassembly_heap_keeps_blocks_apart_and_reuses_them(tmp_path):
    needs("node")
    network_for("wasm32").save(tmp_path)
    (tmp_path / "heap.cjs").write_text("""
        const assert = require("assert"), code = require("fs").readFileSync("libnet.wasm");
        const api = new WebAssembly.Instance(new WebAssembly.Module(code)).exports, live = new Map();
        let seed = 1;
        const random = (n) => (seed = (seed * 48271) % 2147483647) % n;
        for (let i = 0; i < 5000; i++) {
            const slot = random(16), size = random(2) ? random(300) : random(300000);
            api.net_heap_free(live.get(slot)?.[0] ?? 0);
            live.delete(slot);
            const start = api.net_heap_allocate(size);
            assert(start && start % 64 == 0 && start + size <= api.memory.buffer.byteLength);
            for (const [other, length] of live.values()) assert(start + size < other || other + length < start);
            new Uint8Array(api.memory.buffer, start, size).fill(255);
            live.set(slot, [start, size]);
        }
        assert(api.memory.buffer.byteLength < 8 << 20);
        for (const size of [2 ** 32 - 1, 2 ** 32 - 2 ** 17]) assert.equal(api.net_heap_allocate(size), 0);
        console.log("passed");""")
    assert shell("node heap.cjs", tmp_path) == "passed\n"
