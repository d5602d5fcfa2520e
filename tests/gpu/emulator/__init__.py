"""An emulator of an NVIDIA GPU and its driver, which runs NVRTC's PTX on the CPU.

    emulator.install()
    with emulator.settings(capability=75), emulator.recording() as launches:
        tk.compile("net.onnx", target="cuda").run(feed)
    assert not any(launch.conflicts_in_loops for launch in launches)

`ptx` translates a module into a program, `machine` interprets that for 32 lanes at a time, and `driver` is the
libcuda.so.1 around them. It refuses an instruction that it does not know. These faults fail the next wait for the
stream, with a message that names the kernel, the cause, the thread and the line of PTX:

- an access that is out of bounds or misaligned, in any space;
- a barrier that some threads miss, and an instruction of the warp that some lanes miss;
- a race on shared memory, and an access to the destination of a cp.async before its wait;
- a write to global memory before griddepcontrol.wait, in a launch that may start early.

Memory that was never written holds NaNs. A race on global memory shows only if one of the two orders exposes it.
Approximate instructions are exact here, mma adds in float32, and the times of events say nothing of a GPU's speed.
"""

import ctypes
import os
import weakref
from contextlib import contextmanager
from ctypes import POINTER, c_char, c_char_p, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, fields
from functools import cache

from gpu.emulator.build import SONAME, library

ALTERNATING, FORWARD, BACKWARD = range(3)


class _Settings(ctypes.Structure):
    __slots__ = ()
    _fields_ = tuple(
        (name, c_int64)
        for name in (
            "capability",  # 80 for sm_80
            "order",  # of blocks, of warps and of the lanes' stores. ALTERNATING changes with each launch of a kernel.
            "checks_races",  # on shared memory. Without it, only the poison and the order can show one.
            "accepts_cubins",  # A kernel in one then stands for the PTX of its name that was loaded before.
            "devices",
            "driver_version",  # 12040 for CUDA 12.4
            "largest_allocation",  # in bytes
            "kernel_nanoseconds",  # for every launch. At 0, the time grows with the work.
            "calls_until_failure",  # At -1, none fails.
        )
    )


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: int
    threads: int
    """Of each block, as is `shared_bytes`. The counts that follow are of the whole launch."""
    shared_bytes: int
    instructions: int
    """One for each warp that executes it."""
    mma_products: int
    """The multiply-adds in tensor cores, padding included."""
    fma_products: int
    global_sectors: int
    """Of 32 bytes. Neighbouring lanes share one."""
    conflicts_in_loops: int
    """The extra turns that shared memory's banks take, for instructions that lie on a cycle of the PTX."""
    conflicts_elsewhere: int
    conflict_line: int
    """The line of the PTX that had the last conflict, in a loop if any had."""
    uninitialised_reads: int
    """Of shared memory, while races are checked."""
    nanoseconds: int


class _Statistics(ctypes.Structure):
    _fields_ = tuple((field.name, c_char_p if field.type is str else c_int64) for field in fields(Launch))


class _Recording(ctypes.Structure):
    _fields_ = (("is_on", c_int64), ("count", c_int64), ("launches", POINTER(_Statistics)))


@cache
def driver():
    """The emulator's library. Unless another libcuda.so.1 was loaded before, it is what that name now finds."""
    return ctypes.CDLL(str(library()))


def install():
    """Makes the models that this process opens run on the emulator."""
    if driver()._handle != ctypes.CDLL(SONAME)._handle:
        raise RuntimeError(f"another {SONAME} is loaded already")


def environment(**changes):
    """The variables with which a child process finds the emulator, with these settings."""
    _Settings(**changes)
    folders = filter(None, (str(library().parent), os.environ.get("LD_LIBRARY_PATH")))
    variables = {f"PTX_EMULATOR_{name}": str(int(value)) for name, value in changes.items()}
    return {"LD_LIBRARY_PATH": os.pathsep.join(folders), **variables}


def current_settings():
    """Changing a field changes the emulator."""
    return _Settings.in_dll(driver(), "emulator_settings")


@contextmanager
def settings(**changes):
    current = current_settings()
    before = {name: getattr(current, name) for name in changes}
    try:
        for name, value in changes.items():
            setattr(current, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(current, name, value)


@contextmanager
def recording():
    """A list that, when the block ends, has a Launch for each that ran in it."""
    state, launches = _Recording.in_dll(driver(), "emulator_recording"), []
    state.is_on, state.count = True, 0
    try:
        yield launches
    finally:
        state.is_on = False
        for each in state.launches[: state.count]:
            launches.append(Launch(each.kernel.decode(), *(getattr(each, name) for name, _ in each._fields_[1:])))


class DeviceArray:
    """A NumPy array that stands for one on the GPU. `changes` are to its __cuda_array_interface__."""

    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__array_interface__ | {"version": 3} | changes
        driver().emulator_adopt(start := c_void_p(array.ctypes.data), c_size_t(array.nbytes))
        weakref.finalize(self, driver().emulator_disown, start)


def take_log():
    """A word for each module, allocation, copy, launch, capture and replay since the last call."""
    return _take_text("emulator_log")


def take_misuse():
    """The last rule of the driver's that a call broke, or an empty text."""
    return _take_text("emulator_misuse")


def live_objects():
    return ctypes.c_int.in_dll(driver(), "emulator_live_objects").value


def _take_text(symbol):
    first = c_char.in_dll(driver(), symbol)
    text, first.value = ctypes.string_at(ctypes.addressof(first)).decode(), b"\0"
    return text.strip()
