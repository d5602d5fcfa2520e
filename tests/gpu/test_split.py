"""Models that a GPU and its host share."""

import json
import random
import sys

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from compiler.control import test_branches_and_loops as control
from compiler.control import test_measured_sizes as measured
from compiler.control import test_state as state
from compiler.differential import assert_close
from compiler.random_graphs import random_graph
from compiler.random_shapes import random_shape_graph
from gpu.environment import CUDA, TARGETS, needs_opencl, needs_ziglang, succeed
from models import assert_same, f32, i64, normal, onnxruntime_outputs, parse
from property_tests import seeds
from tensorkiln import lang
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.partitions import partitions_of
from tensorkiln.compiler.pipeline import compile_model, optimize
from tensorkiln.core.progress import Progress
from tensorkiln.plan.plan import Verb
from tensorkiln.selection import sides
from tensorkiln.selection.sides import why_not_on_gpu

DETECTOR = parse(
    """(float[1,8,32,32] x) => (float[?,4] found, float[?] strength) {
        features = Conv<pads=[1,1,1,1]>(x, w)
        heads = Reshape(features, flat)
        corners, logits = Split<axis=1>(heads, parts)
        boxes = Transpose<perm=[0,2,1]>(corners)
        scores = Sigmoid(logits)
        kept = NonMaxSuppression(boxes, scores, most, overlap, least)
        numbers = Gather<axis=1>(kept, two)
        all = Squeeze(boxes, zero)
        found = Gather(all, numbers)
        wide = MatMul(found, second)
        active = Relu(wide)
        wider = MatMul(active, third)
        strength = ReduceMean<axes=[1], keepdims=0>(wider)
    }""",
    w=normal(5, 8, 3, 3) / 8,
    flat=i64([1, 5, -1]),
    parts=i64([4, 1]),
    most=i64([300]),
    overlap=f32([0.5]),
    least=f32([0.9]),
    two=i64(2),
    zero=i64([0]),
    second=normal(4, 128),
    third=normal(128, 128) / 11,
)


def cut_at_random(monkeypatch, seed):
    rng = random.Random(seed)
    cut(monkeypatch, lambda _: rng.random() < 0.5)


def cut(monkeypatch, choose):
    """As if the groups that are chosen, by their numbers, had no GPU form, and transfers cost nothing."""
    chosen = {}

    def why_not(group):
        is_chosen = chosen.setdefault(group.output, choose(len(chosen))) and not sides.must_stay_on_gpu(group)
        return why_not_on_gpu(group) or ("the test says so" if is_chosen else None)

    monkeypatch.setattr(sides, "why_not_on_gpu", why_not)
    monkeypatch.setattr(sides._Sides, "_is_too_small", lambda *_: False)


def agrees_on_cuda(source, *feeds):
    with tk.compile(source, target=CUDA) as model:
        for feed in feeds:
            assert_same(model.run(feed), onnxruntime_outputs(source, feed))


def compiled_partitions(source, target, **options):
    optimized = optimize(source, Options(target=target, **options), Progress())
    return partitions_of(optimized.graph, optimized.groups, target.partition(":")[0])


@pytest.mark.parametrize("target", TARGETS)
def test_a_detector_suppresses_on_the_cpu_and_goes_on_with_what_is_left(target):
    on_cpu = {node for each in compiled_partitions(DETECTOR, target) if each.provider == "cpu" for node in each.nodes}
    assert on_cpu & {"features", "kept", "wider"} == {"kept"}
    counts = []
    with tk.compile(DETECTOR, target=target, threads=2) as model:
        for scale in (0.75, 0, 1.2, 0.75):
            feed = {"x": scale * normal(1, 8, 32, 32)}
            assert_same(results := model.run(feed), onnxruntime_outputs(DETECTOR, feed))
            counts.append(len(results["found"]))
    assert counts[1] == 0 < counts[0] < 8 < counts[2], "it must outgrow its first capacity"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", [*seeds(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(100, 106))])
def test_a_random_graph_cut_at_random_agrees_with_the_uncut_one(monkeypatch, target, seed):
    model, feeds, _, shapes = (random_shape_graph if seed % 2 else random_graph)(seed)
    uncut = tk.compile(model, shapes=shapes)
    cut_at_random(monkeypatch, seed)
    with tk.compile(model, shapes=shapes, target=target, threads=2) as split:
        for feed in feeds:
            assert_close(split.run(feed), uncut.run(feed).values(), "cut")


@pytest.mark.cuda
@pytest.mark.parametrize("seed", [None, pytest.param(0, marks=pytest.mark.slow), 1])
@pytest.mark.parametrize(
    "scenario",
    [
        control.test_branches_of_different_shapes,
        control.test_a_loop_grows_its_state_and_collects_until_the_data_stops_it,
        control.test_nested_loops_keep_what_they_read_from_outside,
        control.test_a_loop_may_swap_its_state,
        control.test_a_loop_collects_slices_whose_size_it_measures,
    ],
)
def test_control_flow_works_wherever_it_is_cut(monkeypatch, scenario, seed):
    if seed is not None:
        cut_at_random(monkeypatch, seed)
    scenario(agrees_on_cuda)


@pytest.mark.cuda
def test_a_result_that_goes_to_the_cpu_and_straight_back_is_waited_for(monkeypatch):
    source = parse(
        """(bool c, float[4] x) => (float[4] y) {
            z = If(c) <then_branch = a () => (float[4] p) { p = Neg(x) },
                       else_branch = b () => (float[4] q) { q = Abs(x) }>
            y = Exp(z)
        }"""
    )
    monkeypatch.setattr(sides, "why_not_on_gpu", lambda group: "the test says so" if "p" in group.origins else None)
    monkeypatch.setattr(sides._Sides, "_is_too_small", lambda *_: False)
    agrees_on_cuda(source, *({"c": c, "x": normal(4)} for c in (control.NO, control.YES)))


@pytest.mark.cuda
def test_a_sort_may_be_over_a_product_of_dimensions():
    measured.test_a_sort_over_a_product_of_many_dimensions(agrees_on_cuda)


@pytest.mark.cuda
@pytest.mark.parametrize("parity", [0, 1])
def test_either_side_reads_and_writes_halves(monkeypatch, parity):
    source = parse(
        """(float[n,32] x) => (float[n,32] y) {
            a = MatMul(x, w) b = Softmax(a) c = MatMul(b, w) d = Relu(c) y = MatMul(d, w)
        }""",
        w=normal(32, 32) / 3,
    )
    uncut = tk.compile(source, target=CUDA, precision="half")(x := normal(5, 32))
    cut(monkeypatch, lambda number: number % 2 == parity)
    compilation = compile_model(source, Options(target=CUDA, precision="half"))
    assert {group.on_host for group in compilation.optimized.groups} == {False, True}
    np.testing.assert_allclose(tk.Model(compilation.bundle)(x), uncut, atol=1e-3)


@pytest.mark.parametrize("target", TARGETS)
def test_a_cache_grows_on_the_gpu_through_a_branch(monkeypatch, target):
    compile_for_cpu = tk.compile
    monkeypatch.setattr(tk, "compile", lambda *args, **options: compile_for_cpu(*args, target=target, **options))
    state.test_a_cache_grows_in_place_through_a_branch_which_ignores_the_others_inputs()


@pytest.mark.parametrize("target", TARGETS)
def test_a_failed_check_stops_the_run_and_the_next_one_works(target):
    source = parse(
        "(float[9] x, int64[1] i) => (int64[1,?] y) { a = Gather(x, i) b = Sub(x, a) c = Relu(b) y = NonZero(c) }"
    )
    with tk.compile(source, target=target) as model:
        with pytest.raises(tk.RunError, match="out of range"):
            model(np.arange(9, dtype="f"), i64([9]))
        assert model(np.arange(9, dtype="f"), i64([6])).tolist() == [[7, 8]]


@pytest.mark.parametrize("target", TARGETS)
def test_a_c_function_runs_between_two_kernels_of_the_gpu(tmp_path, target):
    (tmp_path / "flip.c").write_text(
        "#include <stdint.h>\n"
        "void flip(const float *x, int64_t n, float *y) { for (int64_t i = 0; i < n; i++) y[i] = x[n - 1 - i]; }"
    )

    @lang.operator
    def flip(x):
        return lang.external("flip", x, x.shape[0] * x.shape[1], shape=x.shape, files=[tmp_path / "flip.c"])

    x, w = normal(64, 128), normal(128, 128) / 11
    source = parse("(float[64,128] x) => (float[64,128] y) { a = MatMul(x, w) b = my.Flip(a) y = MatMul(b, w) }", w=w)
    options = {"target": target, "operators": {"my::Flip": flip}}
    assert [each.provider == "cpu" for each in compiled_partitions(source, **options)] == [False, True, False]
    np.testing.assert_allclose(tk.compile(source, **options)(x), (x @ w)[::-1, ::-1] @ w, atol=1e-4)


def test_a_loop_keeps_its_counter_on_the_cpu_and_its_products_on_the_gpu():
    source = parse(
        """(float[256,256] x) => (float[256,256] y) {
            y = Loop(passes, "", x) <body = step (int64 i, bool c, float[256,256] a) => (bool d, float[256,256] b) {
                d = Identity(c)
                b = MatMul(a, w)
            }>
        }""",
        passes=i64(5),
        w=normal(256, 256),
    )
    plan = compile_model(source, Options(target="opencl", emit="source")).planned.plan
    assert {call.on_host for call in plan.steps} == {False, True}
    assert not any(action.is_transfer for action in plan.actions)


@pytest.mark.parametrize("target", TARGETS)
def test_what_a_loop_only_reads_crosses_before_it_however_deep_its_readers_are(monkeypatch, target):
    source = parse(
        """(float[4] x, float[4] k, bool flag) => (float[4] y, float[4] z) {
            y, z = Loop(passes, "", x, x) <body = step (int64 i, bool c, float[4] a, float[4] b)
                => (bool d, float[4] on_gpu, float[4] on_cpu) {
                d = Identity(c)
                on_gpu = Add(a, k)
                on_cpu = If(flag) <then_branch = yes () => (float[4] p) { p = Mul(b, k) },
                                   else_branch = no () => (float[4] q) { q = Sub(b, k) }>
            }>
        }""",
        passes=i64(3),
    )
    monkeypatch.setattr(
        sides, "why_not_on_gpu", lambda group: None if "on_gpu" in group.origins else "the test says so"
    )
    monkeypatch.setattr(sides._Sides, "_is_too_small", lambda *_: False)
    compilation = compile_model(source, Options(target=target))
    actions = compilation.planned.plan.actions
    end, back = next((n, action) for n, action in enumerate(actions) if action.verb == Verb.JUMP and action.a < n)
    assert not any(action.is_transfer for action in actions[back.a : end])
    with tk.Model(compilation.bundle) as model:
        for flag in (control.YES, control.NO):
            feed = {"x": normal(4), "k": normal(4, seed=1), "flag": flag}
            assert_same(model.run(feed), onnxruntime_outputs(source, feed))


def test_a_model_that_needs_no_host_has_no_partitions_however_small():
    source = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
    assert compiled_partitions(source, "opencl") == []
    assert compile_model(source, Options(target="opencl", emit="source")).planned.plan.host is None


@pytest.mark.parametrize(
    ("target", "emit"),
    [("aarch64-android:opencl", "shared"), ("x86_64-windows:opencl", "shared"), ("aarch64-macos:opencl", "static")],
)
@needs_ziglang
@pytest.mark.slow
def test_the_hosts_kernels_link_for_other_platforms(target, emit):
    assert compile_model(DETECTOR, Options(target=target, emit=emit)).bundle.manifest.providers == ("cpu",)


@pytest.mark.slow
@needs_opencl
def test_the_c_example_runs_a_split_model_from_source(tmp_path):
    tk.compile(DETECTOR, target="opencl", emit="source", name="net").save(tmp_path / "net")
    normal(1, 8, 32, 32).tofile(tmp_path / "net/x.bin")
    succeed(["cmake", "-B", "../build"], tmp_path / "net")
    succeed(["cmake", "--build", "../build", "-t", "net_example"], tmp_path / "net")
    count = len(onnxruntime_outputs(DETECTOR, {"x": normal(1, 8, 32, 32)})[0])
    assert f"[{count}, 4]" in succeed(["../build/net_example", "x.bin"], tmp_path / "net").stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload": ["cutlass"]}, "offload to cutlass needs the target cuda, not host"),
        ({"offload": ["cudnn"], "target": "cuda"}, "offload must be one of cutlass, tensorrt, not 'cudnn'"),
        ({"offload": "cutlass", "target": "cuda"}, "offload must be a list"),
    ],
)
def test_a_wrong_offload_is_refused(options, message):
    with pytest.raises(tk.UnsupportedError, match=message):
        tk.compile(DETECTOR, **options)


@pytest.mark.slow
@needs_opencl
def test_the_commands_show_partitions_and_transfers(tmp_path):
    def command(name, *flags):
        words = [sys.executable, "-m", "tensorkiln", name, "detector.onnx", "--target", "opencl", *flags]
        return succeed(words, tmp_path).stdout

    onnx.save(DETECTOR, tmp_path / "detector.onnx")
    assert "went to cpu: kept" in command("compile", "-o", "out")
    shown = command("inspect")
    assert "Partitions (3)" in shown and "Did not run on the GPU: non-maximum suppression has no GPU form." in shown
    report = json.loads(command("profile", "--seconds", "0.01", "--json", "--trace", "trace.json"))
    assert [each["provider"] for each in report["partitions"]] == ["opencl", "cpu", "opencl"]
    assert all(each["seconds"] > 0 for each in (*report["partitions"], *report["transfers"]))
    assert {(each["direction"], each["bytes"]) for each in report["transfers"]} >= {("to the CPU", 5 * 32 * 32 * 4)}
    assert "to the GPU" in (tmp_path / "trace.json").read_text()
