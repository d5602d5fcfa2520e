"""The GPU runtime, on a plan that is written by hand."""

import os
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from gpu.environment import (
    DEVICES,
    STRICT,
    finished,
    needs_cuda_wheels,
    needs_oclgrind,
    needs_opencl,
    needs_ziglang,
    python,
    succeed,
    under_oclgrind,
)
from gpu.handwritten_plan import assert_right, build, plan
from models import parse
from tensorkiln.codegen.gpu.tables import order_commands
from tensorkiln.core.target import TARGETS, check_target_pattern, find_target, host
from tensorkiln.runtime.sources import c_source

_AGREEMENT = """
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#define CONSTANT(name, value) _Static_assert(name == value, #name);
#define FUNCTION(result, name, parameters) \\
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), result parameters), #name);
TK_CL_CONSTANTS(CONSTANT)
TK_CL_FUNCTIONS(FUNCTION)
"""


def test_targets():
    assert find_target("cuda") == find_target(f"{host().platform}:cuda")
    phone = find_target("aarch64-android:opencl")
    patterns = ("gpu", "opencl", "cuda", "neon", "aarch64", "aarch64-android")
    assert [*filter(phone.is_a, patterns)] == ["gpu", "opencl"]
    assert not any(target.is_a("gpu") for target in TARGETS.values())
    check_target_pattern("gpu")
    with pytest.raises(tk.UnsupportedError, match=r"are neon, dotprod, i8mm, opencl$"):
        find_target("aarch64-android:cuda")
    with pytest.raises(tk.UnsupportedError, match="cannot be freestanding"):
        tk.compile(parse("(float[2] x) => (float[2] y) { y = Relu(x) }"), target="opencl", freestanding=True)


def test_a_tensor_is_awaited_before_its_first_use_and_fetched_after_its_last():
    assert " ".join(f"{order.name.lower()}{number}" for order, number in order_commands(plan())) == (
        "send0 send2 send1 send4 send3 launch0 await0 launch1 await2 launch2 fetch0 await1 launch3 fetch1 fetch2 "
        "await4 duplicate1 fetch4 await3 duplicate2 fetch3"
    )


@pytest.mark.parametrize("device", DEVICES)
def test_sizes_change_and_repeat_and_a_failed_check_passes(device):
    with tk.Model(build(device)) as model:
        for seed, n in enumerate([3, 3, 3, 1000, 0, 33, 33]):
            assert_right(model, n, seed)
        with pytest.raises(tk.RunError, match="x starts with NaN"):
            model(np.full(33, np.nan, "f"), np.zeros(33, "f"))
        assert_right(model, 33)


@pytest.mark.parametrize("device", DEVICES)
def test_contexts_run_concurrently(device):
    with tk.Model(build(device)) as model, ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda seed: assert_right(model, 100 + seed // 10, seed), range(60)))


@needs_opencl
def test_a_forked_child_gets_an_error_rather_than_a_hang():
    with tk.Model(build("opencl")) as model, warnings.catch_warnings(action="ignore"):
        assert_right(model, 3)
        if not (child := os.fork()):
            try:
                assert_right(model, 3)
            except tk.RunError as error:
                model.close()
                os._exit("forked child" not in str(error))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


@needs_opencl
def test_the_declarations_agree_with_cl_h(tmp_path):
    (tmp_path / "check.c").write_text(c_source("opencl_api.h", "net") + _AGREEMENT)
    succeed(["gcc", "-fsyntax-only", "check.c"], tmp_path)


@needs_opencl
@pytest.mark.parametrize("checked", [False, pytest.param(True, marks=needs_oclgrind)], ids=["driver", "oclgrind"])
def test_a_c_program_passes_its_own_context_buffers_and_queue(checked, tmp_path):
    build("opencl").save(tmp_path)
    source = Path(__file__).with_name("caller.c")
    succeed(["gcc", *STRICT, "-I.", source, "libnet.so", "-l:libOpenCL.so.1", "-Wl,-rpath,$ORIGIN"], tmp_path)
    assert succeed(["./a.out"], tmp_path, **under_oclgrind(tmp_path) if checked else {}).stderr == ""


@pytest.mark.slow
@needs_opencl
@needs_ziglang
@pytest.mark.parametrize("forms", [{}, {"emit": "static", "embed_weights": True}, {"emit": "source"}], ids=str)
def test_each_form_runs_its_example_or_says_that_there_is_no_device(forms, tmp_path):
    build("opencl", **forms).save(folder := tmp_path / "net")
    succeed(
        ["sh", "-c", re.search(r"\* {5}(.*)", (folder / "example.c").read_text())[1]], folder, CFLAGS="-Wall -Werror"
    )
    np.float32([1, 2, 3]).tofile(folder / "x")
    assert succeed(["./example", "x", "x"], folder).stdout == "early [3]: 6 12 18\nlate [3]: 7 14 21\n"
    assert "there is no OpenCL device" in finished(["./example"], folder, OCL_ICD_VENDORS=str(tmp_path)).stderr


@needs_opencl
def test_with_no_device_a_model_can_be_saved_but_not_loaded(tmp_path):
    script = """
from gpu.handwritten_plan import build
from tensorkiln.runtime.model import JustCompiled, load
JustCompiled(build("opencl")).save("net")
load("net")"""
    error = finished(python(script), tmp_path, OCL_ICD_VENDORS=str(tmp_path)).stderr
    assert error.endswith("cannot open the model net: there is no OpenCL device: the driver has 0\n")
    assert (tmp_path / "net/libnet.so").exists()


@needs_opencl
def test_what_the_device_cannot_build_is_explained():
    with pytest.raises(tk.BundleError, match=r"(?s)clBuildProgram failed with OpenCL error -11 on .*on purpose"):
        tk.Model(build("opencl", "#error on purpose\n"))
    with pytest.raises(tk.BundleError, match=r"allows work-groups of \d+ in add, which needs 1000000"):
        tk.Model(build("opencl", threads=10**6))


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [
        "opencl",
        "aarch64-android:opencl",
        pytest.param("x86_64-windows:cuda", marks=needs_cuda_wheels),
    ],
)
@needs_ziglang
def test_a_library_links_nothing_but_the_c_library(target, tmp_path):
    bundle = build(target)
    (tmp_path / "library").write_bytes(bundle.library)
    listing = succeed(["llvm-readobj", "--needed-libs", "library"], tmp_path).stdout.partition("[")[2].strip("]\n")
    allowed = r"lib(c|dl|pthread)\.so[.\d]*|(kernel32|ntdll|ucrtbase)\.dll"
    assert listing.split() and all(re.fullmatch(allowed, file) for file in listing.split())
    assert b"net_context_enqueue" in bundle.header and b"net_context_enqueue" in bundle.library
