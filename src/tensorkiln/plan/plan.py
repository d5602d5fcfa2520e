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
    on_host: bool = False
    """In the CPU's memory, although the target is a GPU. That side has only an arena and weights."""

    def __str__(self) -> str:
        return f"{'host ' * self.on_host}{self.space.name.lower()} {self.index}"


@dataclass(frozen=True)
class Call:
    """A step of the plan: `function(buffers, sizes, task, scratch)` for each task below `tasks`, in any order."""

    function: str
    buffers: tuple[Location, ...]
    sizes: tuple[Slot, ...]
    tasks: Slot

    @property
    def on_host(self) -> bool:
        return any(buffer.on_host for buffer in self.buffers)


@dataclass(frozen=True)
class Dimension:
    """A size that the caller passes to prepare."""

    name: str
    low: int
    high: int
    typical: int
    is_capacity: bool = False
    """It is no input's size, but a bound on one that depends on the data."""


@dataclass(frozen=True)
class Port:
    """A model input or output."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]
    """For an input, each string names a `Dimension`. For an output, it is a formula to show to users."""
    slots: tuple[Slot, ...]
    reserved: tuple[Slot, ...] | None = None
    """The shape to make room for, where `slots` depend on the data."""


@dataclass(frozen=True)
class State:
    """An input and an output, by number, that share a buffer. The rest is for one that grows along an axis."""

    input: int
    output: int
    axis: int = -1
    length: int = -1
    """The dimension that says how much is filled before a run."""
    room: int = -1
    new_length: Slot = 0
    new_length_formula: str = ""


@dataclass(frozen=True)
class Requirement:
    """Prepare refuses dimensions for which the slot is negative."""

    slot: Slot
    message: str


class Verb(IntEnum):
    RUN = 0
    """The steps from `a` up to `b`, which are all on one side."""
    CHECK = 1
    """Fail if the byte at `source` is zero."""
    REQUIRE = 2
    """Fail if slot `a` is negative."""
    MEASURE = 3
    """Set `unknown` to the int64 at `source`, which must lie from slot `a` to slot `b`, and recompute the sizes."""
    JUMP = 4
    """Go on at action `a`."""
    JUMP_UNLESS = 5
    """The same, if the byte at `source` is zero."""
    COPY = 6
    """As many bytes as slot `a` says. From one side to the other, that is a transfer."""
    APPEND = 7
    """Copy likewise, to the place that the int64 at `counter` numbers. There is room for slot `b` of them."""
    RESERVE = 8
    """Ask for more of `capacity` if slot `a` is beyond it."""
    OFFLOAD = 9
    """Have its provider run the subgraph with the number `a`."""


NOWHERE = Location(Space.WEIGHTS, 0)


@dataclass(frozen=True)
class Action:
    """What the calling thread does. A model with no branch, loop or run-time check has a single RUN."""

    verb: Verb
    a: int = 0
    b: int = 0
    capacity: int = -1
    """The dimension to ask more of when there is no room."""
    unknown: int = -1
    """Unknowns are numbered after the dimensions."""
    message: str = ""
    source: Location = NOWHERE
    destination: Location = NOWHERE
    counter: Location = NOWHERE

    @property
    def is_transfer(self) -> bool:
        return self.verb in (Verb.COPY, Verb.APPEND) and self.source.on_host != self.destination.on_host


@dataclass(frozen=True)
class Subgraph:
    """What a provider runs in the GPU's stream."""

    provider: str
    code: bytes
    offset: int
    """Of the code, in the host's weights."""
    buffers: tuple[Location, ...]
    """Its operands, and then its results."""
    sizes: tuple[Slot, ...]
    result_bytes: Slot
    """Of all its results. Where that is 0, the provider is not called."""


@dataclass(frozen=True)
class HostSide:
    """What a plan for a GPU has besides, if the CPU runs some of its steps or takes decisions between them."""

    arena_bytes: Slot
    weights_offset: int
    """Where the host's weights start in the pool. The GPU gets only those before."""
    subgraphs: tuple[Subgraph, ...]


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
    actions: tuple[Action, ...]
    arena_bytes: Slot
    scratch_bytes: Slot
    """What each thread needs beside the arena."""
    derived_bytes: int
    weights: WeightPool
    unknown_count: int = 0
    states: tuple[State, ...] = ()
    conditional_inputs: tuple[tuple[int, int, bool], ...] = ()
    """Each input that only one side of a branch reads, the input that decides, and its value for that side."""
    port_offsets: tuple[tuple[Location, int], ...] = ()
    """The inputs and outputs that the arena has room for, each with the offset where a caller may put it."""
    host: HostSide | None = None
