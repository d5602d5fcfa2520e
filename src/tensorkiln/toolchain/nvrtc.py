"""CUDA C++ to machine code and PTX, by NVRTC 12 or 13. It needs neither a GPU nor a driver."""

import ctypes
import importlib.util
import os
import pickle
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tensorkiln.core.errors import ToolchainError
from tensorkiln.core.target import Target
from tensorkiln.support.threads import Threads
from tensorkiln.toolchain import cutlass
from tensorkiln.toolchain.cache import Cache, key_of
from tensorkiln.toolchain.process import LINES_OF_DIAGNOSTICS

_FLAGS = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--ptxas-options=--verbose")
_LATER_FLAGS = {
    "--minimal": (12, 4),  # Without textures and device-side launches to declare, each compile is 15 ms shorter.
    "--no-cache": (12, 9),  # NVRTC's own cache would start the driver, where there is one.
}
"""Each with the first NVRTC that has it."""
_FIRST_PTX = {12: (8, 0), 13: (9, 0)}
"""For each major release, the version of PTX that its first driver reads. 12 is preferred, as more drivers run it."""
_LATER_ARCHITECTURES = {100: ((12, 8), (8, 6)), 120: ((12, 8), (8, 7))}
"""Those that release 12.0 lacks, with the first NVRTC and the first PTX that have them."""


@dataclass(frozen=True)
class Compiled:
    """A source, for one architecture."""

    cubin: bytes
    """Empty if only PTX was asked for."""
    ptx: bytes
    report: str
    """What ptxas says of the registers and memory that each kernel uses."""

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.report)))


def compile_all(
    sources: Sequence[str], target: Target, jobs: int = 1, report: Callable[[int], None] | None = None
) -> list[list[Compiled]]:
    """Each source for each of the target's architectures. `report` is told how many sources are finished."""
    executor = Threads(jobs)  # ctypes releases the GIL, and NVRTC compiles concurrently.
    try:
        futures = [
            [executor.submit(compile_cuda, source, each, each in target.ptx_only) for each in target.architectures]
            for source in sources
        ]
        results = []
        for group in futures:
            results.append([future.result() for future in group])
            if report:
                report(len(results))
        return results
    finally:
        executor.shutdown(cancel_futures=True)


def compile_cuda(source: str, architecture: int, ptx_only: bool = False) -> Compiled:
    flags = (f"--gpu-architecture={'compute' if ptx_only else 'sm'}_{architecture}", *_FLAGS)
    headers = cutlass.headers() if cutlass.is_included_by(source) else cutlass.Headers((), ())
    key = key_of(f"NVRTC of {_file().stat().st_size} bytes", *flags, *headers.identity, source)

    def make() -> bytes:
        if architecture in _LATER_ARCHITECTURES and _version() < (first := _LATER_ARCHITECTURES[architecture][0]):
            raise ToolchainError(f"sm_{architecture} needs NVRTC {first[0]}.{first[1]}, and {_file()} is older")
        return pickle.dumps(_compile(source, (*flags, *headers.flags)))

    # The cache also supplies the machine code that is about to run, so it is trusted already.
    cubin, ptx, report = pickle.loads(Cache.default().get_or_make(key, make))
    return Compiled(cubin, _for_older_drivers(ptx, architecture), report)


def major_release() -> int:
    """What it compiles loads in every driver of this release of CUDA, and of later ones."""
    return int(_file().suffix[1:])


def _for_older_drivers(ptx: bytes, architecture: int) -> bytes:
    """NVRTC marks PTX with its own version, which any older driver refuses. The kernels use nothing that new."""
    version = _FIRST_PTX[major_release()]
    if architecture in _LATER_ARCHITECTURES:
        version = max(version, _LATER_ARCHITECTURES[architecture][1])
    return re.sub(rb"(?m)^\.version .*", b".version %d.%d" % version, ptx, count=1)


def _version() -> tuple[int, int]:
    _library().nvrtcVersion(byref(major := c_int()), byref(minor := c_int()))
    return major.value, minor.value


def _compile(source: str, flags: Sequence[str]) -> tuple[bytes, bytes, str]:
    nvrtc, program = _library(), c_void_p()
    flags = (*flags, *(flag for flag, first in _LATER_FLAGS.items() if _version() >= first))

    def check(status: int, log: bytes = b"") -> None:
        if status:
            diagnostics = log.decode(errors="replace").splitlines()[:LINES_OF_DIAGNOSTICS]
            raise ToolchainError(
                "\n".join([f"NVRTC failed: {nvrtc.nvrtcGetErrorString(status).decode()}", *diagnostics])
            )

    def read(what: str) -> bytes:
        size = c_size_t()
        check(nvrtc[f"nvrtcGet{what}Size"](program, byref(size)))
        content = ctypes.create_string_buffer(size.value)
        if size.value:
            check(nvrtc[f"nvrtcGet{what}"](program, content))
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
    for folder in _folders():
        for release in _FIRST_PTX:
            if (file := folder / f"libnvrtc.so.{release}").is_file():
                return file
    raise ToolchainError(
        "compiling for CUDA needs NVRTC 12 or 13, on Linux: pip install 'tensorkiln[cuda]', "
        "or set CUDA_HOME to the folder of a CUDA toolkit"
    )


def _folders() -> Iterator[Path]:
    """Those of NVIDIA's wheels for releases 12 and 13, and then those of the machine's toolkits."""
    spec = importlib.util.find_spec("nvidia")
    packages = list(spec.submodule_search_locations or ()) if spec else []
    yield from (Path(package, wheel, "lib") for wheel in ("cuda_nvrtc", "cu13") for package in packages)
    toolkits = filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"))
    yield from (Path(toolkit, folder) for toolkit in toolkits for folder in ("lib64", "lib"))
    yield Path(f"/usr/lib/{platform.machine()}-linux-gnu")


@cache
def _library() -> ctypes.CDLL:
    try:
        for builtins in _file().parent.glob(
            f"libnvrtc-builtins.so.{major_release()}.*"
        ):  # NVRTC asks for it by its bare name.
            ctypes.CDLL(str(builtins))
        library = ctypes.CDLL(str(_file()))
    except OSError as error:
        raise ToolchainError(f"cannot load NVRTC: {error}") from error
    library.nvrtcGetErrorString.restype = c_char_p
    return library
