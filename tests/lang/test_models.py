"""Operators inside models, as libraries, and as plain C functions."""

import ctypes
import subprocess

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from lang.definitions import blur, matmul, pointwise, softmax
from tensorkiln import lang
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize
from tensorkiln.core.progress import Progress

RNG = np.random.default_rng(0)
X, W, B = (RNG.standard_normal(shape, np.float32) for shape in ((7, 600), (600, 20), (20,)))


def model_of(nodes):
    header = '<ir_version: 8, opset_import: ["" : 17, "my" : 1]>'
    model = onnx.parser.parse_model(f"{header} g (float[n, 600] x) => (float[n, 20] y) {{ {nodes} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(*pair) for pair in ((W, "w"), (B, "b")))
    return model


def kernels_of(model, operators):
    groups = optimize(model, Options(operators=operators), Progress()).groups
    return [[member.op.name for member in group.members if member.op.computes] for group in groups]


def test_a_pointwise_operator_joins_the_epilogue_of_a_built_in():
    model, operators = model_of("p = MatMul(x, w) y = my.Shape <alpha = 0.5> (p, b)"), {"my::Shape": pointwise}
    assert kernels_of(model, operators) == [["matmul", "pointwise"]]
    p = X @ W
    expected = 0.5 * p + np.sqrt(abs(p)) * np.tanh(B)
    np.testing.assert_allclose(tk.compile(model, operators=operators)(X), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("operator", [matmul, matmul.with_schedule(lambda s: s["c"].parallel("i").vectorize("j"))])
def test_a_built_in_is_replaced_and_its_neighbours_fuse_with_the_replacement(operator):
    model, operators = model_of("t = Tanh(x) p = MatMul(t, w) q = Add(p, b) y = Relu(q)"), {"MatMul": operator}
    assert kernels_of(model, operators) == [["tanh", "matmul", "add", "maximum"]]
    got = tk.compile(model, operators=operators)(X)
    np.testing.assert_allclose(got, np.maximum(np.tanh(X) @ W + B, 0), rtol=1e-4, atol=1e-4)


def test_operators_on_constants_run_as_kernels():
    model = model_of("s = my.Soft(w) t = my.Shape(s, b) y = MatMul(x, t)")
    s = np.exp(W) / np.exp(W).sum(1, keepdims=True)
    got = tk.compile(model, operators={"my::Soft": softmax, "my::Shape": pointwise})(X)
    np.testing.assert_allclose(got, X @ (2 * s + np.sqrt(s) * np.tanh(B)), rtol=1e-4, atol=1e-4)


def test_two_definitions_with_one_name_share_no_cached_kernel():
    for factor in (2, 3):
        scaled = lang.operator(lambda x, *, n: lang.stage(lambda i: lang.sum(lambda j: x[i, j] * n)))
        np.testing.assert_array_equal(scaled(np.ones((2, 2), np.int32), n=factor), [2 * factor] * 2)


def test_a_node_that_does_not_fit_its_operator_is_named():
    with pytest.raises(tk.ModelError, match=r"Shape 'y'.*unexpected keyword argument 'beta'"):
        tk.compile(model_of("p = MatMul(x, w) y = my.Shape <beta = 1> (p, b)"), operators={"my::Shape": pointwise})
    with pytest.raises(tk.ModelError, match="index j has 600 values in x and 20 in bias"):
        tk.compile(model_of("y = my.Shape(x, b)"), operators={"my::Shape": pointwise})
    with pytest.raises(tk.ModelError, match=r"must be made with tensorkiln\.lang\.operator"):
        tk.compile(model_of("y = my.Shape(x, b)"), operators={"my::Shape": np.add})


def test_a_pass_sees_the_weights_of_a_file_and_leaves_the_source_alone(tmp_path):
    def doubled(model):
        weights = model.graph.initializer[0]
        weights.CopyFrom(onnx.numpy_helper.from_array(2 * onnx.numpy_helper.to_array(weights), "w"))
        return model

    model = model_of("y = MatMul(x, w)")
    onnx.save(model, tmp_path / "m.onnx")
    for source in (model, tmp_path / "m.onnx"):
        np.testing.assert_allclose(tk.compile(source, passes=[doubled, doubled])(X), 4 * X @ W, rtol=1e-4, atol=1e-3)
    assert model == model_of("y = MatMul(x, w)")
    with pytest.raises(tk.ModelError, match="the pass <lambda> must return a ModelProto"):
        tk.compile(model, passes=[lambda model: None])


def test_an_outside_c_function_runs_between_kernels(tmp_path):
    (tmp_path / "scan.c").write_text("""
        #include <math.h>
        #include <stdint.h>
        void decay(const float *x, int64_t rows, int64_t width, double rate, float *y) {
            for (int64_t n = 0; n < rows * width; n++) y[n] = x[n] + (n % width ? expf(-rate) * y[n - 1] : 0);
        }""")

    @lang.operator
    def decay(x, *, rate=1.0):
        magnitude = lang.stage(lambda i, j: abs(x[i, j]))
        y = lang.external("decay", magnitude, *x.shape, rate, shape=x.shape, files=[tmp_path / "scan.c"])
        return lang.stage(lambda i, j: y[i, j] + 1)

    model = tk.compile(model_of("p = MatMul(x, w) y = my.Decay <rate = 0.5> (p)"), operators={"my::Decay": decay})
    expected = abs(X @ W) @ np.triu(np.exp(-0.5 * (np.arange(20) - np.arange(20)[:, None]))) + 1
    np.testing.assert_allclose(model(X), expected, rtol=1e-4)
    np.testing.assert_array_equal(decay(W, rate=2), decay(W, rate=2.0))
    with pytest.raises(tk.UnsupportedError, match="the C function decay has no derivative"):
        decay.gradient("x")(X, X)


def test_a_bound_operator_is_a_library_like_any_model(tmp_path):
    tk.compile(blur.bind(lang.Input((tk.Dim("height", min=1), "width")))).save(tmp_path / "blur")
    with tk.load(tmp_path / "blur") as model:
        np.testing.assert_array_equal(model.run({"image": X})["output"], blur(X))
    assert (tmp_path / "blur" / "blur.h").exists()


def test_a_bound_operator_in_a_python_file_is_a_source(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tensorkiln import lang\n"
        "double = lang.operator(lambda x: lang.stage(lambda i: 2 * x[i]))\n"
        "BOUND = double.bind(lang.Input((20,)))\n"
    )
    np.testing.assert_array_equal(tk.compile(f"{tmp_path}/mine.py:BOUND")(B), 2 * B)
    with pytest.raises(tk.ModelError, match=r"double in .* must be a bound operator"):
        tk.compile(f"{tmp_path}/mine.py:double")


def test_the_raw_kernel_runs_from_ctypes_and_from_its_source(tmp_path):
    kernel = matmul.bind(lang.Input(("m", "k")), lang.Input(("k", 20))).kernel("product")
    integer, pointer = ctypes.c_int64, ctypes.c_void_p
    measure = ctypes.CFUNCTYPE(integer, integer, integer)(kernel.workspace_size_address)
    call = ctypes.CFUNCTYPE(None, pointer, pointer, pointer, integer, integer, pointer)(kernel.address)
    y, workspace = np.empty((7, 20), np.float32), np.empty(measure(7, 600), np.uint8)
    call(X.ctypes.data, W.ctypes.data, y.ctypes.data, 7, 600, workspace.ctypes.data)
    np.testing.assert_allclose(y, X @ W, rtol=1e-4, atol=1e-4)
    assert measure(-1, 600) == -1

    main = """
        #include <stdlib.h>
        int main(void) {
            float a[2] = {2, 3}, b[40], c[20];
            for (int n = 0; n < 40; n++) b[n] = n;
            product(a, b, c, 1, 2, malloc(product_workspace_size(1, 2)));
            return c[19] != 2 * 19 + 3 * 39;
        }"""
    (tmp_path / "main.c").write_text(kernel.header + main)
    (tmp_path / "kernel.c").write_text(kernel.source)
    subprocess.run(["gcc", "-O1", "-march=native", "main.c", "kernel.c", "-o", "main"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "main"], check=True)
