"""Each test does the same with ONNX Runtime and with `tensorkiln.ort`, and compares what a program would see."""

import builtins
import gc
import queue
import weakref
from contextlib import suppress

import numpy as np
import onnx.parser
import onnxruntime
import pytest

from models import f32, i64, normal
from tensorkiln import ort

ENGINES = (onnxruntime, ort)
THEIR_ERRORS = onnxruntime.capi.onnxruntime_pybind11_state
onnxruntime.set_default_logger_severity(4)


def model(graph, ir_version=8):
    header = f"""<ir_version: {ir_version}, opset_import: ["": 18, "ai.onnx.ml": 3], producer_name: "kiln",
        domain: "org", doc_string: "words", model_version: 3, metadata_props: ["character": "a\nß"]>"""
    return onnx.parser.parse_model(f"{header} net {graph}").SerializeToString()


PLAIN = model("""(float[n, 3] x, int64[n] at, float[3] bias)
    => (float[a, ?] y, float[?, ?, ?] picked, seq(float[?, ?]) rows, int64 count) <float[3] bias = {1, 2, 3}> {
        y = Add(x, bias)
        axes = Constant<value_ints = [0]>()
        gathered = Gather(x, at)
        picked = Unsqueeze(gathered, axes)
        rows = SplitToSequence(x)
        count = Size(x)
    }""")
FEED = {"x": normal(2, 3), "at": i64([1, 0])}


@pytest.fixture(scope="module")
def plain():
    return [engine.InferenceSession(PLAIN) for engine in ENGINES]


def assert_alike(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs) and ours == pytest.approx(theirs, abs=1e-6)
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    elif theirs.dtype == np.float32:
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, strict=True)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def assert_runs_alike(sessions, feed, names=None):
    theirs, ours = (session.run(names, feed) for session in sessions)
    assert_alike(ours, theirs)


def declared(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(each.name, each.type, each.shape) for each in values] for values in lists]


def test_a_session_describes_itself_alike(plain):
    theirs, ours = plain
    assert declared(ours) == declared(theirs)
    assert vars(ours.get_modelmeta()) == {
        name: getattr(theirs.get_modelmeta(), name) for name in vars(ours.get_modelmeta())
    }
    assert (ours.get_providers(), ours.get_provider_options()) == (
        theirs.get_providers(),
        theirs.get_provider_options(),
    )


def test_so_do_the_private_attributes_that_libraries_read(plain):
    def seen(session):
        ports = [(each.name, each.type, each.shape) for each in (*session._inputs_meta, *session._outputs_meta)]
        return ports, session._providers, session._provider_options, session._model_meta.domain, session._model_path

    assert seen(plain[1]) == seen(plain[0])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "given", [("CPUExecutionProvider",), ({"CPUExecutionProvider"},), ([None],), (["A", "CPUExecutionProvider"], [{}])]
)
def test_malformed_providers_leave_the_cpu(given):
    theirs, ours = (engine.InferenceSession(PLAIN, None, *given).get_providers() for engine in ENGINES)
    assert ours == theirs


def test_a_session_takes_the_global_pools_size_if_it_asks_for_that(monkeypatch):
    monkeypatch.setattr(ort.environment.defaults, "shared_threads", 0)
    ort.set_global_thread_pool_sizes(3, 1)
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"max_mem": 0}))
    options = (ort.SessionOptions(intra_op_num_threads=5, use_per_session_threads=own) for own in (True, False))
    assert [ort.InferenceSession(PLAIN, each)._recent.threads for each in options] == [5, 3]


def test_every_name_is_one_of_onnx_runtimes_and_has_its_default():
    assert [name for name in ort.__all__ if not hasattr(onnxruntime, name) and not hasattr(THEIR_ERRORS, name)] == [
        "install"
    ]
    assert not set(ort.__all__) & set(dir(builtins))
    for kind in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder", "OrtAllocatorType", "OrtMemType"):
        theirs, ours = ({name: x.value for name, x in getattr(each, kind).__members__.items()} for each in ENGINES)
        assert ours == theirs
    for kind in ("InferenceSession", "IOBinding", "OrtValue", "SessionOptions", "RunOptions"):
        own = {name for name in vars(getattr(ort, kind)) if not name.startswith("_")}
        assert own <= set(dir(getattr(onnxruntime, kind)))
    for kind in ("SessionOptions", "RunOptions"):
        theirs, ours = (getattr(engine, kind)() for engine in ENGINES)
        for name in (name for name in ours.__slots__ if not name.startswith("_")):
            assert getattr(ours, name) == getattr(getattr(theirs, name), "value", getattr(theirs, name))


@pytest.mark.parametrize("names", [None, [], "", ["count", "y", "y"]])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"x": normal(5, 3), "at": i64([4, 3, 2, 1, -1])},
        {"x": [[1, 2, 3]], "at": [0]},
        {"at": i64([1, 1, 0])},  # Both axes are called n.
        {"bias": f32([7, 8, 9])},
    ],
)
def test_runs_agree(plain, changes, names):
    assert_runs_alike(plain, FEED | changes, names)


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (None, FEED | {"x": np.zeros((2, 3))}),
        (None, FEED | {"x": normal(2, 4)}),
        (None, FEED | {"x": normal(6)}),
        (None, FEED | {"z": normal(1)}),
        (None, FEED | {"at": i64([0, 2])}),
        (None, {"x": FEED["x"]}),
        (["z"], FEED),
        ("y", FEED),
    ],
)
def test_a_handler_for_their_error_catches_ours(plain, names, feed):
    with pytest.raises(Exception) as theirs:
        plain[0].run(names, feed)
    with pytest.raises(getattr(ort.capi.onnxruntime_pybind11_state, theirs.typename, theirs.type)):
        plain[1].run(names, feed)
    assert_runs_alike(plain, FEED)


@pytest.mark.parametrize(
    "source",
    [
        "absent.onnx",
        b"not a model",
        7,
        model("(float[2] x) => (float[2] y) { y = Invented(x) }"),
        model("(float[2] x, float[3] z) => (float[2] y) { y = Add(x, z) }"),
    ],
    ids=["absent", "junk", "number", "operator", "shapes"],
)
def test_so_does_one_for_a_model_that_they_refuse(source):
    with pytest.raises(Exception) as theirs:
        onnxruntime.InferenceSession(source)
    with pytest.raises(getattr(ort, theirs.typename, theirs.type)):
        ort.InferenceSession(source)


def test_ranks_optionals_and_broadcasts_follow_the_feed():
    source = model("""(float[] x, float[m] z, int64 rate, optional(float[2]) extra) => (float[] y, int64 r, bool has) {
        y = Mul(x, z)
        r = Neg(rate)
        has = OptionalHasElement(extra)
    }""")
    sessions = [engine.InferenceSession(source) for engine in ENGINES]
    assert declared(sessions[1]) == declared(sessions[0])
    assert_runs_alike(sessions, {"x": normal(2, 3), "z": normal(3), "rate": i64(8), "extra": normal(2)})
    assert_runs_alike(sessions, {"x": normal(3), "z": normal(1), "rate": i64([8])})
    assert_runs_alike(sessions, {"x": normal(1), "z": normal(4), "rate": i64([8]), "extra": None})
    with pytest.raises(ort.Fail):
        sessions[1].run(None, {"x": normal(3), "z": normal(2), "rate": i64([8])})


def test_a_model_that_needs_fixed_sizes_is_compiled_for_each_feed(monkeypatch):
    monkeypatch.setattr(ort.variants, "_MOST_OPEN", 1)
    graph = "(float[1, 2, n] x, float[3, 2, k] filters) => (float[1, 3, ?] y) { a = Conv(x, filters) y = %s(a) }"
    with pytest.warns(UserWarning, match="again for each new shape: Conv"):
        sessions = [engine.InferenceSession(model(graph % "Relu")) for engine in ENGINES]
        for width in (1, 2, 1):
            assert_runs_alike(sessions, {"x": normal(1, 2, 5), "filters": normal(3, 2, width)})
    assert len(sessions[1]._variants._models) == 1
    with pytest.raises(ort.NotImplemented, match="Invented"):  # No sizes would help, so it does not wait for a run.
        ort.InferenceSession(model(graph % "Invented"))
    with pytest.raises(ort.NotImplemented, match="Invented"):  # With no rank, it has to.
        ort.InferenceSession(model("(float[] x) => (float[] y) { y = Invented(x) }")).run(None, {"x": normal(1)})


def test_an_old_model_has_no_overridable_initializers():
    source = model("(float[1] x, float[1] w) => (float[1] y) <float[1] w = {2}> { y = Mul(x, w) }", ir_version=3)
    theirs, ours = (declared(engine.InferenceSession(source)) for engine in ENGINES)
    assert ours == theirs


@pytest.mark.parametrize(
    ("labels", "kind"),
    [('classlabels_strings = ["ash", "élm", "oak"]', "string"), ("classlabels_ints = [7, 3, 5]", "int64")],
)
def test_a_classifier_gives_its_labels_and_maps(labels, kind):
    source = model(f"""(float[?, 2] x) => ({kind}[?] label, seq(map({kind}, float)) chances) {{
        best, scores = ai.onnx.ml.LinearClassifier<{labels}, coefficients = [1.0, 0.0, 0.0, 1.0, -1.0, -1.0],
            intercepts = [0.0, 0.0, 0.0], post_transform = "SOFTMAX">(x)
        label = Identity(best)
        chances = ai.onnx.ml.ZipMap<{labels.replace("_ints", "_int64s")}>(scores)
    }}""")
    sessions = [engine.InferenceSession(source) for engine in ENGINES]
    assert declared(sessions[1]) == declared(sessions[0])
    assert_runs_alike(sessions, {"x": normal(9, 2)})


def test_strings_may_be_picked_from_a_table_but_not_computed_with():
    source = model("""(int64[n] at) => (string[?, ?] label, string first) <string[3] names = {"7", "élm", "9"}> {
        picked = ai.onnx.ml.ArrayFeatureExtractor(names, at)
        shape = Constant<value_ints = [-1, 1]>()
        label = Reshape(picked, shape)
        zero = Constant<value_int = 0>()
        first = Gather(names, zero)
    }""")
    assert_runs_alike([engine.InferenceSession(source) for engine in ENGINES], {"at": i64([2, 1, 1, 0])})
    source = model("""(float[?, 1] x) => (string[?] label, int64[?] number) {
        label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings = ["7", "9"], coefficients = [1.0, -1.0]>(x)
        number = Cast<to = 7>(label)
    }""")
    with pytest.raises(ort.NotImplemented, match="Cast 'number': strings"):
        ort.InferenceSession(source)


@pytest.mark.parametrize("kind", ["seq(float[?])", "map(int64, float)", "string[]"])
def test_an_input_that_is_no_tensor_of_numbers_is_refused_at_once(kind):
    with pytest.raises(ort.NotImplemented, match="input 'x'"):
        ort.InferenceSession(model(f"({kind} x) => ({kind} y) {{ y = Identity(x) }}"))


def test_options_fix_a_dimension_and_replace_an_initializer():
    source, sessions = model("(float[n] x) => (float[n] y) <float[1] w = {2}> { y = Mul(x, w) }"), []
    for engine in ENGINES:
        options, weight = engine.SessionOptions(), engine.OrtValue.ortvalue_from_numpy(f32([5]))
        options.add_free_dimension_override_by_name("n", 4)
        options.add_initializer("w", weight)
        sessions.append((engine.InferenceSession(source, options), weight))
    theirs, ours = (session for session, _ in sessions)
    assert declared(ours) == declared(theirs)
    assert_runs_alike([theirs, ours], {"x": normal(4)})


def test_a_binding_reads_and_writes_the_callers_memory(plain):
    seen = []
    for engine, session in zip(ENGINES, plain, strict=True):
        x, y, binding = normal(2, 3), np.zeros((2, 3), np.float32), session.io_binding()
        at = engine.OrtValue.ortvalue_from_numpy(i64([1, 0]))
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_ortvalue_input("at", at)
        binding.bind_output("picked")
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
        x *= 2
        at.update_inplace(i64([1, 1]))
        session.run_with_iobinding(binding)
        picked, bound = binding.get_outputs()
        assert bound.data_ptr() == y.ctypes.data
        facts = picked.shape(), picked.data_type(), picked.element_type(), picked.device_name(), picked.is_tensor()
        seen.append((facts, [y, picked.numpy().copy(), *binding.copy_outputs_to_cpu()]))
        binding.bind_cpu_input("x", normal(2, 4))
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)
    assert seen[1][0] == seen[0][0]
    assert_alike(seen[1][1], seen[0][1])


def test_a_bound_output_is_one_value_from_run_to_run(plain):
    seen = []
    for engine, session in zip(ENGINES, plain, strict=True):
        binding, capsule = session.io_binding(), FEED["x"].__dlpack__()
        binding.bind_ortvalue_input("x", engine.OrtValue.from_dlpack(capsule))
        binding.bind_cpu_input("at", FEED["at"])
        binding.bind_output("y")
        assert not binding.get_outputs()[0].has_value()
        session.run_with_iobinding(binding)
        (y,) = binding.get_outputs()
        binding.bind_cpu_input("x", FEED["x"] + 5)
        session.run_with_iobinding(binding)
        binding.bind_ortvalue_output("y", engine.OrtValue.ortvalue_from_numpy(f32([7])))
        seen.append([y.numpy().copy(), *binding.copy_outputs_to_cpu()])
    assert_alike(seen[1], seen[0])


def test_a_descriptions_parts_can_be_keys_and_be_filled_in(plain):
    for session in plain:
        (x := session.get_inputs()[0]).shape[0] = 1
        assert {x: x.shape}[session.get_inputs()[0]] == ["n", 3]


def test_errors_keep_neither_the_session_nor_the_compilers_graph():
    import distributed  # noqa: F401  From then on, a copy of any error keeps its traceback.

    session = ort.InferenceSession(model("(float[] x, float[2] z) => (float[] y) { y = Concat<axis = 0>(x, z) }"))
    gc.disable()
    try:
        with suppress(ort.Fail):
            session.run(None, {"x": normal(2, 2), "z": normal(2)})
        (refusal,), held = session._variants._refusals.values(), weakref.ref(session)
        del session
        assert (held(), refusal.__traceback__, refusal.__context__) == (None, None, None)
    finally:
        gc.enable()


def test_an_asynchronous_run_calls_back(plain):
    calls = queue.Queue()
    plain[1].run_async(["y"], FEED, lambda *arguments: calls.put(arguments), "mine")
    results, user_data, error = calls.get(timeout=60)
    assert (user_data, error) == ("mine", "")
    assert_alike(results, plain[0].run(["y"], FEED))
    plain[1].run_async(None, FEED | {"x": normal(2, 4)}, lambda *arguments: calls.put(arguments), None)
    results, _, error = calls.get(timeout=60)
    assert results == [] and "input 'x' must be float32[n, 3]" in error


def test_each_run_draws_other_numbers_unless_the_seed_is_set(monkeypatch):
    source = model("(float[n] x) => (float[n] y) { y = RandomNormalLike(x) }")
    monkeypatch.setattr(ort.environment.defaults, "seed", None)

    def two_runs():
        session = ort.InferenceSession(source)
        return np.array([session.run(None, {"x": normal(4000)})[0] for _ in range(2)])

    first, second = two_runs()
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1 and abs(first.std() - 1) < 0.1
    ort.set_seed(5)
    np.testing.assert_array_equal(two_runs(), two_runs())


def test_what_cannot_be_honoured_says_so(plain):
    options = ort.SessionOptions(enable_profiling=True, optimized_model_filepath="out.onnx")
    options.add_session_config_entry("session.intra_op_thread_affinities", "1")
    with pytest.warns(UserWarning) as caught:
        ort.InferenceSession(PLAIN, options, [("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    for warning, word in zip(caught, ["CUDAExecutionProvider", "profile", "out.onnx", "pins"], strict=True):
        assert word in str(warning.message) and warning.filename == __file__
    with pytest.raises(ort.NotImplemented, match=r"ops\.so"):
        options.register_custom_ops_library("ops.so")
    with pytest.raises(ort.NotImplemented, match="'cuda'"):
        plain[1].io_binding().bind_output("y", "cuda")
    with pytest.raises(ort.InvalidArgument, match="float32, half, int8"):
        options.add_session_config_entry("tensorkiln.precision", "double")
    with pytest.raises(ort.InvalidProtobuf, match="ONNX Runtime's own format"):
        ort.InferenceSession(b"\x14\0\0\0ORTM")
    with pytest.raises(TypeError, match="sess_options"):
        ort.InferenceSession(PLAIN, onnxruntime.SessionOptions())
    with pytest.raises(ort.NotImplemented, match=r"(?s)constants=.*belong to tensorkiln\.compile"):
        ort.InferenceSession(model("(float[2] x, int64[1] k) => (float[] y) { y = ReduceSum<keepdims = 0>(x, k) }"))
    with pytest.raises(ort.Fail, match="terminate"):
        plain[1].run(None, FEED, ort.RunOptions(terminate=True))
