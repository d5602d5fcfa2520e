"""`portable` and Cortex-M: strict C, constant memory, and the host's results with no operating system."""

import re
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from compiler.integer.layers import integer_model
from compiler.networks import network
from compiler.targets.mobile_networks import person_detector
from compiler.targets.runners import (
    BOARDS,
    FEED,
    STRICT_GCC,
    assert_agrees,
    layer,
    network_for,
    run_elsewhere,
    shell,
    tool,
)
from compiler.targets.test_forms import assert_shows_the_result, build_example, compile_layer
from compiler.targets.test_running import odds_and_ends, odds_and_ends_for
from models import assert_same, load, normal, parse
from tensorkiln.cli import main
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build, compile_model
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.toolchain import zig

CHECKED_GCC = (
    f"{STRICT_GCC} -Werror -fsanitize=address,undefined -fno-sanitize=float-cast-overflow -fno-sanitize-recover"
)


def constants_of(bundle):
    return {name: int(number) for name, number in re.findall(r"#define net_(\w+) (\d+)", bundle.header.decode())}


@pytest.mark.parametrize("compiler", [pytest.param(CHECKED_GCC, marks=pytest.mark.slow, id="gcc"), "tcc"])
def test_portable_c_agrees(compiler, tmp_path):
    assert_agrees(network_for("portable"), network(), FEED, tmp_path / "network", compiler)
    assert_agrees(odds_and_ends_for("portable"), *odds_and_ends(), tmp_path / "odds", compiler)


def test_portable_c_is_strict_and_calls_nothing_but_arithmetic(tmp_path):
    odds_and_ends_for("portable").save(tmp_path)
    for file in tmp_path.glob("net_*.c"):  # clang, for 32-bit pointers and with no C library.
        zig.compile_c(file.read_text(), ["--target=riscv32", "-ffreestanding", "-std=c11", "-pedantic-errors"])
    tool(f"{STRICT_GCC} -Werror -fno-pie -fno-stack-protector -c net_*.c", tmp_path)
    called = {name for name in re.findall(r" U (\w+)", tool("nm net_*.o", tmp_path)) if not name.startswith("net_")}
    assert called <= {"memcpy", "memset", "sqrt", "sqrtf"}


def test_the_portable_example_builds_as_it_says(tmp_path):
    compile_layer(tmp_path, target="portable")
    build_example(tmp_path)
    assert_shows_the_result(shell("./example x", tmp_path))


def test_a_long_name_stays_within_the_limits_of_c(tmp_path):
    name = "x" * 5000
    tk.compile(parse(f"(float[2] {name}) => (float[2] y) {{ y = Neg({name}) }}"), name="net", target="portable").save(
        tmp_path
    )
    tool(f"{STRICT_GCC} -fsyntax-only net_plan.c", tmp_path)


def test_control_flow_in_static_memory(tmp_path):
    model = parse(
        """(float[5] x, int64 n, bool flag) => (float[5] y, int64[1,?] where) {
            doubled = Loop(n, "", x) <body = body (int64 i, bool on, float[5] a) => (bool still, float[5] b) {
                still = Identity(on) b = Add(a, x) }>
            y = If(flag) <then_branch = yes () => (float[5] a) { a = Neg(doubled) },
                          else_branch = no () => (float[5] b) { b = Abs(x) }>
            positive = Greater(x, zero) where = NonZero(positive) }""",
        zero=np.float32(0),
    )
    feed = {"x": np.float32([1, 2, 3, 4, 5]), "n": np.array(3), "flag": np.array(True)}
    assert_agrees(build(model, Options(name="net", target="portable")), model, feed, tmp_path / "measured", "tcc")
    del model.graph.output[1]
    bundle = build(model, Options(name="net", target="portable"))
    assert "INPUT_0_OFFSET" in constants_of(bundle)
    assert_agrees(bundle, model, feed, tmp_path / "fixed", "tcc")


def test_an_output_that_a_loop_collects_shares_no_memory_with_its_passes():
    model = parse(
        """(float[4,16] x) => (float[3,4,16] y) {
            z, y = Loop(passes, "", x) <body = step (int64 i, bool c, float[4,16] a)
                => (bool d, float[4,16] b, float[4,16] e) {
                d = Identity(c) t = MatMul(a, w) b = Softmax(t) e = Neg(b) }> }""",
        passes=np.int64(3),
        w=normal(16, 16),
    )
    planned = compile_model(model, Options(target="portable")).planned
    _, collected = planned.ports.values()
    assert (collected.first_step, collected.last_step) == (0, len(planned.steps))


def test_a_state_stays_out_of_the_arena():
    model = parse("(float[64] x, float[64] sum) => (float[64] y, float[64] new) { new = Add(sum, x) y = Tanh(new) }")
    bundle = build(model, Options(name="net", target="portable", state={"sum": "new"}))
    assert {name for name in constants_of(bundle) if "OFFSET" in name} == {"INPUT_0_OFFSET", "OUTPUT_0_OFFSET"}
    assert bundle.manifest.footprint.tensors == 64 * 4


@pytest.mark.parametrize("target", ["portable", *(pytest.param(board, marks=pytest.mark.slow) for board in BOARDS)])
def test_integer_layers_are_exact(target, tmp_path):
    model, feed, expected = integer_model()
    bundle = build(model, Options(name="net", target=target))
    _, results = run_elsewhere(bundle, feed, list(expected.values()), tmp_path, "tcc" if target == "portable" else None)
    assert_same(results, expected.values())


@pytest.mark.slow
@pytest.mark.parametrize(("board", "instruction"), [("cortex-m4", "__smlad"), ("cortex-m55", "vmladava")])
def test_a_person_detector_fits_a_small_board(board, instruction, tmp_path):
    model, feed = person_detector()
    compilation = compile_model(model, Options(name="net", target=board))
    needs, expected = compilation.bundle.manifest.footprint, list(load(model)(feed).values())
    assert any(instruction in step.routine.source for step in compilation.planned.steps)
    assert len(np.unique(expected[0])) > 100
    assert needs.code <= 60_000 and needs.arena + needs.tensors + needs.handles + needs.stack <= 80_000

    _, results = run_elsewhere(compilation.bundle, feed, expected, tmp_path, "80000")
    assert_same(results, expected)
    with tk.compile(model) as on_host:
        assert_same(on_host.run(feed), list(results.values()))
    assert np.fromfile(tmp_path / "stack", np.int32) <= needs.stack + 128  # With the harness's own frames.
    flash = int(tool("llvm-size firmware.elf", tmp_path).split()[6])
    assert abs(flash - needs.code - needs.weights) < 3000


def test_the_arena_holds_the_inputs_and_outputs_at_no_cost():
    model = parse(
        """(float[1,256] x) => (float[] y) {
            a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) d = Relu(c) y = MatMul(d, w) }""",
        u=normal(256, 512),
        v=normal(512, 512),
        w=normal(512, 128),
    )
    constants = constants_of(build(model, Options(name="net", target="portable")))
    assert constants["ARENA_SIZE"] == 4 * (512 + 512)
    assert {"INPUT_0_OFFSET", "OUTPUT_0_OFFSET"} <= constants.keys()


@pytest.mark.parametrize("join", ["Concat<axis=1>(wide, narrow)", "Concat<axis=1>(narrow, wide)"])
def test_the_branch_that_needs_most_memory_runs_while_least_waits(join, tmp_path):
    model = parse(
        f"""(float[1,16] x) => (float[] y) {{
            a = MatMul(x, u) wide = Relu(a)
            b = MatMul(x, v) huge = Relu(b) c = MatMul(huge, w) narrow = Relu(c)
            both = {join} y = MatMul(both, last) }}""",
        u=normal(16, 512),
        v=normal(16, 1024),
        w=normal(1024, 16),
        last=normal(528, 16),
    )
    compilation = compile_model(model, Options(name="net", target="portable"))
    plan = compilation.planned.plan
    assert plan.sizes.evaluate([])[plan.arena_bytes] == 4 * (16 + 1024 + 16)
    assert_agrees(compilation.bundle, model, {"x": normal(1, 16)}, tmp_path, "tcc")


def test_the_arena_is_enough_for_the_largest_dimensions(tmp_path):
    model = parse("(float[n,40] x) => (float[] y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w) }", w=normal(40, 40))
    assert "ARENA_SIZE" not in constants_of(build(model, Options(name="net", target="portable")))
    bundle = build(model, Options(name="net", target="portable", shapes={"x": (tk.Dim("n", max=30), 40)}))
    assert 30 * 40 * 4 <= constants_of(bundle)["ARENA_SIZE"] <= 3 * 30 * 40 * 4
    assert_agrees(bundle, model, {"x": normal(30, 40)}, tmp_path, "tcc")


@pytest.mark.parametrize("options", [{"weights": "int8"}, {"precision": "half"}, {"precision": "int8"}], ids=str)
def test_narrow_weights_are_read_where_they_lie(options, tmp_path):
    model = parse("(float[9,128] x) => (float[] y) { y = MatMul(x, w) }", w=normal(128, 160))
    feed, bundle = {"x": normal(9, 128, seed=1)}, build(model, Options(name="net", target="portable", **options))
    expected = list(load(model)(feed).values())
    assert bundle.manifest.footprint.weights < 0.6 * 128 * 160 * 4
    assert bundle.manifest.footprint.arena < 128 * 160
    assert_same(run_elsewhere(bundle, feed, expected, tmp_path, "tcc")[1], expected, atol=0.6)


def test_compile_prints_the_flash_and_the_ram(tmp_path, capsys):
    (tmp_path / "net.onnx").write_bytes(layer()[0].SerializeToString())
    with pytest.raises(SystemExit):
        main(["compile", str(tmp_path / "net.onnx"), "-o", str(tmp_path / "out"), "--target", "cortex-m4"])
    printed, needs = capsys.readouterr().out, Bundle.read(tmp_path / "out").manifest.footprint
    assert f"Flash: {needs.weights + needs.code:,} bytes" in printed
    assert f"RAM: {needs.arena + needs.handles + needs.stack:,} bytes" in printed


def test_the_manuals_example_runs(tmp_path):
    compile_layer(tmp_path, target="portable")
    page = (Path(__file__).parents[3] / "docs/microcontrollers.md").read_text()
    program = re.search(r"(?s)```c\n(.*?)```", page)[1] + "int main(void) { return start() || run(); }\n"
    (tmp_path / "main.c").write_text(program)
    tool("tcc main.c net_*.c -lm -o main && ./main", tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "portable", "emit": "static"}, "only source"),
        ({"target": "cortex-m4", "weights": "float16"}, "in flash"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(tk.UnsupportedError, match=message):
        tk.compile(layer()[0], **options)
