"""What this machine has for the GPU tests. A test that lacks it is skipped, with the reason."""

import _ctypes
import ctypes
import ctypes.util
import importlib.util
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from gpu import emulator
from gpu.emulator.build import SONAME

OCLGRIND = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")
STRICT = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]


@cache
def has_nvidia_gpu():
    try:
        driver, count = ctypes.CDLL(SONAME), ctypes.c_int()
    except OSError:
        return False
    if hasattr(driver, "emulator_settings"):
        return False
    if driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0:
        return True
    _ctypes.dlclose(driver._handle)  # It would keep the name from the emulator.
    return False


def cuda_driver():
    """NVIDIA's if there is a GPU. Otherwise the emulator, which it installs."""
    if not has_nvidia_gpu():
        if not importlib.util.find_spec("nvidia"):
            pytest.skip("no NVIDIA GPU, and the emulator needs NVIDIA's wheels")
        emulator.install()
    return ctypes.CDLL(SONAME)


def cuda_environment():
    """That in which a child process finds the same driver."""
    return {} if has_nvidia_gpu() else emulator.environment()


has_opencl = ctypes.util.find_library("OpenCL") and any(Path("/etc/OpenCL/vendors").glob("*.icd"))
needs_opencl = pytest.mark.skipif(not has_opencl, reason="no OpenCL driver")
needs_oclgrind = pytest.mark.skipif(not OCLGRIND.exists(), reason="Oclgrind is not installed")
needs_cuda_wheels = pytest.mark.skipif(not importlib.util.find_spec("nvidia"), reason="NVIDIA's wheels are missing")
needs_cutlass = pytest.mark.skipif(not importlib.util.find_spec("cutlass_library"), reason="CUTLASS is not installed")
needs_ziglang = pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="CC cannot build this")
needs_nvidia_gpu = pytest.mark.skipif(not has_nvidia_gpu(), reason="no NVIDIA GPU, and the emulator will not do")
DEVICES = [pytest.param("opencl", marks=needs_opencl), pytest.param("cuda", marks=pytest.mark.cuda)]
CUDA = "cuda" if has_nvidia_gpu() else "cuda:sm_80"
"""The target of a model that is to run here. The emulator is an sm_80, and NVRTC is slow for each architecture."""
TARGETS = [DEVICES[0], pytest.param(CUDA, marks=pytest.mark.cuda, id="cuda")]


def finished(command, folder=None, **environment):
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def succeed(command, folder=None, **environment):
    done = finished(command, folder, **environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def python(script, *arguments):
    """The command for a script that can import the tests' modules."""
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\n{script}",
        *arguments,
    ]


def under_oclgrind(folder):
    """The environment in which Oclgrind is the only OpenCL driver. It reports to stderr."""
    (folder / "oclgrind.icd").write_text(f"{OCLGRIND}\n")
    checks = dict.fromkeys(("OCLGRIND_DATA_RACES", "OCLGRIND_UNIFORM_WRITES", "OCLGRIND_CHECK_API"), "1")
    # Its optimiser hoists loads out of the branches that guard them, and then it reports those as races.
    return {"OCL_ICD_VENDORS": str(folder), "OCLGRIND_BUILD_OPTIONS": "-cl-opt-disable", **checks}
