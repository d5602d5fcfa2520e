"""Loop nests for a microcontroller, which has little flash for code and less stack."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tensorkiln.core.symbolic import Size, largest, round_up
from tensorkiln.kernel.expr import Operation, walk
from tensorkiln.kernel.statements import Allocate, Block, For, Function, LoopKind, Store, statements_in, with_blocks

_MOST_UNROLLED_OPERATIONS = 6
"""A microkernel's term has fewer. An epilogue that requantises has dozens, and runs once for many terms."""
_MOST_STACK_BYTES = 128
"""A tile of accumulators, which the C compiler moves to registers."""


def compacted(function: Function) -> Function:
    """With only cheap statements unrolled, and with all but the smallest buffers in scratch."""
    ends = [function.scratch_bytes]

    def compact(block: Block, used: Size) -> Block:
        result = []
        for statement in block:
            if isinstance(statement, For) and statement.kind.is_unrolled and _is_long(statement.body):
                statement = replace(statement, kind=LoopKind.SERIAL, width=1)
            elif isinstance(statement, Allocate) and statement.scratch_offset is None:
                size = statement.buffer.size * statement.buffer.dtype.bytes
                if isinstance(size, int) and size > _MOST_STACK_BYTES:
                    statement, used = replace(statement, scratch_offset=used), used + round_up(size, 8)
                    ends.append(used)
            result.append(with_blocks(statement, partial(compact, used=used)))
        return tuple(result)

    body = compact(function.body, function.scratch_bytes)
    return replace(function, body=body, scratch_bytes=largest(ends))


def _is_long(block: Block) -> bool:
    values = (statement.value for statement in statements_in(block) if isinstance(statement, Store))
    return any(sum(isinstance(node, Operation) for node in walk(x)) > _MOST_UNROLLED_OPERATIONS for x in values)
