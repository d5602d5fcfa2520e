"""What users have stored must work in every later release. Never change a folder here; add one for a new version.

The record in version1 has a made-up key, which no kernel has, so it shows only that the format is read.
Those in version1_tuned were written by commit 320c720 for the kernels of the model beside them. Each names a candidate
that was not the default.
"""

import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from compiler.networks import feed_of
from models import assert_same, onnxruntime_outputs
from tensorkiln.cli import main
from tensorkiln.compiler.pipeline import Options, compile_model
from tensorkiln.compiler.records import Scope, read_choices
from tensorkiln.core.target import host

FOLDER = Path(__file__).with_name("version1")
TUNED = Path(__file__).with_name("version1_tuned")
on_x86_linux = pytest.mark.skipif(host().platform != "x86_64-linux", reason="it runs a library for x86-64 Linux")


def assert_computes_net(bundle):
    """It was compiled from `Relu(x @ [[0, 1, 2], [3, 4, 5]])`."""
    x = np.array([[1, 1], [2, -1], [0, 0]], np.float32)
    with tk.load(bundle) as model:
        np.testing.assert_array_equal(model.run({"x": x})["y"], [[3, 5, 7], [0, 0, 0], [0, 0, 0]])


@on_x86_linux
def test_a_bundle_runs_from_python_and_can_be_saved_again(tmp_path):
    assert_computes_net(FOLDER / "bundle")
    with tk.load(FOLDER / "bundle") as model:
        model.save(tmp_path / "again")
    assert_computes_net(tmp_path / "again")


@on_x86_linux
def test_its_manifest_is_checked_against_its_library(tmp_path):
    manifest = shutil.copytree(FOLDER / "bundle", tmp_path / "bundle") / "manifest.json"
    manifest.write_text(manifest.read_text().replace("float32", "float16"))
    with pytest.raises(tk.BundleError, match=r"does not describe libnet\.so"):
        tk.load(manifest.parent)


@on_x86_linux
@pytest.mark.parametrize(
    "new",
    [[], ["libnet.so", "net.weights"], ["libnet.so", "net.weights", "net.h"]],
    ids=["as stored", "with a new library", "with a new header too"],
)
def test_its_c_program_gives_the_right_answer(new, tmp_path):
    folder = shutil.copytree(FOLDER / "bundle", tmp_path / "program")
    tk.compile(FOLDER / "net.onnx").save(tmp_path / "new")
    for name in new:
        shutil.copy(tmp_path / "new" / name, folder)
    np.array([1, 1], np.float32).tofile(folder / "x")
    command = "gcc -Werror example.c libnet.so -Wl,-rpath,. -o example && ./example x"
    assert subprocess.check_output(command, shell=True, cwd=folder, text=True) == "y [1, 3]: 3 5 7\n"


def test_a_build_file_builds_what_it_lists(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "project"))
    with pytest.raises(SystemExit) as exit:
        main(["build"])
    assert exit.value.code == 0
    for target, platform in {"host": host().platform, "aarch64-android": "aarch64-android"}.items():
        manifest = json.loads(Path("out", target, "net/manifest.json").read_text())
        assert (manifest["platform"], manifest["dimensions"][0]["max"]) == (platform, 8)
    assert_computes_net("out/host/net")


def test_tuning_records_are_read():
    assert read_choices(FOLDER / "records.jsonl", Scope("Example CPU 9000", "avx2", False)) == {
        "5c1f0e7a9b3d48c2a6e01f77": "rows scale=4.0"
    }


@pytest.mark.parametrize(
    ("target", "scope"),
    [
        ("x86_64-linux:sse2", Scope("Example CPU 9000", "sse2", False)),
        ("aarch64-android:neon", Scope("Example Phone 7", "neon", False, "aarch64-android")),
    ],
    ids=["of this machine", "of a device"],
)
def test_every_tuning_record_chooses_its_kernel(target, scope, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorkiln.compiler.records.this_cpu", lambda: SimpleNamespace(name="Example CPU 9000"))
    (tmp_path / "none.jsonl").touch()
    default, tuned = (
        compile_model(TUNED / "network.onnx", Options(target=target, records=records))
        for records in (tmp_path / "none.jsonl", TUNED / "records.jsonl")
    )

    def labels(compilation):
        return {each.group.key: each.kernel.label for each in compilation.planned.step_groups}

    recorded = read_choices(TUNED / "records.jsonl", scope)
    assert labels(tuned) == recorded
    assert labels(default) != recorded and default.bundle.library != tuned.bundle.library
    if target.startswith(f"{host().platform}:"):
        feed = feed_of(2, 13, 18, 37)
        with tk.Model(tuned.bundle) as model:
            assert_same(model.run(feed), onnxruntime_outputs(onnx.load(TUNED / "network.onnx"), feed), atol=1e-4)
