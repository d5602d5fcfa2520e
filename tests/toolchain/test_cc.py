"""The machine's own compiler, in place of ziglang."""

import shutil
import sys

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from gpu import handwritten_plan
from gpu.environment import needs_opencl, python, succeed
from models import assert_same, normal, onnxruntime_outputs, parse
from runtime import plans
from tensorkiln.compiler.bundling import load_kernels
from tensorkiln.core.target import host
from tensorkiln.toolchain import zig

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc")

NEGATION = parse("(float[9] x) => (float[9] y) { y = Neg(x) }")


@pytest.fixture
def no_ziglang(monkeypatch):
    monkeypatch.setattr(zig, "_find", lambda: None)
    monkeypatch.setenv("CC", "gcc")


def test_a_checkout_runs_with_neither_ziglang_nor_platformdirs(tmp_path):
    source = parse("(float[n,40] x) => (float[] y) { p = MatMul(x, w) y = Softmax(p) }", w=normal(40, 24))
    onnx.save(source, tmp_path / "net.onnx")
    np.save(tmp_path / "x.npy", x := normal(7, 40))
    script = (
        "sys.modules.update(ziglang=None, platformdirs=None)\n"
        "import numpy as np, tensorkiln as tk\n"
        "np.save('y', tk.compile('net.onnx', embed_weights=True)(np.load('x.npy')))"
    )
    succeed(python(script), tmp_path, CC="gcc -pipe", TENSORKILN_CACHE_DIR=str(tmp_path / "cache"))
    assert_same({"y": np.load(tmp_path / "y.npy")}, onnxruntime_outputs(source, {"x": x}))


@needs_opencl
def test_it_builds_a_library_for_a_gpu(no_ziglang):
    bundle = handwritten_plan.build.__wrapped__("opencl")
    assert b"GCC: (" in bundle.library
    handwritten_plan.assert_right(tk.Model(bundle), 50)


def test_it_builds_users_files(no_ziglang, tmp_path):
    (tmp_path / "mine.c").write_text("#include <math.h>\nint root(int x) { return (int)round(cbrt(x)); }")
    caller = "int {0}(int); int call(int x) {{ return {0}(x); }}"
    assert load_kernels(caller.format("root"), host(), [tmp_path / "mine.c"]).call(64) == 4
    with pytest.raises(tk.ToolchainError, match="define absent"):
        load_kernels(caller.format("absent"), host(), [tmp_path / "mine.c"])


def test_the_cache_tells_compilers_apart(no_ziglang, monkeypatch):
    for number in (1, 2):
        monkeypatch.setenv("CC", f"gcc -DANSWER={number}")
        assert load_kernels("int answer(void) { return ANSWER; }", host()).answer() == number


def test_beside_ziglang_it_changes_nothing(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    usual = plans.build(plans.layers()).library
    monkeypatch.setenv("CC", "false")
    assert plans.build(plans.layers()).library == usual


@pytest.mark.parametrize(
    ("setting", "options", "message"),
    [
        ("", {}, "needs the ziglang package.*the variable CC names"),
        ("gcc", {"target": "wasm32"}, "needs the ziglang package.*for its own platform"),
        ("gcc", {"emit": "static"}, "needs the ziglang package.*only shared libraries"),
        ("no-such-cc -O2", {}, "CC names 'no-such-cc', which is not a program"),
        ("gcc '", {}, "cannot read CC"),
        ("true", {}, "CC must be a gcc or clang that builds for"),
        ("gcc --no-such-flag", {}, r"(?s)CC \(.*gcc --no-such-flag\) failed with status 1.*unrecognized"),
    ],
)
def test_what_it_cannot_do_is_named(no_ziglang, monkeypatch, setting, options, message):
    monkeypatch.setenv("CC", setting)
    with pytest.raises(tk.ToolchainError, match=message):
        tk.compile(NEGATION, **options)
