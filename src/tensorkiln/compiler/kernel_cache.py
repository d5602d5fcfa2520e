"""A compiled kernel for each fused group. Equal groups share one, and the cache keeps it for later compiles."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tensorkiln.compiler.backends.backend import Backend
from tensorkiln.core.dtypes import I8, U8
from tensorkiln.core.progress import Progress
from tensorkiln.core.symbolic import typical
from tensorkiln.core.techniques import Technique
from tensorkiln.core.verifying import blaming, is_verifying
from tensorkiln.fusion.group import Group
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.statements import Function
from tensorkiln.ops.primitives.attention import RoundableAttention
from tensorkiln.ops.primitives.byte_blocks import ByteMatMul
from tensorkiln.ops.primitives.custom import External
from tensorkiln.ops.primitives.scaled import ScaledLayer
from tensorkiln.plan.kernels import CompiledGroup, CompiledKernel
from tensorkiln.toolchain.cache import Cache, key_of

_WORTH_SHARING_BYTES = 1 << 20
_KERNEL_MAKERS = (
    "core",
    "kernel",
    "ops",
    "algorithms",
    "fusion",
    "schedules",
    "selection",
    "plan",
    "codegen",
    "compiler/backends",
)


@dataclass(frozen=True)
class KernelCompiler:
    backend: Backend
    techniques: frozenset[Technique]
    choices: Mapping[str, str]
    """A candidate's label by group key. Other groups get the candidate with the lowest estimate."""
    progress: Progress = field(default_factory=Progress)
    announce: Callable[[CompiledGroup], None] = lambda _: None
    """Hears of a kernel as soon as it is sure to be used, so that its C can compile while the rest are made."""
    _compiled: dict[str, CompiledKernel] = field(default_factory=dict, init=False)

    def compile(self, groups: Sequence[Group]) -> list[CompiledGroup]:
        compiled = []
        for group in groups:
            compiled.append(self._compile(group, {}))
            if not _large_plain_weights(compiled[-1]):
                self.announce(compiled[-1])
        # So that a large weight is stored once, a kernel with no layout of its own for it reads it in another's.
        packed = {
            value.op: operand.layout
            for each in compiled
            for operand, value in each.arguments.items()
            if value.data is not None
            and operand.layout
            and operand.layout.panel_axis is not None
            and typical(operand.bytes) >= _WORTH_SHARING_BYTES
        }
        for place, each in enumerate(compiled):
            plain = [x for x in _large_plain_weights(each) if x.op in packed]
            if plain and not isinstance(each.group.output.op, External):
                compiled[place] = self._compile(each.group, {each.group.inputs.index(x): packed[x.op] for x in plain})
        return compiled

    def compile_like(self, lead: Sequence[CompiledGroup]) -> list[CompiledGroup]:
        """The same groups for this tier, reading each weight as the lead's kernels do, so that it is stored once."""
        compiled = []
        for each in lead:
            compiled.append(self._compile(each.group, each.weight_layouts))
            self.announce(compiled[-1])
        return compiled

    def extend(self, lower: Sequence[CompiledGroup]) -> list[CompiledGroup]:
        """The same for a tier that adds only narrow products to another, where most kernels stay as they are."""
        return [self._compile(each.group, each.weight_layouts) if _is_narrow(each.group) else each for each in lower]

    def loop_nests(self, compiled: Sequence[CompiledGroup]) -> str:
        """The lowered form of each kernel, as text. The cache does not keep it, so it is made again."""
        from tensorkiln.kernel.printer import format_functions

        names: dict[Function, str] = {}
        for each in {tuple(x.symbol for x in each.kernel.routines): each for each in compiled}.values():
            kernel = each.kernel
            if isinstance(each.group.output.op, External):
                continue
            variants = self.backend.schedule(each.group.template, self.techniques, kernel.label, each.weight_layouts)
            functions = [function for variant in variants for function in variant.kernel.functions]
            names |= {function: routine.symbol for function, routine in zip(functions, kernel.routines, strict=True)}
        return format_functions(names)

    def _compile(self, group: Group, layouts: Mapping[int, Layout]) -> CompiledGroup:
        label = self.choices.get(group.key)
        techniques = sorted(technique.value for technique in self.techniques)
        # A kernel that was cached with the verifier off has not been verified.
        settings = (self.backend.target, group.provider, techniques, label, layouts, is_verifying())
        key = key_of(_compiler_identity(), group.key, repr(settings))
        if key not in self._compiled:
            main = group.anchor or group.output
            name = next(iter(main.origins), main.op.name)
            with self.progress.piece("kernel", name) as facts, blaming(f"the kernel for {name}"):
                if stored := Cache.default().get(key):
                    # The cache also supplies the machine code that is about to run, so it is trusted already.
                    kernel = pickle.loads(stored)
                else:
                    kernel = self._make(group.template, label, layouts)
                    Cache.default().put(key, pickle.dumps(kernel))
                characters = sum(len(routine.source) for routine in kernel.routines)
                facts.update(
                    cached=bool(stored), tier=self.backend.target.tier, schedule=kernel.label, characters=characters
                )
            self.backend.check_kernel(group, kernel)
            self._compiled[key] = kernel
        return CompiledGroup(group, self._compiled[key].bound(group.bindings))

    def _make(self, group: Group, label: str | None, layouts: Mapping[int, Layout]) -> CompiledKernel:
        # Imported here, because a warm compile needs neither and would spend a tenth of its time on them.
        from tensorkiln.codegen.cpu.external import external_kernel
        from tensorkiln.codegen.routines import compile_kernel

        if isinstance(op := group.output.op, External):
            return external_kernel(group, op)
        return compile_kernel(
            group, self.backend.schedule(group, self.techniques, label, layouts), self.backend.print_function
        )


def _large_plain_weights(compiled: CompiledGroup) -> list[Value]:
    return [
        value
        for operand, value in compiled.arguments.items()
        if operand.layout == Layout.row_major(value.rank) and typical(operand.bytes) >= _WORTH_SHARING_BYTES
    ]


def _is_narrow(group: Group) -> bool:
    has_bytes = any(value.dtype in (I8, U8) for value in (*group.inputs, *group.members))
    return has_bytes or any(
        isinstance(value.op, ScaledLayer | ByteMatMul | RoundableAttention) for value in group.members
    )


@cache
def _compiler_identity() -> str:
    """A hash of the code that makes kernels, so that no other version's are ever reused."""
    files = (file for folder in _KERNEL_MAKERS for file in sorted((Path(__file__).parents[1] / folder).rglob("*.py")))
    return key_of(*(file.read_text(encoding="utf-8") for file in files))
