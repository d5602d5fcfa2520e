"""The plan: everything that the C runtime needs to run a model, as flat tables."""

from dataclasses import dataclass
from enum import IntEnum

from tensorkiln.core.dtypes import DType
from tensorkiln.plan.sizes import SizeProgram, Slot
from tensorkiln.plan.weights import WeightPool


class Space(IntEnum):
    """Where a buffer lives, and so what its `Location.index` means."""

    INPUT = 0
    """The number of a model input."""
    OUTPUT = 1
    """The number of a model output."""
    ARENA = 2
    """The slot that holds its byte offset in the workspace."""
    WEIGHTS = 3
    """Its byte offset in the weight pool."""
    DERIVED = 4
    """Its byte offset in the block that `Plan.setup` fills."""


@dataclass(frozen=True)
class Location:
    space: Space
    index: int


@dataclass(frozen=True)
class Call:
    """A step: `function(buffers, sizes, task, scratch)` for each task below `tasks`, in any order."""

    function: str
    buffers: tuple[Location, ...]
    sizes: tuple[Slot, ...]
    tasks: Slot


@dataclass(frozen=True)
class Dimension:
    """A size that the caller passes to prepare."""

    name: str
    low: int
    high: int
    typical: int


@dataclass(frozen=True)
class Port:
    """A model input or output."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]
    """For an input, each string names a `Dimension`. For an output, it is a formula to show to users."""
    slots: tuple[Slot, ...]


@dataclass(frozen=True)
class Requirement:
    """Prepare refuses dimensions for which the slot is negative."""

    slot: Slot
    message: str


@dataclass(frozen=True)
class Check:
    """A run fails if this byte of the arena is zero after the last step."""

    passed: Location
    message: str


@dataclass(frozen=True)
class Plan:
    dimensions: tuple[Dimension, ...]
    sizes: SizeProgram
    requirements: tuple[Requirement, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    setup: tuple[Call, ...]
    """Run once, when the model is opened. They use no scratch, and only constant slots."""
    steps: tuple[Call, ...]
    checks: tuple[Check, ...]
    arena_bytes: Slot
    scratch_bytes: Slot
    """What each thread needs beside the arena."""
    derived_bytes: int
    weights: WeightPool
