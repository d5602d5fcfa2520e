"""Faults planted in loop nests. That sound nests pass is shown by every other test, since the verifier is on in all."""

from dataclasses import replace

import pytest

from models import parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.core.dtypes import F32, I32
from tensorkiln.core.gpu import PHONE
from tensorkiln.core.symbolic import index, symbol
from tensorkiln.kernel import lowering
from tensorkiln.kernel.algorithm import Tensor
from tensorkiln.kernel.block_program import BlockProgram
from tensorkiln.kernel.expr import Load, Opcode, Operation, constant, guard
from tensorkiln.kernel.statements import (
    Allocate,
    Barrier,
    Buffer,
    For,
    Function,
    If,
    Intrinsic,
    Let,
    LoopKind,
    Prefetch,
    Store,
    with_blocks,
)
from tensorkiln.kernel.tuples import tuple_of
from tensorkiln.kernel.verify import verify

X, Y, A, B = (Buffer(name, F32, 16, is_padded=False) for name in "xyab")
TASK, AT, OTHER, N = index("task", 2), index("at", 8), index("other", 8), symbol("n", 0, 100, 10)
ZERO = constant(F32, 0)
PAIRS = replace(A, planes=2)


def function(*body, threads=0):
    return Function((X, Y), (N,), TASK, 2, 128, body, threads)


def loop(*body, kind=LoopKind.SERIAL, width=1, over=AT):
    return For(over, 8, kind, width, body)


def threads(*body, over=AT):
    return loop(*body, kind=LoopKind.THREAD, over=over)


def read(buffer, offset):
    return Load(F32, buffer, offset)


COPY = Store(Y, 8 * TASK + AT, read(X, 8 * TASK + AT))
FAULTS = {
    "the symbol at is out of scope": function(loop(COPY), COPY),
    "the symbol other is out of scope": function(If((), (Let(OTHER, 0),)), Store(Y, OTHER, ZERO)),
    "at is defined again": function(loop(loop(COPY))),
    "the buffer a is out of scope": function(loop(Allocate(A, None)), Store(Y, 0, read(A, 0))),
    "a is allocated again": function(Allocate(A, None), Allocate(A, None)),
    "on the stack, with a size of n": function(Allocate(replace(A, size=N), None)),
    "x is prefetched, and has no cursor": function(Prefetch(X, 64)),
    "y holds f32, and is given i32": function(Store(Y, 0, constant(I32, 0))),
    "y holds 1 values, and is given 2": function(Store(Y, 0, tuple_of(ZERO, ZERO))),
    "a tuple is used as one value": function(Store(Y, 0, -tuple_of(ZERO, ZERO))),
    "reaches element 16, and a has 16": function(Allocate(PAIRS, None), Store(PAIRS, 8, tuple_of(ZERO, ZERO))),
    "x holds f32, and is read as i32": function(Store(Y, 0, Load(I32, X, 0).cast(F32))),
    "add has operands of the types f32, i32": function(
        Store(Y, 0, Operation(Opcode.ADD, F32, (ZERO, constant(I32, 0))))
    ),
    "a read of t was not lowered": function(Store(Y, 0, Tensor("t", F32, (4,))[0])),
    "x is read-only": function(Store(X, 0, ZERO)),
    "is not one store": function(loop(COPY, COPY, kind=LoopKind.VECTOR, width=8)),
    "12 lanes": function(loop(COPY, kind=LoopKind.VECTOR, width=12)),
    "past its width of 4": function(loop(COPY, kind=LoopKind.UNROLLED, width=4)),
    "the parallel loop at is inside a task": function(loop(COPY, kind=LoopKind.PARALLEL)),
    "reaches element 16, and y has 16": function(loop(replace(COPY, offset=COPY.offset + 1))),
    "reaches element -1, and x has 16": function(loop(Store(Y, AT, read(X, AT - 1)))),
    "reaches element 16, and x has 16": function(loop(Store(Y, AT, guard([AT - 1], read(X, AT + 9), 0)))),
    "b overlaps a, which is live": function(Allocate(A, 0), Allocate(B, 60)),
    "a ends at byte 132 of a scratch of 128": function(Allocate(A, 68)),
    "a barrier is in a function for a CPU": function(Barrier()),
    "only some threads may reach it": function(threads(Let(OTHER, AT), If((3 - OTHER,), (Barrier(),))), threads=8),
    "the thread loop other is inside another": function(threads(threads(over=OTHER)), threads=8),
    "read-only, and is written": function(Intrinsic("copy", (4,), (read(X, 0), read(Y, 0))), threads=8),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_planted_fault_is_found(message):
    with pytest.raises(AssertionError, match=message):
        verify(FAULTS[message])


def test_what_a_predicate_protects_or_a_scope_has_ended_is_no_fault():
    guarded = Store(Y, AT, guard([AT - 1], read(X, AT - 1), 0))
    skipped = If((6 - AT,), (Store(Y, AT + 9, ZERO),))
    undecided = If((N - AT,), (Store(Y, AT + 9, ZERO),))
    verify(function(loop(Allocate(A, 0), guarded, skipped, undecided), loop(Allocate(B, 0), COPY)))


@pytest.mark.parametrize(("waits", "reads_again"), [(True, False), (False, False), (True, True)])
def test_a_block_program_may_reuse_shared_memory_only_when_all_threads_are_done_with_it(waits, reads_again):
    program = BlockProgram(PHONE, 8, {"block": 2})
    first = program.shared("first", F32, 8)
    program.store(first[program.thread], ZERO)
    program.emit(*[Barrier()] * waits)
    program.free_shared()
    second = program.shared("second", F32, 8)
    program.store(second[program.thread], first[0] if reads_again else ZERO)
    built = Function((Y,), (), program.task, program.tasks, program.shared_bytes, program.body, program.threads)
    if waits and not reads_again:
        verify(built)
    else:
        with pytest.raises(AssertionError, match="second overlaps first, which is live"):
            verify(built)


def off_by_one(block):
    return tuple(replace(x, offset=x.offset + 1) if isinstance(x, Store) else with_blocks(x, off_by_one) for x in block)


def test_a_compile_blames_the_kernel_even_if_it_was_cached_unverified(monkeypatch, tmp_path):
    model = parse("(float[4] x) => (float[4] y) { y = Neg(x) }")
    model.graph.node[0].name = "minus"
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(lowering, "products_first", off_by_one)
    monkeypatch.delenv("TENSORKILN_VERIFY")
    compile_model(model, Options(emit="source"))
    monkeypatch.setenv("TENSORKILN_VERIFY", "1")
    with pytest.raises(AssertionError, match=r"the kernel for minus: .*map.* reaches element 4"):
        compile_model(model, Options(emit="source"))
