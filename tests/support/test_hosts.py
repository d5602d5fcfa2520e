"""Each command once, on whatever host this is. On Linux they run with the class for macOS in place of Linux's."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from models import normal, parse

pytestmark = pytest.mark.slow

AS_MACOS = """
import mmap, os, tensorkiln.support.system as host
from tensorkiln.support.system import macos
del os.sched_getaffinity, os.sched_setaffinity, os.memfd_create, os.O_PATH, mmap.MADV_HUGEPAGE
cpu = host.system.cpu()
caches = {"hw.perflevel0.l1dcachesize": 32 << 10, "hw.perflevel0.l2cachesize": 2 << 20, "hw.perflevel0.cpusperl2": 4}
macos._sysctl = lambda name: caches.get(name, 0).to_bytes(8, "little")
assert macos.MacOs().cpu().cache_bytes == {1: 32 << 10, 2: 512 << 10}
macos.MacOs.cpu, macos.MacOs.exchange = lambda self: cpu, lambda self, a, b: False
host.system.__class__ = macos.MacOs
"""
"""Without what only Linux has, and with answers for the two functions that only macOS has."""

COMMANDS = {
    "compile": "compile modèle.onnx -o out --timings",
    "compile over a bundle": "compile modèle.onnx -o out",
    "cross-compile": "compile modèle.onnx -o phone --target aarch64-android:neon",
    "cross-compile for macOS": "compile modèle.onnx -o mac --target aarch64-macos:neon",
    "run": "run out --input x=x.npy -o y.npz",
    "inspect": "inspect modèle.onnx",
    "verify": "verify modèle.onnx --input x=x.npy",
    "bench": "bench modèle.onnx --input x=x.npy --seconds 0.1",
    "profile": "profile modèle.onnx --input x=x.npy --html page.html",
    "tune": "tune modèle.onnx --shape x=1,3,16,16 --budget 2 --records records.jsonl",
    "quantize": "quantize modèle.onnx --calibration samples.npz -o int8.onnx",
    "images": "images modèle.onnx pictures -o results",
    "build": "build",
}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "a földer").mkdir()
    text = "(float[n, 3, h, w] x) => (float[n, 3, h, w] y) { a = Conv(x, k) b = Relu(a) y = Conv(b, m) }"
    onnx.save(parse(text, k=normal(16, 3, 1, 1), m=normal(3, 16, 1, 1)), folder / "modèle.onnx")
    np.save(folder / "x.npy", normal(1, 3, 16, 16))
    np.savez(folder / "samples.npz", x=normal(16, 3, 16, 16))
    (folder / "pictures").mkdir()
    Image.new("RGB", (16, 16), "teal").save(folder / "pictures/a.png")
    (folder / "tensorkiln.toml").write_text(
        'output = "fleet"\n[[model]]\nname = "net"\nsource = "modèle.onnx"\n', encoding="utf-8"
    )
    return folder


def test_every_command_works(folder):
    program = f"""{AS_MACOS if sys.platform == "linux" else ""}
from tensorkiln.cli import main
for name, line in {json.dumps(COMMANDS)}.items():
    try:
        main(line.split())
    except SystemExit as end:
        assert not end.code, name
"""
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)
    hidden = np.einsum("nchw,oc->nohw", normal(1, 3, 16, 16), normal(16, 3)).clip(0)
    with np.load(folder / "y.npz") as results:
        np.testing.assert_allclose(results["y"], np.einsum("nchw,oc->nohw", hidden, normal(3, 16)), atol=1e-4)
    made = ["phone/manifest.json", "page.html", "records.jsonl", "int8.onnx", "results/a.png", "fleet/host"]
    assert [name for name in made if not (folder / name).exists()] == []
    assert not [name for name in os.listdir(folder) if name.startswith(".tensorkiln-")]
