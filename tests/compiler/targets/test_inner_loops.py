"""The contraction's innermost loop as the compiler leaves it, judged by LLVM's model of CPUs that we cannot run on."""

import re
import subprocess

import pytest

from compiler.targets.runners import needs
from models import normal, parse
from tensorkiln.codegen.text import prelude
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.core.target import find_target
from tensorkiln.toolchain.build import Source, compile_source

LAYERS = {
    "product": ("(float[240, 256] x) => (y) { y = MatMul(x, w) }", (256, 192)),
    "strided": ("(float[1, 32, 49, 49] x) => (y) { t = Relu(x) y = Conv <strides = [2, 2]> (t, w) }", (96, 32, 3, 3)),
    "winograd": ("(float[1, 64, 48, 40] x) => (y) { y = Conv <pads = [1, 1, 1, 1]> (x, w) }", (64, 64, 3, 3)),
}
CPUS = {
    "aarch64-linux:neon": ("aarch64", "cortex-a76", "fmla"),
    "x86_64-linux:avx512": ("x86_64", "skylake-avx512", "vfmadd"),
}


def busiest_loop(listing, fma):
    """Of the loops with no branch inside, the one with the most multiply-adds, without its own branch."""
    lines = re.findall(r"^ *([0-9a-f]+):\s+(.*)$", listing, re.MULTILINE)
    places = {int(address, 16): number for number, (address, _) in enumerate(lines)}
    jumps = {
        n: places.get(int(found[1], 16), n)
        for n, (_, text) in enumerate(lines)
        if (found := re.match(r"(?:j|b\b|cb|tb).*0x([0-9a-f]+) <", text))
    }
    loops = [
        lines[start:end]
        for end, start in jumps.items()
        if start < end and not any(start <= other < end for other in jumps)
    ]
    return max(([text for _, text in loop] for loop in loops), key=lambda loop: "".join(loop).count(fma))


def cycles(lines, architecture, cpu):
    command = ["llvm-mca", f"-mtriple={architecture}", f"-mcpu={cpu}", "-iterations=100"]
    report = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Total Cycles:\s+(\d+)", report)[1])


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", CPUS)
def test_the_inner_loop_spills_nothing_and_keeps_the_multipliers_busy(tmp_path, name, layer):
    needs("llvm-mca", "llvm-objdump")
    (text, shape), (architecture, cpu, fma), target = LAYERS[layer], CPUS[name], find_target(name)
    kernel = compile_model(parse(text, w=normal(*shape)), Options(target=name)).planned.step_groups[-1].kernel
    (tmp_path / "k.o").write_bytes(
        compile_source(Source.kernels(prelude() + kernel.routines[-1].source, target), target)
    )
    listing = subprocess.check_output(["llvm-objdump", "-d", "--no-show-raw-insn", tmp_path / "k.o"], text=True)
    loop = busiest_loop(listing, fma)
    stack = "sp|x29" if "x29, sp" in listing else "sp"  # With no frame pointer, x29 is a register like any other.
    assert not [line for line in loop if re.search(rf"zmm.*%rsp|%rsp.*zmm|\b[qdsv]\d+.*\[({stack})", line)]
    share = cycles([line for line in loop if fma in line], architecture, cpu) / cycles(loop, architecture, cpu)
    print(f"{cpu} {kernel.label}: {share:.0%}")
    assert share >= 0.85
