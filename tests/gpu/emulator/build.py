"""Compiles the emulator into a libcuda.so.1, once for each version of its source."""

import fcntl
import importlib.util
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from gpu.emulator.ptx.operations import print_operations
from tensorkiln.toolchain.cache import cache_folder, key_of

SONAME = "libcuda.so.1"

_HERE = Path(__file__).parent
_FLAGS = ["-std=gnu11", "-Wall", "-Wextra", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
_MACHINE = ["-march=native", "-ftree-vectorize", "-fwrapv", "-fno-math-errno"]
# Each operation rounds once, in the mode that the machine sets.
_OPERATIONS = ["-O1", *_MACHINE, "-ffp-contract=off", "-frounding-math", "-Wno-extra", "-Wno-sign-compare"]
_TRANSLATE = "import sys; sys.path.append(sys.argv[1]); from ptx.translator import main; main()"


def cuda_include_folders():
    """That of NVIDIA's wheel, and the toolkit's, which may be of another release."""
    spec = importlib.util.find_spec("nvidia")
    wheels = [Path(folder, "cuda_runtime/include") for folder in (spec.submodule_search_locations if spec else ())]
    return [folder for folder in (*wheels, Path("/usr/local/cuda/include")) if (folder / "cuda.h").exists()]


@cache
def library():
    sources = sorted(path for path in _HERE.rglob("*") if path.suffix in (".c", ".h", ".py"))
    processor = re.search(r"^(?:flags|Features).*|\Z", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[0]
    key = key_of(sys.executable, str(_HERE), processor, *(path.read_text() for path in sources))
    folder = cache_folder().absolute() / "emulator" / key[:16]
    (folder / "programs").mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / SONAME).exists():
            _compile(folder)
    return folder / SONAME


def _compile(folder):
    def gcc(*arguments):
        subprocess.run(["gcc", *_FLAGS, "-I", _HERE, "-I", _HERE / "machine", *arguments], cwd=folder, check=True)

    command = ", ".join(map(_c_string, [sys.executable, "-I", "-S", "-c", _TRANSLATE, _HERE]))
    (folder / "places.c").write_text(
        f"char *const translator_command[] = {{{command}, 0}};\n"
        f"const char programs_folder[] = {_c_string(folder / 'programs')};\n"
    )
    (folder / "operations.c").write_text(print_operations())
    gcc("-c", *_OPERATIONS, "operations.c")
    gcc("-c", "-O2", *_MACHINE, *_HERE.glob("machine/*.c"))
    gcc("-c", "-isystem", cuda_include_folders()[0], "places.c", *_HERE.glob("driver/*.c"))
    gcc("-shared", f"-Wl,-soname,{SONAME},-Bsymbolic", *folder.glob("*.o"), "-lm", "-pthread", "-o", "partial")
    (folder / "partial").replace(folder / SONAME)


def _c_string(text):
    return '"' + "".join(f"\\{byte:03o}" for byte in str(text).encode()) + '"'
