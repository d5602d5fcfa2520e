"""The last stage of a compile: a plan and its kernels' C become a bundle."""

import ctypes
import hashlib
import heapq
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tensorkiln.codegen.header import print_header
from tensorkiln.codegen.tables import print_tables
from tensorkiln.core.dim import Dim
from tensorkiln.core.errors import ModelError
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import Target
from tensorkiln.plan.plan import Plan, Port
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.runtime.cpus import usable_cpus
from tensorkiln.runtime.library import load_library
from tensorkiln.runtime.manifest import NAME_PATTERN, Cache, Manifest, Tensor
from tensorkiln.runtime.sources import c_source
from tensorkiln.runtime.weights_file import FINGERPRINT_BYTES, build_weights_file, content_id
from tensorkiln.toolchain.build import Source, build_library
from tensorkiln.toolchain.cache import key_of
from tensorkiln.toolchain.link import shared_library
from tensorkiln.toolchain.outside import read_outside

# Starting clang costs about 30 ms, as much as compiling a few thousand characters of kernels.
# The number of files does not depend on this machine's cores, because the library's bytes must not.
_SHORTEST_FILE = 16_000
_LONGEST_FILE = 250_000
_USUAL_FILES = 8


def assemble(
    plan: Plan,
    prelude: str,
    functions: Mapping[str, str],
    name: str,
    target: Target,
    progress: Progress,
    timed: bool = False,
    incremental: bool = False,
    files: Sequence[Path] = (),
) -> Bundle:
    """`functions` holds each kernel's definition by symbol, and `prelude` is what they all need above them."""
    if not NAME_PATTERN.fullmatch(name):
        raise ModelError(f"the name {name!r} must be at most 200 ASCII letters, digits and _, with no digit first")
    kernel_files = [f"{prelude}\n{batch}" for batch in (functions.values() if incremental else _batches(functions))]
    # The kernels and their arguments decide how the weights are read. The weights' values play no part.
    layout = bytes.fromhex(key_of(*kernel_files, repr((plan.setup, plan.steps))))[:FINGERPRINT_BYTES]

    with ThreadPoolExecutor(1) as background:
        packing = background.submit(build_weights_file, plan.weights.size, plan.weights.write_into, layout)
        sources = [
            *(Source.kernels(text, target) for text in kernel_files),
            Source.baseline("#define TK_TIMED\n" * timed + c_source("library.c", name)),
            Source.data(c_source("plan.h", name) + print_tables(plan, name, target.tier, layout)),
        ]
        link = shared_library(f"lib{name}.so", target, [f"{name}_*"])
        [library] = build_library(sources, link, target, read_outside(files, target), usable_cpus(), progress)
        with progress.phase("pack weights"):
            weights = packing.result()

    growing = [(number, state) for number, state in enumerate(plan.states) if state.axis >= 0]
    before = {state.input: (state.axis, plan.dimensions[state.length].name) for _, state in growing}
    after = {state.output: (state.axis, state.new_length_formula) for _, state in growing}
    manifest = Manifest(
        name,
        target.name,
        target.tier,
        tuple(Dim(d.name, min=d.low, max=d.high, typical=d.typical) for d in plan.dimensions),
        tuple(_tensor(port, before.get(n)) for n, port in enumerate(plan.inputs)),
        tuple(_tensor(port, after.get(n)) for n, port in enumerate(plan.outputs)),
        library_sha256=hashlib.sha256(library).hexdigest(),
        weights_id=str(content_id(weights)),
        measures_sizes=plan.unknown_count > 0,
        caches=tuple(Cache(n, s.input, s.output, s.axis, plan.dimensions[s.room].name) for n, s in growing),
    )
    header = print_header(plan, name, c_source("api.h", name))
    return Bundle(manifest, library, weights, header.encode(), c_source("example.c", name).encode())


def load_kernels(source: str, target: Target, files: Sequence[Path] = ()) -> ctypes.CDLL:
    """Build C as kernels are built, and load it with all its functions exported: a way to call one with no plan."""
    exported = Source(source, (*Source.kernels(source, target).flags, "-fvisibility=default"))
    [library] = build_library(
        [exported], shared_library("libkernels.so", target, None), target, read_outside(files, target)
    )
    return load_library(library)


def _batches(functions: Mapping[str, str]) -> list[str]:
    """The functions in files of about equal length: the longest first, each into the shortest file so far."""
    total = sum(map(len, functions.values()))
    count = max(1, min(total // _SHORTEST_FILE, _USUAL_FILES), total // _LONGEST_FILE)
    batches: list[list[str]] = [[] for _ in range(count)]
    lengths = [(0, number) for number in range(count)]
    for symbol in sorted(functions, key=lambda symbol: (-len(functions[symbol]), symbol)):
        length, number = lengths[0]
        batches[number].append(functions[symbol])
        heapq.heapreplace(lengths, (length + len(functions[symbol]), number))
    return ["\n".join(batch) + "\n" for batch in batches if batch]


def _tensor(port: Port, filled: tuple[int, str] | None) -> Tensor:
    """Python shows a growing cache by the part that is filled, where C shows its whole buffer."""
    shape = tuple(filled[1] if filled and axis == filled[0] else size for axis, size in enumerate(port.shape))
    return Tensor(port.name, port.dtype.numpy, shape)
