"""Ways to run a bundle named `net` that is not for this process, and to look inside it."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from compiler.differential import assert_close
from compiler.networks import feed_of, network
from models import normal, onnxruntime_outputs, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.core.target import NEON
from tensorkiln.runtime.arguments import bind_dimensions
from tensorkiln.toolchain import zig
from tensorkiln.toolchain.build import Source, compile_source
from tensorkiln.toolchain.outside import read_outside

HERE = Path(__file__).parent
ARM_ROOT = Path("/usr/aarch64-linux-gnu")
FEED = feed_of(batch=2, height=13, width=19, tokens=11)


def needs(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"needs {', '.join(missing)}")


def shell(command, folder):
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tool(command, folder):
    needs(command.split()[0])
    return shell(command, folder)


@cache
def network_for(target):
    return build(network(), Options(name="net", target=target))


def layer(seed=0):
    """As little as has weights, a derived block and a kernel that each tier tiles in its own way."""
    text = "(float[1,16,12,12] x) => (float[] y) { wide = Conv<pads=[1,1,1,1]>(x, w) y = Relu(wide) }"
    return parse(text, w=normal(32, 16, 3, 3, seed=seed) / 12), {"x": normal(1, 16, 12, 12)}


def link_for_arm(source, library, folder):
    """Builds the program `harness` with the pinned compiler, against Debian's glibc for ARM."""
    if not (ARM_ROOT / "lib/crt1.o").exists():
        pytest.skip("needs libc6-dev-arm64-cross")
    [text] = read_outside([folder / source], NEON).sources
    files = {"main.o": compile_source(Source.outside(text, NEON), NEON)}
    system = [str(ARM_ROOT / "lib" / file) for file in ("crt1.o", "crti.o", "libc.so.6", "crtn.o")]
    loader = ["-dynamic-linker", "/lib/ld-linux-aarch64.so.1", "--allow-shlib-undefined"]
    arguments = ["ld.lld", *loader, "main.o", str(folder / library), *system, "-o", "made"]
    (folder / "harness").write_bytes(zig.run(arguments, files, ["made"])[0])
    (folder / "harness").chmod(0o755)


def on_arm(cpu):
    needs("qemu-aarch64")
    return f"qemu-aarch64 -cpu {cpu} -L {ARM_ROOT} -E LD_LIBRARY_PATH=. ./harness"


def launcher(manifest, folder, cpu):
    """A command that runs the harness. `cpu` is one of qemu's, or None for no emulator."""
    if manifest.platform == "wasm32":
        needs("node")
        return f"node '{HERE}/harness.mjs'"
    shutil.copy(HERE / "harness.c", folder)
    if manifest.platform == "x86_64-linux":
        tool("gcc harness.c libnet.so -Wl,-rpath,. -o harness", folder)
        needs(*["qemu-x86_64"] * bool(cpu))
        return f"qemu-x86_64 -cpu {cpu} ./harness" if cpu else "./harness"
    if manifest.platform == "aarch64-android" and not (folder / "libc.so").is_symlink():
        # No loader of Android's is packaged, so glibc stands in for its C library.
        (folder / "libc.so").symlink_to(ARM_ROOT / "lib/libc.so.6")
    link_for_arm("harness.c", manifest.files["library"], folder)
    return on_arm(cpu)


def assert_agrees(bundle, model, feed, folder, cpu=None):
    """Holds the bundle to ONNX Runtime, and returns the tier that ran."""
    expected = onnxruntime_outputs(model, feed)
    tier, results = run_elsewhere(bundle, feed, expected, folder, cpu)
    assert_close(results, expected, f"as {tier}")
    return tier


def run_elsewhere(bundle, feed, expected, folder, cpu):
    """The tier that ran, and the outputs in the shapes of the expected ones."""
    manifest = bundle.manifest
    bundle.save(folder)
    arrays = [feed[tensor.name] for tensor in manifest.inputs]
    for number, array in enumerate(arrays):
        array.tofile(folder / f"in{number}")
    sizes = bind_dimensions(manifest.dimensions, manifest.inputs, [array.shape for array in arrays]).values()
    tier = shell(" ".join([launcher(manifest, folder, cpu), *map(str, sizes)]), folder).strip()
    results = {
        tensor.name: np.fromfile(folder / f"out{number}", tensor.dtype).reshape(wanted.shape)
        for number, (tensor, wanted) in enumerate(zip(manifest.outputs, expected, strict=True))
    }
    return tier, results
