"""`inspect`, `verify`, `--dump` and `--strict-math`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import parser

from tensorkiln.cli.display import fit_names
from tensorkiln.core.dtypes import DType
from tensorkiln.frontend.onnx.registry import OPERATORS
from tensorkiln.toolchain import zig


def save(graph):
    onnx.save(parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17, "mine" : 1]> net {graph}'), "net.onnx")


def test_inspect_shows_fusion_without_a_c_compiler(tensorkiln, layers, monkeypatch):
    monkeypatch.delattr(zig, "identity")
    report = json.loads(tensorkiln(f"inspect {layers} --json").out)
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 32]}]
    assert report["operators"] == {"MatMul": 2, "Relu": 1, "Neg": 1}
    assert [kernel["nodes"][-1] for kernel in report["kernels"]] == ["positive", "y", "z"]
    assert [miss["nodes"] for miss in report["near_misses"]] == [["z"]]
    status, out, _ = tensorkiln(f"inspect {layers}")
    assert status == 0
    assert "its operand is an output of the model" in out


def test_inspect_lists_all_that_is_unsupported(tensorkiln):
    save("(float[n, ?] x) => (string[n] y) { a = mine.Magic(x) b = Relu(a) y = StringNormalizer(b) }")
    report = json.loads(tensorkiln("inspect net.onnx --json").out)
    assert [line.split()[0] for line in report["unsupported"]] == ["Magic", "StringNormalizer"]
    assert (report["inputs"][0]["shape"], report["outputs"][0]["dtype"]) == (["n", "?"], "string")
    status, out, _ = tensorkiln("inspect net.onnx")
    assert status == 0
    assert "mine.Magic:1" in out and "Unsupported" in out


def test_inspect_describes_a_model_that_contradicts_itself(tensorkiln):
    save("(float[2] a, float[3] b) => (float[2] y) { y = Add(a, b) }")
    report = json.loads(tensorkiln("inspect net.onnx --json").out)
    assert "Add 'y'" in report["error"]
    assert len(report["inputs"]) == 2
    assert tensorkiln("inspect absent.onnx").status == 1


@pytest.mark.parametrize("reference", ["onnxruntime", "interpreter"])
def test_verify_accepts_a_right_model_and_saves_chosen_values(tensorkiln, layers, reference):
    status, out, _ = tensorkiln(f"verify {layers} --against {reference} --keep positive --dump-tensors saved --json")
    assert (status, json.loads(out)["matches"], json.loads(out)["first_difference"]) == (0, True, None)
    got, expected = (np.load(f"saved/{side}.npz")["positive"] for side in ("tensorkiln", "reference"))
    assert got.shape == (1, 64)
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_verify_allows_for_the_rounding_of_float16(tensorkiln, layers):
    save("(float16[8] x) => (float16[8] y) { y = Neg(x) }")
    reports = [tensorkiln(f"verify {model} --against interpreter --json").out for model in ("net.onnx", layers)]
    assert [json.loads(report)["tolerance"] for report in reports] == [0.01, 0.001]


def test_verify_keeps_onnx_runtimes_products_of_bytes_from_saturating(tensorkiln):
    weights = f"<int8[16,4] w = {{{', '.join(['127'] * 64)}}}>"
    save(f"(uint8[4,16] x) => (int32[4,4] y) {weights} {{ y = MatMulInteger(x, w) }}")
    np.save("x.npy", np.full((4, 16), 255, np.uint8))
    assert tensorkiln("verify net.onnx -i x=x.npy --against onnxruntime").status == 0


def test_bfloat16_goes_through_numpys_files(tensorkiln):
    save("(bfloat16[2] x) => (bfloat16[2] y) { y = Neg(x) }")
    np.save("x.npy", np.array([1, -2], DType.BF16.numpy))
    assert tensorkiln("run net.onnx -i x=x.npy -o y.npz").out.split()[2:] == ["-1", "2"]
    assert np.load("y.npz")["y"].view(DType.BF16.numpy).tolist() == [-1, 2]
    assert tensorkiln("verify net.onnx -i x=x.npy --against interpreter").status == 0


def test_verify_names_a_mistranslated_node(tensorkiln, layers, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Relu", OPERATORS["Abs"])
    status, out, _ = tensorkiln(f"verify {layers} --dump-tensors saved")
    assert status == 1
    assert "The first node that differs is Relu 'positive'" in out
    assert set(np.load("saved/reference.npz")) == {"y", "z", "hidden", "positive"}


def test_dump_writes_each_form_in_order(tensorkiln, layers):
    status, out, _ = tensorkiln(f"compile {layers} -o out --dump dump --json")
    files = {file.name[3:]: file.read_text() for file in sorted(Path("dump").iterdir())}
    assert status == 0 and "import" in json.loads(out)["timings"]
    forms = ["imported.txt", "layout.txt", "rewrites.txt", "fusion.txt", "loops.txt", "kernels.c", "plan.txt"]
    assert [name for name in files if name in forms] == forms
    assert "matmul" in files["imported.txt"] and "kernel 0" in files["fusion.txt"] and "TK_FMA" in files["kernels.c"]


@pytest.mark.parametrize("command", ["compile -o out", "run", "inspect", "verify", "bench", "profile"])
def test_strict_math_reaches_the_compiler(tensorkiln, layers, monkeypatch, command):
    def stop(options):
        raise OSError(f"strict: {options.strict_math}")

    monkeypatch.setattr("tensorkiln.compiler.options.Options.techniques", property(stop))
    assert "strict: True" in tensorkiln(f"{command} {layers} --strict-math").err


@pytest.mark.parametrize("command", ["compile -o out", "run", "inspect", "verify", "bench", "profile"])
def test_every_command_that_compiles_takes_the_options_of_the_graph(tensorkiln, layers, monkeypatch, command):
    def stop(source, options, progress):
        raise OSError(f"{options.weights} {options.target} {options.precision} {options.state} {options.outputs}")

    for module in ("compiler.pipeline", "tools.inspection"):
        monkeypatch.setattr(f"tensorkiln.{module}.optimize", stop)
    flags = "--weights int8 --target opencl --precision half --state a=b --keep y"
    assert "int8 opencl half {'a': 'b'} ['y']" in tensorkiln(f"{command} {layers} {flags}").err


def test_names_are_cut_to_the_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    assert fit_names(["a", "b"], 10) == "a, b"
    assert fit_names(["a" * 9] * 5, 10) == "aaaaaaaaa, aaaaaaaaa +3 more"
    assert fit_names(["a" * 50 + "end"], 10) == "..." + "a" * 24 + "end"


@pytest.mark.parametrize(("weights", "tolerance", "status"), [("float16", 0.01, 0), ("int4", 0.001, 1)])
def test_verify_shows_what_smaller_weights_cost(tensorkiln, decoder, weights, tolerance, status):
    outcome = tensorkiln(f"verify {decoder} --weights {weights} --against interpreter --json")
    report = json.loads(outcome.out)
    assert (outcome.status, report["tolerance"], report["first_difference"]) == (status, tolerance, None)
    assert all(1e-5 < output["difference"] < 0.3 for output in report["outputs"])


@pytest.mark.parametrize("folder", [".", "reference.npz"])
def test_verify_saves_no_tensors_over_its_input(tensorkiln, layers, folder):
    np.savez("reference.npz", x=np.zeros((1, 32), np.float32))
    status, _, err = tensorkiln(f"verify {layers} --input reference.npz --dump-tensors {folder}")
    assert status == 2 and "--dump-tensors" in err


def test_a_dump_ends_its_list_of_rewrites_at_the_budget(tensorkiln):
    save("(float[4] x) => (float[4] y) <float one = {1}> { a = Mul(x, one) b = Softmax(a) y = Div(b, one) }")
    assert tensorkiln("compile net.onnx -o out --emit source --dump dump --rewrite-budget 1").status == 0
    (rewrite,) = next(Path("dump").glob("*rewrites.txt")).read_text().splitlines()
    assert rewrite.startswith("rewrite 1: drop_unit_factor replaces multiply")
    assert "at least 0" in tensorkiln("compile net.onnx -o out --rewrite-budget -1").err
