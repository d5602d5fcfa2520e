"""What block programs share beside tiles: totals across threads, and loads that start early."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from tensorkiln.core.symbolic import Symbol
from tensorkiln.kernel.algorithm import Monoid
from tensorkiln.kernel.block_program import Array, BlockProgram
from tensorkiln.kernel.builtins import Builtin, shuffled
from tensorkiln.kernel.expr import Expr, Load, Operation, Read, transform, walk
from tensorkiln.kernel.matrix_instructions import LANES
from tensorkiln.kernel.statements import Barrier
from tensorkiln.kernel.tuples import Tuple, each_part

_WIDEST_FAN = 16


def all_reduce(program: BlockProgram, reducer: Monoid, totals: Array, count: int, stride: int = 1) -> None:
    """Combine these registers over each group of `count` threads that are `stride` apart. All get the result.

    Both numbers are powers of two, and every thread of the block must come here.
    """
    end = stride * count
    while program.gpu.has_warps and stride < min(end, LANES):
        _through_shuffles(program, reducer, totals, stride)
        stride *= 2
    while stride < end:
        fan = min(end // stride, _WIDEST_FAN)
        _through_shared_memory(program, reducer, totals, fan, stride)
        stride *= fan


def _through_shuffles(program: BlockProgram, reducer: Monoid, totals: Array, distance: int) -> None:
    own = totals.value(*totals.axes)
    program.assign(totals, lambda *_: reducer.combine(own, each_part(partial(shuffled, distance=distance), own)))


def _through_shared_memory(program: BlockProgram, reducer: Monoid, totals: Array, fan: int, stride: int) -> None:
    thread, own, buffer = program.thread, totals.axes, totals.buffer
    posted = program.shared(f"{buffer.name}.posted", buffer.dtype, *totals.shape, program.threads, planes=buffer.planes)
    with program.unrolled(*own):
        program.store(posted[*own, thread], totals.value(*own))
    program.emit(Barrier())
    first = thread // (stride * fan) * (stride * fan) + thread % stride
    terms = [posted.value(*own, first + n * stride) for n in range(fan)]
    program.assign(totals, lambda *_: reduce(reducer.combine, terms))


def preloaded(
    program: BlockProgram, formulas: Sequence[Expr], axes: Sequence[Symbol], only_weights: bool = False
) -> list[Expr]:
    """Evaluates now, into registers and at every value of the axes, the parts of these formulas that come from memory.

    The C compiler moves no load above a barrier or a store, and one that waits its turn costs a trip to memory.
    The last axis is the lane of a vector. Returns the formulas with those registers in place of the parts.
    """
    is_ready: dict[Expr, bool] = {}
    reads_memory: dict[Expr, bool] = {}
    for node in walk(*formulas):
        is_memory = isinstance(node, Load) and not node.buffer.is_in_registers
        must_wait = isinstance(node, Load) and is_memory and only_weights and not node.buffer.is_constant
        has_no_register = isinstance(node, Read | Tuple)
        is_ready[node] = not (has_no_register or must_wait) and all(map(is_ready.__getitem__, node.children))
        reads_memory[node] = is_memory or any(map(reads_memory.__getitem__, node.children))

    def is_taken_apart(node: Expr) -> bool:
        return isinstance(node, Operation | Builtin | Tuple) and not is_ready[node]

    held: dict[Expr, Expr] = {}
    for node in walk(*formulas, enter=is_taken_apart):
        if is_ready[node] and reads_memory[node]:
            own = [axis for axis in axes if axis in node.symbols]
            registers = program.registers("preloaded", node.dtype, *(axis.highest + 1 for axis in own))
            lane = own[-1] if own and own[-1] is axes[-1] else None
            with program.unrolled(*(axis for axis in own if axis is not lane)):
                program.store(registers[own], node, lane)
            held[node] = registers[own]
    # A part is replaced whole, since another may also occur inside it.
    return [transform(each, lambda node: held.get(node, node), lambda node: node not in held) for each in formulas]
