"""Whole models on a GPU, against ONNX Runtime."""

import json
import sys
from functools import cache

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from compiler.networks import feed_of, network
from gpu.environment import (
    DEVICES,
    TARGETS,
    finished,
    needs_cuda_wheels,
    needs_nvidia_gpu,
    needs_oclgrind,
    needs_opencl,
    python,
    succeed,
    under_oclgrind,
)
from models import assert_same, normal, onnxruntime_outputs, parse
from tensorkiln.codegen.text import device_prelude
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.toolchain import nvrtc

LAYER = parse(
    "(float[n,96] x) => (float[] y) { p = MatMul(x, w) y = Relu(p) }", w=normal(96, 80).astype("e").astype("f")
)


@cache
def compiled(device):
    return compile_model(network(), Options(target=device))


@pytest.mark.parametrize("device", DEVICES)
def test_a_network_of_every_family_agrees_at_any_size(device):
    with tk.Model(compiled(device).bundle) as model:
        for seed, sizes in enumerate([(1, 1, 1, 1), (2, 13, 18, 37), (2, 13, 18, 37), (2, 13, 18, 37), (3, 8, 5, 130)]):
            feed = feed_of(*sizes, seed)
            assert_same(model.run(feed), onnxruntime_outputs(network(), feed), atol=1e-4)
        feed["ids"][0, 0] = 50
        with pytest.raises(tk.RunError, match="out of range"):
            model.run(feed)


@pytest.mark.slow
@needs_oclgrind
def test_oclgrind_finds_no_race_or_bounds_fault_in_it(tmp_path):
    compiled("opencl").bundle.save(tmp_path / "net")
    np.savez(tmp_path / "feed", **(feed := feed_of(1, 3, 5, 3)))
    script = (
        "import numpy as np, tensorkiln as tk; np.savez('results', **tk.load('net').run(dict(np.load('feed.npz'))))"
    )
    assert succeed(python(script), tmp_path, **under_oclgrind(tmp_path)).stderr == ""
    assert_same(dict(np.load(tmp_path / "results.npz")), onnxruntime_outputs(network(), feed), atol=1e-4)


@needs_cuda_wheels
def test_its_cuda_kernels_compile_with_no_spills():
    routines = {routine for each in compiled("cuda").planned.step_groups for routine in each.kernel.routines}
    sources = [f"{device_prelude('cuda')}\n{routine.source}" for routine in routines]
    kernels = nvrtc.compile_all(sources, compiled("cuda").target)
    for kernel in kernels:
        for architecture, each in zip((80, 90), kernel[1:], strict=True):
            assert f"sm_{architecture}" in each.report and "0 bytes spill stores" in each.report
            assert each.spilled_bytes == 0
    assert len(kernels) >= 8


@pytest.mark.parametrize("target", TARGETS)
def test_weights_stored_as_float16_are_widened_on_the_device(target):
    feed = {"x": normal(5, 96)}
    assert_same(tk.compile(LAYER, target=target, weights="float16").run(feed), onnxruntime_outputs(LAYER, feed))


@pytest.mark.parametrize("target", TARGETS)
def test_a_state_pair_is_replaced(target):
    source = parse("(float[4] x, float[4] old) => (float[4] y, float[4] new) { new = Add(old, x) y = Neg(old) }")
    x, state = np.arange(4, dtype="f"), np.ones(4, "f")
    with tk.compile(source, target=target, state={"old": "new"}) as model:
        for passes in range(3):
            y, state = model(x, state)
            np.testing.assert_equal((y, state), (-1 - passes * x, 1 + (passes + 1) * x))


@pytest.mark.parametrize("target", TARGETS)
def test_a_large_batch_of_tiny_products(target):
    a, b = normal(1500, 2, 3), normal(1500, 3, 2, seed=1)
    source = parse("(float[1500,2,3] a, float[1500,3,2] b) => (float[1500,2,2] y) { y = MatMul(a, b) }")
    np.testing.assert_allclose(tk.compile(source, target=target)(a, b), a @ b, atol=1e-5)


@needs_nvidia_gpu
def test_pytorch_tensors_stay_on_the_gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    feed, y = {"x": normal(5, 96)}, torch.empty(5, 80, device="cuda")
    tk.compile(LAYER, target="cuda").run({"x": torch.from_numpy(feed["x"]).cuda()}, out={"y": y})
    assert_same({"y": y.cpu().numpy()}, onnxruntime_outputs(LAYER, feed))


@needs_opencl
def test_profile_times_kernels_by_the_devices_events(tmp_path):
    onnx.save(LAYER, tmp_path / "layer.onnx")
    command = [sys.executable, "-m", "tensorkiln", "profile", "layer.onnx", "--target", "opencl", "--seconds", "0.01"]
    report = json.loads(succeed([*command, "--json", "--trace", "trace.json"], tmp_path).stdout)
    (kernel,), rows = report["kernels"], report["inputs"][0]["shape"][0]
    assert kernel["flops"] == rows * 80 * (2 * 96 + 1) and 0 < kernel["seconds"] <= report["run_seconds"]
    assert report["device"] and "ceilings" not in report and "bound" not in kernel
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"][-1]["name"] == kernel["name"]
    assert finished([*command, "--html", "page.html"], tmp_path).returncode == 2
