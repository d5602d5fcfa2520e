"""The meaning of instructions, against NumPy and CUTLASS. On a GPU, these check what the emulator is held to."""

import re
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from gpu.cuda_kernel import launch
from gpu.environment import needs_cutlass
from tensorkiln.toolchain import nvrtc

pytestmark = pytest.mark.cuda

COUNT = 1024


def signed(value, bits):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def toward_zero(exact):
    near = exact.astype("f")
    return np.where(abs(near) > abs(exact), np.nextafter(near, np.float32(0)), near)


def bytes_of(value):
    return [value >> shift & 255 for shift in range(0, 64, 8)]


def permuted(a, b, selector):
    digits, source = [selector >> shift & 15 for shift in (0, 4, 8, 12)], bytes_of(b << 32 | a)
    return sum((255 * (source[each & 7] >> 7) if each & 8 else source[each]) << 8 * n for n, each in enumerate(digits))


def bits(array):
    return array.view(f"u{array.itemsize}").astype("u8")


# Each has NumPy's codes for its result and its operands, and its meaning: of Python's integers, or of arrays of floats.
INSTRUCTIONS = {
    "mad.lo.s32 %0, %1, %2, %3;": ("iiii", lambda a, b, c: a * b + c),
    "mul.lo.s16 %0, %1, %2;": ("hhh", lambda a, b: a * b),
    "mul.hi.s32 %0, %1, %2;": ("iii", lambda a, b: a * b >> 32),
    "mul.hi.u64 %0, %1, %2;": ("LLL", lambda a, b: a * b >> 64),
    "mul.hi.s64 %0, %1, %2;": ("lll", lambda a, b: a * b >> 64),
    "mad.wide.s32 %0, %1, %2, %3;": ("liil", lambda a, b, c: a * b + c),
    "mul.wide.u16 %0, %1, %2;": ("IHH", lambda a, b: a * b),
    "div.s64 %0, %1, -7;": ("ll", lambda a: -(a // 7) if a > 0 else -a // 7),
    "rem.s32 %0, %1, 7;": ("ii", lambda a: a % 7 if a > 0 else -(-a % 7)),
    "min.s16 %0, %1, %2;": ("hhh", min),
    "max.u32 %0, %1, %2;": ("III", max),
    "shl.b32 %0, %1, %2;": ("III", lambda a, b: a << min(b, 32)),
    "shr.s16 %0, %1, %2;": ("hhI", lambda a, b: a >> b),
    "shr.u64 %0, %1, %2;": ("LLI", lambda a, b: a >> b),
    "shf.l.wrap.b32 %0, %1, %2, %3;": ("IIII", lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
    "shf.r.clamp.b32 %0, %1, %2, %3;": ("IIII", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
    "bfe.s32 %0, %1, 27, 9;": ("ii", lambda a: signed(a >> 27, 9)),
    "bfe.u32 %0, %1, 3, 9;": ("II", lambda a: a >> 3 & 511),
    "bfi.b32 %0, %1, %2, 4, 8;": ("III", lambda a, b: b & ~0xFF0 | (a & 255) << 4),
    "clz.b64 %0, %1;": ("IL", lambda a: 64 - a.bit_length()),
    "brev.b32 %0, %1;": ("II", lambda a: int(f"{a:032b}"[::-1], 2)),
    "prmt.b32 %0, %1, %2, %3;": ("IIII", permuted),
    "lop3.b32 %0, %1, %2, %3, 0xCA;": ("IIII", lambda a, b, c: a & b | ~a & c),
    "dp4a.u32.s32 %0, %1, %2, %3;": (
        "iIIi",
        lambda a, b, c: c + sum(x * signed(y, 8) for x, y in zip(bytes_of(a), bytes_of(b), strict=True)),
    ),
    "dp2a.hi.s32.u32 %0, %1, %2, %3;": (
        "iiIi",
        lambda a, b, c: c + signed(a, 16) * (b >> 16 & 255) + (a >> 16) * (b >> 24),
    ),
    "cvt.s64.s8 %0, %1;": ("ll", lambda a: signed(a, 8)),
    "cvt.s16.u64 %0, %1;": ("iL", lambda a: signed(a, 16)),
    "{ .reg .b16 x, y; mov.b32 {x, y}, %1; mov.b32 %0, {y, x}; }": ("II", lambda a: a << 16 | a >> 16),
    "{ .reg .pred p; setp.lo.u32 p, %1, %2; mov.b32 %0, 5; @!p mov.b32 %0, %1; }": (
        "III",
        lambda a, b: 5 if a < b else a,
    ),
    "{ .reg .pred p; setp.ltu.f32 p, %1, %2; selp.u32 %0, 1, 0, p; }": ("Iff", lambda a, b: ~(a >= b)),
    "{ .reg .pred p; setp.ne.f32 p, %1, %2; selp.u32 %0, 1, 0, p; }": ("Iff", lambda a, b: (a < b) | (a > b)),
    "div.rn.f32 %0, %1, %2;": ("fff", np.divide),
    "sqrt.rn.f64 %0, %1;": ("dd", np.sqrt),
    "mul.rz.f32 %0, %1, %2;": ("fff", lambda a, b: toward_zero(a.astype("d") * b)),
    "fma.rn.f32 %0, %1, %1, 0fBF800000;": ("ff", lambda a: a.astype("d") ** 2 - 1),
    "add.ftz.f32 %0, %1, %1;": ("ff", lambda a: np.where(abs(a) < 2**-126, 0, a + a)),
    "min.f32 %0, %1, %2;": ("fff", np.fmin),
    "max.NaN.f32 %0, %1, %2;": ("fff", np.maximum),
    "copysign.f32 %0, %1, %2;": ("fff", lambda a, b: np.copysign(b, a)),
    "mul.f16 %0, %1, %2;": ("eee", np.multiply),
    "cvt.f32.f16 %0, %1;": ("fe", lambda a: a),
    "cvt.rn.f16.f32 %0, %1;": ("ef", lambda a: a),
    "cvt.rn.f16.f64 %0, %1;": ("ed", lambda a: a),
    "cvt.rn.f16x2.f32 %0, %1, 0f3F800000;": (
        "If",
        lambda a: np.where(a == a, bits(a.astype("e")), 0x7FFF) << 16 | 0x3C00,
    ),
    "{ .reg .b16 x; cvt.rn.bf16.f32 x, %1; mov.b32 %0, {0, x}; }": ("ff", lambda a: a.astype(ml_dtypes.bfloat16)),
    "cvt.sat.f32.f32 %0, %1;": ("ff", lambda a: np.nan_to_num(a).clip(0, 1)),
    "cvt.rmi.f32.f32 %0, %1;": ("ff", np.floor),
    "cvt.rni.s32.f32 %0, %1;": ("if", lambda a: np.nan_to_num(a.astype("d")).clip(-(2**31), 2**31 - 1).round()),
    "cvt.rzi.u16.f32 %0, %1;": ("Hf", lambda a: np.nan_to_num(a).clip(0, 65535)),
    "cvt.rn.f64.u64 %0, %1;": ("dL", float),
}
_REGISTERS = {"f": ("float", "f"), "d": ("double", "d"), 2: ("short", "h"), 4: ("int", "r"), 8: ("long long", "l")}

_PROGRAMS = r"""
#define KERNEL extern "C" __global__ void
__device__ const short squares[] = {0, 1, 4, 9, -16};
__device__ __noinline__ long long gather(const int *from, int count) {
    long long sum = 0;
    for (int i = 0; i < count; i++) {
        if (from[i] % 7 == 6) return -sum;
        sum += from[i] * squares[i];
    }
    return sum;
}
KERNEL calls(int *x, long long *y) {
    __shared__ int common[64];
    int t = threadIdx.x, own[5];
    for (int i = 0; i < 5; i++) own[i] = x[t + i];
    common[t] = x[t];
    __syncthreads();
    y[t] = gather(t % 3 == 0 ? own : t % 3 == 1 ? common + t : x + t, t % 6) + gather(x, 2);
}
KERNEL exchanges(int *y) {
    int t = threadIdx.x;
    y[t] = __shfl_xor_sync(~0u, t, 5), y[32 + t] = __shfl_up_sync(~0u, t, 3, 8);
    y[64 + t] = __shfl_down_sync(~0u, t, 3, 16), y[96 + t] = __shfl_sync(~0u, t, 6, 4);
    y[128 + t] = __ballot_sync(t < 16 ? 0xFFFF : 0xFFFF0000, t % 16 == 2);
}
#define LOAD(how, registers, count, to) \
    asm volatile("ldmatrix.sync.aligned.m8n8" how ".shared.b16 " registers ", [%4];" \
    : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"((int)__cvta_generic_to_shared(rows + t)) : "memory"); \
    for (int n = 0; n < count; n++) y[32 * (to + n) + t] = r[n];
#define LOAD_ALL(how, to) \
    LOAD(".x4" how, "{%0, %1, %2, %3}", 4, to) LOAD(".x2" how, "{%0, %1}", 2, to + 4) LOAD(".x1" how, "{%0}", 1, to + 6)
KERNEL matrices(int4 *x, int *y) {
    __shared__ int4 rows[32];
    int t = threadIdx.x, r[4];
    rows[t] = x[t];
    __syncwarp();
    LOAD_ALL("", 0) LOAD_ALL(".trans", 7)
}
KERNEL atomics(int *y) {
    __shared__ int sum;
    int t = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
    if (!t) sum = 0;
    __syncthreads();
    atomicAdd(&sum, t), atomicMax(y + 1, 100 * blockIdx.y + t);
    __syncthreads();
    if (!t) atomicAdd(y, sum);
}
"""


@cache
def ptx():
    kernels = [_PROGRAMS]
    for number, (text, (codes, _)) in enumerate(INSTRUCTIONS.items()):
        kinds = [_REGISTERS.get(code) or _REGISTERS[np.dtype(code).itemsize] for code in codes]
        parameters = ", ".join(f"{type_} *x{n}" for n, (type_, _) in enumerate(kinds))
        result, *sources = (f'"{"=" * (n == 0)}{kind}"(x{n}[threadIdx.x])' for n, (_, kind) in enumerate(kinds))
        kernels.append(f'KERNEL k{number}({parameters}) {{ asm("{text}" : {result} : {", ".join(sources)}); }}')
    return nvrtc.compile_cuda("\n".join(kernels), 80).ptx


def operand(code, random):
    """Values of every magnitude, and those at the edges."""
    dtype = np.dtype(code)
    if dtype.kind == "f":
        values = (random.normal(size=COUNT) * 2.0 ** random.integers(-30, 34, COUNT)).astype(dtype)
        edges = [0, 1, -1, 0.5, 1.5, 2.5, np.inf, -np.inf, np.nan, np.finfo(dtype).smallest_subnormal]
    else:
        values = np.frombuffer(random.bytes(COUNT * dtype.itemsize), dtype)
        values = values >> random.integers(0, 8 * dtype.itemsize, COUNT).astype(dtype) * (np.arange(COUNT) % 2 > 0)
        edges = [0, 1, 31, 32, 64, np.iinfo(dtype).min, np.iinfo(dtype).max]
    return np.where(random.random(COUNT) < 0.3, random.choice(np.array(edges, dtype), COUNT), values)


@pytest.mark.parametrize("text", INSTRUCTIONS)
@np.errstate(all="ignore")
def test_an_instruction(text):
    (codes, meaning), random = INSTRUCTIONS[text], np.random.default_rng(0)
    result, operands = np.zeros(COUNT, codes[0]), [operand(code, random) for code in codes[1:]]
    launch(ptx(), f"k{[*INSTRUCTIONS].index(text)}", 1, COUNT, result, *operands)
    if operands[0].dtype.kind == "f":
        expected = meaning(*operands)
    else:
        expected = [*map(meaning, *(each.tolist() for each in operands))]
        expected = np.array(expected if result.dtype.kind == "f" else [signed(each, 64) for each in expected])
    np.testing.assert_equal(result, expected.astype(result.dtype))


def test_calls_that_part_the_lanes_with_pointers_to_each_space():
    def gather(values):
        end = next((n for n, each in enumerate(values) if each % 7 == 6), None)
        return (1 if end is None else -1) * sum(x * y for x, y in zip(values[:end], [0, 1, 4, 9, -16], strict=False))

    x, y = np.random.default_rng(0).integers(0, 99, 68, "i"), np.zeros(64, "l")
    launch(ptx(), "calls", 1, 64, x, y)
    assert y.tolist() == [gather(x[t : t + t % 6]) + gather(x[:2]) for t in range(64)]


def test_shuffles_and_votes():
    launch(ptx(), "exchanges", 1, 32, y := np.zeros((5, 32), "i"))
    t = np.arange(32)
    up, down = np.where(t % 8 < 3, t, t - 3), np.where(t % 16 > 12, t, t + 3)
    np.testing.assert_equal(y, np.array([t ^ 5, up, down, t // 4 * 4 + 2, np.where(t < 16, 4, 4 << 16)]))


def test_fewer_matrices_are_the_first_of_four():
    """CUTLASS's kernels below load four at a time."""
    x, y = np.arange(256, dtype="H"), np.zeros((2, 7, 32), "I")
    launch(ptx(), "matrices", 1, 32, x, y)
    for loaded, matrices in zip(y, (x.reshape(4, 8, 8), x.reshape(4, 8, 8).mT), strict=True):
        np.testing.assert_equal(loaded.view("H").reshape(7, 8, 8), matrices[[0, 1, 2, 3, 0, 1, 0]])


def test_atomics_in_a_grid_of_three_axes():
    launch(ptx(), "atomics", (2, 3, 2), (5, 3, 3), y := np.zeros(2, "i"))
    assert y.tolist() == [12 * sum(range(45)), 244]


@cache
def cutlass_ptx():
    return nvrtc.compile_cuda(Path(__file__).with_name("cutlass_products.cu").read_text(), 80, ptx_only=True).ptx


@needs_cutlass
def test_cutlass_multiplies_matrices():
    """One test, so that one process compiles them. Sums of these whole numbers are exact in any order."""
    random = np.random.default_rng(0)
    for name, codes, shape, is_transposed in (
        ("halves", "eef", "m16n8k16", True),
        ("halves_of_turing", "eef", "m16n8k8", True),
        ("bytes", "Bbi", "m16n8k32", False),
        ("bytes_of_turing", "Bbi", "m8n8k16", False),
    ):
        text = re.search(rf"(?s)\.entry {name}\(.*?\bret;", cutlass_ptx().decode())[0]
        assert f"mma.sync.aligned.{shape}." in text and "ldmatrix" in text and (".trans" in text) == is_transposed
        a, b, c = (random.integers(-128, 128, (64, 64)).astype(code) for code in codes)
        expected = c + a.astype("l") @ b.astype("l")
        launch(cutlass_ptx(), name, 1, 32, a, b, c)
        np.testing.assert_equal(c, expected.astype(c.dtype), name)
