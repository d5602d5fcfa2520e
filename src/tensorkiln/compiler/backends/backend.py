"""The interface of a back end, in the order in which the pipeline uses it.

A warm compile makes no kernel, and would spend a tenth of its time importing the schedules and the printers. So the
methods that need those import them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tensorkiln.codegen.tiers import Tier
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.translation_units import TranslationUnits
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.core.target import Target
from tensorkiln.core.techniques import Technique
from tensorkiln.fusion.group import Group
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.rewrite import NearMiss
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.statements import Function
from tensorkiln.passes.pipeline import Pass
from tensorkiln.plan.kernels import CompiledKernel
from tensorkiln.toolchain.build import Source

if TYPE_CHECKING:
    from tensorkiln.codegen.functions import CFunction
    from tensorkiln.schedules.family import KernelFamily
    from tensorkiln.selection.candidates import Candidate, ScheduledKernel
    from tensorkiln.selection.operands import Operands


class LibraryCode(NamedTuple):
    kernels: Mapping[Target, Mapping[str, Source]]
    """Each tier's C files by name, from the lowest tier."""
    runtime: str
    tables: str


@dataclass(frozen=True)
class Backend(ABC):
    target: Target
    techniques: ClassVar[frozenset[Technique]]
    header_marks: ClassVar[tuple[str, ...]] = ()
    """The header defines NAME_ and each of these."""
    cmake_libraries: ClassVar[tuple[str, ...]] = ()
    has_accelerator: ClassVar[bool] = False
    """Its kernels run on hardware other than the CPU, whose name, timers and limits only its driver knows."""

    def check_options(self, options: Options) -> None:
        """Refuse those that it cannot honour."""
        if options.offload and self.target.device != "cuda":
            raise UnsupportedError(f"offload to {options.offload[0]} needs the target cuda, not {options.target}")

    @abstractmethod
    def precision_passes(self, options: Options) -> Sequence[Pass]:
        """Those that choose the arithmetic of products, after all the others."""

    def stores_halves(self, options: Options) -> bool:
        """Whether the file holds the large float32 weights as float16, to be widened when the model opens."""
        return options.weights == "float16"

    @property
    def integer_bands(self) -> bool:
        """Whether an integer pointwise layer is to share a kernel with the window after it."""
        return False

    def legalize(self, graph: Graph) -> None:  # noqa: B027 (most graphs suit a CPU as they are)
        """Rewrite or refuse what it cannot run, after the passes."""

    def split_groups(self, groups: Sequence[Group]) -> Sequence[Group]:
        """Those that are too large for one of its kernels."""
        return groups

    def choose_sides(self, graph: Graph, groups: Sequence[Group]) -> tuple[Sequence[Group], list[NearMiss]]:
        """Give the host those that an accelerator cannot run, or should not, and say why."""
        return groups, []

    def needs_host(self, graph: Graph, groups: Sequence[Group]) -> bool:
        """Whether the plan has two sides."""
        return False

    @abstractmethod
    def families(self, operands: Operands, techniques: Set[Technique]) -> Iterable[KernelFamily[Any]]: ...

    def candidates(self, operands: Operands, techniques: Set[Technique]) -> list[Candidate]:
        from tensorkiln.selection.candidates import candidates_of

        return list(candidates_of(self.families(operands, techniques)))

    def last_resort(self, operands: Operands) -> Iterator[KernelFamily[Any]]:
        """Slower families that assume less, for a group whose candidates all fail. Tuning does not see them."""
        return iter(())

    def schedule(
        self, group: Group, techniques: Set[Technique], label: str | None, layouts: Mapping[int, Layout]
    ) -> list[ScheduledKernel]:
        from tensorkiln.selection.candidates import candidates_of, schedule_group
        from tensorkiln.selection.operands import Operands

        operands = Operands(group)
        options, last_resort = self.candidates(operands, techniques), candidates_of(self.last_resort(operands))
        return schedule_group(operands, options, last_resort, label, layouts, self.finish_function)

    def finish_function(self, function: Function) -> Function:
        """Its own transformations of a loop nest."""
        return function

    @abstractmethod
    def print_function(self, function: Function, family: str) -> CFunction: ...

    def check_kernel(self, group: Group, kernel: CompiledKernel) -> None:  # noqa: B027 (a CPU takes any)
        """Refuse one that passes a limit of the hardware."""

    @property
    @abstractmethod
    def prelude(self) -> str:
        """What goes above its kernels."""

    def start(self, units: TranslationUnits, functions: Mapping[str, str]) -> None:  # noqa: B027 (it may wait)
        """It may begin to compile functions that its tier is sure to have, while later kernels are being made."""

    @property
    @abstractmethod
    def api_file(self) -> str:
        """The runtime's file that declares the library's functions."""

    @abstractmethod
    def library_code(self, tiers: Sequence[Tier], units: TranslationUnits, layout: bytes) -> LibraryCode:
        """`tiers` start with the lowest, and `layout` identifies how they read the weights."""
