"""The last stage of a compile: each tier's plan and C become a bundle."""

import ctypes
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tensorkiln.codegen.header import print_header
from tensorkiln.codegen.tables import print_weights
from tensorkiln.codegen.tiers import Tier
from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.backends.backend import Backend
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.providers import providers_for
from tensorkiln.compiler.translation_units import TranslationUnits
from tensorkiln.core.dim import Dim
from tensorkiln.core.target import Target
from tensorkiln.fusion.group import HOST
from tensorkiln.plan.plan import Port
from tensorkiln.plan.static_memory import StaticMemory
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.runtime.javascript import javascript_files
from tensorkiln.runtime.manifest import Cache, ConditionalInput, Footprint, Manifest, Tensor
from tensorkiln.runtime.sources import c_source, example_source, module_map
from tensorkiln.runtime.weights_file import FINGERPRINT_BYTES, build_weights_file, content_id
from tensorkiln.support.system import system
from tensorkiln.support.threads import Threads
from tensorkiln.toolchain.build import Compilers, Source, build_library
from tensorkiln.toolchain.cache import key_of
from tensorkiln.toolchain.cmake import print_project
from tensorkiln.toolchain.footprint import ObjectSizes, object_sizes
from tensorkiln.toolchain.link import archive, shared_library
from tensorkiln.toolchain.outside import read_outside


def assemble(tiers: Sequence[Tier], units: TranslationUnits) -> Bundle:
    """`tiers` start with the lowest."""
    options, name, progress = units.options, units.name, units.compilers.progress
    lowest = tiers[0].target
    backend, layout = backend_for(lowest), _fingerprint(tiers, units.prelude)
    kernels, runtime, tables = backend.library_code(tiers, units, layout)
    plan, manifest = tiers[0].plan, _manifest(tiers, name, options)
    providers = [provider for provider in providers_for(options) if provider.name in manifest.providers]
    adapters = {file: content for provider in providers for file, content in provider.bundle_files(name).items()}
    others = {f"{name}_runtime.c": units.runtime(runtime), f"{name}_plan.c": Source.data(tables)}
    with Threads(1) as background:
        packing = background.submit(build_weights_file, plan.weights.size, plan.weights.write_into, layout)
        if lowest.is_bare_metal and options.emit == "source":
            others[f"{name}_weights.c"] = Source.data(print_weights(packing.result(), name))
        elif options.embed_weights:
            content = {f"{name}.weights": packing.result().data}
            others[f"{name}_weights.c"] = Source.data(c_source("weights.c", name), content)
        if options.emit == "source":
            library, extras = _project(kernels, others, units, backend, [x for x in adapters if x.endswith(".cmake")])
        else:
            library, extras = _binary(kernels, others, units, backend, manifest.files["library"])
        with progress.phase("pack weights"):
            weights = packing.result()

    notices = {file: text for provider in providers_for(options) for file, text in provider.notices().items()}
    extras |= javascript_files(manifest) | module_map(manifest) | adapters | notices
    digest = hashlib.sha256(library).hexdigest()
    manifest = replace(manifest, library_sha256=digest, weights_id=str(content_id(weights)), extra_files=tuple(extras))
    marks = ["EMBEDS_WEIGHTS"] * options.embed_weights + ["FREESTANDING"] * options.freestanding
    constants = dict.fromkeys([*marks, *backend.header_marks, *(each.name.upper() for each in providers)], 1)
    if lowest.is_bare_metal:
        memory = StaticMemory.of(plan)
        constants |= memory.constants
        objects = object_sizes(library) if options.emit == "static" else []
        manifest = replace(manifest, footprint=_footprint(memory, weights.size, objects, len(kernels[lowest])))
    header = print_header(plan, name, c_source(backend.api_file, name), constants)
    weights = weights if "weights" in manifest.files else np.empty(0, np.uint8)
    return Bundle(manifest, library, weights, header.encode(), example_source(manifest), extras)


def load_kernels(source: str, target: Target, files: Sequence[Path] = ()) -> ctypes.CDLL:
    """Build C as kernels are built, and load it with all its functions exported: a way to call one with no plan."""
    hidden = Source.kernels(source, target)
    exported = replace(hidden, flags=(*hidden.flags, "-fvisibility=default"))
    link = shared_library("libkernels.so", target, None)
    with Compilers(jobs=2) as compilers:
        library, *_ = build_library([exported], link, target, read_outside(files, target), compilers)
    return system.load_library(library)


def _fingerprint(tiers: Sequence[Tier], prelude: str) -> bytes:
    """The kernels and their arguments decide how the weights are read. The weights' values play no part."""
    texts = (text for tier in tiers for text in sorted([*tier.functions.values(), *tier.host_functions.values()]))
    calls = (repr((tier.plan.setup, tier.plan.steps)) for tier in tiers)
    return bytes.fromhex(key_of(prelude, *texts, *calls))[:FINGERPRINT_BYTES]


def _footprint(memory: StaticMemory, weights: int, objects: Sequence[ObjectSizes], kernel_files: int) -> Footprint:
    """The kernels' objects come first. No kernel calls another, and no function of the runtime calls itself."""
    code = stack = None
    if objects:
        code = sum(each.constant_bytes for each in objects) - weights
        stack = max((frame for each in objects[:kernel_files] for frame in each.frames), default=0)
        stack += sum(frame for each in objects[kernel_files:] for frame in each.frames)
    handles = memory.model_bytes + memory.context_bytes + sum(each.variable_bytes for each in objects)
    return Footprint(weights, code, stack, handles, memory.arena_bytes, memory.outside_bytes)


_Kernels = Mapping[Target, Mapping[str, Source]]
"""Each tier's files by name, from the lowest tier."""
_Library = tuple[bytes, dict[str, bytes]]
"""The main file, and those that go with it by name."""


def _binary(
    kernels: _Kernels, others: Mapping[str, Source], units: TranslationUnits, backend: Backend, file: str
) -> _Library:
    lowest, name, options = backend.target, units.name, units.options
    exports = re.findall(r"\bNAME(_\w+)\(", c_source(backend.api_file, "NAME"))
    exports += ["_context_record", "_context_sizes"] * options.timed
    exports += ["_heap_allocate", "_heap_free"] * (lowest.platform == "wasm32" and not options.freestanding)
    is_static = options.emit == "static"
    link = archive(file, lowest) if is_static else shared_library(file, lowest, [name + each for each in exports])
    sources = [replace(source, name=file) for files in (*kernels.values(), others) for file, source in files.items()]
    outside = read_outside(units.outside_files, lowest)
    library, *extras = build_library(sources, link, lowest, outside, units.compilers)
    return library, dict(zip(link.results[1:], extras, strict=True))


def _project(
    kernels: _Kernels, others: Mapping[str, Source], units: TranslationUnits, backend: Backend, scripts: Sequence[str]
) -> _Library:
    lowest, name, options = backend.target, units.name, units.options
    outside = read_outside(units.outside_files, lowest, portable=True)
    theirs = [*((".c", text.encode(errors="surrogateescape")) for text in outside.sources), *outside.binaries]
    added = {f"{name}_external_{n}{suffix}": content for n, (suffix, content) in enumerate(theirs)}
    archives = [file for file in added if file.endswith(".a")]
    project = print_project(
        name,
        {target: list(files) for target, files in kernels.items()},
        [file for file in (*others, *added) if file not in archives],
        archives,
        libraries=["-pthread"] * (lowest.system == "linux" and not options.freestanding)
        + ["m", *backend.cmake_libraries],
        embedded=f"{name}.weights" if options.embed_weights and not lowest.is_bare_metal else None,
        scripts=scripts,
    )
    ours = {file: source.text.encode() for files in (*kernels.values(), others) for file, source in files.items()}
    return project.encode(), ours | added


def _manifest(tiers: Sequence[Tier], name: str, options: Options) -> Manifest:
    """All but what identifies the files."""
    plan = tiers[0].plan
    growing = [(number, state) for number, state in enumerate(plan.states) if state.axis >= 0]
    before = {state.input: (state.axis, plan.dimensions[state.length].name) for _, state in growing}
    after = {state.output: (state.axis, state.new_length_formula) for _, state in growing}
    return Manifest(
        name,
        options.target,
        tiers[0].target.tier,
        tuple(Dim(d.name, min=d.low, max=d.high, typical=d.typical) for d in plan.dimensions),
        tuple(_tensor(port, before.get(n)) for n, port in enumerate(plan.inputs)),
        tuple(_tensor(port, after.get(n)) for n, port in enumerate(plan.outputs)),
        library_sha256="",
        weights_id="",
        measures_sizes=plan.unknown_count > 0,
        caches=tuple(Cache(n, s.input, s.output, s.axis, plan.dimensions[s.room].name) for n, s in growing),
        platform=tiers[0].target.platform,
        tiers=tuple(tier.target.tier for tier in tiers),
        emit=options.emit,
        embeds_weights=options.embed_weights,
        freestanding=options.freestanding,
        conditional_inputs=tuple(ConditionalInput(*each) for each in plan.conditional_inputs),
        providers=tuple(dict.fromkeys([HOST, *(each.provider for each in plan.host.subgraphs)])) if plan.host else (),
    )


def _tensor(port: Port, filled: tuple[int, str] | None) -> Tensor:
    """Python shows a growing cache by the part that is filled, where C shows its whole buffer."""
    shape = tuple(filled[1] if filled and axis == filled[0] else size for axis, size in enumerate(port.shape))
    return Tensor(port.name, port.dtype.numpy, shape)
