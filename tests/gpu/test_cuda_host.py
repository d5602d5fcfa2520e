"""The host side of CUDA with no GPU: against the real header, and against the emulator's driver."""

import re

import pytest

import tensorkiln as tk
from gpu import host_scenarios
from gpu.emulator.build import cuda_include_folders
from gpu.environment import finished, has_nvidia_gpu, needs_cuda_wheels, python, succeed
from gpu.handwritten_plan import build
from tensorkiln.runtime.sources import c_source
from tensorkiln.toolchain import nvrtc

pytestmark = needs_cuda_wheels

_AGREEMENT = """
#include <cuda.h>
#define SPELLED(name) #name
#define CONSTANT(name, value) _Static_assert(name == value, #name);
#define FUNCTION(name, symbol, parameters) \\
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), unsigned parameters), #name); \\
    _Static_assert(__builtin_strcmp(SPELLED(name), #symbol) == 0, #name);
#define FIELD(type, name) _Static_assert(offsetof(tk_cuda_copy, name) == offsetof(CUDA_MEMCPY2D, name), #name);
TK_CUDA_COPY_FIELDS(FIELD)
_Static_assert(sizeof(tk_cuda_copy) == sizeof(CUDA_MEMCPY2D), "");
TK_CUDA_CONSTANTS(CONSTANT)
TK_CUDA_FUNCTIONS(FUNCTION)
_Static_assert(__builtin_types_compatible_p(__typeof__(cuEventElapsedTime), tk_cuda_elapsed_time), "");
_Static_assert(__builtin_types_compatible_p(__typeof__(cuLaunchKernelEx), tk_cuda_launch_with_attributes), "");
#define SAME_SIZE(ours, theirs) _Static_assert(sizeof(ours) == sizeof(theirs), #ours);
#define SAME_PLACE(ours, theirs, field) _Static_assert(offsetof(ours, field) == offsetof(theirs, field), #field);
#define LAUNCH(field) SAME_PLACE(tk_cuda_launch, CUlaunchConfig, field)
SAME_SIZE(tk_cuda_attribute, CUlaunchAttribute) SAME_PLACE(tk_cuda_attribute, CUlaunchAttribute, value)
SAME_SIZE(tk_cuda_launch, CUlaunchConfig)
LAUNCH(gridDimX) LAUNCH(blockDimX) LAUNCH(sharedMemBytes) LAUNCH(hStream) LAUNCH(attrs) LAUNCH(numAttrs)
"""


@pytest.mark.parametrize("headers", cuda_include_folders(), ids=lambda folder: folder.parent.name)
def test_the_declarations_agree_with_cuda_h(headers, tmp_path):
    (tmp_path / "check.c").write_text(c_source("cuda_api.h", "net") + _AGREEMENT)
    succeed(["gcc", "-fsyntax-only", "-isystem", headers, "check.c"], tmp_path)


@pytest.fixture(scope="module")
def scenarios():
    return succeed(python("from gpu.host_scenarios import main; main()"))


@pytest.mark.parametrize("scenario", [each.__name__ for each in host_scenarios.SCENARIOS])
def test_on_the_emulated_driver(scenarios, scenario):
    assert scenario in scenarios.stdout.split(), scenarios.stderr


@pytest.mark.skipif(has_nvidia_gpu(), reason="there is a driver")
def test_with_no_driver_loading_says_so(tmp_path):
    build("cuda").save(tmp_path)
    # This process may have the emulator by now.
    error = finished(python("import tensorkiln; tensorkiln.load('.')"), tmp_path).stderr
    assert re.search(r"NotRunnableError: .*(no CUDA driver: cannot load libcuda\.so\.1|cuInit failed)", error)


def test_nvrtc_shows_its_errors_and_counts_spills():
    with pytest.raises(tk.ToolchainError, match='identifier "absent" is undefined'):
        nvrtc.compile_cuda("__global__ void f() { absent(); }", 80)
    crowded = """__global__ void __launch_bounds__(1024, 2) f(volatile float *x) {
        float kept[64];
        _Pragma("unroll") for (int i = 0; i < 64; i++) kept[i] = x[i];
        _Pragma("unroll") for (int i = 0; i < 64; i++) x[i] = kept[63 - i];
    }"""
    assert nvrtc.compile_cuda(crowded, 80).spilled_bytes > 0
