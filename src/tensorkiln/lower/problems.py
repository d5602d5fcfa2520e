"""Which kernel families can compute a fused group."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Set
from dataclasses import replace
from typing import Any

from tensorkiln.core.dtypes import F32, I16
from tensorkiln.core.indexing import flatten, is_static, static_shape, unflatten
from tensorkiln.core.symbolic import Shape, Size, at_most, product
from tensorkiln.core.target import Target
from tensorkiln.core.techniques import Technique
from tensorkiln.kernel.algorithm import Stage, Tensor, Times, axes_of, compute, tensors_behind
from tensorkiln.kernel.expr import Expr, Operand
from tensorkiln.kernel.instructions import dot_product_for
from tensorkiln.lower.integer import Words
from tensorkiln.lower.operands import Operands, alias
from tensorkiln.ops import integer_winograd
from tensorkiln.ops.attention import Attention
from tensorkiln.ops.custom import Custom
from tensorkiln.ops.integer import IntegerConv, IntegerMatMul
from tensorkiln.ops.matmul import MatMul
from tensorkiln.ops.packed import Unpack
from tensorkiln.ops.reduce import Normalize, Reduce, Softmax
from tensorkiln.ops.state import Append
from tensorkiln.ops.stepwise import Stepwise
from tensorkiln.ops.window import Conv, Depthwise, Pool, Window
from tensorkiln.ops.winograd import POINT_COUNTS, Transform, winograd
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.attention import BlockedAttention
from tensorkiln.schedules.automatic import Automatic
from tensorkiln.schedules.channelwise import Channelwise, PointwiseThenChannelwise
from tensorkiln.schedules.contraction import Contraction, Halo
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.problem import Epilogue, Problem
from tensorkiln.schedules.stepwise import Steps
from tensorkiln.schedules.streaming import Map, Rows, Total
from tensorkiln.schedules.winograd import Winograd

_FEWEST_WINOGRAD_CHANNELS = 8
"""With fewer, the transforms' vectors would be part empty."""
_CHEAP_NODES = 8
"""Winograd tiles overlap, so an inlined input is computed about twice."""


def problems(operands: Operands, target: Target, techniques: Set[Technique]) -> Iterator[Problem[Any]]:
    anchor, epilogue = operands.group.anchor, operands.epilogue
    if anchor is None:
        yield Map(target, epilogue, alias("element", operands.tensors[operands.group.output]))
        return
    if isinstance(anchor.op, Custom):
        yield Automatic(target, epilogue, anchor.op.algorithm(*operands.of(anchor)), anchor.op.scheduler)
        return
    x, *others = operands.of(anchor)
    match op := anchor.op:
        case MatMul():
            if isinstance(anchor.operands[1].op, Unpack):
                yield replace(_matmul(target, epilogue, x, others[0], anchor.shape), right_is_packed=True)
            else:
                yield _matmul(target, epilogue, x, _panelled(others[0]), anchor.shape)
        case Conv():
            yield from _direct_convolutions(target, epilogue, op, x, _panelled(others[0]))
            # An empty image is never read, and Winograd's schedule is built around that read.
            if Technique.WINOGRAD in techniques and 0 not in x.shape:
                yield from _winograd_convolutions(target, epilogue, op.window, x, others[0])
        case IntegerMatMul():
            words = Words(dot_product_for(target))
            machine, after = words.instruction.as_arithmetic_of(target), words.epilogue(epilogue, others[1])
            yield _matmul(
                machine, after, words.activations(x), words.weights(others[0], x), anchor.shape, words.instruction
            )
        case IntegerConv():
            yield from _integer_convolutions(target, epilogue, op, Technique.WINOGRAD in techniques, x, *others)
        case Depthwise() | Pool():
            yield _channelwise(target, epilogue, op, x, *others)
        case Reduce():
            along_rows = all(size == 1 for size in x.shape[op.axes[-1] + 1 :])
            yield Total(target, epilogue, op.algorithm(x), along_rows)
        case Softmax() | Normalize():
            row = alias("row", x)
            yield Rows(target, epilogue, op.algorithm(row), row, _is_view(row, contiguous=True))
        case Attention():
            yield _attention(target, epilogue, op, x, *others)
        case Append():
            yield _append(target, op, x, others[0])
        case Stepwise():
            yield Steps(target, epilogue, op.algorithm(x, *others))
        case _:
            raise AssertionError(f"{op} has no kernel family")


def _append(target: Target, op: Append, buffer: Tensor, new: Tensor) -> Map:
    """The result is the buffer itself, so only what is new is written."""

    def place(position: Shape, element: Expr) -> tuple[Expr, Size]:
        return element, flatten([at + op.start * (axis == op.axis) for axis, at in enumerate(position)], buffer.shape)

    return Map(target, Epilogue(place, 0), alias("appended", new))


def _is_view(stage: Stage, contiguous: bool = False) -> bool:
    """Whether a stage is an argument read at a steady stride along the last axis, so that it needs no copy."""
    stride = Access(stage).stride(stage.axes[-1])
    return stride is not None and (stride == 1 or not contiguous or stage.shape[-1] == 1)


def _panelled(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_constant else alias("panels", tensor)


def _matmul(
    target: Target, epilogue: Epilogue, a: Tensor, right: Tensor, shape: Shape, times: Times = operator.mul
) -> Contraction:
    """All the rows that meet the same right operand form one axis."""
    shared = len(shape) - 2 if len(right.shape) > 2 else 0
    batch, rows = (a.shape[:shared], a.shape[shared:-1]) if shared else ((), a.shape[:-1])
    left = compute("left", (*batch, product(rows), a.shape[-1]), lambda *i: a[*i[:-2], *unflatten(i[-2], rows), i[-1]])
    sums = MatMul().algorithm(left, right, times=times)
    *outer, _, row, column = axes = axes_of((*sums.shape[:-2], 1, *sums.shape[-2:]))
    position = (*outer, *unflatten(row, rows), column)
    return Contraction(
        target, epilogue, sums.regrouped(axes, (*outer, row, column)), position, left, _is_view(left), right
    )


def _padded_source(sums: Stage) -> Stage:
    source = sums.sources[0]
    assert isinstance(source, Stage)
    return source


def _halo(window: Window, row_length: int | None = None) -> Halo:
    (*_, down, across), (*_, height, width) = (1, *window.strides), (1, *window.reach)
    return Halo((down, across), (height, width), row_length)


def _channelwise(target: Target, epilogue: Epilogue, op: Depthwise | Pool, x: Tensor, *filters: Tensor) -> Channelwise:
    totals = op.algorithm(x, *filters)
    source = _padded_source(totals)
    common = (target, epilogue, totals, source, next(iter(filters), None), _halo(op.window))
    for stage in tensors_behind(x):
        if isinstance(stage, Stage) and stage.reducer:
            return PointwiseThenChannelwise(*common, sums=stage)
    return Channelwise(*common, source_is_view=_is_view(source, contiguous=True))


def _direct_convolutions(
    target: Target,
    epilogue: Epilogue,
    op: Conv,
    x: Tensor,
    filters: Tensor,
    times: Times = operator.mul,
    fill: Operand = 0,
) -> Iterator[Contraction]:
    """A tile's rows are pixels: of one image row, or, to fill the tiles of a small image, of the whole image."""
    sums = op.algorithm(x, filters, times=times, fill=fill)
    source = _padded_source(sums)
    (images, *space, _), groups, outputs = sums.shape, filters.shape[0], filters.shape[-1]
    forms: list[tuple[Shape, int | None]] = [((1, *space)[-max(len(space), 2) :], None)]
    if len(space) > 1 and is_static(space):
        forms.append(((1, product(space)), max(static_shape(space)[-1], 1)))
    for form, row_length in forms:
        image, group, *pixel, output = axes = axes_of((images, groups, *form, outputs))
        at = unflatten(pixel[-1], space) if row_length else pixel[-len(space) :]
        position = (image, *at, flatten((group, output), (groups, outputs)))
        halo = _halo(op.window, row_length)
        yield Contraction(
            target, epilogue, sums.regrouped(axes, position), position, source, _is_view(source), filters, halo
        )


def _winograd_convolutions(
    target: Target, epilogue: Epilogue, window: Window, x: Tensor, filters: Tensor
) -> Iterator[Winograd]:
    groups, *_, inputs, _ = filters.shape
    if not (_suits_winograd(window, groups, inputs) and filters.is_constant and x.dtype == F32):
        return
    source = alias("source", x)
    access = Access(source)
    is_cheap = len(access.nodes) <= _CHEAP_NODES and access.contiguous_axis() == len(x.shape) - 1
    direct = _direct_products(window, x)
    for points in POINT_COUNTS:
        if points > max(window.size):
            transforms = [Transform(points - taps + 1 if taps > 1 else 1, taps) for taps in window.size]
            stages = winograd(source, filters, window, transforms)
            yield Winograd(target, epilogue, *stages, direct, None if is_cheap else source)


def _integer_convolutions(
    target: Target, epilogue: Epilogue, op: IntegerConv, may_transform: bool, x: Tensor, *others: Tensor
) -> Iterator[Problem[Any]]:
    (filters, totals, fill), window = others, op.window
    (groups,) = static_shape(filters.shape[:1])
    words = Words(dot_product_for(target), groups)
    machine, after = words.instruction.as_arithmetic_of(target), words.epilogue(epilogue, totals)
    operands = words.activations(x), words.weights(filters, x), words.instruction, words.fill(fill[()])
    yield from _direct_convolutions(machine, after, Conv(window), *operands)

    words = Words(dot_product_for(target, I16))
    if not (may_transform and _suits_winograd(window, groups, x.shape[-1] // 2) and 0 not in x.shape):
        return
    source, pairs = words.activations(x), words.weights(filters, x, borrowing=True)
    for points in (count for count in integer_winograd.POINT_COUNTS if count > max(window.size)):
        if transforms := integer_winograd.exact_transforms(points, window.size, op.result_bits):
            stages = winograd(source, pairs, window, transforms, words.instruction, words.fill(fill[()]))
            machine, direct = words.instruction.as_arithmetic_of(target), _direct_products(window, x)
            is_cheap = _is_view(alias("bytes", x), contiguous=True)
            yield Winograd(machine, epilogue, *stages, direct, None if is_cheap else source)


def _suits_winograd(window: Window, groups: Size, inputs: Size) -> bool:
    is_plain = groups == 1 and max(window.strides + window.dilations) == 1 and len(window.size) <= 2
    return is_plain and max(window.size) > 1 and at_most(_FEWEST_WINOGRAD_CHANNELS, inputs)


def _direct_products(window: Window, x: Tensor) -> int:
    return sized(product(window.result_shape(x.shape, 1))) * math.prod(window.size)


def _attention(target: Target, epilogue: Epilogue, op: Attention, *operands: Tensor) -> BlockedAttention:
    queries, keys, values = (alias(name, x) for name, x in zip(("queries", "keys", "values"), operands, strict=False))
    stages = op.stages(queries, keys, values, *operands[3:])
    key_access = Access(keys)
    keys_are_view = None not in map(key_access.stride, keys.axes[-2:])
    masks = tuple(x for x in operands[3:] if x.is_constant and len(x.shape) > 1)
    return BlockedAttention(
        target,
        epilogue,
        queries=queries,
        keys=keys,
        keys_are_view=keys_are_view,
        values=values,
        values_are_view=_is_view(values, contiguous=True),
        scores=stages.scores,
        logits=stages.logits,
        scale=stages.scale,
        mixed=stages.mixed,
        result=stages.result,
        constant_masks=masks,
    )
