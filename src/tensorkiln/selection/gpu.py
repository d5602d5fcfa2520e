"""The kernel family of a fused group on a GPU."""

from __future__ import annotations

from typing import Any

from tensorkiln.core.indexing import flatten, static_shape
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Stage, Tensor, alias, axes_of, tensors_behind
from tensorkiln.kernel.matrix_instructions import BYTE_PRODUCTS
from tensorkiln.ops.primitives.attention import Attention
from tensorkiln.ops.primitives.custom import Custom
from tensorkiln.ops.primitives.integer import IntegerConv, IntegerMatMul
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.primitive import Primitive
from tensorkiln.ops.primitives.state import Append
from tensorkiln.ops.primitives.stepwise import Stepwise
from tensorkiln.ops.primitives.window import Conv
from tensorkiln.schedules.family import Epilogue, KernelFamily
from tensorkiln.schedules.gpu.attention import FlashAttention
from tensorkiln.schedules.gpu.blocks import Blocks, tiles_or_blocks
from tensorkiln.schedules.gpu.steps import DeviceSteps
from tensorkiln.selection.integer import Words
from tensorkiln.selection.operands import Operands, appending


def gpu_family(operands: Operands, target: Target) -> KernelFamily[Any]:
    anchor, epilogue = operands.group.anchor, operands.epilogue
    if anchor is None:
        return Blocks(target, epilogue, alias("element", operands.tensors[operands.group.output]))
    tensors = operands.of(anchor)
    match op := anchor.op:
        case Append():
            return Blocks(target, *appending(op, *tensors))
        case Stepwise():
            return DeviceSteps(target, epilogue, op.parallel_algorithm(*tensors))
        case MatMul():
            return tiles_or_blocks(Blocks(target, epilogue, op.algorithm(*tensors)))
        case Conv():
            return _convolution(target, epilogue, op.algorithm(*tensors), tensors[1])
        case IntegerMatMul():
            sums = MatMul().algorithm(Words(BYTE_PRODUCTS).activations(tensors[0]), tensors[1], times=BYTE_PRODUCTS)
            return tiles_or_blocks(Blocks(target, epilogue, sums))
        case IntegerConv():
            x, filters, _, fill = tensors
            words = Words(BYTE_PRODUCTS, *static_shape(filters.shape[:1]))
            sums = Conv(op.window).algorithm(
                words.activations(x), filters, times=BYTE_PRODUCTS, fill=words.fill(fill[()])
            )
            return _convolution(target, epilogue, sums, filters)
        case Attention() if flash := FlashAttention.of(target, epilogue, op.stages(*tensors)):
            return flash
    assert isinstance(op, Primitive)
    core = op.algorithm(*tensors)
    if any(isinstance(x, Stage) and x.updates for x in tensors_behind(core)):
        return DeviceSteps(target, epilogue, core)
    return Blocks(target, epilogue, core, scheduler=op.scheduler if isinstance(op, Custom) else None)


def _convolution(target: Target, epilogue: Epilogue, sums: Stage, filters: Tensor) -> KernelFamily[Any]:
    """With an axis for the group, the image does not vary along the columns."""
    groups, *_, outputs = filters.shape
    *pixel, group, output = axes = axes_of((*sums.shape[:-1], groups, outputs))
    position = (*pixel, flatten((group if groups != 1 else 0, output), (groups, outputs)))
    return tiles_or_blocks(Blocks(target, epilogue, sums.regrouped(axes, position), position))
