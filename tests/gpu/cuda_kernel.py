"""Launches one CUDA kernel on NumPy arrays, without our runtime, on a GPU or on the emulator."""

import ctypes
from contextlib import ExitStack
from ctypes import byref, c_char_p, c_size_t, c_void_p

import numpy as np

from gpu.environment import cuda_driver

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class CudaError(Exception):
    pass


def launch(ptx, name, blocks, threads, *arguments, shared_bytes=0, driver=None):
    """An array is passed as a pointer, and is updated if it is writable. A NumPy scalar is passed by value.

    `blocks` and `threads` are each a number, or three.
    """
    driver = driver or cuda_driver()

    def call(function, *values):
        if error := driver[function](*values):
            driver.cuGetErrorString(error, byref(text := c_char_p()))
            raise CudaError(f"{function} failed with CUDA error {error}: {text.value.decode()}")

    def create(function, *values, undo=None):
        call(function, byref(made := c_void_p()), *values)
        if undo:
            stack.callback(driver[undo], made)
        return made

    with ExitStack() as stack:
        call("cuInit", 0)
        context = create("cuDevicePrimaryCtxRetain", 0)
        stack.callback(driver.cuDevicePrimaryCtxRelease_v2, 0)
        call("cuCtxPushCurrent_v2", context)
        stack.callback(driver.cuCtxPopCurrent_v2, byref(c_void_p()))
        module = create("cuModuleLoadData", ptx, undo="cuModuleUnload")
        function = create("cuModuleGetFunction", module, name.encode())
        if shared_bytes:
            call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)

        values, copies = [], []
        for argument in arguments:
            if isinstance(argument, np.generic):
                values.append(ctypes.create_string_buffer(argument.tobytes()))
                continue
            size = c_size_t(max(argument.nbytes, 1))
            values.append(create("cuMemAlloc_v2", size, undo="cuMemFree_v2"))
            pinned = create("cuMemHostAlloc", size, 0, undo="cuMemFreeHost")
            view = np.ndarray(argument.shape, argument.dtype, (ctypes.c_char * size.value).from_address(pinned.value))
            view[...] = argument
            copies.append((argument, view, values[-1], pinned, size))
        stack.callback(driver.cuStreamSynchronize, None)
        for _, _, device, pinned, size in copies:
            call("cuMemcpyHtoDAsync_v2", device, pinned, size, None)
        shapes = [size for shape in (blocks, threads) for size in [*map(int, np.atleast_1d(shape)), 1, 1][:3]]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        call("cuLaunchKernel", function, *shapes, shared_bytes, None, pointers, None)
        for _, _, device, pinned, size in copies:
            call("cuMemcpyDtoHAsync_v2", pinned, device, size, None)
        call("cuStreamSynchronize", None)
        for argument, view, *_ in copies:
            if argument.flags.writeable:
                argument[...] = view
