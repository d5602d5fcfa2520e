"""Steps and actions as the sequencer gathers them, before the arena is laid out."""

from dataclasses import dataclass

from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives.offloaded import Offloaded
from tensorkiln.plan.arena import Allocation
from tensorkiln.plan.kernels import CompiledGroup, Routine
from tensorkiln.plan.plan import Action, Location

Place = Location | Allocation
"""An allocation gets its location once all lifetimes are known."""


@dataclass(frozen=True)
class Step:
    routine: Routine
    places: tuple[Place, ...]
    group: CompiledGroup


@dataclass(frozen=True)
class PendingAction:
    action: Action
    source: Place | None
    destination: Place | None
    counter: Place | None


@dataclass(frozen=True)
class PendingSubgraph:
    node: Value
    op: Offloaded
    offset: int
    operands: tuple[Place, ...]
    results: tuple[Place, ...]
