"""What users have stored must open in every later release. Never change a folder here; add one for a new version."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.cli.build_file import read_build_file
from tensorkiln.compiler.records import Scope, read_choices
from tensorkiln.core.target import host

FOLDER = Path(__file__).parent / "version1"
pytestmark = pytest.mark.skipif(host().platform != "x86_64-linux", reason="the stored bundle is for x86-64 Linux")


def test_a_bundle_runs_from_python_and_can_be_saved_again(tmp_path):
    """It was compiled from `Relu(x @ [[0, 1, 2], [3, 4, 5]])`."""
    with tk.load(FOLDER / "bundle") as model:
        model.save(tmp_path / "again")
    x = np.array([[1, 1], [2, -1], [0, 0]], np.float32)
    for folder in (FOLDER / "bundle", tmp_path / "again"):
        with tk.load(folder) as model:
            np.testing.assert_array_equal(model.run({"x": x})["y"], [[3, 5, 7], [0, 0, 0], [0, 0, 0]])


def test_its_c_example_builds_against_a_new_bundle(tmp_path):
    tk.compile(FOLDER / "net.onnx").save(tmp_path / "new")
    shutil.copy(FOLDER / "bundle/example.c", tmp_path / "new")
    command = "gcc -Werror example.c libnet.so -Wl,-rpath,. -o example && ./example"
    subprocess.run(command, shell=True, cwd=tmp_path / "new", check=True)


def test_tuning_records_are_read():
    assert read_choices(FOLDER / "records.jsonl", Scope("Example CPU 9000", "avx2", False)) == {
        "5c1f0e7a9b3d48c2a6e01f77": "rows scale=4.0"
    }


def test_a_build_file_is_read():
    assert [job.name for job in read_build_file(FOLDER / "tensorkiln.toml").jobs] == ["net", "net"]
