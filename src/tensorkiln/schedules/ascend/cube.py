"""The schedule of a product on the cube cores.

A task is one tile of the result, which stays in L0C while slices of the depth pass through L1, L0A and L0B.
Two of each tile fill those: 2 x 128 x 128 floats are L0C's 128 KiB, and the slice is as deep as L0A then allows.
A user's schedule may ask for other lengths.
"""

from __future__ import annotations

from contextlib import ExitStack

from tensorkiln.core.dtypes import F32
from tensorkiln.core.indexing import stride_along
from tensorkiln.core.symbolic import Size, Symbol, at_most, ceil_div, maximum, minimum, round_up
from tensorkiln.kernel.expr import Load
from tensorkiln.schedules.ascend import tiles
from tensorkiln.schedules.ascend.chip import BLOCK_BYTES, FRACTAL, L0_OPERAND_BYTES, LONGEST_MATRIX_STRIDE
from tensorkiln.schedules.ascend.nests import ProductNest
from tensorkiln.schedules.ascend.program import Program
from tensorkiln.schedules.ascend.tiles import LocalBuffer, Phase, Scope, Tile, View, Window

_SIDE = 128
_OPERAND_BYTES = L0_OPERAND_BYTES // 2


def schedule_product(nest: ProductNest) -> Phase:
    program, (height, width, slice_depth) = Program(), _tile_shape(nest)
    program.share_out([*((axis, 1) for axis in nest.batch), (nest.row, height), (nest.column, width)], nest.has_terms)
    rows, columns = program.ragged("rows", nest.row, height), program.ragged("columns", nest.column, width)
    *outer, along = nest.depth
    sums = LocalBuffer("sums", Scope.CO1, _SIDE * _SIDE * F32.bytes)
    with program.producing("total", F32, sums) as total, ExitStack() as loops:
        for axis in outer:
            loops.enter_context(program.loop(axis))
        loops.enter_context(program.loop(along, slice_depth))
        depth = program.ragged("depth", along, slice_depth)
        left = _operand(program, nest.left, (nest.row, rows), (along, depth), Scope.A1, Scope.A2)
        right = _operand(program, nest.right, (nest.column, columns), (along, depth), Scope.B1, Scope.B2)
        # Given a single row, the instruction would expect it as a plain vector and not as fractals.
        sizes = maximum(rows, 2), columns, depth
        program.emit(tiles.Multiply(View(total), View(left), View(right), *sizes, sum(nest.depth)), tiles.Barrier.CUBE)
        program.free(left, right)
    target = Window(
        nest.target.buffer, nest.target.offset, rows, round_up(columns, FRACTAL), _stride(nest.target, nest.row)
    )
    program.emit(tiles.CopyProduct(target, View(total), round_up(rows, FRACTAL)))
    program.free(total)
    return program.finish(nest.name, tiles.Unit.CUBE)


def _tile_shape(nest: ProductNest) -> tuple[int, int, int]:
    """Its rows, its columns and a slice's depth."""
    operand, cuts, lengths = _OPERAND_BYTES // nest.left.buffer.dtype.bytes, dict(nest.cuts), dict[Symbol, int]()

    def choose(axis: Symbol, usual: int, most: int) -> None:
        if cut := cuts.pop(axis, None):
            cut.check(FRACTAL, most)
        lengths[axis] = cut.length if cut else min(usual, most) // FRACTAL * FRACTAL

    # A side that is left alone takes the room that the other leaves.
    for axis in sorted((nest.row, nest.column), key=lambda axis: axis not in cuts):
        choose(axis, _SIDE, min(operand // FRACTAL, _SIDE**2 // max(lengths.values(), default=FRACTAL)))
    choose(nest.depth[-1], operand, operand // max(lengths.values()))
    for cut in cuts.values():
        cut.check(1, 1)
    return lengths[nest.row], lengths[nest.column], lengths[nest.depth[-1]]


def _stride(load: Load, axis: Symbol) -> Size:
    stride = stride_along(load.offset, axis)
    assert stride is not None
    return stride


def _operand(
    program: Program, load: Load, side: tuple[Symbol, Size], depth: tuple[Symbol, Size], l1: Scope, l0: Scope
) -> Tile:
    """L1 holds a matrix by strips of its columns. L0A wants the fractals by strips of rows, and L0B of the depth."""
    role, dtype = "left" if l0 == Scope.A2 else "right", load.buffer.dtype
    transposes = _stride(load, depth[0]) != 1
    (down, rows), (_, columns) = (depth, side) if transposes else (side, depth)
    window = Window(load.buffer, load.offset, rows, columns, _stride(load, down))
    with program.producing(role, dtype, LocalBuffer(f"{role}_l1", l1, _OPERAND_BYTES)) as staged:
        _copy_matrix(program, staged, window)
    width = BLOCK_BYTES // dtype.bytes
    tall, wide = program.let("tall", ceil_div(rows, FRACTAL)), program.let("wide", ceil_div(columns, width))
    with program.producing(role, dtype, LocalBuffer(f"{role}_l0", l0, _OPERAND_BYTES)) as tile:
        if transposes == (l0 == Scope.A2):
            program.emit(tiles.LoadFractals(View(tile), View(staged), tall * wide, 1, transposes))
        else:
            with program.repeat("strip", tall) as strip:
                first = strip * FRACTAL * width
                program.emit(tiles.LoadFractals(View(tile, first * wide), View(staged, first), wide, tall, transposes))
    program.free(staged)
    return tile


def _copy_matrix(program: Program, tile: Tile, window: Window) -> None:
    """Rows that lie too far apart for one copy are taken one at a time."""
    strip_rows = round_up(window.rows, FRACTAL)
    if at_most(window.stride, LONGEST_MATRIX_STRIDE):
        program.emit(tiles.CopyMatrix(View(tile), window, strip_rows))
        return
    fits = minimum(maximum(LONGEST_MATRIX_STRIDE + 1 - window.stride, 0), 1)
    together = program.let("together", maximum(fits * window.rows, 1))
    with program.repeat("part", window.rows // together) as part:
        stride = minimum(window.stride, LONGEST_MATRIX_STRIDE)
        rows = Window(window.buffer, window.offset + part * window.stride, together, window.columns, stride)
        program.emit(tiles.CopyMatrix(View(tile, part * (BLOCK_BYTES // tile.dtype.bytes)), rows, strip_rows))
