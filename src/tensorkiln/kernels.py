"""A compiled kernel for each fused group. Equal groups share one, and the cache keeps it for later compiles."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tensorkiln.core.dtypes import I8, U8
from tensorkiln.core.symbolic import typical
from tensorkiln.core.target import Target
from tensorkiln.core.techniques import Technique
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.statements import Function
from tensorkiln.ops.custom import External
from tensorkiln.ops.group import Group
from tensorkiln.plan.kernels import CompiledGroup, CompiledKernel
from tensorkiln.toolchain.cache import Cache, key_of

_WORTH_SHARING_BYTES = 1 << 20
_KERNEL_MAKERS = ("core", "kernel", "ops", "schedules", "lower", "plan", "codegen")


@dataclass(frozen=True)
class KernelCompiler:
    target: Target
    techniques: frozenset[Technique]
    choices: Mapping[str, str]
    """A candidate's label by group key. Other groups get the candidate with the lowest estimate."""
    _compiled: dict[str, CompiledKernel] = field(default_factory=dict, init=False)

    def compile(self, groups: Sequence[Group]) -> list[CompiledGroup]:
        compiled = [self._compile(group, {}) for group in groups]
        # So that a large weight is stored once, a kernel with no layout of its own for it reads it in another's.
        packed = {
            value: operand.layout
            for each in compiled
            for operand, value in each.arguments.items()
            if operand.layout
            and operand.layout.panel_axis is not None
            and typical(operand.bytes) >= _WORTH_SHARING_BYTES
        }
        for place, each in enumerate(compiled):
            plain = [
                x for operand, x in each.arguments.items() if x in packed and operand.layout == Layout.row_major(x.rank)
            ]
            if plain and not isinstance(each.group.output.op, External):
                compiled[place] = self._compile(each.group, {each.group.inputs.index(x): packed[x] for x in plain})
        return compiled

    def compile_like(self, lead: Sequence[CompiledGroup]) -> list[CompiledGroup]:
        """The same groups for this tier, reading each weight as the lead's kernels do, so that it is stored once."""
        return [self._compile(each.group, each.weight_layouts) for each in lead]

    def extend(self, lower: Sequence[CompiledGroup]) -> list[CompiledGroup]:
        """The same for a tier that adds only products of bytes to another, where most kernels stay as they are."""
        return [self._compile(each.group, each.weight_layouts) if _has_bytes(each.group) else each for each in lower]

    def loop_nests(self, compiled: Sequence[CompiledGroup]) -> str:
        """The lowered form of each kernel, as text. The cache does not keep it, so it is made again."""
        from tensorkiln.kernel.printer import format_functions
        from tensorkiln.lower.groups import schedule_group

        names: dict[Function, str] = {}
        for kernel, each in {each.kernel: each for each in compiled}.items():
            if isinstance(each.group.output.op, External):
                continue
            variants = schedule_group(each.group, self.target, self.techniques, kernel.label, each.weight_layouts)
            functions = [function for variant in variants for function in variant.kernel.functions]
            names |= {function: routine.symbol for function, routine in zip(functions, kernel.routines, strict=True)}
        return format_functions(names)

    def _compile(self, group: Group, layouts: Mapping[int, Layout]) -> CompiledGroup:
        label, store = self.choices.get(group.key), Cache.default()
        techniques = sorted(technique.value for technique in self.techniques)
        key = key_of(_compiler_identity(), group.key, repr((self.target, techniques, label, layouts)))
        if key not in self._compiled:
            if stored := store.get(key):
                # The cache also supplies the machine code that is about to run, so it is trusted already.
                self._compiled[key] = pickle.loads(stored)
            else:
                # Imported here, because a warm compile needs neither and would spend a tenth of its time on them.
                from tensorkiln.codegen.external import external_kernel
                from tensorkiln.codegen.routines import compile_kernel
                from tensorkiln.lower.groups import schedule_group

                if isinstance(op := group.output.op, External):
                    self._compiled[key] = external_kernel(group, op)
                else:
                    scheduled = schedule_group(group, self.target, self.techniques, label, layouts)
                    self._compiled[key] = compile_kernel(group.key, scheduled)
                store.put(key, pickle.dumps(self._compiled[key]))
        return CompiledGroup(group, self._compiled[key])


def _has_bytes(group: Group) -> bool:
    return any(value.dtype in (I8, U8) for value in (*group.inputs, *group.members))


@cache
def _compiler_identity() -> str:
    """A hash of the code that makes kernels, so that no other version's are ever reused."""
    files = (file for folder in _KERNEL_MAKERS for file in sorted((Path(__file__).parent / folder).glob("*.py")))
    return key_of(*(file.read_text(encoding="utf-8") for file in files))
