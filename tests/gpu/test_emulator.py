"""The emulator finds each planted fault, and counts what it says it counts."""

import re
from functools import cache

import numpy as np
import pytest

from gpu import emulator
from gpu.cuda_kernel import CudaError, launch
from gpu.environment import needs_cuda_wheels, python, succeed
from gpu.handwritten_plan import PRELUDES, build
from tensorkiln.toolchain import nvrtc

pytestmark = needs_cuda_wheels

_PRELUDE = r"""
extern __shared__ __align__(16) float s[];
#define T ((int)threadIdx.x)
#define AT(p) ((unsigned)__cvta_generic_to_shared(p))
#define COPY(to, from, valid) \
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(AT(to)), "l"(from), "r"(valid) : "memory")
#define COMMIT asm volatile("cp.async.commit_group;")
#define WAIT(left) asm volatile("cp.async.wait_group " #left ";" ::: "memory")
#define FENCE asm volatile("" ::: "memory")
__device__ float matrices(float *row) {
    float a, b, c, d;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=f"(a), "=f"(b), "=f"(c), "=f"(d) : "r"(AT(row)) : "memory");
    return a + b + c + d;
}
__device__ float product(unsigned x) {
    float d[4] = {};
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %4, %4, %4}, {%4, %4}, "
                 "{%0, %1, %2, %3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(x));
    return d[0];
}
"""
THREADS, COUNT, SHARED_BYTES = 64, 512, 8192
X = np.arange(COUNT, dtype="f")

# In each kernel, n = 0 is right and n = 1 has the fault.
FAULTS = {
    "past_the_end": ("x[T] = x[T + 448 + n];", "global access of 4 bytes at .* is out of bounds"),
    "before_the_start": ("x[T - n] = 1;", "global access of 4 bytes at .* is out of bounds"),
    "past_shared": ("s[1984 + T + n] = 1;", "shared access of 4 bytes at 8192 is out of bounds"),
    "past_local": ("volatile float own[8]; own[T % 8 + n] = 1;", "local access of 4 bytes at 32 is out of bounds"),
    "odd_global": ("((float4 *)(x + n))[T] = float4{};", "misaligned global access of 16 bytes"),
    "odd_shared": ("((float2 *)(s + n))[T] = float2{};", "misaligned shared access of 8 bytes"),
    "odd_matrix": ("x[T] = matrices(s + 4 * T + 2 * n);", "misaligned shared access of 16 bytes"),
    "odd_copy": ("COPY(s + 4 * T, x + n, 16);", "misaligned global access of 16 bytes"),
    "copy_past_the_end": ("COPY(s + 4 * T, x + 512, 16 * n);", "global access of 16 bytes at .* is out of bounds"),
    "missed_barrier": ("if (T < 64 - n) __syncthreads();", "missed barrier: .*thread 63"),
    "two_barriers": (
        'if (T < 32 * n) asm volatile("bar.sync 0; // one"); else asm volatile("bar.sync 0; // another");',
        "divergent barrier",
    ),
    "missed_shuffle": ("if (T >= n) x[T] = __shfl_xor_sync(~0u, x[T], 1); __syncthreads();", "divergent warp"),
    "missed_product": ("if (T >= n) x[T] = product(T);", "the warp is not whole|divergent warp"),
    "read_too_soon": ("s[T] = 1; FENCE; if (!n) __syncthreads(); x[T] = s[63 - T];", "race: shared byte"),
    "written_too_soon": ("x[T] = s[0]; FENCE; if (!n) __syncthreads(); if (T == 63) s[0] = 1;", "race: shared byte 0"),
    "written_twice": ("((char *)s)[T >> n] = T;", "race: .* is written here, and was written by thread"),
    "race_in_a_warp": ("s[T] = 1; FENCE; if (!n) __syncwarp(); x[T] = s[T ^ 1];", "race: .* is read here"),
    "race_past_a_warp": ("s[T] = 1; __syncwarp(); x[T] = s[T ^ (1 + 31 * n)];", "race: shared byte"),
    "race_with_a_matrix": ("s[T] = 1; FENCE; if (!n) __syncthreads(); x[T] = matrices(s);", "race: shared byte"),
    "no_wait": ("COPY(s + 4 * T, x, 16); COMMIT; if (!n) WAIT(0); x[64 + T] = s[4 * T];", "unawaited copy"),
    "no_commit": ("COPY(s + 4 * T, x, 16); if (!n) COMMIT; WAIT(0); x[64 + T] = s[4 * T];", "unawaited copy"),
    "short_wait": (
        "COPY(s + 8 * T, x, 16); COMMIT; COPY(s + 8 * T + 4, x, 16); COMMIT; WAIT(1); x[64 + T] = s[8 * T + 4 * n];",
        "unawaited copy",
    ),
    "wait_with_no_barrier": (
        "COPY(s + 4 * T, x, 16); COMMIT; WAIT(0); if (!n) __syncthreads(); x[64 + T] = s[4 * (T ^ 1)];",
        "race: .* is read here, and was written",
    ),
    "trapped": ("if (n) __trap();", "trap"),
}
OTHERS = {
    "words": "x[T] = s[T % 32 * n];",
    "halves": "x[T] = ((short *)s)[T % 32 * n];",
    "pairs": "((float2 *)x)[T] = ((float2 *)s)[T % 32 * n];",
    "quads": "((float4 *)s)[T * n] = float4{};",
    "rows": "x[T] = matrices(s + 4 * (T % 32) * n);",
    "copies": "COPY(s + 4 * T * n, x, 16);",
    "looped": 'float sum = s[2 * T]; _Pragma("unroll 1") for (int i = 0; i < n; i++) sum += s[4 * T + i]; x[T] = sum;',
    "products": "float sum = x[T]; for (int i = 0; i < n; i++) sum = fmaf(sum, product(i), 1); x[T] = sum;",
    "last_wins": "x[0] = 64 * blockIdx.x + T;",
    "zero_fill": "COPY(s + 4 * T, x + 4 * T, T % 5 * 4); COMMIT; WAIT(0); ((float4 *)x)[T] = ((float4 *)s)[T];",
}


@cache
def ptx():
    bodies = {name: body for name, (body, _) in FAULTS.items()} | OTHERS
    kernels = [f'extern "C" __global__ void {name}(float *x, int n) {{ {body} }}' for name, body in bodies.items()]
    return nvrtc.compile_cuda("\n".join([_PRELUDE, *kernels]), 80, ptx_only=True).ptx


def run(name, n=0, blocks=1, text=None, shared_bytes=SHARED_BYTES, **settings):
    x = X.copy()
    with emulator.settings(**settings), emulator.recording() as launches:
        launch(
            text or ptx(), name, blocks, THREADS, x, np.int32(n), shared_bytes=shared_bytes, driver=emulator.driver()
        )
    assert not emulator.take_misuse()
    return x, *launches


@pytest.mark.parametrize("order", [emulator.FORWARD, emulator.BACKWARD], ids=["forward", "backward"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_the_launch_and_is_named(name, order):
    with pytest.raises(CudaError, match=rf"CUDA error 7\d\d: {name}: ({FAULTS[name][1]}).*PTX line \d+: \w"):
        run(name, 1, order=order)
    run(name, 0, order=order)


def test_with_no_check_for_races_the_poison_shows_them():
    for name in ("read_too_soon", "no_wait", "short_wait"):
        right, wrong = (run(name, n, checks_races=False)[0] for n in (0, 1))
        assert not np.isnan(right).any() and np.isnan(wrong).any()


def test_shared_memory_that_was_never_written_is_nan_and_is_counted():
    x, counts = run("words", 1)
    assert np.isnan(x[:THREADS]).all() and counts.uninitialised_reads == THREADS
    assert run("read_too_soon")[1].uninitialised_reads == 0


def test_a_short_source_is_filled_with_zeros():
    expected = X[: 4 * THREADS].reshape(-1, 4) * (np.arange(4) < np.arange(THREADS)[:, None] % 5)
    np.testing.assert_equal(run("zero_fill")[0][: 4 * THREADS], expected.ravel())


def test_the_order_alternates_unless_it_is_chosen():
    def last(**settings):
        return run("last_wins", blocks=3, **settings)[0][0]

    assert (last(order=emulator.FORWARD), last(order=emulator.BACKWARD)) == (191, 0)
    assert {last(), last()} == {0, 191}


@pytest.mark.parametrize(
    ("name", "conflicts_by_stride"),
    [
        ("words", {0: 0, 1: 0, 2: 1, 3: 0, 8: 7, 32: 31, 33: 0}),
        ("halves", {1: 0, 2: 0, 4: 1, 64: 31}),
        ("pairs", {0: 0, 1: 0, 2: 2, 16: 30, 17: 0}),
        ("quads", {1: 0, 2: 4, 3: 0, 8: 28}),
        ("rows", {0: 0, 1: 0, 4: 12, 8: 28, 9: 0}),
        ("copies", {1: 0, 2: 4, 5: 0, 8: 28}),
    ],
)
def test_the_bank_conflicts_of_a_warp(name, conflicts_by_stride):
    for stride, conflicts in conflicts_by_stride.items():
        _, counts = run(name, stride)
        assert (counts.conflicts_in_loops, counts.conflicts_elsewhere) == (0, 2 * conflicts), stride


def test_conflicts_in_a_loop_are_told_apart():
    _, counts = run("looped", 5)
    assert (counts.conflicts_in_loops, counts.conflicts_elsewhere) == (2 * 5 * 3, 2 * 1)
    assert b"ld.shared" in ptx().splitlines()[counts.conflict_line - 1]


def test_products_are_counted_and_take_time():
    (_, few), (_, many) = (run("products", n, blocks=3) for n in (7, 70))
    assert (few.kernel, few.blocks, few.threads, few.shared_bytes) == ("products", 3, THREADS, SHARED_BYTES)
    assert (few.mma_products, few.fma_products) == (3 * 2 * 7 * 16 * 8 * 16, 3 * THREADS * 7)
    assert 0 < few.nanoseconds < many.nanoseconds


@pytest.mark.parametrize(("capability", "kibibytes"), [(80, 163), (86, 99), (90, 227), (120, 99)])
def test_shared_memory_is_limited_as_on_the_architecture(capability, kibibytes):
    run("words", capability=capability, shared_bytes=kibibytes << 10)
    with pytest.raises(CudaError, match=f"cuFuncSetAttribute .* a block can have {kibibytes << 10}"):
        run("words", capability=capability, shared_bytes=(kibibytes << 10) + 1)


def test_a_launch_that_starts_early_must_wait_before_it_writes(tmp_path):
    """In a child process, which finds the emulator and its settings in its environment."""
    build("cuda:sm_90", PRELUDES["cuda"] + "#undef WAIT\n#define WAIT\n").save(tmp_path)
    script = """
import numpy as np, pytest, tensorkiln as tk
from gpu.emulator import DeviceArray
x, z, early, late = (DeviceArray(np.zeros(4, "f")) for _ in range(4))
with pytest.raises(tk.RunError, match="same: a launch that may start early writes before griddepcontrol.wait"):
    tk.load(".").run({"x": x, "z": z}, out={"early": early, "late": late})"""
    succeed(python(script), tmp_path, **emulator.environment(capability=90))


def test_ptx_for_a_newer_gpu_or_driver_is_refused():
    with pytest.raises(CudaError, match="CUDA error 222"):
        run("words", text=re.sub(rb"\.version .*", b".version 8.8", ptx()), driver_version=12080)
    with pytest.raises(CudaError, match="is for sm_80, which is newer"):
        run("words", capability=75)


@pytest.mark.parametrize(
    "statement",
    [
        "pmevent 1",
        "add.cc.u32 %r0, %r0, 1",
        "add.sat.s32 %r0, %r0, 1",
        "ld.global.mmio.u32 %r0, [0]",
        "mov.u32 %r0, %clock",
        "bar.sync 1, 32",
    ],
)
def test_what_is_unknown_is_refused_by_name(statement):
    text = f".version 8.0\n.target sm_80\n.entry f() {{\n.reg .b32 %r<1>;\n{statement};\n}}"
    with pytest.raises(CudaError, match=f"CUDA error 218: .* line 5: {re.escape(statement)}: "):
        run("f", text=text.encode())
