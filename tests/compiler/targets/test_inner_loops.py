"""The contraction's innermost loop as the compiler leaves it, judged by LLVM's model of CPUs that we cannot run on."""

import re
import subprocess

import numpy as np
import pytest

from compiler.targets.runners import needs
from models import normal, one_node, parse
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


def disassembled(model, name, folder, **options):
    """The last layer's label and machine code."""
    needs("llvm-mca", "llvm-objdump")
    target = find_target(name)
    steps = compile_model(model, Options(target=name, **options)).planned.step_groups
    kernel = next(step.kernel for step in reversed(steps) if step.group.anchor)
    (folder / "k.o").write_bytes(compile_source(Source.kernels(prelude() + kernel.routines[-1].source, target), target))
    features = ["--mattr=+fullfp16,+dotprod,+i8mm"] * (target.architecture == "aarch64")
    command = ["llvm-objdump", "-d", "--no-show-raw-insn", *features, folder / "k.o"]
    return kernel.label, subprocess.check_output(command, text=True)


def busiest_loop(listing, fma, passes=None):
    """Of the loops with no branch inside, the one with the most multiply-adds, without its own branch.

    With `passes`, it is repeated so often, inside one pass of the loop around it.
    """
    lines = re.findall(r"^ *([0-9a-f]+):\s+(.*)$", listing, re.MULTILINE)
    places, texts = {int(address, 16): number for number, (address, _) in enumerate(lines)}, [text for _, text in lines]
    jumps = {
        n: places.get(int(found[1], 16), n)
        for n, text in enumerate(texts)
        if (found := re.match(r"(?:j|b\b|cb|tb).*0x([0-9a-f]+) <", text))
    }
    loops = [
        (start, end) for end, start in jumps.items() if start < end and not any(start <= other < end for other in jumps)
    ]
    start, end = max(loops, key=lambda loop: "".join(texts[slice(*loop)]).count(fma))
    if passes is None:
        return texts[start:end]
    outer_end = min(other for other in jumps if other > end)
    return texts[jumps[outer_end] : start] + texts[start:end] * passes + texts[end + 1 : outer_end]


def spills(loop, listing):
    stack = "sp|x29" if "x29, sp" in listing else "sp"  # With no frame pointer, x29 is a register like any other.
    return [line for line in loop if re.search(rf"zmm.*%rsp|%rsp.*zmm|\b[qdsv]\d+.*\[({stack})", line)]


def cycles(lines, architecture, cpu):
    command = ["llvm-mca", f"-mtriple={architecture}", f"-mcpu={cpu}", "-iterations=100"]
    report = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Total Cycles:\s+(\d+)", report)[1])


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", CPUS)
def test_the_inner_loop_spills_nothing_and_keeps_the_multipliers_busy(tmp_path, name, layer):
    (text, shape), (architecture, cpu, fma) = LAYERS[layer], CPUS[name]
    label, listing = disassembled(parse(text, w=normal(*shape)), name, tmp_path)
    loop = busiest_loop(listing, fma)
    assert not spills(loop, listing)
    share = cycles([line for line in loop if fma in line], architecture, cpu) / cycles(loop, architecture, cpu)
    print(f"{cpu} {label}: {share:.0%}")
    assert share >= 0.85


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["240", "1, rows"])
def test_float16_outruns_float32_with_its_flushes(tmp_path, rows):
    """Also with a symbolic number of rows, which must not cost the whole tiles their registers."""
    (text, shape), speeds = LAYERS["product"], {}
    text = text.replace("240", rows)
    for precision, passes, lanes in (("float32", None, 4), ("half", 8, 8)):
        _, listing = disassembled(parse(text, w=normal(*shape)), "aarch64-linux:dotprod", tmp_path, precision=precision)
        loop = busiest_loop(listing, "fmla", passes)
        assert not spills(loop, listing)
        products = lanes * sum(bool(re.match(rf"fm(la|ul)\s+v\d+\.{lanes}", line)) for line in loop)
        speeds[precision] = products / cycles(loop, "aarch64", "cortex-a76")
    assert speeds["half"] >= 1.6 * speeds["float32"]


@pytest.mark.slow
def test_smmla_has_little_beside_it_and_spills_nothing(tmp_path):
    model, _ = one_node("MatMulInteger", [np.zeros((240, 256), np.uint8)], [(normal(256, 192) * 20).astype(np.int8)])
    _, listing = disassembled(model, "aarch64-linux:i8mm", tmp_path)
    loop = busiest_loop(listing, "smmla")
    arithmetic = [line for line in loop if re.match(r"\w+\s+v\d", line)]
    assert not spills(loop, listing)
    assert sum("smmla" in line for line in loop) >= 0.85 * len(arithmetic) > 0
