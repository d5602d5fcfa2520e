"""Builds Ascend projects for this CPU, over headers that stand in for the toolkit's. See `machine.h`."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np

import tensorkiln as tk

FOLDER = Path(__file__).parent
INCLUDE = FOLDER / "include"
_FLAGS = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", "-Wall", "-Werror", "-Wno-unused-variable", f"-I{INCLUDE}"]
_KERNEL_TYPES = {
    "__vector__": "KERNEL_TYPE_AIV_ONLY",
    "__mix__(0, 1)": "KERNEL_TYPE_MIX_AIV_1_0",
    "__mix__(1, 2)": "KERNEL_TYPE_MIX_AIC_1_2",
}


class Fault(Exception):
    """A kernel broke one of the chip's rules, or its host code refused the shapes."""


def compile_cpp(text, output, *arguments):
    output.with_suffix(".cpp").write_text(text)
    command = ["g++", *_FLAGS, output.with_suffix(".cpp"), *arguments, "-o", output]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]
    return output


def title_of(stem):
    return "".join(map(str.capitalize, stem.split("_")))


def including(*paths):
    return "".join(f'#include "{path}"\n' for path in paths)


def build_machine(folder):
    return compile_cpp(including(*sorted(FOLDER.glob("*.cpp"))), folder / "machine.o", "-c", "-O1")


def save_project(bound, folder, name=None):
    project = tk.compile(bound, target="ascend910b", emit="source", name=name)
    project.save(folder)
    return project


def plain_launcher(path):
    """The launch is the only thing in a project that is not C++. It takes over the kernel's type."""
    before, qualifier, after = re.split(f"({'|'.join(map(re.escape, _KERNEL_TYPES))})", path.read_text())
    launch = rf"simulator::launch(\2, [&] {{ simulator::declare({_KERNEL_TYPES[qualifier]}); \1\3; }});"
    path.with_suffix(".h").write_text(re.sub(r"(\w+)<<<(\w+),.*>>>(\(.*\));", launch, before + after))
    return path.with_suffix(".h")


class Kernels:
    """Several operators in one library, which is quicker to build than one for each."""

    def __init__(self, machine, folder, operators, with_gradients=()):
        self.projects = {name: save_project(bound, folder / name, name) for name, bound in operators.items()}
        launchers = [
            path
            for name in operators
            for path in sorted((folder / name / "direct").glob("*.asc" if name in with_gradients else f"{name}.asc"))
        ]
        text = including(*(path.parents[1] / "op_host" / f"{path.stem}_host.h" for path in launchers))
        text += including("harness.h", *map(plain_launcher, launchers))
        for path in launchers:
            host = f"tk_host::{title_of(path.stem)}Host"
            text += f'extern "C" const char* call_{path.stem}(const int64_t* shapes, uint8_t* const* arrays) '
            text += f"{{ return run_on_arrays<{host}>(shapes, arrays); }}\n"
        text += 'extern "C" void set_cube_cores(int count) { simulator::cube_cores = count; }\n'
        options = "-shared", "-Wl,-Bsymbolic", f"-I{launchers[0].parents[1]}", machine
        self._library = ctypes.CDLL(compile_cpp(text, folder / "kernels.so", *options))

    def run(self, name, inputs, outputs, cube_cores=3):
        """`outputs` are arrays to fill."""
        arrays = [*(np.asarray(x, order="C") for x in inputs), *outputs]
        shapes = [size for x in arrays for size in (x.ndim, *x.shape)]
        call = self._library[f"call_{name}"]
        call.restype = ctypes.c_char_p
        self._library.set_cube_cores(cube_cores)
        addresses = (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))
        if fault := call((ctypes.c_int64 * len(shapes))(*shapes), addresses):
            raise Fault(fault.decode())
        return outputs

    def check(self, name, inputs, expected, dtype=np.float32, cube_cores=3):
        """Against results in double precision. The error is measured against the largest of each."""
        expected = [np.asarray(x) for x in (expected if isinstance(expected, tuple) else (expected,))]
        found = self.run(name, inputs, [np.zeros(x.shape, dtype) for x in expected], cube_cores)
        tolerance = 1e-3 if dtype == np.float16 else 1e-5
        for result, wanted in zip(found, expected, strict=True):
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            message = f"{name} on {[np.shape(x) for x in inputs]}"
            np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * scale, err_msg=message)
