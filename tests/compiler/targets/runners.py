"""Ways to run a bundle named `net` that is not for this process, and to look inside it."""

import shutil
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from compiler.differential import assert_close
from compiler.networks import feed_of, network
from models import normal, onnxruntime_outputs, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.core.target import BARE_METAL, find_target
from tensorkiln.runtime.arguments import bind_dimensions
from tensorkiln.toolchain import zig
from tensorkiln.toolchain.build import Source, arithmetic_helpers, compile_source
from tensorkiln.toolchain.outside import read_outside

HERE = Path(__file__).parent
ARM_ROOT = Path("/usr/aarch64-linux-gnu")
CROSS = {
    "aarch64": (ARM_ROOT, "ld-linux-aarch64.so.1", "qemu-aarch64"),
    "armv7": (Path("/usr/arm-linux-gnueabihf"), "ld-linux-armhf.so.3", "qemu-arm"),
    "riscv64": (Path("/usr/riscv64-linux-gnu"), "ld-linux-riscv64-lp64d.so.1", "qemu-riscv64"),
}
"""Where Debian keeps each architecture's glibc, its loader, and its emulator."""
BOARDS = {"cortex-m4": "mps2-an386", "cortex-m55": "mps3-an547"}
STRICT_GCC = "gcc -std=c11 -pedantic-errors -Wall -Wextra"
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


def link_for(platform, source, library, folder):
    """Builds the program `harness` with the pinned compiler, against Debian's glibc for that architecture."""
    target = find_target(f"{find_target(platform).architecture}-linux")
    root, loader, _ = CROSS[target.architecture]
    if not (root / "lib/crt1.o").exists():
        pytest.skip(f"needs Debian's libc6-dev cross package, in {root}")
    [text] = read_outside([folder / source], target).sources
    sources = [Source.outside(text, target), *arithmetic_helpers(target)]
    files = {f"{n}.o": compile_source(each, target) for n, each in enumerate(sources)}
    system = [str(root / "lib" / file) for file in ("crt1.o", "crti.o", "libc.so.6", "crtn.o")]
    flags = ["-dynamic-linker", f"/lib/{loader}", "--allow-shlib-undefined"]
    arguments = ["ld.lld", *flags, *files, str(folder / library), *system, "-o", "made"]
    (folder / "harness").write_bytes(zig.run(arguments, files, ["made"])[0])
    (folder / "harness").chmod(0o755)


def emulated(platform, cpu):
    root, _, qemu = CROSS[find_target(platform).architecture]
    needs(qemu)
    return f"{qemu} -cpu {cpu} -L {root} -E LD_LIBRARY_PATH=. ./harness"


def on_board(platform, folder, ram="512K"):
    """A command that runs firmware.c and the model with no operating system."""
    needs("qemu-system-arm")
    target = find_target(platform)
    included = {file: (HERE / file).read_bytes() for file in ("static_harness.c", "firmware.ld")}
    included |= {file: (folder / file).read_bytes() for file in ("net.h", "offsets.h")}
    sources = [replace(Source.baseline((HERE / "firmware.c").read_text()), files=included)]
    sources += arithmetic_helpers(find_target("armv7-linux"))  # In place of the user's libgcc.
    objects = {f"{n}.o": compile_source(source, target) for n, source in enumerate(sources)}
    flags = [f"--defsym=ram_size={ram}", "-T", "firmware.ld", "--gc-sections", "-o", "made"]
    firmware = zig.run(["ld.lld", *flags, *objects, str(folder / "libnet.a")], objects | included, ["made"])[0]
    (folder / "firmware.elf").write_bytes(firmware)
    return f"qemu-system-arm -M {BOARDS[platform]} -display none -serial none -semihosting -kernel firmware.elf 2>&1"


def launcher(manifest, folder, cpu):
    """A command that runs the harness. `cpu` is qemu's, if any. `portable` takes a compiler, and a board its RAM."""
    platform = manifest.platform
    if platform == "wasm32":
        needs("node")
        return f"node '{HERE}/harness.mjs'"
    if platform in BARE_METAL:
        ports = [
            f"{kind}_{n}" for kind in ("INPUT", "OUTPUT") for n in range(len(getattr(manifest, f"{kind}s".lower())))
        ]
        names, header = [f"net_{port}_OFFSET" for port in ports], (folder / "net.h").read_text()
        (folder / "offsets.h").write_text(", ".join(name if name in header else "-1" for name in names) + "\n")
    if platform == "portable":
        tool(f"{cpu} -I. '{HERE}/hosted_main.c' net_*.c -lm -o harness", folder)
        return "./harness"
    if platform in BOARDS:
        return on_board(platform, folder, *filter(None, [cpu]))
    shutil.copy(HERE / "harness.c", folder)
    if platform == "x86_64-linux":
        tool("gcc harness.c libnet.so -Wl,-rpath,. -o harness", folder)
        needs(*["qemu-x86_64"] * bool(cpu))
        return f"qemu-x86_64 -cpu {cpu} ./harness" if cpu else "./harness"
    if platform == "aarch64-android" and not (folder / "libc.so").is_symlink():
        # No loader of Android's is packaged, so glibc stands in for its C library.
        (folder / "libc.so").symlink_to(ARM_ROOT / "lib/libc.so.6")
    link_for(platform, "harness.c", manifest.files["library"], folder)
    return emulated(platform, cpu)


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
    if manifest.platform in BARE_METAL:  # It has no command line.
        np.array([*sizes], np.int64).tofile(folder / "dimensions")
        sizes = ()
    tier = shell(" ".join([launcher(manifest, folder, cpu), *map(str, sizes)]), folder).strip()
    results = {
        tensor.name: np.fromfile(folder / f"out{number}", tensor.dtype).reshape(wanted.shape)
        for number, (tensor, wanted) in enumerate(zip(manifest.outputs, expected, strict=True))
    }
    return tier, results
