"""The commands end to end, from an ONNX file."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator

import tensorkiln as tk

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 3, 8, 8), np.float32)
OFFSET = np.array(0.5, np.float32)


@pytest.fixture(autouse=True)
def reference(tmp_path):
    model = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[batch, 3, 8, 8] x, float offset) => (float[batch, 4, 6, 5] y) {
            convolved = Conv(x, filters)
            positive = Relu(convolved)
            product = MatMul(positive, matrix)
            y = Add(product, offset)
        }""")
    for name, shape in {"filters": (4, 3, 3, 3), "matrix": (6, 5)}.items():
        model.graph.initializer.append(numpy_helper.from_array(RANDOM.standard_normal(shape, np.float32), name))
    onnx.save(model, tmp_path / "small-net.onnx")
    np.savez(tmp_path / "inputs.npz", x=X, offset=OFFSET)
    return lambda name: ReferenceEvaluator(model).run([name], {"x": X, "offset": OFFSET})[0]


def test_compile_writes_a_bundle_that_runs(tensorkiln, reference):
    status, out, err = tensorkiln("compile small-net.onnx -o out --timings")
    assert status == 0
    assert "libsmall_net.so" in out and "this CPU only" in out and "share" in out
    assert "save..." in err
    assert tensorkiln("run out -i inputs.npz -o y.npz").status == 0
    np.testing.assert_allclose(np.load("y.npz")["y"], reference("y"), atol=1e-3)


def test_compile_takes_every_option(tensorkiln, reference):
    options = "--name mine --shape x=n:max=4,3,8,8 --constant offset=0.5 --keep positive --keep y"
    out = tensorkiln(f"compile small-net.onnx -o out {options} --target x86_64-linux:sse2 --json").out
    manifest = json.loads(out)["manifest"]
    assert (manifest["name"], manifest["instruction_set"], manifest["dimensions"][0]["max"]) == ("mine", "sse2", 4)
    with tk.load("out") as model:
        for name, got in zip(["positive", "y"], model(X), strict=True):
            np.testing.assert_allclose(got, reference(name), atol=1e-3)


def test_run_compiles_a_model_first(tensorkiln, reference):
    assert tensorkiln("run small-net.onnx -i inputs.npz -o y.npz").status == 0
    np.testing.assert_allclose(np.load("y.npz")["y"], reference("y"), atol=1e-3)


def test_bench_agrees_with_its_peers(tensorkiln):
    line = "bench small-net.onnx --shape x=2,3,8,8 --constant offset=0.5 --seconds 0.01 --json"
    differences = {engine["engine"]: engine["difference"] for engine in json.loads(tensorkiln(line).out)["engines"]}
    assert differences["onnxruntime"] < 1e-4


@pytest.mark.parametrize("arguments", ["absent.onnx", "inputs.npz", "small-net.onnx --shape z=1"])
def test_a_failed_compile_leaves_nothing(tensorkiln, arguments):
    status, out, err = tensorkiln(f"compile {arguments} -o out")
    assert (status, out) == (1, "")
    assert "error: " in err
    assert not Path("out").exists()
