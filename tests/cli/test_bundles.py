"""The commands on a bundle that is already compiled, and their usage errors."""

import json
import subprocess
import sys

import numpy as np
import pytest

import tensorkiln as tk
from runtime import plans
from tensorkiln.cli.arrays import read_archive, write_archive
from tensorkiln.cli.options import parse_constants, parse_pairs, parse_shapes

X = plans.rows_of(3)


@pytest.fixture(autouse=True)
def files(tmp_path):
    plans.build(plans.layers()).save(tmp_path / "net")
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "double.npy", X.astype(float))
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    np.savez(tmp_path / "all.npz", x=X)


@pytest.mark.parametrize("given", ["x=x.npy", "all.npz"])
def test_run_writes_the_outputs(tensorkiln, given):
    status, out, _ = tensorkiln(f"run net --input {given} -o out.npz --json")
    assert status == 0
    assert json.loads(out)["outputs"][0] == {"name": "y", "dtype": "float32", "shape": [3, 4]}
    np.testing.assert_equal(dict(np.load("out.npz")), plans.layers_reference(X))


def test_run_previews_the_outputs(tensorkiln):
    name, kind, *values = tensorkiln("run net -i x=x.npy").out.splitlines()[1].split()
    assert (name, kind, list(map(float, values))) == ("sums", "float32[3]", list(plans.layers_reference(X)["sums"]))


def test_bench_generates_inputs(tensorkiln):
    report = json.loads(tensorkiln("bench net --seconds 0.01 --threads 1 --json").out)
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": [3, 4]}]
    assert [engine["engine"] for engine in report["engines"]] == ["tensorkiln"]
    assert "peak memory" in tensorkiln("bench net --seconds 0.01").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run net", "missing input 'x'"),
        ("run net -i x=double.npy", "must be float32[rows, 4]"),
        ("run net -i x=absent.npy", "cannot read absent.npy"),
        ("run net -i x=pickled.npy", "not an .npy file of numbers"),
        ("run net -i x=net/net.h", "not an .npy file"),
        ("run . -i x=x.npy", "cannot load the bundle"),
        ("bench net -i z=x.npy", "unknown input 'z'"),
        ("bench hf:org/repo", "hf:ORG/REPO/FILE"),
    ],
)
def test_a_failed_job_is_one_line_and_status_1(tensorkiln, line, message):
    status, out, err = tensorkiln(line)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("error: ") and message in err


@pytest.mark.parametrize(
    "line",
    [
        "frobnicate",
        "compile m.onnx",
        "compile m.onnx -o out --shape 1,3",
        "compile m.onnx -o out --shape x=1x3",
        "compile m.onnx -o out --shape x=n:min=5:max=2",
        "compile m.onnx -o out --shape x=1 --shape x=2",
        "compile m.onnx -o out --constant sr=fast",
        "run net -i x.npy",
        "run net --shape x=1,4",
        "bench net --threads 0",
    ],
)
def test_wrong_usage_is_status_2(tensorkiln, line):
    assert tensorkiln(line)[:2] == (2, "")


def test_option_syntax():
    shapes = parse_shapes(["a/b:0=batch, 3,seq:max=512:typical=128", "scalar="])
    assert shapes == {"a/b:0": ("batch", 3, tk.Dim("seq", max=512, typical=128)), "scalar": ()}
    assert parse_constants(["a=16000", "b=[1.5,2]", "c=true"]) == {"a": 16000, "b": [1.5, 2], "c": True}
    assert (parse_pairs(["auto"]), parse_pairs(["auto=b"])) == ("auto", {"auto": "b"})


def test_archives_take_any_name(tmp_path):
    arrays = {"file": X, "allow_pickle": X + 1, "/layer/0:out": X + 2}
    write_archive(tmp_path / "out.npz", arrays)
    np.testing.assert_equal(dict(np.load(tmp_path / "out.npz")), arrays)
    np.testing.assert_equal(read_archive(tmp_path / "out.npz"), arrays)


def test_the_package_runs_as_a_module():
    printed = subprocess.check_output([sys.executable, "-m", "tensorkiln", "--version"], text=True)
    assert printed == f"tensorkiln {tk.__version__}\n"
