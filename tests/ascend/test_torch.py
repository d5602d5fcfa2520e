"""The PyTorch binding. Its Python half runs here with the CPU in the place of the NPU."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
from torch.utils.cpp_extension import include_paths

from ascend import operators
from ascend.simulator import INCLUDE, Kernels, save_project
from tensorkiln import lang
from tensorkiln.lang import Input


@lang.operator
def ascend_pair(x, y):
    windows = lang.stage(lambda i: x[i] * lang.sum(lambda k: y[i + k], (2,)), shape=x.shape)
    return windows, lang.stage(lambda: lang.sum(lambda i: x[i] * x[i]))


@pytest.fixture(scope="module")
def ops(machine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    bound = {
        "rms_norm": operators.rms_norm.bind(Input(("rows", "width")), Input(("columns",))),
        "ascend_pair": ascend_pair.bind(Input(("n",)), Input(("m",))),
    }
    kernels = Kernels(machine, folder, bound, with_gradients=bound)
    library, modules = torch.library.Library("tensorkiln", "FRAGMENT"), []

    def simulate(name, *inputs):
        """The simulator checks the shapes that the fake rule gives against those of the host code."""
        fake = getattr(torch.ops.tensorkiln, name)(*(x.detach().to("meta") for x in inputs))
        outputs = [torch.empty_like(x, device="cpu") for x in (fake if isinstance(fake, tuple) else [fake])]
        kernels.run(name, [x.numpy(force=True) for x in inputs], [x.numpy() for x in outputs])
        return tuple(outputs) if isinstance(fake, tuple) else outputs[0]

    for name in bound:
        for schema in re.findall(r'm\.def\("(.*)"\)', (folder / name / "pytorch" / "binding.cpp").read_text()):
            op = library.define(schema)
            library.impl(op, partial(simulate, op), "CPU")
        path = folder / name / "pytorch" / f"{name}_npu.py"
        modules.append({"__file__": str(path)})
        sys.modules["torch_npu"] = ModuleType("torch_npu")
        try:
            with patch.object(torch.ops, "load_library"):
                exec(compile(path.read_text().replace("AutocastPrivateUse1", "AutocastCPU"), path, "exec"), modules[-1])
        finally:
            del sys.modules["torch_npu"]
    yield torch.ops.tensorkiln  # The registrations last as long as `library` and `modules`.


def test_the_backward_pass_is_the_derived_gradient(ops):
    inputs = torch.randn(5, 9, requires_grad=True), torch.randn(9, requires_grad=True)
    found, expected = ops.rms_norm(*inputs), torch.rms_norm(inputs[0], (9,), inputs[1], 1e-5)
    upstream = torch.randn(9, 5).T
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in (found, expected)))


def test_a_second_derivative_is_refused(ops):
    x = torch.randn(5, 9, requires_grad=True)
    (gradient,) = torch.autograd.grad(ops.rms_norm(x, torch.randn(9)).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="rms_norm has no second derivative"):
        (gradient.square() + x).sum().backward()


@pytest.mark.slow
def test_it_can_be_traced_with_symbolic_sizes(ops):
    inputs = torch.randn(5, 9, requires_grad=True), torch.randn(9)
    assert set(torch.library.opcheck(ops.rms_norm, inputs).values()) == {"SUCCESS"}
    with pytest.raises(RuntimeError, match=r"must have the ranks \[2, 1\]"):
        ops.rms_norm(torch.empty(5, device="meta"), torch.empty(5, device="meta"))


def test_autocast_gives_the_compiled_types(ops):
    x, gain = torch.randn(5, 9).bfloat16().requires_grad_(), torch.randn(9)
    with torch.autocast("cpu"):
        found = ops.rms_norm(x, gain)
    torch.testing.assert_close(found, torch.rms_norm(x.float(), (9,), gain, 1e-5))
    assert torch.autograd.grad(found.sum(), x)[0].dtype == torch.bfloat16


def test_a_gradient_with_no_ascend_form_fails_only_when_it_is_needed(ops):
    x, y = torch.randn(6, requires_grad=True), torch.randn(7)
    first, second = ops.ascend_pair(x, y)
    torch.testing.assert_close(torch.autograd.grad(first.sum() + second, x)[0], y[:-1] + y[1:] + 2 * x)
    with pytest.raises(NotImplementedError, match=r"ascend_pair has no gradient for y: .* has no Ascend form"):
        ops.ascend_pair(x, y.requires_grad_())[0].sum().backward()


@pytest.mark.slow
@pytest.mark.skipif("TORCH_NPU_FOLDER" not in os.environ, reason="`make test-full` unpacks the torch-npu wheel")
def test_the_binding_fits_the_headers_of_torch_npu(tmp_path):
    save_project(ascend_pair.bind(Input(("n",)), Input(("m",))), tmp_path)
    headers = Path(os.environ["TORCH_NPU_FOLDER"]) / "torch_npu" / "include"
    # The wheel has the runtime's real headers. Only the platform's comes from the simulator.
    folders = [*include_paths(), headers, headers / "third_party" / "acl" / "inc", INCLUDE]
    flags = ["-std=c++20", "-fsyntax-only", "-Wall", "-Werror", *(f"-isystem{folder}" for folder in folders)]
    sources = tmp_path / "pytorch" / "binding.cpp", tmp_path / "direct" / "main.cpp"
    subprocess.run(["g++", *flags, *sources], check=True)
