"""The GPU schedules against NumPy, on any OpenCL device. They are launched directly, without our runtime."""

import os
import subprocess
import sys
import zlib
from dataclasses import replace
from functools import cache

import numpy as np
import pyopencl as cl
import pytest

from core.expressions import seeds
from kernels import CANARY
from lang.definitions import CASES, blur, matmul, tensors
from schedules import sketches
from schedules.trials import Sketch, Trial
from targets.rigs import needs
from tensorkiln import lang
from tensorkiln.codegen.device import device_function
from tensorkiln.codegen.text import device_prelude
from tensorkiln.compiler import Options, optimize
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import SSE2
from tensorkiln.graph.types import Dimensions
from tensorkiln.kernel.lowering import lower
from tensorkiln.kernel.threads import for_threads
from tensorkiln.lower.device import device_problem
from tensorkiln.lower.operands import Operands

# The sketches draw their sizes around the lanes, and 16 puts them at the edges of the tiles.
GPU = replace(SSE2, device="opencl", vector_bytes=64)
MARGIN = 64


@cache
def queue():
    try:
        return cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    except cl.Error:
        pytest.skip("needs an OpenCL device, such as PoCL")


class DeviceKernel:
    def __init__(self, schedule):
        self.kernel = lower(schedule)
        self.functions = [for_threads(function) for function in self.kernel.functions]
        self.printed = [device_function(function, "test") for function in self.functions]
        self.source = device_prelude("opencl") + "".join({each.symbol: each.text for each in self.printed}.values())
        program = cl.Program(queue().context, self.source).build()
        self.entries = [cl.Kernel(program, each.symbol) for each in self.printed]

    def __call__(self, arrays, sizes, shape):
        dimensions, memory, flags = Dimensions(sizes), {}, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        shape, output = dimensions.shape(shape), self.functions[-1].buffers[-1]
        for buffer in dict.fromkeys(buffer for function in self.functions for buffer in function.buffers):
            count = int(np.prod(shape)) if buffer is output else dimensions.size(buffer.size)
            raw = np.full(MARGIN + count * buffer.dtype.bytes, CANARY, np.uint8)
            if tensor := self.kernel.arguments.get(buffer):
                self.kernel.layouts[buffer].pack(np.asarray(arrays[tensor]), raw[MARGIN:].view(buffer.dtype.numpy))
            memory[buffer] = raw, cl.Buffer(queue().context, flags, hostbuf=raw)
        for function, entry in zip(self.functions, self.entries, strict=True):
            places = [part for buffer in function.buffers for part in (memory[buffer][1], np.uint64(MARGIN))]
            if blocks := dimensions.size(function.tasks):
                numbers = map(np.int32, dimensions.shape(function.sizes))
                entry(queue(), (blocks * function.threads,), (function.threads,), *places, *numbers)
        cl.enqueue_copy(queue(), *memory[output])
        assert (memory[output][0][:MARGIN] == CANARY).all()
        return memory[output][0][MARGIN:].view(output.dtype.numpy).reshape(shape)


DRAWS = (
    "dense other_dtypes batched direct one_and_three_axes grouped depthwise pooling reduction rows attention movement"
)


@pytest.mark.parametrize("name", DRAWS.split())
def test_family(name):
    for seed in seeds(1):
        sketch = Sketch(zlib.crc32(name.encode()) + seed, GPU)
        Trial(sketch, getattr(sketches, name)(sketch), kernel=DeviceKernel).check()


def on_device(operator, arrays):
    (group,) = optimize(operator.bind(*arrays), Options(), Progress()).groups
    operands = Operands(group)
    kernel = DeviceKernel(device_problem(operands, GPU).schedule(1.0))
    by_name = dict(zip(operator._definition.inputs, arrays, strict=True))
    return kernel, kernel({operands.tensors[x]: by_name[x.op.port] for x in group.inputs}, {}, group.output.shape)


@pytest.mark.parametrize("name", ["blur", "softmax", "attention", "convolve"])
def test_a_custom_operator_gets_an_automatic_schedule(name):
    operator, meaning, shapes = CASES[name]
    inputs = tensors(shapes(21, 70))
    _, result = on_device(operator, [tensor.numpy() for tensor in inputs])
    np.testing.assert_allclose(result, meaning(*inputs), rtol=1e-5, atol=1e-5)


def tiles(s):
    down = s["down"].split("y", "band", "row", 8).split("x", "panel", "column", 16)
    down.reorder("band", "panel", "row", "column").fuse("row", "column", "pixel")
    down.bind("band", "blocks").bind("panel", "blocks").bind("pixel", "threads")
    s["across"].compute_at(down, "panel").fuse("y", "x", "pixel").bind("pixel", "threads")


def test_a_stage_in_a_block_is_shared_behind_a_barrier():
    (image,) = tensors([(21, 70)])
    kernel, result = on_device(blur.with_schedule(tiles, "gpu"), [image.numpy()])
    np.testing.assert_allclose(result, CASES["blur"][1](image), rtol=1e-5, atol=1e-5)
    assert "TK_SCRATCH(640)" in kernel.source and kernel.printed[0].text.count("TK_BARRIER") == 1


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda s: s["c"].bind("i", "threads").bind("j", "threads"), "is inside another; fuse the two"),
        (lambda s: s["c.sum"].bind("k", "threads"), "k is a reduction"),
        (lambda s: s["b"].compute_at(s["c"].bind("i", "blocks"), "i"), "take 40000 bytes of shared memory"),
    ],
)
def test_an_illegal_schedule_is_refused(schedule, message):
    with pytest.raises(lang.ScheduleError, match=message):
        on_device(matmul.with_schedule(schedule, "gpu"), [np.ones((100, 100), np.float32)] * 2)


def test_oclgrind_finds_no_race_and_no_access_out_of_bounds(tmp_path):
    needs("oclgrind")
    chosen = "direct or batched or rows or reduction or barrier"
    checks = ["oclgrind", "--data-races", "--uniform-writes", "--log", tmp_path / "log"]
    command = [*checks, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYOPENCL_NO_CACHE": "1"})
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout
    assert (tmp_path / "log").read_text() == ""
