"""Choosing CUDA's architectures, and finding an NVRTC to compile for them."""

import re
import shutil
import sys

import pytest

import tensorkiln as tk
from gpu.environment import needs_cuda_wheels, succeed
from gpu.handwritten_plan import FUNCTIONS, PRELUDES, build
from models import parse
from tensorkiln.cli.build_file import read_build_file
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.core.gpu import NVIDIA
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import find_target, host
from tensorkiln.toolchain import nvrtc
from tensorkiln.tools.dump import Dump

PTXAS = shutil.which("ptxas") or shutil.which("/usr/local/cuda/bin/ptxas")


def test_a_targets_name_may_list_them():
    listed = find_target("cuda:sm_89,sm_80,sm_89")
    assert listed == find_target(listed.name) and listed.name == f"{host().platform}:cuda:sm_80,sm_89"
    assert (listed.architectures, listed.ptx_only, listed.gpu.shared_bytes) == ((80, 89), (), 99 << 10)
    assert find_target("aarch64-linux:cuda:sm_87").gpu == NVIDIA[87]
    assert find_target("cuda").gpu.shared_bytes == min(gpu.shared_bytes for gpu in NVIDIA.values())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cuda:sm_70", "unknown architecture 'sm_70' in 'cuda:sm_70'; CUDA's are sm_75, sm_80"),
        ("cuda:90", "unknown architecture '90'"),
        ("cuda:sm_80,", "unknown architecture ''"),
        ("opencl:sm_80", "unknown target"),
        ("aarch64-android:cuda:sm_87", "the tiers of aarch64-android are"),
    ],
)
def test_a_wrong_list_is_refused(name, message):
    with pytest.raises(tk.UnsupportedError, match=message):
        find_target(name)


@needs_cuda_wheels
def test_a_bundle_and_a_build_file_keep_the_list(tmp_path):
    build("cuda:sm_80,sm_89").save(tmp_path / "net")
    assert '"cuda:sm_80,sm_89"' in "".join(file.read_text() for file in (tmp_path / "net").glob("*.json"))
    (tmp_path / "net.onnx").touch()
    (tmp_path / "build.toml").write_text('[[model]]\nsource = "net.onnx"\ntargets = ["cuda", "cuda:sm_80,sm_89"]')
    assert [job.folder for job in read_build_file(tmp_path / "build.toml").jobs] == ["cuda/net", "cuda-sm_80-sm_89/net"]


@needs_cuda_wheels
def test_a_dump_has_the_ptx(tmp_path):
    source = parse("(float[9] x) => (float[9] y) { y = Neg(x) }")
    compile_model(source, Options(target="cuda:sm_90"), Dump(tmp_path, Progress()))
    (listing,) = tmp_path.glob("*-kernels.sm_90.ptx")
    assert re.search(r"(?s)// ptxas info.* registers.*\.target sm_90.*neg\.f32", listing.read_text())


@needs_cuda_wheels
@pytest.mark.skipif(not PTXAS, reason="no ptxas")
@pytest.mark.parametrize("architecture", NVIDIA)
def test_the_ptx_is_valid_in_the_oldest_version_that_has_its_architecture(architecture, tmp_path):
    ptx = nvrtc.compile_cuda(PRELUDES["cuda"] + FUNCTIONS["add"], architecture, ptx_only=True).ptx
    version = {100: "8.6", 120: "8.7"}.get(architecture, "8.0") if nvrtc.major_release() == 12 else "9.0"
    assert f"\n.version {version}\n".encode() in ptx and (b"griddepcontrol" in ptx) == (architecture >= 90)
    (tmp_path / "add.ptx").write_bytes(ptx)
    succeed([PTXAS, f"-arch=sm_{architecture}", "add.ptx"], tmp_path)


def test_nvrtc_comes_from_either_wheel_before_a_toolkit(tmp_path, monkeypatch):
    files = ["nvidia/cuda_nvrtc/lib/libnvrtc.so.12", "nvidia/cu13/lib/libnvrtc.so.13", "toolkit/lib64/libnvrtc.so.13"]
    for file in ["nvidia/__init__.py", *files]:
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    for file in files:
        assert nvrtc._file.__wrapped__() == tmp_path / file
        (tmp_path / file).unlink()
