"""Launches a scheduled kernel directly, without our runtime, on buffers that end where their tensors do."""

import ctypes
from ctypes import byref, c_int32, c_size_t, c_uint64, c_void_p
from functools import cache

import numpy as np
import pytest

from gpu.environment import cuda_driver
from kernel.direct_calls import CANARY
from tensorkiln.codegen.gpu.functions import device_function
from tensorkiln.codegen.text import cuda_module, device_prelude
from tensorkiln.graph.types import Dimensions
from tensorkiln.kernel.lowering import lower
from tensorkiln.kernel.threads import for_threads
from tensorkiln.toolchain import nvrtc

MARGIN = 64
_MOST_DYNAMIC_SHARED_BYTES = 8
"""CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES."""


class _Kernel:
    def __init__(self, schedule):
        self.kernel = lower(schedule)
        self.functions = [for_threads(function) for function in self.kernel.functions]
        self.printed = [device_function(function, "test") for function in self.functions]
        self.texts = {each.symbol: each.text for each in self.printed}

    def __call__(self, arrays, sizes, shape):
        dimensions, memory = Dimensions(sizes), {}
        shape, output = dimensions.shape(shape), self.functions[-1].buffers[-1]
        for buffer in dict.fromkeys(buffer for function in self.functions for buffer in function.buffers):
            count = int(np.prod(shape)) if buffer is output else dimensions.size(buffer.size)
            memory[buffer] = raw = np.full(MARGIN + count * buffer.dtype.bytes, CANARY, np.uint8)
            if tensor := self.kernel.arguments.get(buffer):
                self.kernel.layouts[buffer].pack(np.asarray(arrays[tensor]), raw[MARGIN:].view(buffer.dtype.numpy))
        launches = [
            (function, printed.symbol, blocks, dimensions.shape([function.bindings.get(x, x) for x in function.sizes]))
            for function, printed in zip(self.functions, self.printed, strict=True)
            if (blocks := dimensions.size(function.tasks))
        ]
        self.run(launches, memory, output)
        assert (memory[output][:MARGIN] == CANARY).all()
        return memory[output][MARGIN:].view(output.dtype.numpy).reshape(shape)


@cache
def _opencl():
    cl = pytest.importorskip("pyopencl")
    try:
        return cl, cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    except cl.Error:
        pytest.skip("needs an OpenCL device, such as PoCL")


class OpenClKernel(_Kernel):
    def __init__(self, schedule):
        super().__init__(schedule)
        self.source = device_prelude("opencl") + "".join(self.texts.values())
        cl, queue = _opencl()
        program = cl.Program(queue.context, self.source).build()
        self._entries = {each.symbol: cl.Kernel(program, each.symbol) for each in self.printed}

    def run(self, launches, memory, output):
        cl, queue = _opencl()
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        buffers = {buffer: cl.Buffer(queue.context, flags, hostbuf=raw) for buffer, raw in memory.items()}
        for function, symbol, blocks, sizes in launches:
            places = [part for buffer in function.buffers for part in (buffers[buffer], np.uint64(MARGIN))]
            grid = (blocks * function.threads,), (function.threads,)
            self._entries[symbol](queue, *grid, *places, *map(np.int32, sizes))
        cl.enqueue_copy(queue, memory[output], buffers[output])


class CudaError(Exception):
    pass


def _call(name, *arguments):
    if status := cuda_driver()[name](*arguments):
        cuda_driver().cuGetErrorString(status, byref(text := ctypes.c_char_p()))
        raise CudaError(f"{name}: {text.value.decode()}")


class CudaKernel(_Kernel):
    def __init__(self, schedule, architecture=80, edit=lambda source: source):
        super().__init__(schedule)
        # CUTLASS's kernels are slow to compile, so each has a module that the cache can find again.
        apart = {symbol: text for symbol, text in self.texts.items() if "TK_CUTLASS" in text}
        together = "".join(text for symbol, text in self.texts.items() if symbol not in apart)
        sources = {symbol: cuda_module(device_prelude("cuda"), apart.get(symbol, together)) for symbol in self.texts}
        self._modules = {
            symbol: nvrtc.compile_cuda(edit(source), architecture, ptx_only=True).ptx
            for symbol, source in sources.items()
        }
        self.ptx = b"".join(dict.fromkeys(self._modules.values()))

    def run(self, launches, memory, output):
        context, pinned, modules = c_void_p(), c_void_p(), {ptx: c_void_p() for ptx in self._modules.values()}
        addresses = {buffer: c_uint64() for buffer in memory}
        _call("cuInit", 0)
        _call("cuDevicePrimaryCtxRetain", byref(context), 0)
        _call("cuCtxPushCurrent_v2", context)
        try:
            for ptx, module in modules.items():
                _call("cuModuleLoadData", byref(module), ptx)
            for buffer, raw in memory.items():
                _call("cuMemAlloc_v2", byref(addresses[buffer]), c_size_t(raw.size))
                _call("cuMemcpyHtoDAsync_v2", addresses[buffer], c_void_p(raw.ctypes.data), c_size_t(raw.size), None)
            for function, symbol, blocks, sizes in launches:
                places = [part for buffer in function.buffers for part in (addresses[buffer], c_uint64(MARGIN))]
                self._launch(modules[self._modules[symbol]], function, symbol, blocks, [*places, *map(c_int32, sizes)])
            result = memory[output]
            _call("cuMemHostAlloc", byref(pinned), c_size_t(result.size), 0)
            _call("cuMemcpyDtoHAsync_v2", pinned, addresses[output], c_size_t(result.size), None)
            _call("cuStreamSynchronize", None)
            ctypes.memmove(result.ctypes.data, pinned, result.size)
        finally:
            cuda_driver().cuMemFreeHost(pinned)
            for address in addresses.values():
                cuda_driver().cuMemFree_v2(address)
            for module in modules.values():
                cuda_driver().cuModuleUnload(module)
            cuda_driver().cuCtxPopCurrent_v2(byref(context))
            cuda_driver().cuDevicePrimaryCtxRelease_v2(0)

    def _launch(self, module, function, symbol, blocks, arguments):
        _call("cuModuleGetFunction", byref(entry := c_void_p()), module, symbol.encode())
        _call("cuFuncSetAttribute", entry, _MOST_DYNAMIC_SHARED_BYTES, function.scratch_bytes)
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        grid = blocks, 1, 1, function.threads, 1, 1
        _call("cuLaunchKernel", entry, *grid, function.scratch_bytes, None, pointers, None)
