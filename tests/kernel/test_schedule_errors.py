"""An illegal schedule says what is wrong, at the move or else when it is lowered."""

from types import SimpleNamespace

import pytest

from kernel.algorithms import matmul
from kernel.random_schedules import M, N
from tensorkiln.core.dtypes import F32
from tensorkiln.kernel.algorithm import Tensor
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.lowering import lower
from tensorkiln.kernel.schedule import Schedule, ScheduleError

ILLEGAL = {
    "cannot split i0 by 0": lambda s, x: s.split(x.row, 0),
    "out has no loop i0; its loops are i0_o, i0_i, i1": lambda s, x: (s.split(x.row, 2), s.unroll(x.row)),
    "i1 of out is already unrolled": lambda s, x: (s.unroll(x.column), s.split(x.column, 2)),
    "i0 of out has a stage computed in it": lambda s, x: (s.compute_at(x.total, x.row), s.split(x.row, 2)),
    "cannot fuse i1 and i0": lambda s, x: s.fuse(x.column, x.row),
    "cannot fuse i1 and k": lambda s, x: s.fuse(x.j, x.k),
    "different loops of one stage": lambda s, x: s.reorder(x.row, x.k),
    "i0_i of out must run inside i0_o, because 4 may not divide": lambda s, x: s.reorder(*s.split(x.row, 4)[::-1]),
    "k is a reduction": lambda s, x: s.parallel(x.k),
    "parallel loops of out must be its outermost": lambda s, x: s.parallel(x.column),
    "i0 is parallel, but total is computed inside": lambda s, x: (s.parallel(x.i), s.compute_at(x.total, x.row)),
    "cannot unroll i0_i1 of out: its extent is 19": lambda s, x: s.unroll(s.fuse(x.row, x.column)),
    "6 is not a power of two": lambda s, x: s.vectorize(x.column, 6),
    "128 is not a power of two up to 64": lambda s, x: s.vectorize(x.column, 128),
    "vector loop i0_i of out must be innermost": lambda s, x: s.vectorize(x.row, 8),
    "inside the vector loop i1_i": lambda s, x: s.compute_at(x.total, s.vectorize(x.column, 8)[1]),
    "rfactor needs a reduction loop": lambda s, x: s.rfactor(x.row),
    "i1 must be outside the reduction loops": lambda s, x: (s.reorder(x.k, x.j), s.rfactor(s.split(x.k, 2)[1])),
    "round_up needs the loop of a kept axis": lambda s, x: s.round_up(x.k),
    "rounding up a box would overwrite": lambda s, x: (
        s.compute_at(x.total, x.row),
        s.round_up(x.i),
        s.partition(x.total),
    ),
    "total cannot be computed inside doubled": lambda s, x: s.compute_at(x.total, s.loops(x.left)[0]),
    "doubled is computed in i0, but total reads it outside": lambda s, x: s.compute_at(x.left, x.row),
    "the caller decides the layout of a": lambda s, x: s.store_as(x.a, Layout((1, 0))),
    "is not an order of the axes of w": lambda s, x: s.store_as(x.w, Layout((1, 1))),
    "w has no panels of 8 on axis 2": lambda s, x: s.store_as(x.w, Layout((1, 0), 2, 8)),
    "k must be a scalar loop in i0": lambda s, x: s.prefetch(x.w, x.row, x.k, 64),
    "doubled must be stored outside i0": lambda s, x: s.prefetch(x.left, x.i, x.k, 64),
    "w is already prefetched": lambda s, x: (s.prefetch(x.w, x.i, x.j, 64), s.prefetch(x.w, x.i, x.k, 64)),
    "other, which out does not read": lambda s, x: s.prefetch(Tensor("other", F32, ()), x.i, x.k, 64),
}


@pytest.mark.parametrize("reason", ILLEGAL)
def test_the_reason_is_given(reason):
    example = matmul(M, N)
    s = Schedule(example.output)
    (a, w, _), (left, total, out) = example.inputs, s.stages
    loops = dict(zip(("row", "column", "i", "j", "k"), s.loops(out) + s.loops(total), strict=True))
    with pytest.raises(ScheduleError, match=reason):
        ILLEGAL[reason](s, SimpleNamespace(a=a, w=w, left=left, total=total, **loops))
        lower(s)
