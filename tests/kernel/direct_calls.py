"""Calls scheduled kernels directly, with every buffer ending at an inaccessible page."""

import ctypes
import mmap

import numpy as np

from tensorkiln.codegen.functions import c_function
from tensorkiln.codegen.text import prelude
from tensorkiln.compiler.bundling import load_kernels
from tensorkiln.core.target import host
from tensorkiln.graph.types import Dimensions
from tensorkiln.kernel.lowering import lower

CANARY = 0xFB  # As a float it is -2.6e36, so that reading it shows in a result.
PADDING = 64


def guarded(size, dtype, padding=0):
    """An array filled with canaries, with more of them in front, and a page that faults `padding` bytes after it."""
    length = size * np.dtype(dtype).itemsize + padding
    room = -(-length // mmap.PAGESIZE) * mmap.PAGESIZE + mmap.PAGESIZE
    raw = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    raw[:] = CANARY
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(raw.ctypes.data + room), mmap.PAGESIZE, 0) == 0
    return raw[room - length : room - padding].view(dtype), raw[: room - length]


class CompiledKernel:
    def __init__(self, schedule, target=None):
        self.kernel, self.output = lower(schedule), schedule.output
        self.functions = [c_function(function, "test") for function in self.kernel.functions]
        self.source = "\n".join({function.symbol: function.text for function in self.functions}.values())
        self.library = load_kernels(prelude() + self.source, target or host())

    def __call__(self, arrays, sizes=None, shape=None):
        """`arrays` by input tensor, `sizes` by symbol. Tasks run in reverse, since no order is promised."""
        dimensions, memory, canaries = Dimensions(sizes or {}), {}, []

        def allocate(size, dtype, padding):
            array, before = guarded(size, dtype, padding)
            canaries.append(before)
            return array

        for buffer, tensor in self.kernel.arguments.items():
            memory[buffer] = allocate(dimensions.size(buffer.size), buffer.dtype.numpy, PADDING * buffer.is_padded)
            self.kernel.layouts[buffer].pack(np.asarray(arrays[tensor]), memory[buffer])
        shape = dimensions.shape(self.output.shape if shape is None else shape)
        for function, printed in zip(self.kernel.functions, self.functions, strict=True):
            written = function.buffers[-1]
            if written not in memory:
                is_output = written is self.kernel.functions[-1].buffers[-1]
                size = int(np.prod(shape)) if is_output else dimensions.size(written.size)
                memory[written] = allocate(size, written.dtype.numpy, PADDING * written.is_padded)
            scratch = allocate(dimensions.size(function.scratch_bytes), np.uint8, 0)
            pointers = np.array([memory[buffer].ctypes.data for buffer in function.buffers], np.uintp)
            numbers = np.array(dimensions.shape(function.sizes), np.int64)
            call = getattr(self.library, printed.symbol)
            call.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p]
            for task in reversed(range(dimensions.size(function.tasks))):
                call(pointers.ctypes.data, numbers.ctypes.data, task, scratch.ctypes.data)
        assert all((canary == CANARY).all() for canary in canaries), "a kernel wrote in front of a buffer"
        return memory[written].reshape(shape).copy()
