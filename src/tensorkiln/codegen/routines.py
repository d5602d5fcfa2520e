"""A scheduled kernel to its C, and to what the planner must know about it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from tensorkiln.codegen.functions import CFunction
from tensorkiln.core.symbolic import maximum, minimum
from tensorkiln.fusion.group import Group
from tensorkiln.kernel.statements import Buffer, Function, Intrinsic, Store, loads_in, read_buffers, statements_in
from tensorkiln.plan.kernels import CompiledKernel, Operand, Routine
from tensorkiln.selection.candidates import ScheduledKernel

Printer = Callable[[Function, str], CFunction]
"""From a function and its family's name."""


def compile_kernel(group: Group, variants: Sequence[ScheduledKernel], print_function: Printer) -> CompiledKernel:
    # The output's own stage may overhang it, as Winograd's tiles do.
    shared: dict[Hashable, Operand] = {(None, None): Operand(group.output.type.bytes)}
    candidate = variants[0].candidate
    routines = [routine for variant in variants for routine in _routines(variant, shared, print_function)]
    if len(variants) > 1:  # The output gets one place, whichever of them runs.
        spent = tuple(x for x in routines[0].may_overwrite if all(x in routine.may_overwrite for routine in routines))
        routines = [replace(routine, may_overwrite=spent) for routine in routines]
    share = candidate.family.arithmetic_share(candidate.config)
    return CompiledKernel(group.key, candidate.label, share, tuple(routines))


def _routines(
    scheduled: ScheduledKernel, shared: dict[Hashable, Operand], print_function: Printer
) -> Iterator[Routine]:
    kernel, is_chosen = scheduled.kernel, minimum(maximum(scheduled.margin + 1, 0), 1)

    def operand(buffer: Buffer) -> Operand:
        number, layout = scheduled.input_numbers.get(buffer), kernel.layouts.get(buffer)
        is_temporary = number is None and buffer is not kernel.functions[-1].buffers[-1]
        room = buffer.size * is_chosen if is_temporary and not isinstance(buffer.size, int) else buffer.size
        made = Operand(room * buffer.dtype.bytes, number, layout)
        return shared.setdefault(buffer if is_temporary else (number, layout), made)

    fixed = {buffer for buffer, tensor in kernel.arguments.items() if tensor.is_constant}
    writers = Counter(function.buffers[-1] for function in kernel.functions)
    for place, function in enumerate(kernel.functions):
        *read, written = function.buffers
        needs_workspace = function.scratch_bytes != 0 and not function.threads
        is_static = not (function.sizes or needs_workspace) and isinstance(written.size, int)
        # A buffer with updates must start afresh in every run.
        if is_static and fixed.issuperset(read) and writers[written] == 1 and function is not kernel.functions[-1]:
            fixed.add(written)
        is_update = any(earlier.buffers[-1] is written for earlier in kernel.functions[:place])
        needed_later = {buffer for later in kernel.functions[place + 1 :] for buffer in later.buffers}
        spent = [] if is_update else [x for x in _read_only_where_written(function) if x not in needed_later]
        printed = print_function(function, scheduled.candidate.family.name)
        yield Routine(
            printed.symbol,
            printed.text,
            reads=tuple(map(operand, read)),
            writes=operand(written),
            sizes=tuple(function.bindings.get(size, size) for size in function.sizes),
            tasks=function.tasks * is_chosen,
            scratch_bytes=function.scratch_bytes,
            runs_once=written in fixed,
            may_overwrite=tuple(map(operand, spent)),
            threads=function.threads,
            only_copies=len(read) == 1 and _only_copies(function),
        )


def _only_copies(function: Function) -> bool:
    source, written = function.buffers
    stores = (statement for statement in statements_in(function.body) if isinstance(statement, Store))
    return not function.threads and all(
        store.buffer is written and store.value is source.load(store.offset) for store in stores
    )


def _read_only_where_written(function: Function) -> list[Buffer]:
    *read, written = function.buffers
    stores = [statement for statement in statements_in(function.body) if isinstance(statement, Store)]
    loads = [(load, store) for store in stores for load in loads_in(store.value)]
    if any(load.buffer is written or (store.buffer is written and store.may_repeat) for load, store in loads):
        return []  # An element is written more than once, as when it is accumulated in memory.
    elsewhere = {load.buffer for load, store in loads if (store.buffer, store.offset) != (written, load.offset)}
    elsewhere |= read_buffers(tuple(each for each in statements_in(function.body) if isinstance(each, Intrinsic)))
    return [buffer for buffer in read if buffer not in elsewhere and buffer.dtype.bytes == written.dtype.bytes]
