"""`offload=["cutlass"]`. NVRTC takes seconds for each of its kernels, so the tests that run share a few."""

import json
import sys
from functools import partial

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from gpu import emulator, layers
from gpu.environment import CUDA, cuda_environment, has_nvidia_gpu, needs_cutlass, succeed
from gpu.launchers import CudaKernel
from gpu.test_kernels import builder_for
from models import normal, onnxruntime_outputs, parse
from property_tests import seeds
from schedules import graph_generators
from schedules.candidate_checks import ScheduledGraph
from tensorkiln.codegen.text import cuda_module, device_prelude
from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.kernel_cache import KernelCompiler
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model, optimize
from tensorkiln.compiler.providers.cutlass import Cutlass
from tensorkiln.core.errors import ToolchainError
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import find_target
from tensorkiln.kernel.lowering import lower
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.matmul import matmul
from tensorkiln.ops.primitives.window import Window, conv
from tensorkiln.passes.halves import multiply_in_half
from tensorkiln.runtime.model import Model
from tensorkiln.selection.operands import Operands
from tensorkiln.toolchain import cutlass, nvrtc
from tensorkiln.tools.bench.race import difference
from tensorkiln.tools.tune.measurer import Measurer

pytestmark = needs_cutlass
OFFLOAD = {"target": CUDA, "offload": ["cutlass"]}
ERRORS = {"float32": 1e-5, "half": 3e-3}

BLOCK = parse(
    """(float[n,16,h,9] x, float[n,h,9,24] r) => (float[n,h,9,24] y) {
        c = Conv<pads=[1,1,1,1]>(x, w, b)
        d = Relu(c)
        t = Transpose<perm=[0,2,3,1]>(d)
        m = MatMul(t, v)
        a = Add(m, r)
        y = Tanh(a)
    }""",
    w=normal(40, 16, 3, 3) / 12,
    b=normal(40),
    v=normal(40, 24) / 6,
)
LAYERS = parse(
    """(float[5,48] x) => (float[5,40] y) {
        a = Gemm(x, u, p) b = Relu(a)
        c = Gemm(b, v, q) d = Relu(c)
        e = Gemm(d, w, r) y = Relu(e)
    }""",
    u=normal(48, 72) / 7,
    v=normal(72, 20) / 8,
    w=normal(20, 40) / 4,
    p=normal(72),
    q=normal(20),
    r=normal(40),
)
ATTENTION = """(float[2,40,16] x, float[2,16,40] k) => (float[2,40,16] z) {
    y = MatMul(x, k) p = Softmax(y) z = MatMul(p, x)
}"""


def scheduled(source, **options):
    """Each group with its kernel, without NVRTC."""
    options = Options(**(OFFLOAD | options))
    compiler = KernelCompiler(backend_for(find_target(options.target)), options.techniques, options.choices)
    return compiler.compile(optimize(source, options, Progress()).groups)


def calls_of(compiled):
    return [routine for each in compiled for routine in each.kernel.routines if "TK_CUTLASS" in routine.source]


def offloaded(builder, result, wanted="cutlass", kernel=CudaKernel, rules=()):
    return ScheduledGraph(builder, result, wanted, kernel, rules, lambda x: Cutlass(Options()).take_groups(x)[0])


@pytest.mark.cuda
@pytest.mark.parametrize("precision", [pytest.param("float32", marks=pytest.mark.slow), "half"])
def test_a_convolution_and_a_product_agree_with_their_epilogues_at_any_size(precision):
    families = [each.kernel.label.split()[0] for each in scheduled(BLOCK, precision=precision) if each.group.anchor]
    assert families == ["cutlass", "cutlass"]
    with tk.compile(BLOCK, precision=precision, **OFFLOAD) as model:
        for n, h in ((1, 1), (3, 7), (2, 40)):
            feed = {"x": normal(n, 16, h, 9), "r": normal(n, h, 9, 24)}
            assert difference([model(*feed.values())], [*onnxruntime_outputs(BLOCK, feed)]) < ERRORS[precision]


@pytest.mark.cuda
def test_layers_of_different_sizes_share_one_kernel_which_adds_in_float32_and_spills_nothing():
    compilation = compile_model(LAYERS, Options(**OFFLOAD))
    calls = calls_of(compilation.planned.step_groups)
    assert len(calls) == 3 and len({each.symbol for each in calls}) == 1
    x = normal(5, 48)
    with Model(compilation.bundle) as model:
        assert difference([model(x)], [*onnxruntime_outputs(LAYERS, {"x": x})]) < 1e-6
    built = nvrtc.compile_cuda(cuda_module(device_prelude("cuda"), calls[0].source), 80)
    assert b"fma.rn.f32" in built.ptx and b"mul.rn.f32" not in built.ptx and b"mma.sync" not in built.ptx
    assert built.spilled_bytes == 0


@pytest.mark.cuda
def test_the_parts_of_a_long_sum_are_added_before_the_epilogue():
    builder = builder_for("parts", 0, "cuda")
    result = matmul(builder.input(2, 9, 1000), builder.weights(2, 1000, 30))
    wanted = "cutlass rows=64 columns=64 depth=32 warps_down=2 warps_across=2 slices=1 stages=4 splits=3"
    graph = offloaded(builder, ew.maximum(result, 0), wanted, rules=[multiply_in_half])
    graph.check()
    assert graph.labels[-1].endswith("splits=3") and b"mma.sync.aligned.m16n8k16" in graph.kernels[-1][1].ptx


@pytest.mark.slow
@pytest.mark.cuda
def test_a_product_may_have_no_terms_and_no_rows():
    source = parse("(float[m,k] a, float[k,n] b) => (float[m,n] y) { y = MatMul(a, b) }")
    with tk.compile(source, **OFFLOAD) as model:
        for m, k, n in ((3, 0, 5), (0, 4, 5), (3, 1, 5), (70, 9, 65)):
            a, b = normal(m, k), normal(k, n)
            np.testing.assert_allclose(model(a, b), a @ b, atol=1e-5)


DRAWS = {
    "product": layers.product,
    "free_depth": layers.free_depth,
    "convolution": layers.convolution,
    "batched": graph_generators.batched,
    "grouped": graph_generators.grouped,
    "line": partial(graph_generators.direct, rank=1),
}


@pytest.mark.parametrize("name", DRAWS)
def test_every_form_of_operand_can_be_lowered(name):
    for seed in seeds(8):
        builder = builder_for(name, seed, "cuda")
        graph = offloaded(builder, DRAWS[name](builder), kernel=lower, rules=builder.pick([], [multiply_in_half]))
        for label, (operands, _) in zip(graph.labels, graph.kernels, strict=True):
            assert label.startswith("cutlass ") == bool(operands.group.provider)


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("rules", [(), (multiply_in_half,)], ids=["float32", "half"])
def test_random_layers_agree_with_numpy(name, rules):
    for seed in seeds(1):
        builder = builder_for(name, seed + len(rules), "cuda")
        offloaded(builder, DRAWS[name](builder), rules=rules).check()


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.skipif(has_nvidia_gpu(), reason="only the emulator is any architecture")
@pytest.mark.parametrize(("name", "architecture"), [("product", 75), ("convolution", 75), ("product", 90)])
def test_other_architectures(name, architecture):
    builder, window = builder_for(name, 0, "cuda"), Window((3, 2), (2, 1), (1, 2), ((1, 0), (1, 1)))
    x = builder.input(2, 7, 9, 72)
    result = matmul(x, builder.weights(72, 30)) if name == "product" else conv(x, builder.weights(30, 72, 3, 2), window)
    kernel = partial(CudaKernel, architecture=architecture)
    graph = offloaded(builder, result, kernel=kernel, rules=[multiply_in_half])
    with emulator.settings(capability=architecture):
        graph.check()
    ptx = graph.kernels[-1][1].ptx
    assert b"mma.sync" in ptx and (b"cp.async" in ptx) == (b"griddepcontrol.wait" in ptx) == (architecture == 90)


@pytest.mark.parametrize(
    ("text", "copies"),
    [
        ("(float[n,s,32] x) => (float[n,s,32] y) { y = MatMul(x, w) }", 0),
        ("(float[n,4,s,32] x) => (float[n,4,s,s] y) { t = Transpose<perm=[0,1,3,2]>(x) y = MatMul(x, t) }", 0),
        ("(float[32,s] x) => (float[s,32] y) { y = Gemm<transA=1>(x, w) }", 0),
        ("(float[s,32] x) => (float[s,32] y) { a = Abs(x) y = MatMul(a, w) }", 1),
    ],
)
def test_only_an_operand_that_is_no_strided_view_is_copied(text, copies):
    (compiled,) = scheduled(parse(text, w=normal(32, 32)))
    assert len(compiled.kernel.routines) - len(calls_of([compiled])) == copies * len(calls_of([compiled]))


@pytest.mark.parametrize(
    ("text", "weights", "options", "reason"),
    [
        ("(float[1,8,9,9] x) => (float[1,8,7,7] y) { y = Conv<group=8>(x, w) }", normal(8, 1, 3, 3), {}, "depthwise"),
        ("(float[1,2,5,5,5] x) => (float[1,8,3,3,3] y) { y = Conv(x, w) }", normal(8, 2, 3, 3, 3), {}, "3 axes"),
        ("(float[1,2,99] x) => (float[1,8,67] y) { y = Conv(x, w) }", normal(8, 2, 33), {}, "33 taps"),
        (
            "(float[1,2,1] x) => (float[1,8,1] y) { y = Conv<pads=[3,0], strides=[3]>(x, w) }",
            normal(8, 2, 2),
            {},
            "padding",
        ),
        ("(double[4,8] x) => (double[4,8] y) { y = MatMul(x, w) }", np.ones((8, 8)), {}, "multiplies f64"),
        ("(uint8[4,64] x) => (int32[4,64] y) { y = MatMulInteger(x, w) }", np.ones((64, 64), "b"), {}, "integers"),
        ("(float[4,256] x) => (float[4,256] y) { y = MatMul(x, w) }", normal(256, 256), {"weights": "int4"}, "packed"),
        (ATTENTION, normal(1), {}, "softmax"),
    ],
)
def test_what_is_left_out_has_a_reason(text, weights, options, reason):
    optimized = optimize(parse(text, w=weights), Options(**OFFLOAD, **options), Progress())
    (miss,) = (each for each in optimized.near_misses if each.rule == "offload_to_CUTLASS")
    assert reason in miss.reason and "y" in miss.nodes
    assert not any(group.provider for group in optimized.groups)


def test_strict_math_leaves_the_products_of_an_attention_to_cutlass():
    optimized = optimize(parse(ATTENTION), Options(**OFFLOAD, strict_math=True), Progress())
    assert [group.provider for group in optimized.groups if group.anchor] == ["cutlass", "", "cutlass"]


def test_tuning_sees_both_kernels_and_records_of_one_compile_do_not_reach_the_other():
    source = parse("(float[32,128] x) => (float[32,64] y) { y = MatMul(x, w) }", w=normal(128, 64))
    (given,), (own,) = scheduled(source), scheduled(source, offload=None)
    offered = backend_for(find_target(CUDA)).candidates(Operands(given.group), Options().techniques)
    assert {own.kernel.label, given.kernel.label} < {each.label for each in offered}
    assert (given.kernel.label.split()[0], own.kernel.label.split()[0]) == ("cutlass", "tiles")
    assert not calls_of(scheduled(source, choices={given.group.key: own.kernel.label}))
    assert calls_of(scheduled(source, choices={own.group.key: own.kernel.label}))
    choices = dict.fromkeys((given.group.key, own.group.key), given.kernel.label)
    assert scheduled(source, offload=None, choices=choices)[0].kernel.label == own.kernel.label


@pytest.mark.cuda
def test_tuning_compares_cutlass_with_our_kernel(tmp_path):
    onnx.save(LAYERS, tmp_path / "layers.onnx")
    measurer = Measurer(str(tmp_path / "layers.onnx"), Options(**OFFLOAD), {}, 1)
    kernel = measurer.kernels()[0]
    ours = next(label for label in kernel.cycles if label.startswith("tiles "))
    assert (
        kernel.default.startswith("cutlass ")
        and measurer.compare({}, {kernel.key: ours}, 0).kernels[kernel.key].median > 0
    )


@pytest.fixture
def other_wheels(monkeypatch):
    cutlass.headers.cache_clear()
    yield lambda wheels: monkeypatch.setattr(cutlass, "_WHEELS", cutlass._WHEELS | wheels)
    cutlass.headers.cache_clear()


def test_a_missing_extra_is_named_in_one_line(other_wheels):
    other_wheels({"nvidia-cutlass": "no/such/folder"})
    with pytest.raises(ToolchainError, match=r"^[^\n]*nvidia-cutlass: pip install 'tensorkiln\[cutlass\]'$"):
        tk.compile(LAYERS, **OFFLOAD)


def test_other_headers_are_compiled_afresh(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path))
    made, source = [], "#include <cutlass/version.h>\n/* Only this test has it. */"
    monkeypatch.setattr(nvrtc, "_compile", lambda _, flags: made.append(flags[-1]) or (b"", b"", ""))
    for folder, version in (("here", "4.2"), ("there", "4.2"), ("here", "4.3")):
        monkeypatch.setattr(cutlass, "headers", partial(cutlass.Headers, (folder,), (version,)))
        nvrtc.compile_cuda(source, 80)
    assert made == ["here", "here"]


@pytest.mark.cuda
def test_the_commands_say_what_cutlass_took(tmp_path):
    def command(name, *flags):
        words = [sys.executable, "-m", "tensorkiln", name, "layers.onnx", "--target", CUDA, "--offload", "cutlass"]
        return succeed([*words, *flags], tmp_path, **cuda_environment()).stdout

    onnx.save(LAYERS, tmp_path / "layers.onnx")
    assert "went to cutlass" in command("compile", "-o", "out")
    assert "BSD-3-Clause" in (tmp_path / "out" / "CUTLASS_LICENSE.txt").read_text()
    report = json.loads(command("profile", "--seconds", "0.01", "--json"))
    assert [each["provider"] for each in report["partitions"]] == ["cutlass"]
