"""Matrix products and convolutions, of floats, bytes or scaled blocks, as contractions and as Winograd's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tensorkiln.algorithms import integer_winograd
from tensorkiln.algorithms.winograd import POINT_COUNTS, Transform, winograd
from tensorkiln.core.dtypes import F32, I16
from tensorkiln.core.indexing import flatten, is_static, static_shape, unflatten
from tensorkiln.core.symbolic import Shape, Size, at_most, product
from tensorkiln.core.target import Target
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Stage, Tensor, alias, axes_of, compute
from tensorkiln.kernel.instructions import (
    MATRIX_MULTIPLY_ADD,
    RUN_DOT_PRODUCT,
    DotProduct,
    Instruction,
    dot_product_for,
    multiply_add_for,
    signed_product_for,
)
from tensorkiln.ops.primitives.byte_blocks import ByteMatMul
from tensorkiln.ops.primitives.float16 import Float16Conv, Float16MatMul
from tensorkiln.ops.primitives.integer import IntegerConv, IntegerMatMul
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.packed import Unpack
from tensorkiln.ops.primitives.scaled import ScaledConv, ScaledMatMul
from tensorkiln.ops.primitives.window import Conv, Window
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.cpu.contraction import Contraction, Halo, constants_behind
from tensorkiln.schedules.cpu.row_pairs import in_row_pairs
from tensorkiln.schedules.cpu.winograd import Winograd
from tensorkiln.schedules.cpu.word_runs import in_word_runs
from tensorkiln.schedules.family import Epilogue, KernelFamily
from tensorkiln.selection.byte_blocks import ByteProducts
from tensorkiln.selection.float16 import float16_factors
from tensorkiln.selection.integer import Words
from tensorkiln.selection.operands import Operands, is_view

_FEWEST_WINOGRAD_CHANNELS = 8
"""With fewer, the transforms' vectors would be part empty."""
_CHEAP_NODES = 8
"""Winograd tiles overlap, so an inlined input is computed about twice."""


def contractions(operands: Operands, target: Target, may_transform: bool) -> Iterator[KernelFamily[Any]]:
    anchor, epilogue = operands.group.anchor, operands.epilogue
    assert anchor
    x, weights, *others = operands.of(anchor)
    match op := anchor.op:
        case MatMul():
            is_packed = _is_read_from_weights(anchor.operands[1], weights)
            right = weights if is_packed else _panelled(weights)
            family = _matmul(target, epilogue, multiply_add_for(target), op, x, right)
            yield replace(family, packed=tuple(constants_behind(right)) if is_packed else ())
        case Conv():
            filters = _panelled(weights)
            sums = op.algorithm(x, filters)
            yield from _direct_convolutions(target, epilogue, multiply_add_for(target), sums, op.window, filters)
            # An empty image is never read, and Winograd's schedule is built around that read.
            if may_transform and 0 not in x.shape:
                yield from _winograd_convolutions(target, epilogue, op.window, x, weights)
        case Float16MatMul():
            after, times, left, right = float16_factors(target, epilogue, x, weights, *others)
            yield _matmul(target, after, times, op, left, right)
        case Float16Conv():
            after, times, left, right = float16_factors(target, epilogue, x, weights, *others)
            sums = op.algorithm(left, right, times=times)
            yield from _direct_convolutions(target, after, times, sums, op.window, right)
        case ScaledMatMul():
            yield _matmul(target, epilogue, dot_product_for(target, I16), op, x, weights)
        case ScaledConv():
            sums = op.algorithm(x, weights, times=(instruction := dot_product_for(target, I16)))
            yield from _direct_convolutions(target, epilogue, instruction, sums, op.window, weights)
        case ByteMatMul():
            products = ByteProducts(instruction := signed_product_for(target, op.weights.bits), op.weights, *others)
            left, right = products.activations(x), products.weights(weights)
            yield replace(_matmul(target, epilogue, instruction, products, left, right), packed=(weights, *others))
        case IntegerMatMul() | IntegerConv():
            best = dot_product_for(target, has_small_pairs=op.has_small_pairs)
            yield from (direct := _of_words(target, epilogue, best, op, x, weights, *others))
            # It takes the weights' words in twos.
            if MATRIX_MULTIPLY_ADD.needs in target.features and weights.shape[-2] % 2 == 0:
                # The rows are copied, so they may as well run through the whole image.
                *_, family = _of_words(target, epilogue, MATRIX_MULTIPLY_ADD, op, x, weights, *others)
                yield in_row_pairs(family, weights, direct[-1])
            if RUN_DOT_PRODUCT.needs in target.features and weights.shape[-2] % RUN_DOT_PRODUCT.words == 0:
                yield from map(in_word_runs, _of_words(target, epilogue, RUN_DOT_PRODUCT, op, x, weights, *others))
            if isinstance(op, IntegerConv) and may_transform and 0 not in x.shape:
                yield from _exact_winograd_convolutions(target, epilogue, op, x, weights, others[1])


def _of_words(
    target: Target, epilogue: Epilogue, instruction: DotProduct, op: IntegerMatMul | IntegerConv, *operands: Tensor
) -> list[Contraction]:
    x, weights, totals, *fill = operands
    (groups,) = static_shape(weights.shape[:1]) if isinstance(op, IntegerConv) else (1,)
    words = Words(instruction, groups)
    after, left, right = words.epilogue(epilogue, totals), words.activations(x), words.weights(weights, x)
    if isinstance(op, IntegerMatMul):
        return [_matmul(target, after, instruction, MatMul(), left, right)]
    sums = Conv(op.window).algorithm(left, right, times=instruction, fill=words.fill(fill[0][()]))
    return list(_direct_convolutions(target, after, instruction, sums, op.window, right))


def _is_read_from_weights(right: Value, tensor: Tensor) -> bool:
    """Whether a right operand needs no copy: it unpacks constants, or picks whole matrices from a stack of weights."""
    if right.op != Gather(0) or not isinstance(tensor, Stage):
        return isinstance(right.op, Unpack)
    stack = right.operands[0]
    ranks = {right.rank, *(len(each.shape) for each in constants_behind(tensor))}
    return ranks == {3} and (stack.data is not None or isinstance(stack.op, Unpack))


def _panelled(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_constant else alias("panels", tensor)


def _matmul(
    target: Target,
    epilogue: Epilogue,
    instruction: Instruction,
    op: MatMul | ScaledMatMul | ByteProducts,
    a: Tensor,
    right: Tensor,
) -> Contraction:
    """All the rows that meet the same right operand form one axis."""
    shared = len(right.shape) - 2 if isinstance(op, MatMul) else 0
    batch, rows = (a.shape[:shared], a.shape[shared:-1]) if shared else ((), a.shape[:-1])
    left = compute("left", (*batch, product(rows), a.shape[-1]), lambda *i: a[*i[:-2], *unflatten(i[-2], rows), i[-1]])
    sums = op.algorithm(left, right, times=instruction)
    *outer, _, row, column = axes = axes_of((*sums.shape[:-2], 1, *sums.shape[-2:]))
    position = (*outer, *unflatten(row, rows), column)
    sums = sums.regrouped(axes, (*outer, row, column))
    return Contraction(target, epilogue, instruction, sums, position, left, is_view(left), right)


def padded_source(sums: Stage) -> Stage:
    source = sums.sources[0]
    assert isinstance(source, Stage)
    return source


def halo_of(window: Window, row_length: int | None = None) -> Halo:
    (*_, down, across), (*_, height, width) = (1, *window.strides), (1, *window.reach)
    return Halo((down, across), (height, width), row_length)


def _direct_convolutions(
    target: Target, epilogue: Epilogue, instruction: Instruction, sums: Stage, window: Window, filters: Tensor
) -> Iterator[Contraction]:
    """A tile's rows are pixels: of one image row, or, to fill the tiles of a small image, of the whole image."""
    source = padded_source(sums)
    (images, *space, _), groups, outputs = sums.shape, filters.shape[0], filters.shape[-1]
    forms: list[tuple[Shape, int | None]] = [((1, *space)[-max(len(space), 2) :], None)]
    if len(space) > 1 and is_static(space):
        forms.append(((1, product(space)), max(static_shape(space)[-1], 1)))
    for form, row_length in forms:
        image, group, *pixel, output = axes = axes_of((images, groups, *form, outputs))
        at = unflatten(pixel[-1], space) if row_length else pixel[-len(space) :]
        position = (image, *at, flatten((group, output), (groups, outputs)))
        halo, regrouped = halo_of(window, row_length), sums.regrouped(axes, position)
        yield Contraction(target, epilogue, instruction, regrouped, position, source, is_view(source), filters, halo)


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
            yield Winograd(target, epilogue, multiply_add_for(target), *stages, direct, None if is_cheap else source)


def _exact_winograd_convolutions(
    target: Target, epilogue: Epilogue, op: IntegerConv, x: Tensor, filters: Tensor, fill: Tensor
) -> Iterator[KernelFamily[Any]]:
    words, window = Words(dot_product_for(target, I16)), op.window
    if not _suits_winograd(window, filters.shape[0], x.shape[-1] // 2):
        return
    source, pairs = words.activations(x), words.weights(filters, x, borrowing=True)
    stored_first = None if is_view(alias("bytes", x), contiguous=True) else source
    for points in (count for count in integer_winograd.POINT_COUNTS if count > max(window.size)):
        if transforms := integer_winograd.exact_transforms(points, window.size, op.result_bits):
            stages = winograd(source, pairs, window, transforms, words.instruction, words.fill(fill[()]))
            yield Winograd(target, epilogue, words.instruction, *stages, _direct_products(window, x), stored_first)


def _suits_winograd(window: Window, groups: Size, inputs: Size) -> bool:
    is_plain = groups == 1 and max(window.strides + window.dilations) == 1 and len(window.size) <= 2
    return is_plain and max(window.size) > 1 and at_most(_FEWEST_WINOGRAD_CHANNELS, inputs)


def _direct_products(window: Window, x: Tensor) -> int:
    return sized(product(window.result_shape(x.shape, 1))) * math.prod(window.size)
