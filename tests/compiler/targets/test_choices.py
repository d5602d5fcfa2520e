"""Which tier a name or a CPU gets, and which cores a pool gets."""

import ctypes
import os

import pytest

import tensorkiln as tk
from runtime import plans
from tensorkiln.codegen.tiers import Tier, combine
from tensorkiln.compiler.bundling import load_kernels
from tensorkiln.core.target import AVX2, AVX512, AVX512VNNI, I8MM, best_target, find_target, find_tiers, host
from tensorkiln.runtime.sources import c_source
from tensorkiln.support.system.linux import linux_cpu

HASWELL = "sse2 avx avx2 fma f16c"
SKYLAKE = f"{HASWELL} avx512f avx512dq avx512cd avx512bw avx512vl"


@pytest.mark.parametrize(
    ("platform", "cpuinfo", "tier"),
    [
        ("x86_64-linux", "flags : sse2 avx", "sse2"),
        ("x86_64-linux", f"flags : {HASWELL} avx512f avx512cd", "avx2"),
        ("x86_64-linux", f"flags : {HASWELL} avx_vnni", "avxvnni"),
        ("x86_64-linux", f"flags : {SKYLAKE}", "avx512"),
        ("x86_64-linux", f"flags : {SKYLAKE} avx512_vnni avx_vnni", "avx512vnni"),
        ("aarch64-linux", "Features\t: fp asimd crc32", "neon"),
        ("aarch64-linux", "Features\t: fp asimd asimddp", "neon"),
        ("aarch64-linux", "Features\t: fp asimd fphp asimdhp asimddp", "dotprod"),
        ("aarch64-linux", "Features\t: fp asimd fphp asimdhp asimddp i8mm", "i8mm"),
    ],
)
def test_the_host_is_the_best_tier_that_its_cpu_has(platform, cpuinfo, tier, tmp_path):
    assert best_target(platform, linux_cpu(cpuinfo, tmp_path)).tier == tier


def test_zen_4_has_half_the_rate(tmp_path):
    cpuinfo = f"vendor_id : AuthenticAMD\ncpu family : 25\nflags : {SKYLAKE} avx512_vnni"
    assert best_target("x86_64-linux", linux_cpu(cpuinfo, tmp_path)).fma_units == 1


def test_names():
    assert [target.tier for target in find_tiers("aarch64-android")] == ["neon", "dotprod", "i8mm"]
    assert find_target("x86_64-linux").tier == "avx2" and find_tiers("aarch64-linux:i8mm") == (I8MM,)
    assert AVX512VNNI.features == {"sse2", "avx2", "avx512", "avx512vnni"}
    assert AVX512VNNI.is_a("avx512") and not AVX512VNNI.is_a("avx2") and I8MM.is_a("neon")
    with pytest.raises(tk.UnsupportedError, match="the tiers of wasm32 are simd128"):
        find_target("wasm32:neon")
    with pytest.raises(tk.UnsupportedError, match="the targets are host, x86_64-linux, aarch64-linux"):
        find_target("riscv")


def test_a_tier_compiles_only_what_it_changes():
    plan = plans.addition()
    more = plans.FUNCTIONS | {"dot": "void dot(void) {}"}
    _, wide, vnni = combine(
        [Tier(AVX2, plan, plans.FUNCTIONS), Tier(AVX512, plan, plans.FUNCTIONS), Tier(AVX512VNNI, plan, more)], "m"
    )
    assert len(wide.functions) == len(plans.FUNCTIONS)
    assert vnni.functions == {"m_avx512vnni_dot": "void m_avx512vnni_dot(void) {}"}
    assert vnni.plan.steps[0].function == "m_avx512_add"


def test_loading_where_there_is_no_memfd(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    for answer in (1, 2):
        assert load_kernels(f"int answer(void) {{ return {answer}; }}", host()).answer() == answer


PHONE = [325] * 4 + [828] * 3 + [1024]


@pytest.mark.parametrize(
    ("speeds", "allowed", "threads", "chosen"),
    [
        (PHONE, 0xFF, 1, 0x80),
        (PHONE, 0xFF, 2, 0xF0),
        (PHONE, 0xFF, 4, 0xF0),
        (PHONE, 0xFF, 5, 0xFF),
        (PHONE, 0xFF, 99, 0xFF),
        (PHONE, 0x3F, 2, 0x30),
        (PHONE, 0x0F, 2, 0x0F),
        ([1024] * 64, 2**64 - 1, 2, 2**64 - 1),
        ([1024, 1024, 300, 0], 0xF, 2, 0xF),
    ],
)
def test_workers_get_the_fastest_cores(speeds, allowed, threads, chosen):
    export = (
        "uint64_t choose(uint32_t *speeds, uint64_t allowed, int n) { return tk_choose_cores(speeds, allowed, n); }"
    )
    choose = load_kernels(c_source("cores.h", "net") + export, host()).choose
    choose.restype = ctypes.c_uint64
    assert choose((ctypes.c_uint32 * 64)(*speeds), ctypes.c_uint64(allowed), threads) == chosen
