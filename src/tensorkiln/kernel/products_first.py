"""Where a dot product takes a multiplication and then an addition, a row of a tile does its multiplications first.

Zen 3 shares instructions out between its vector units in turn, and with the two kinds alternating it is 5% slower.
"""

from __future__ import annotations

from dataclasses import replace

from tensorkiln.core.dtypes import I32
from tensorkiln.kernel.expr import Load
from tensorkiln.kernel.instructions import Dot, DotAddition
from tensorkiln.kernel.statements import Allocate, Block, Buffer, For, LoopKind, Statement, Store, with_blocks


def products_first(block: Block) -> Block:
    """The same block, with each such row as two loops: one that multiplies, and one that adds."""
    return tuple(part for each in block for part in _distributed(each) or (with_blocks(each, products_first),))


def _distributed(row: Statement) -> Block | None:
    match row:
        case For(kind=LoopKind.UNROLLED, body=(For(kind=LoopKind.VECTOR, body=(Store(value=Dot() as dot) as store,)),)):
            (lanes,) = row.body
            assert isinstance(lanes, For)
        case _:
            return None
    # Two products fit: one takes the spare register, and the last takes that of the operand that they share.
    is_row = row.extent == row.width == 2 and row.variable not in dot.left.symbols
    if not (is_row and dot.takes_two_instructions and lanes.extent == lanes.width):
        return None
    held = Buffer("products", I32, row.width * lanes.width, is_padded=True)
    place = row.variable * lanes.width + lanes.variable
    added = DotAddition(dot.instruction, dot.total, Load(I32, held, place))
    stores = Store(held, place, dot.products), replace(store, value=added)
    return Allocate(held, None), *(replace(row, body=(replace(lanes, body=(each,)),)) for each in stores)
