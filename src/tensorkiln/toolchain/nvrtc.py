"""CUDA C++ to machine code and PTX, by the NVRTC in NVIDIA's wheel. It needs neither a GPU nor a driver."""

import ctypes
import importlib.util
import pickle
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tensorkiln.core.errors import ToolchainError
from tensorkiln.toolchain.cache import Cache, key_of

ARCHITECTURES = (80, 90)
"""Machine code runs on every GPU with the same major number. The driver compiles the first one's PTX for the rest."""

_FLAGS = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--ptxas-options=--verbose")
_FIRST_WITH_OWN_CACHE = (12, 9)
_LINES_OF_DIAGNOSTICS = 20


@dataclass(frozen=True)
class Compiled:
    """A source, for one architecture."""

    cubin: bytes
    ptx: bytes
    report: str
    """What ptxas says of the registers and memory that each kernel uses."""

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.report)))


def compile_all(
    sources: Sequence[str], jobs: int = 1, report: Callable[[int], None] | None = None
) -> list[list[Compiled]]:
    """Each source for each of ARCHITECTURES. `report` is told how many sources are finished."""
    executor = ThreadPoolExecutor(jobs)  # ctypes releases the GIL, and NVRTC compiles concurrently.
    try:
        futures = [[executor.submit(compile_cuda, source, each) for each in ARCHITECTURES] for source in sources]
        results = []
        for group in futures:
            results.append([future.result() for future in group])
            if report:
                report(len(results))
        return results
    finally:
        executor.shutdown(cancel_futures=True)


def compile_cuda(source: str, architecture: int) -> Compiled:
    flags = (f"--gpu-architecture=sm_{architecture}", *_FLAGS)
    key = key_of(f"NVRTC of {_file().stat().st_size} bytes", *flags, source)
    # The cache also supplies the machine code that is about to run, so it is trusted already.
    return Compiled(*pickle.loads(Cache.default().get_or_make(key, lambda: pickle.dumps(_compile(source, flags)))))


def _compile(source: str, flags: Sequence[str]) -> tuple[bytes, bytes, str]:
    nvrtc, program, major, minor = _library(), c_void_p(), c_int(), c_int()
    nvrtc.nvrtcVersion(byref(major), byref(minor))
    if (major.value, minor.value) >= _FIRST_WITH_OWN_CACHE:
        flags = (*flags, "--no-cache")  # That would start the driver, where there is one.

    def check(status: int, log: bytes = b"") -> None:
        if status:
            diagnostics = log.decode(errors="replace").splitlines()[:_LINES_OF_DIAGNOSTICS]
            raise ToolchainError(
                "\n".join([f"NVRTC failed: {nvrtc.nvrtcGetErrorString(status).decode()}", *diagnostics])
            )

    def read(what: str) -> bytes:
        size = c_size_t()
        check(nvrtc[f"nvrtcGet{what}Size"](program, byref(size)))
        check(nvrtc[f"nvrtcGet{what}"](program, content := ctypes.create_string_buffer(size.value)))
        return content.raw

    check(nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", 0, None, None))
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(flags), (c_char_p * len(flags))(*map(str.encode, flags)))
        check(status, log := read("ProgramLog").rstrip(b"\0"))
        return read("CUBIN"), read("PTX").rstrip(b"\0"), log.decode(errors="replace")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


@cache
def _file() -> Path:
    """Release 12, because its code loads in the drivers for CUDA 12 and for all later ones."""
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec.submodule_search_locations or ()) if spec else ():
        if (file := Path(folder, "cuda_nvrtc/lib/libnvrtc.so.12")).is_file():
            return file
    raise ToolchainError("compiling for CUDA needs NVRTC, on Linux: pip install 'tensorkiln[cuda]'")


@cache
def _library() -> ctypes.CDLL:
    try:
        for builtins in _file().parent.glob("libnvrtc-builtins.so.*"):  # NVRTC asks for it by its bare name.
            ctypes.CDLL(str(builtins))
        library = ctypes.CDLL(str(_file()))
    except OSError as error:
        raise ToolchainError(f"cannot load NVRTC: {error}") from error
    library.nvrtcGetErrorString.restype = c_char_p
    return library
