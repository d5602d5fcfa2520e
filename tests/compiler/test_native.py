"""A compiled network from C: as a library, and built again from its source under the sanitizers."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import tensorkiln as tk
from compiler.networks import feed_of, network
from tensorkiln.codegen.tables import print_tables
from tensorkiln.codegen.text import prelude
from tensorkiln.codegen.tiers import Tier
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.runtime.sources import c_source
from tensorkiln.toolchain import zig
from tensorkiln.toolchain.build import Source

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

SIZES = {"batch": 2, "height": 21, "width": 27, "tokens": 19}


@pytest.fixture(scope="module")
def compilation():
    """The example runs at the typical sizes, so these are odd ones, which reach the kernels' tails."""
    batch, height, width, tokens = (tk.Dim(name, typical=size) for name, size in SIZES.items())
    return compile_model(
        network(), Options(shapes={"image": (batch, 3, height, width), "ids": (batch, tokens)}, name="net")
    )


@pytest.fixture
def folder(compilation, tmp_path):
    compilation.bundle.save(tmp_path)
    for name, array in feed_of(**SIZES).items():
        array.tofile(tmp_path / name)
    return tmp_path


def shell(command, folder):
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_example_agrees(folder, model):
    lines = shell("./example image ids", folder).splitlines()
    for line, expected in zip(lines, model.run(feed_of(**SIZES)).values(), strict=True):
        shown = np.array(line.split(":")[1].removesuffix("...").split(), float)
        np.testing.assert_allclose(shown, expected.flat[:6], rtol=1e-5)


def test_the_library_needs_only_the_c_library(folder):
    needed = re.findall(r"NEEDED.*\[(.*)\]", shell("readelf -d libnet.so", folder))
    assert set(needed) - {"libpthread.so.0"} == {"libc.so.6"}


def test_the_example_runs_under_gcc(folder, model):
    shell(re.search(r"gcc .*", (folder / "example.c").read_text())[0], folder)
    assert_example_agrees(folder, model)


@pytest.mark.slow
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_kernels_and_runtime_are_clean_under_sanitizers(compilation, folder, model, sanitizers):
    gcc = f"gcc -fsanitize={sanitizers} -fno-sanitize-recover=all"
    probe = f"echo 'int main(void) {{}}' | {gcc} -x c - -o probe && ./probe"
    if subprocess.run(probe, shell=True, cwd=folder, capture_output=True).returncode:
        pytest.skip(f"-fsanitize={sanitizers} does not work on this machine")
    planned, target = compilation.planned, compilation.target
    texts = {each.symbol: each.source for compiled in planned.step_groups for each in compiled.kernel.routines}
    tables = print_tables([Tier(target, planned.plan, texts)], "net", bytes(compilation.bundle.weights[32:48]))
    (folder / "runtime.c").write_text(c_source("library.c", "net") + tables)
    # Kernels use clang's builtins. The pinned clang ships no sanitizer libraries, but gcc's have the same interface.
    kernels = Source.kernels(prelude() + "\n".join(texts.values()), target)
    checks = [f"-fsanitize={sanitizers}", "-fsanitize-trap=undefined", "-O0"]
    instrumented = zig.compile_c(
        kernels.text, [f"--target={target.triple}", "-ffreestanding", "-fPIC", *kernels.flags, *checks]
    )
    (folder / "kernels.o").write_bytes(instrumented)
    assert re.search(r"__[at]san_", shell("nm kernels.o", folder))
    shell(f"{gcc} example.c runtime.c kernels.o -pthread -lm -o example", folder)
    assert_example_agrees(folder, model)
