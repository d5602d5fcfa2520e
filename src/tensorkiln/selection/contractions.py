"""Matrix products and convolutions, of floats, bytes or scaled blocks, as contractions and as Winograd's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from tensorkiln.core.dtypes import I16
from tensorkiln.core.indexing import flatten, is_static, static_shape, unflatten
from tensorkiln.core.symbolic import Shape, product
from tensorkiln.core.target import Target
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Stage, Tensor, alias, axes_of, compute
from tensorkiln.kernel.expr import Operand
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
from tensorkiln.ops.primitives.window import ClampedWindow, Conv, Window
from tensorkiln.schedules.cpu.clamped import ClampedContraction
from tensorkiln.schedules.cpu.contraction import Contraction, constants_behind
from tensorkiln.schedules.cpu.folded import FoldedContraction
from tensorkiln.schedules.cpu.open_batch import for_any_batch
from tensorkiln.schedules.cpu.row_pairs import in_row_pairs
from tensorkiln.schedules.cpu.word_runs import in_word_runs
from tensorkiln.schedules.family import Epilogue, KernelFamily
from tensorkiln.selection.byte_blocks import ByteProducts
from tensorkiln.selection.float16 import float16_factors
from tensorkiln.selection.folding import Folding
from tensorkiln.selection.integer import Words
from tensorkiln.selection.operands import Operands, is_view
from tensorkiln.selection.reductions import is_always_thin, thin_product
from tensorkiln.selection.windows import halo_of, padded_source, tap_bounds, window_forms
from tensorkiln.selection.winograd import exact_winograd_convolutions, winograd_convolutions


def contractions(operands: Operands, target: Target, may_transform: bool) -> Iterator[KernelFamily[Any]]:
    families = _contractions(operands, target, may_transform)
    return (for_any_batch(each) if type(each) is Contraction else each for each in families)


def _contractions(operands: Operands, target: Target, may_transform: bool) -> Iterator[KernelFamily[Any]]:
    anchor, epilogue = operands.group.anchor, operands.epilogue
    assert anchor
    x, weights, *others = operands.of(anchor)
    match op := anchor.op:
        case MatMul():
            is_packed = _is_read_from_weights(anchor.operands[1], weights)
            thin = None if is_packed or target.is_scalar else thin_product(target, epilogue, x, weights)
            if thin and is_always_thin(x, weights):
                yield thin
                return
            right = weights if is_packed else _panelled(weights)
            family = _matmul(target, epilogue, multiply_add_for(target), op, x, right)
            family = replace(family, packed=tuple(constants_behind(right)) if is_packed else ())
            yield for_any_batch(family, thin) if thin else family
        case Conv():
            filters = _panelled(weights)
            yield from _zero_padded(target, epilogue, multiply_add_for(target), op, x, filters)
            # An empty image is never read, and Winograd's schedule is built around that read.
            if may_transform and 0 not in x.shape:
                yield from winograd_convolutions(target, epilogue, op.window, x, weights)
            # Its zeros spread a NaN to the neighbouring pixels, as Winograd's tiles do.
            if may_transform and weights.is_constant:
                yield from _folded(target, epilogue, multiply_add_for(target), op.window, x, weights)
        case Float16MatMul():
            after, times, left, right = float16_factors(target, epilogue, x, weights, *others)
            yield _matmul(target, after, times, op, left, right)
        case Float16Conv():
            after, times, left, right = float16_factors(target, epilogue, x, weights, *others)
            yield from _zero_padded(target, after, times, op, left, right)
        case ScaledMatMul():
            yield _matmul(target, epilogue, dot_product_for(target, I16), op, x, weights)
        case ScaledConv():
            yield from _zero_padded(target, epilogue, dot_product_for(target, I16), op, x, weights)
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
                yield from exact_winograd_convolutions(target, epilogue, op, x, weights, others[1])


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
    direct = list(_direct_convolutions(target, after, instruction, sums, op.window, right))
    return [*_folded(target, after, instruction, op.window, left, right, words.fill(fill[0][()])), *direct]


def _folded(
    target: Target,
    epilogue: Epilogue,
    instruction: Instruction,
    window: Window,
    x: Tensor,
    filters: Tensor,
    fill: Operand = 0,
) -> Iterator[Contraction]:
    """A convolution with few outputs, for several pixels at once."""
    folding = Folding.of(window.result_shape(x.shape, filters.shape[-1]), min(target.lanes(x.dtype), 16))
    if folding and filters.shape[0] == 1 and window.dilations[-1] == 1 and not window.has_wide_padding:
        wide, right = folding.window(window), folding.filters(filters, window)
        sums = Conv(wide).algorithm(x, right, times=instruction, fill=fill)
        for layer in _direct_convolutions(target, folding.epilogue(epilogue), instruction, sums, wide, right):
            yield FoldedContraction(**{field.name: getattr(layer, field.name) for field in fields(layer)})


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


def _zero_padded(
    target: Target,
    epilogue: Epilogue,
    instruction: Instruction,
    op: Conv | Float16Conv | ScaledConv,
    x: Tensor,
    filters: Tensor,
) -> Iterator[Contraction]:
    for window in window_forms(op.window, x.shape):
        sums = replace(op, window=window).algorithm(x, filters, times=instruction)
        yield from _direct_convolutions(target, epilogue, instruction, sums, window, filters)


def _direct_convolutions(
    target: Target, epilogue: Epilogue, instruction: Instruction, sums: Stage, window: Window, filters: Tensor
) -> Iterator[Contraction]:
    """A tile's rows are pixels: of one image row, or, to fill the tiles of a small image, of the whole image."""
    source = padded_source(sums)
    (images, *space, _), groups, outputs = sums.shape, filters.shape[0], filters.shape[-1]
    forms: list[tuple[Shape, int | None]] = [((1, *space)[-max(len(space), 2) :], None)]
    if len(space) > 1 and is_static(space) and not isinstance(window, ClampedWindow):
        forms.append(((1, product(space)), max(static_shape(space)[-1], 1)))
    for form, row_length in forms:
        image, group, *pixel, output = axes = axes_of((images, groups, *form, outputs))
        at = unflatten(pixel[-1], space) if row_length else pixel[-len(space) :]
        position = (image, *at, flatten((group, output), (groups, outputs)))
        halo, regrouped = halo_of(window, row_length), sums.regrouped(axes, position)
        parts = target, epilogue, instruction, regrouped, position, source, is_view(source), filters, halo
        if isinstance(window, ClampedWindow):
            yield ClampedContraction(*parts, taps=tap_bounds(window, position))
        else:
            yield Contraction(*parts)
