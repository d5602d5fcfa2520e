"""A lowered function as a GPU runs it: each task is a block of threads.

The threads share the iterations of each thread loop, and all of them run the loops around it. So a buffer that is
declared outside every thread loop is shared, and a barrier must part the statements that pass data through it.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import accumulate

from tensorkiln.core.symbolic import highest, index, round_up
from tensorkiln.kernel.block_program import WIDEST_ACCESS_BYTES
from tensorkiln.kernel.schedule import ScheduleError
from tensorkiln.kernel.statements import (
    AWAIT_EARLIER_KERNELS,
    Allocate,
    Barrier,
    Block,
    Buffer,
    For,
    Function,
    If,
    Let,
    LoopKind,
    Statement,
    Store,
    read_buffers,
    statements_in,
    with_blocks,
)
from tensorkiln.kernel.verify import verified

MOST_THREADS = 256
"""What phones' GPUs allow in a block."""
MOST_SHARED_BYTES = 32 << 10
"""The least that OpenCL promises."""


@dataclass
class _Unsynchronised:
    """What threads have touched since the last barrier."""

    read: set[Buffer] = field(default_factory=set)
    written: set[Buffer] = field(default_factory=set)

    def copy(self) -> _Unsynchronised:
        return _Unsynchronised(set(self.read), set(self.written))

    def include(self, other: _Unsynchronised) -> None:
        self.read |= other.read
        self.written |= other.written


def for_threads(function: Function) -> Function:
    if function.threads:
        return function  # A block program has placed its own barriers.
    for statement in statements_in(function.body):
        if isinstance(statement, Allocate) and not isinstance(statement.buffer.size, int):
            raise ScheduleError(f"on a GPU, the part of {statement.buffer.name} in a loop must have a fixed size")
    loops = _thread_loops(function.body)
    if nested := [inner for loop in loops for inner in _thread_loops(loop.body)]:
        raise ScheduleError(f"the thread loop {nested[0].variable.name} is inside another; fuse the two")
    shared: list[Buffer] = []
    body = _synchronised(function.body, {function.buffers[-1]}, shared, _Unsynchronised())
    sizes = (highest(round_up(buffer.size * buffer.dtype.bytes, WIDEST_ACCESS_BYTES)) for buffer in shared)
    *offsets, size = accumulate(sizes, initial=0)
    if size > MOST_SHARED_BYTES:
        names = ", ".join(buffer.name for buffer in shared)
        raise ScheduleError(f"{names} take {size} bytes of shared memory, and a block has {MOST_SHARED_BYTES}")
    body = (*map(Allocate, shared, offsets), AWAIT_EARLIER_KERNELS, *body)
    threads = min(max((highest(loop.extent) for loop in loops), default=1), MOST_THREADS)
    return verified(replace(function, body=body, scratch_bytes=size, threads=max(threads, 1)))


def _thread_loops(block: Block) -> list[For]:
    return [each for each in statements_in(block) if isinstance(each, For) and each.kind == LoopKind.THREAD]


def _synchronised(block: Block, seen_by_all: set[Buffer], shared: list[Buffer], pending: _Unsynchronised) -> Block:
    result: list[Statement] = []
    for statement in block:
        is_threads = isinstance(statement, For) and statement.kind == LoopKind.THREAD
        if isinstance(statement, Let):
            result.append(statement)
        elif isinstance(statement, Allocate):
            shared.append(statement.buffer)
            seen_by_all.add(statement.buffer)
        elif is_threads or not _thread_loops((statement,)):
            stores = (each for each in statements_in((statement,)) if isinstance(each, Store))
            read, written = read_buffers((statement,)) & seen_by_all, {each.buffer for each in stores} & seen_by_all
            if written & (pending.read | pending.written) or read & pending.written:
                result.append(_barrier(pending))
            pending.include(_Unsynchronised(read, written))
            own = _in_registers((statement,))
            result += own if is_threads else [For(index("first", 1), 1, LoopKind.THREAD, 1, own)]
        elif isinstance(statement, For):
            inside = pending.copy()
            body = _synchronised(statement.body, seen_by_all, shared, inside)
            result.append(replace(statement, body=(*body, Barrier()) if inside.read or inside.written else body))
        else:
            assert isinstance(statement, If)
            states = pending.copy(), pending.copy()
            sides = zip((statement.then, statement.otherwise), states, strict=True)
            then, otherwise = (_synchronised(side, seen_by_all, shared, state) for side, state in sides)
            result.append(replace(statement, then=then, otherwise=otherwise))
            for state in states:
                pending.include(state)
    return tuple(result)


def _in_registers(block: Block) -> Block:
    """The scratch is shared, so what one thread allocates must not go there, however large."""
    return tuple(
        replace(each, scratch_offset=None) if isinstance(each, Allocate) else with_blocks(each, _in_registers)
        for each in block
    )


def _barrier(pending: _Unsynchronised) -> Barrier:
    pending.read.clear()
    pending.written.clear()
    return Barrier()
