"""Models that TensorRT has parts of. ONNX Runtime stands in for each engine, behind the real runtime and adapter."""

import json
import random
import sys
import threading

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import tensorkiln as tk
from compiler.differential import assert_close
from compiler.random_graphs import random_graph
from compiler.random_shapes import random_shape_graph
from gpu.environment import CUDA, cuda_environment, finished, has_nvidia_gpu, python, succeed
from gpu.tensorrt_stand_in import Context, Diagnostics, StandIn, has_gpu_for_tensorrt, needs_tensorrt
from models import assert_same, i64, normal, onnxruntime_outputs, parse
from property_tests import seeds
from tensorkiln import lang
from tensorkiln.cli import app
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize
from tensorkiln.compiler.providers.tensorrt import dividing
from tensorkiln.core.progress import Progress
from tensorkiln.images import Pixels
from tensorkiln.ops.primitives.offloaded import Offloaded
from tensorkiln.runtime import tensorrt

pytestmark = pytest.mark.cuda
OFFLOAD = {"target": CUDA, "offload": ["tensorrt"]}
W = normal(128, 128) / 11
PRODUCT = parse("(float[1,n,128] x) => (float[1,n,128] y) { a = MatMul(x, w) y = Tanh(a) }", w=W)
ENCODER = """(int64[b,s] ids) => (float[b,s,128] y) {
    words = Gather(table, ids)
    length = Shape<start=1>(ids)
    places = Slice(positions, zero, length, zero)
    x = Add(words, places)
    a = MatMul(x, w)
    own = %s(a)
    front = Shape<end=2>(a)
    split = Concat<axis=0>(front, heads)
    c = Reshape(own, split)
    d = Softmax(c)
    whole = Shape(x)
    e = Reshape(d, whole)
    y = MatMul(e, w)
}"""
SLICED = parse(
    """(float[64,128] x, float[m] other) => (float[?,128] y) {
        a = MatMul(x, w)
        m = Shape(other)
        less = Sub(five, m)
        rest = Mod(less, five)
        half = Div(m, two)
        least = Min(half, five)
        start = Add(rest, least)
        y = Slice(a, start, end)
    }""",
    w=W,
    five=i64([5]),
    two=i64([2]),
    end=i64([60]),
)


@lang.operator
def twice(x):
    @lang.stage(shape=x.shape)
    def result(b, s, c):
        return 2 * x[b, s, c]

    return result


def encoder(middle="my.Twice"):
    constants = {
        "table": normal(50, 128),
        "positions": normal(200, 128, seed=1),
        "zero": i64([0]),
        "heads": i64([4, 32]),
    }
    source = parse(ENCODER % middle, w=W, **constants)
    if middle == "Add":
        source.graph.node[5].input.append("a")
    return source


def ids(*shape):
    return {"ids": np.random.RandomState(0).randint(0, 50, shape, np.int64)}


@pytest.fixture
def stand_in(monkeypatch):
    return StandIn(monkeypatch)


def division(source, **options):
    """The nodes of each partition, and why each other node is left out."""
    optimized = optimize(source, Options(**OFFLOAD | options), Progress())
    partitions = [set(value.origins) for value in optimized.graph.order() if isinstance(value.op, Offloaded)]
    misses = [miss for miss in optimized.near_misses if miss.rule == "offload_to_TensorRT"]
    return partitions, {node: miss.reason for miss in misses for node in miss.nodes}


def agrees(source, *feeds, reference=None, **options):
    with tk.compile(source, **OFFLOAD | options) as model:
        for feed in feeds:
            assert_same(model.run(feed), onnxruntime_outputs(reference or source, feed))


def test_a_users_operator_runs_between_two_engines(stand_in):
    options = {"operators": {"my::Twice": twice}}
    partitions, reasons = division(encoder(), **options)
    assert partitions == [{"words", "places", "x", "a"}, {"c", "d", "e", "y"}]
    assert reasons == {"own": "it is the user's own operator"}
    agrees(encoder(), ids(2, 7), ids(1, 200), ids(0, 3), ids(3, 1), reference=encoder("Add"), **options)
    assert stand_in.runs == 6, "an empty result takes no run"
    assert [len(each.model.graph.input) for each in stand_in.built[-2:]] == [1, 1], "no shape or weight is an operand"


def test_an_index_from_outside_is_still_checked_and_no_replaced_node_is_computed(stand_in):
    graph = optimize(encoder("Relu"), Options(**OFFLOAD), Progress()).graph
    assert {x.op.name for x in graph.order() if x.dtype.is_float} <= {"result", "copy", "reindex"}
    with tk.compile(encoder("Relu"), **OFFLOAD) as model, pytest.raises(tk.RunError, match="words: an index is out of"):
        model(i64([[3, 50]]))


def test_a_profile_has_the_bounds_that_the_model_takes_and_prepare_keeps_to_it(stand_in):
    with tk.compile(encoder("Relu"), **OFFLOAD) as model:
        assert stand_in.built[-1].profile == {"0": [(1, 1, 64), (1, 128, 200)]}
        with pytest.raises(tk.InputError, match="TensorRT's engine takes b up to 64; compile with a Dim"):
            model.run(ids(65, 2))
        with pytest.raises(tk.InputError, match="cannot broadcast"):
            model.run(ids(1, 201))
    shapes = {"ids": (tk.Dim("b", min=2, max=100, typical=3), tk.Dim("s", max=90))}
    agrees(encoder("Relu"), ids(100, 2), shapes=shapes)
    assert stand_in.built[-1].profile == {"0": [(2, 3, 100), (1, 90, 90)]}


def test_a_dimension_that_no_operand_has_comes_in_an_empty_tensor(stand_in):
    agrees(SLICED, *({"x": normal(64, 128), "other": normal(m)} for m in (0, 3, 7, 24)))
    assert stand_in.built[-1].profile == {"2": [(0, 128, 1024), (0, 0, 0)]}


@pytest.mark.parametrize(
    ("middle", "node", "reason"),
    [
        ("b = Sin(a)", "b", "the parser refuses Sin"),
        ("b = Cos(a)", "b", "the builder refuses Cos"),
        ("c = Cast<to=11>(a) b = Cast<to=1>(c)", "c", "TensorRT does not compute with float64"),
        (
            "c = NonZero(a) d = ReduceMax(c) e = Cast<to=1>(d) b = Div(a, e)",
            "d",
            "one of its sizes depends on the data",
        ),
        ("b = com.microsoft.Gelu(a)", "b", "TensorRT lacks the operators of com.microsoft"),
        (
            "b = If(flag) <then_branch = t () => (c) { c = Neg(a) }, else_branch = e () => (d) { d = Abs(a) }>",
            "b",
            "it is control flow",
        ),
    ],
)
def test_what_is_left_out_has_a_reason_and_runs_between_the_engines(stand_in, middle, node, reason):
    text = f"(float[64,128] x, bool flag) => (float[64,128] y) {{ a = MatMul(x, w) {middle} y = MatMul(b, w) }}"
    source = parse(text, w=W)
    source.opset_import.add(domain="com.microsoft", version=1)
    stand_in.unparsed, stand_in.unbuilt = {"Sin"}, {"Cos"}
    partitions, reasons = division(source)
    assert reasons[node] == reason and "a" in partitions[0] and "y" in partitions[1]
    agrees(source, {"x": normal(64, 128), "flag": np.array(True)})


def test_a_side_branch_joins_the_only_engine_that_reads_it(stand_in):
    source = parse(
        """(float[64,128] x, float[128,128] u, float[64,128] v) => (float[64,128] y) {
            a = Sin(x)
            side = Transpose(u)
            shared = Neg(v)
            b = Sin(shared)
            c = MatMul(a, side)
            y = Sum(c, b, shared)
        }"""
    )
    stand_in.unparsed = {"Sin"}
    assert division(source)[0] == [{"side", "c", "y"}]
    agrees(source, {"x": normal(64, 128), "u": W, "v": normal(64, 128, seed=1)})


def test_a_small_model_gets_no_engine_and_needs_no_tensorrt_to_run(stand_in, tmp_path):
    options = {"shapes": {"x": (1, 2, 128)}}
    assert division(PRODUCT, **options) == (
        [],
        dict.fromkeys("ay", "its region has too little arithmetic to be worth an engine"),
    )
    tk.compile(PRODUCT, **OFFLOAD | options).save(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["providers"] == []


def test_an_engine_stays_outside_the_branches_of_a_rank_that_depends_on_the_run(stand_in):
    source = parse(
        """(float[n,4] u, float[64,128] x) => (float z, float[64,128] y) {
            y = MatMul(x, w)
            v = Add(u, u)
            s = Squeeze(v)
            t = ReduceSum<keepdims=0>(s)
            r = ReduceSum<keepdims=0>(y)
            z = Add(r, t)
        }""",
        w=W,
    )
    assert division(source)[0] == [{"y", "r"}]
    with tk.compile(source, **OFFLOAD) as model:
        for feed in ({"u": normal(n, 4), "x": normal(64, 128)} for n in (1, 3)):
            assert_same(model.run(feed), onnxruntime_outputs(source, feed), atol=1e-3)


def test_each_engine_decodes_its_own_weights_and_has_the_functions_that_it_calls(stand_in):
    source = parse(
        """(float[64,128] x) => (float[64,128] y) {
            w = DequantizeLinear(levels, step)
            a = MatMul(x, w)
            b = Sin(a)
            c = MatMul(b, w)
            y = local.Square(c)
        }""",
        levels=(W * 200).astype(np.int8),
        step=np.float32(0.005),
    )
    source.ir_version = 8
    source.opset_import.add(domain="local", version=1)
    source.functions.append(
        onnx.parser.parse_function('<domain: "local", opset_import: ["": 17]> Square (p) => (q) { q = Mul(p, p) }')
    )
    stand_in.unparsed = {"Sin"}
    agrees(source, {"x": normal(64, 128)})
    assert [each.operators for each in stand_in.built] == [
        ["DequantizeLinear", "MatMul"],
        ["DequantizeLinear", "MatMul", "Square"],
    ]
    stand_in.unparsed = {"DequantizeLinear"}
    assert division(source)[0] == [], "our kernels read such weights as they are"


def test_states_grow_in_place_and_are_overwritten_around_engines(stand_in):
    source = parse(
        """(float[p,128] past, float[s,128] x, float[64,128] h)
        => (float[?,128] present, float[?,128] y, float[64,128] g) {
            new = MatMul(x, w)
            present = Concat<axis=0>(past, new)
            y = MatMul(present, w)
            g = MatMul(h, w)
        }""",
        w=W,
    )
    options = {"state": {"past": "present", "h": "g"}, "shapes": {"x": (tk.Dim("s", typical=64), 128)}}
    assert division(source, **options)[1] == {"present": "it appends to a state in place"}
    feed = {"past": normal(0, 128), "x": normal(3, 128), "h": normal(64, 128)}
    with tk.compile(source, **OFFLOAD | options) as model:
        for step in range(3):
            expected = onnxruntime_outputs(source, feed)
            assert_same(results := model.run(feed), expected)
            assert np.shares_memory(results["present"], feed["past"]) == (step > 0)
            feed = {"past": results["present"], "x": normal(1, 128, seed=step), "h": results["g"]}
    assert stand_in.runs == 9


def test_the_options_of_the_import_hold(stand_in, tmp_path):
    source = parse(
        """(float[n,3,32,32] x, float gain) => (float[n,3,30,30] unused) {
            a = Conv(x, k)
            b = Mul(a, gain)
            kept = Relu(b)
            unused = Conv(kept, back)
        }""",
        k=normal(32, 3, 3, 3),
        back=normal(3, 32, 1, 1),
    )
    onnx.save(source, path := tmp_path / "net.onnx", save_as_external_data=True)
    passes = []

    def to_tanh(model):
        passes.append(model)
        model.graph.node[2].op_type = "Tanh"
        return model

    picture = np.random.RandomState(0).randint(0, 256, (2, 32, 32, 3), np.uint8)
    options = {"shapes": {"x": (2, 3, 32, 32)}, "constants": {"gain": 0.5}, "outputs": ["kept"], "pixels": Pixels()}
    for more in ({}, {"passes": [to_tanh]}):
        assert_same(
            tk.compile(path, **OFFLOAD | options | more).run({"x": picture}),
            [tk.compile(path, **options | more)(picture)],
        )
    assert [each.operators for each in stand_in.built] == [["Conv", "Mul", "Relu"], ["Conv", "Mul", "Tanh"]]
    assert len(passes) == 2, "once for each compile"


def test_half_precision_rounds_only_long_sums_whose_weights_fit(stand_in):
    text = "(float[99,128] x) => (float[99,128] y) { a = MatMul(x, w) b = MatMul(a, huge) y = MatMul(b, short) }"
    source, x = parse(text, w=W, huge=normal(128, 8) * 1e5, short=normal(8, 128)), normal(99, 128)
    result, (expected,) = tk.compile(source, precision="half", **OFFLOAD)(x), onnxruntime_outputs(source, {"x": x})
    assert 1e-5 < np.abs(result - expected).max() / np.abs(expected).max() < 3e-3
    (built,) = stand_in.built
    assert built.operators == ["Cast", "Cast", "Cast", "MatMul", "Cast", "Cast", "MatMul", "MatMul"]


@pytest.mark.parametrize("seed", [*seeds(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(100, 108))])
def test_a_random_graph_cut_at_random_between_engines_and_kernels_agrees(monkeypatch, stand_in, seed):
    source, feeds, _, shapes = (random_shape_graph if seed % 2 else random_graph)(seed)
    operators = sorted({node.op_type for node in source.graph.node})
    stand_in.unparsed = set(random.Random(seed).sample(operators, len(operators) // 4))
    monkeypatch.setattr(dividing, "_FEWEST_FLOPS", 0)
    with tk.compile(source, shapes=shapes, **OFFLOAD) as model:
        for feed in feeds:
            assert_close(model.run(feed), onnxruntime_outputs(source, feed), "cut")


@pytest.mark.slow
def test_the_commands_verify_and_time_a_model_with_engines(stand_in, tmp_path):
    def command(name, *flags):
        words = [name, str(tmp_path / "net.onnx"), "--target", CUDA, "--offload", "tensorrt", *flags]
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    onnx.save(encoder("Sin"), tmp_path / "net.onnx")
    stand_in.unparsed = {"Sin"}
    np.save(tmp_path / "ids.npy", ids(2, 7)["ids"])
    command("verify", *(given := ("--input", f"ids={tmp_path / 'ids.npy'}")))
    assert "Did not offload to TensorRT: the parser refuses Sin." in command("inspect")
    partitions = json.loads(command("profile", *given, "--seconds", "0.01", "--json"))["partitions"]
    assert [each["provider"] for each in partitions][-3:] == ["tensorrt", "cuda", "tensorrt"]
    assert all(each["seconds"] > 0 for each in partitions)


def test_threads_share_the_engines_and_closing_frees_them(stand_in):
    before, results = len(tensorrt._objects), {}
    with tk.compile(PRODUCT, **OFFLOAD) as model:
        threads = [
            threading.Thread(target=lambda n=n: results.update({n: model(normal(1, n, 128))})) for n in (2, 3, 4)
        ]
        for method in ("start", "join"):
            for thread in threads:
                getattr(thread, method)()
        assert len(tensorrt._objects) > before
    for n in (2, 3, 4):
        np.testing.assert_allclose(results[n], np.tanh(normal(1, n, 128) @ W), atol=1e-5)
    assert len(tensorrt._objects) == before


def test_an_engine_that_fails_or_gives_another_shape_fails_only_that_run(stand_in, monkeypatch):
    faults = {
        "execute_async_v3": (False, "tensorrt: cannot run an engine: no reason"),
        "get_tensor_shape": ((1, 1, 1), "tensorrt: an engine would give a result another shape"),
    }
    with tk.compile(PRODUCT, **OFFLOAD) as model:
        for n, (method, (result, message)) in enumerate(faults.items(), 2):
            with monkeypatch.context() as patch, pytest.raises(tk.RunError, match=message):
                patch.setattr(Context, method, lambda *_, result=result: result)
                model(normal(1, n, 128))
            np.testing.assert_allclose(model(x := normal(1, n, 128)), np.tanh(x @ W), atol=1e-5)


def test_a_signal_during_one_engine_stops_the_run_before_the_next(stand_in, monkeypatch):
    model = tk.compile(encoder(), operators={"my::Twice": twice}, **OFFLOAD)
    (context := model._resources().new_context()).prepare([(1, 2)], {"b": 1, "s": 2})
    should_stop = type(context._should_stop)(lambda _: stand_in.runs)
    context._api.context_poll(context.handle, should_stop, None)
    with pytest.raises(tk.RunError, match="cancelled"):
        context.run([i64([[1, 2]])], [np.empty((1, 2, 128), "f")])
    assert stand_in.runs == 1


def test_a_damaged_engine_is_refused_before_tensorrt_sees_it(stand_in, tmp_path):
    tk.compile(PRODUCT, **OFFLOAD).save(tmp_path)
    engine, whole = stand_in.built.pop().engine, (file := tmp_path / "model.weights").read_bytes()
    for place in (0, len(engine) - 1):
        (damaged := bytearray(whole))[whole.index(engine) + place] ^= 1
        file.write_bytes(damaged)
        with pytest.raises(tk.BundleError, match=r"tensorrt: a subgraph's code in the weights file is damaged$"):
            tk.load(tmp_path)


@pytest.mark.parametrize(
    ("diagnostic", "message"), [("VERSION_MISMATCH", "another release of TensorRT"), ("UNSUPPORTED_CC", "this GPU's")]
)
def test_an_engine_for_another_machine_can_be_saved_and_says_why_it_cannot_run(stand_in, tmp_path, diagnostic, message):
    stand_in.diagnostics = Diagnostics[diagnostic].value
    tk.compile(PRODUCT, **OFFLOAD).save(tmp_path)
    with pytest.raises(tk.BundleError, match=message):
        tk.load(tmp_path)


def test_a_missing_extra_or_library_is_named_in_one_line(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        StandIn(patch)
        tk.compile(PRODUCT, **OFFLOAD).save(tmp_path / "out")
    tensorrt.log.cache_clear()
    monkeypatch.setitem(sys.modules, "tensorrt_rtx_bindings", None)
    line = r"TensorRT is not installed: pip install 'tensorkiln\[tensorrt\]'$"
    with pytest.raises(tk.ToolchainError, match=f"^{line}"):
        tk.compile(PRODUCT, **OFFLOAD)
    with pytest.raises(tk.BundleError, match=f"^cannot open the model model: tensorrt: {line}"):
        tk.load(tmp_path / "out")
    monkeypatch.delitem(sys.modules, "tensorrt_rtx_bindings")
    (tmp_path / "tensorrt_rtx_bindings.py").write_text("raise ImportError('libtensorrt_rtx.so.1: cannot open it')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(tk.BundleError, match=r"not installed \(libtensorrt_rtx.so.1: cannot open it\): pip install"):
        tk.load(tmp_path / "out")


def test_what_tensorrt_cannot_be_given_is_refused(stand_in):
    with pytest.raises(tk.UnsupportedError, match="TensorRT takes only ONNX, and this model's format is tensorkiln"):
        tk.compile(twice.bind(lang.Input((1, 2, 3))), **OFFLOAD)
    with pytest.raises(tk.UnsupportedError, match="leave out weights"):
        tk.compile(PRODUCT, weights="int8", **OFFLOAD)


@pytest.mark.slow
def test_a_c_program_gives_the_provider_and_is_told_if_it_has_not(stand_in, tmp_path):
    tk.compile(PRODUCT, **OFFLOAD).save(tmp_path)
    assert "model_tensorrt.cpp -isystem" in (tmp_path / "example.c").read_text()
    for name, said in (
        ("another", "must be given to model_set_provider first"),
        ("tensorrt", "its open was cut short"),
    ):
        (tmp_path / "provider.c").write_text(
            '#include "model.h"\n'
            "static void open_it(void *a, const void *b, size_t c, void **d, tensorkiln_outcome *e) {}\n"
            f'const tensorkiln_provider model_tensorrt = {{1, "{name}", NULL, open_it}};'
        )
        succeed(["gcc", "example.c", "provider.c", "libmodel.so", "-Wl,-rpath,$ORIGIN"], tmp_path)
        assert said in finished(["./a.out"], tmp_path, **cuda_environment()).stderr


@pytest.mark.slow
@needs_tensorrt
class TestWithTensorRt:
    @pytest.mark.parametrize("precision", ["float32", "half"])
    def test_engines_are_built_around_a_users_operator_and_cached(self, monkeypatch, tmp_path, precision):
        monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path))
        stand_in, feed = StandIn(monkeypatch, is_real=True), ids(2, 7)
        options = {"operators": {"my::Twice": twice}, "precision": precision, "strict_math": precision == "float32"}
        results = tk.compile(encoder(), **OFFLOAD | options).run(feed)
        assert_same(results, onnxruntime_outputs(encoder("Add"), feed), atol=3e-3 if precision == "half" else 1e-5)
        assert len(stand_in.built) == 2 and all(len(each.engine) > W.nbytes / 2 for each in stand_in.built)
        monkeypatch.setattr(dividing.Builder, "_build", None)
        assert len(division(encoder(), **options)[0]) == 2

    @pytest.mark.parametrize(
        ("text", "target", "reason"),
        [
            ("c = Det(a) b = Add(a, c)", "cuda", "TensorRT's parser refuses Det"),
            ("c = Cast<to=2>(a) d = Add(c, c) b = Cast<to=1>(d)", "cuda", "type is UInt8"),
            ("b = Relu(a)", "cuda:sm_75", "FP32 GEMM is not supported"),
        ],
    )
    def test_its_own_reasons_are_passed_on(self, text, target, reason):
        source = parse(f"(float[128,128] x) => (float[128,128] y) {{ a = MatMul(x, w) {text} y = MatMul(b, w) }}", w=W)
        said = division(source, target=target)[1].values()
        assert any(reason in each for each in said) and not any("\n" in each or ".cpp" in each for each in said), said

    def test_an_input_that_is_left_out_is_no_obstacle(self):
        source = parse('(float[1,8,32,32] x) => (float[1,16,30,30] y) { y = Conv(x, k, "") }', k=normal(16, 8, 3, 3))
        assert division(source) == ([{"y"}], {})

    def test_half_precision_reaches_its_tensor_cores(self):
        """It has only float16 products for sm_75."""
        assert division(PRODUCT, target="cuda:sm_75", precision="half") == ([{"a", "y"}], {})

    def test_an_architecture_that_it_lacks_is_refused(self):
        with pytest.raises(tk.UnsupportedError, match="builds no engines for sm_90; it has sm_75, sm_80, "):
            tk.compile(PRODUCT, target="cuda:sm_90", offload=["tensorrt"])

    @pytest.mark.skipif(has_nvidia_gpu(), reason="there is a driver")
    def test_a_missing_driver_or_one_that_it_cannot_use_is_named_in_one_line(self, tmp_path):
        tk.compile(PRODUCT, **OFFLOAD).save(tmp_path)
        script = python("import tensorkiln as tk; tk.load('.')")
        for environment, said in (({}, "libcuda.so.1"), (cuda_environment(), "driver")):
            assert said in finished(script, tmp_path, **environment).stderr.splitlines()[-1]

    def test_an_engine_is_executed(self):
        if not (has_nvidia_gpu() and has_gpu_for_tensorrt()):
            pytest.skip("no GPU that TensorRT for RTX supports, with a driver for CUDA 13")
        agrees(encoder(), ids(2, 7), ids(1, 200), ids(0, 3), reference=encoder("Add"), operators={"my::Twice": twice})
        agrees(SLICED, *({"x": normal(64, 128), "other": normal(m)} for m in (0, 3, 24)))
