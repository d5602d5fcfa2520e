"""Which kernel families can compute a fused group."""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import replace
from typing import Any

from tensorkiln.core.dtypes import F16, F32, I16, U16
from tensorkiln.core.target import Target
from tensorkiln.core.techniques import Technique
from tensorkiln.graph.graph import Value
from tensorkiln.kernel import maths
from tensorkiln.kernel.algorithm import Stage, Tensor, alias, compute, tensors_behind
from tensorkiln.kernel.instructions import (
    Instruction,
    dot_product_for,
    multiply_add_for,
    narrowed,
    scaled_by_power,
    widened,
)
from tensorkiln.ops.primitives.attention import Attention
from tensorkiln.ops.primitives.byte_blocks import ByteMatMul, ByteRows
from tensorkiln.ops.primitives.conversions import converts_float16
from tensorkiln.ops.primitives.custom import Custom
from tensorkiln.ops.primitives.elementwise import exp
from tensorkiln.ops.primitives.float16 import Float16Rows
from tensorkiln.ops.primitives.forest import Forest
from tensorkiln.ops.primitives.integer import IntegerLayer, IntegerMatMul
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.reduce import LogSoftmax, Normalize, Reduce, Softmax
from tensorkiln.ops.primitives.scaled import RoundRows, ScaledLayer, ScaledMatMul
from tensorkiln.ops.primitives.state import Append, RaggedAppend
from tensorkiln.ops.primitives.stepwise import RowByRow, Stepwise
from tensorkiln.ops.primitives.window import ClampedWindow, Conv, Depthwise, Pool
from tensorkiln.schedules.cpu.automatic import Automatic
from tensorkiln.schedules.cpu.clamped import ClampedDepthwise
from tensorkiln.schedules.cpu.depthwise import DepthwiseWindow, PointwiseThenDepthwise, RollingWindow
from tensorkiln.schedules.cpu.folded import FoldedWindow
from tensorkiln.schedules.cpu.maps import Map
from tensorkiln.schedules.cpu.microkernel import in_two_levels
from tensorkiln.schedules.cpu.planar import PlanarWindow
from tensorkiln.schedules.cpu.rounding import byte_rounding, float16_rounding, rounding
from tensorkiln.schedules.cpu.row_steps import RowsInLanes, RowSteps
from tensorkiln.schedules.cpu.stepwise import Steps
from tensorkiln.schedules.cpu.streaming import Rows
from tensorkiln.schedules.cpu.trees import TreeWalks
from tensorkiln.schedules.family import Epilogue, KernelFamily
from tensorkiln.selection.attention import attentions
from tensorkiln.selection.chains import chain, is_chain
from tensorkiln.selection.contractions import contractions
from tensorkiln.selection.folding import Folding
from tensorkiln.selection.integer import Words
from tensorkiln.selection.operands import Operands, appending, is_view
from tensorkiln.selection.reductions import reduction
from tensorkiln.selection.windows import halo_of, orders_of, padded_source, tap_bounds, window_forms


def cpu_families(operands: Operands, target: Target, techniques: Set[Technique]) -> Iterator[KernelFamily[Any]]:
    anchor, epilogue = operands.group.anchor, operands.epilogue
    if is_chain(operands.group):
        yield chain(operands, target)
        return
    instruction: Instruction = multiply_add_for(target)
    for member in operands.group.members:
        if isinstance(member.op, ScaledMatMul) and member is not anchor:  # The pointwise layer before a window.
            sums = member.op.algorithm(*operands.of(member), times=(instruction := dot_product_for(target, I16)))
            operands.tensors[member] = in_two_levels(sums)
        elif isinstance(member.op, IntegerMatMul) and member is not anchor:
            words = Words(instruction := dot_product_for(target, has_small_pairs=member.op.has_small_pairs))
            operands.tensors[member] = words.product(*operands.of(member))
        elif member not in operands.group.epilogue and (converted := _by_instruction(member, operands, target)):
            operands.tensors[member] = converted
    if anchor is None:
        yield Map(target, epilogue, alias("element", operands.tensors[operands.group.output]))
        return
    if isinstance(anchor.op, Custom):
        yield Automatic(target, epilogue, anchor.op.algorithm(*operands.of(anchor)), anchor.op.scheduler)
        return
    x, *others = operands.of(anchor)
    match op := anchor.op:
        case MatMul() | Conv() | IntegerLayer() | ScaledLayer() | ByteMatMul():
            yield from contractions(operands, target, Technique.WINOGRAD in techniques)
        case Depthwise() | Pool():
            yield from _depthwise(target, epilogue, instruction, op, x, *others)
        case Reduce():
            yield reduction(target, epilogue, op, x)
        case Softmax() | LogSoftmax() | Normalize():
            row = alias("row", x)
            yield Rows(target, epilogue, op.algorithm(row), row, is_view(row, contiguous=True))
        case ByteRows():
            yield byte_rounding(target, epilogue, x)
        case Float16Rows():
            yield float16_rounding(target, epilogue, x)
        case RoundRows():
            yield rounding(target, epilogue, x)
        case Attention():
            yield from attentions(target, epilogue, op, x, *others)
        case RaggedAppend():
            yield Steps(target, epilogue, op.algorithm(x, *others))
        case Append():
            yield Map(target, *appending(op, x, others[0]))
        case Forest():
            features = alias("features", x)
            walks = op.algorithm(features, *others), op.algorithm(features, *others, across_trees=True)
            yield TreeWalks(target, epilogue, *walks, features)
        case RowByRow():
            tensors = x, *others
            across = op.algorithm_across_rows(*tensors)
            family = RowsInLanes if across else RowSteps
            yield family(target, epilogue, across or op.algorithm(*tensors), op.row_axes(*tensors), tensors)
        case Stepwise():
            yield Steps(target, epilogue, op.algorithm(x, *others))
        case _:
            raise AssertionError(f"{op} has no kernel family")


def _by_instruction(member: Value, operands: Operands, target: Target) -> Stage | None:
    """An exponential, or a conversion to or from float16, where the target has an instruction for it."""
    if member.op is exp and member.dtype == F32 and "avx512" in target.lineage:
        (power,) = operands.of(member)
        return compute("exp", power.shape, lambda *i: maths.exp(power[i], scaled_by_power))
    if not (converts_float16(member) and (target.architecture == "aarch64" or "avx2" in target.lineage)):
        return None
    (x,) = operands.of(member)
    if member.dtype == F16:
        return compute("narrowed", x.shape, lambda *i: narrowed(x[i]).bitcast(F16))
    return compute("widened", x.shape, lambda *i: widened(x[i].bitcast(U16)))


def automatic_family(operands: Operands, target: Target) -> Iterator[KernelFamily[Any]]:
    """The schedule that users' operators get, which takes any algorithm."""
    anchor = operands.group.anchor
    if anchor and isinstance(anchor.op, MatMul | Conv | Depthwise | Pool | Reduce | Softmax | Normalize | Attention):
        yield Automatic(target, operands.epilogue, anchor.op.algorithm(*operands.of(anchor)), None)


def _depthwise(
    target: Target, epilogue: Epilogue, instruction: Instruction, op: Depthwise | Pool, x: Tensor, *filters: Tensor
) -> Iterator[KernelFamily[Any]]:
    pointwise = next((each for each in reversed(tensors_behind(x)) if isinstance(each, Stage) and each.reducer), None)
    orders = orders_of(epilogue, x, op.window.result_shape(x.shape, x.shape[-1]))
    for window in [op.window] if pointwise else window_forms(op.window, x.shape):
        totals = replace(op, window=window).algorithm(x, *filters)
        source = padded_source(totals)
        common = (target, epilogue, totals, source, next(iter(filters), None), halo_of(window), orders)
        if pointwise:
            yield PointwiseThenDepthwise(*common, sums=pointwise, instruction=instruction)
        elif isinstance(window, ClampedWindow):
            yield ClampedDepthwise(*common, taps=tap_bounds(window, totals.axes))
        else:
            yield DepthwiseWindow(*common, source_is_view=(in_place := is_view(source, contiguous=True)))
            if len(window.size) == 2 and not in_place:
                yield RollingWindow(*common)
            if folding := Folding.of(totals.shape, min(target.lanes(totals.dtype), 16)):
                folded = folding.epilogue(epilogue), folding.totals(totals), *common[3:]
                yield FoldedWindow(target, *folded, source_is_view=in_place)
            if orders.cycles_along(-2) < orders.cycles_along(-1) and not target.is_scalar:
                yield PlanarWindow(target, epilogue, totals, source, halo_of(window), orders)
