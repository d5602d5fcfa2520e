"""The GPU schedules against NumPy, in OpenCL and in CUDA. They are launched directly, without our runtime."""

import os
import re
import subprocess
import sys
import zlib
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from compiler.targets.runners import needs
from gpu import layers
from gpu.environment import DEVICES, has_nvidia_gpu
from gpu.launchers import CudaError, CudaKernel, OpenClKernel
from lang.definitions import CASES, blur, matmul, tensors
from property_tests import seeds
from schedules import graph_generators
from schedules.candidate_checks import GraphBuilder, ScheduledGraph
from tensorkiln import lang
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import find_target
from tensorkiln.ops.primitives.matmul import matmul as multiply
from tensorkiln.passes.halves import multiply_in_half
from tensorkiln.selection.gpu import gpu_family
from tensorkiln.selection.operands import Operands

KERNELS = {"opencl": OpenClKernel, "cuda": CudaKernel}
on_the_emulator = pytest.mark.skipif(has_nvidia_gpu(), reason="only the emulator is sure to notice")


def builder_for(name, seed, device):
    """The generators draw their sizes around the lanes, and 16 puts them at the edges of the tiles."""
    return GraphBuilder(zlib.crc32(name.encode()) + seed, replace(find_target(device), vector_bytes=64))


DRAWS = (
    "dense other_dtypes batched direct one_and_three_axes grouped depthwise pooling "
    "reduction search rows attention windowed_attention movement"
)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", DRAWS.split())
def test_family(name, device):
    for seed in seeds(1):
        builder = builder_for(name, seed, device)
        ScheduledGraph(builder, getattr(graph_generators, name)(builder), kernel=KERNELS[device]).check()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["product", "free_depth", "convolution", "attention"])
@pytest.mark.parametrize("rules", [(), (multiply_in_half,)], ids=["float32", "half"])
def test_layers_of_several_tiles(name, rules, device):
    for seed in seeds(3 if rules and device == "cuda" else 1):
        builder = builder_for(name, seed, device)
        wanted = builder.pick("", "splits=1", "splits=2", "slices=2", "slices=4")
        ScheduledGraph(builder, getattr(layers, name)(builder), wanted, KERNELS[device], rules).check()


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["integer_product", "integer_convolution"])
def test_bytes_on_tensor_cores(name):
    for seed in seeds(3):
        builder = builder_for(name, seed, "cuda")
        scheduled = ScheduledGraph(builder, getattr(layers, name)(builder), kernel=CudaKernel)
        scheduled.check()
        assert b"mma.sync.aligned.m16n8k32" in scheduled.kernels[-1][1].ptx


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["convolution", "attention", "integer_convolution"])
def test_turing_has_smaller_instructions_and_no_asynchronous_copies(name):
    builder = builder_for(name, 10, "cuda")
    scheduled = ScheduledGraph(
        builder, getattr(layers, name)(builder), "", partial(CudaKernel, architecture=75), [multiply_in_half]
    )
    scheduled.check()
    assert b"mma.sync" in scheduled.kernels[-1][1].ptx and b"cp.async" not in scheduled.kernels[-1][1].ptx


@pytest.mark.cuda
@on_the_emulator
@pytest.mark.parametrize(
    ("removed", "number", "depth"),
    [("TK_BARRIER;", 0, 2048), ("TK_BARRIER;", 1, 64), ("TK_BARRIER;", 2, 64), (r"TK_AWAIT_COPIES\(\d\);", 0, 2048)],
    ids=["in the loop", "before the tiles are reused", "before the slices are added", "the wait"],
)
def test_a_removed_barrier_or_wait_is_noticed(removed, number, depth):
    def edit(source):
        found = list(re.finditer(removed, source))[number : number + 1]
        return "".join(source[: each.start()] + source[each.end() :] for each in found) or source

    builder = builder_for("removed", 0, "cuda")
    result = multiply(builder.input(16, depth), builder.weights(depth, 16))
    scheduled = ScheduledGraph(builder, result, "slices=4", partial(CudaKernel, edit=edit), [multiply_in_half])
    with pytest.raises(CudaError, match=r"race|cp\.async"):
        scheduled.check()


def on_device(operator, arrays):
    (group,) = optimize(operator.bind(*arrays), Options(), Progress()).groups
    operands = Operands(group)
    kernel = OpenClKernel(gpu_family(operands, find_target("opencl")).schedule(1.0))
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
    chosen = "opencl and (direct or batched or rows or reduction or family-attention) or behind_a_barrier"
    checks = ["oclgrind", "--data-races", "--uniform-writes", "--log", tmp_path / "log"]
    command = [*checks, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYOPENCL_NO_CACHE": "1"})
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout
    assert (tmp_path / "log").read_text() == ""
