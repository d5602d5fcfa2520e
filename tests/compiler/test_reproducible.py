"""A bundle's bytes depend on the model and the options alone, and its code not even on the weights."""

import os
import subprocess
import sys

import onnx

from compiler.networks import network
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.toolchain import zig


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_processes_and_caches_make_no_difference(compilation, tmp_path):
    onnx.save(network(), tmp_path / "net.onnx")
    compilation.bundle.save(tmp_path / "here")
    script = "import sys, tensorkiln; tensorkiln.compile('net.onnx').save(sys.argv[1])"
    for hash_seed, state in enumerate(["cold", "warm"]):
        settings = {"TENSORKILN_CACHE_DIR": str(tmp_path / "cache"), "PYTHONHASHSEED": str(hash_seed)}
        subprocess.run([sys.executable, "-c", script, state], cwd=tmp_path, env=os.environ | settings, check=True)
        assert files_in(tmp_path / state) == files_in(tmp_path / "here")


def test_new_weights_compile_no_c(compilation, monkeypatch):
    monkeypatch.delattr(zig, "compile_c")
    retrained = build(network(seed=1), Options(name="net"))
    assert retrained.library == compilation.bundle.library
    assert retrained.weights.tobytes() != compilation.bundle.weights.tobytes()
