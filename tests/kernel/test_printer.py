"""The loop nests that a dump shows."""

from tensorkiln.core.dtypes import F32
from tensorkiln.core.symbolic import index
from tensorkiln.kernel.expr import Load
from tensorkiln.kernel.printer import format_function
from tensorkiln.kernel.statements import Buffer, For, Function, LoopKind, Store


def test_a_shared_expression_is_printed_once():
    x, y, task, lane = Buffer("x", F32, 8, False), Buffer("y", F32, 8, False), index("task", 2), index("lane", 8)
    square = Load(F32, x, lane) * Load(F32, x, lane)
    loop = For(lane, 8, LoopKind.VECTOR, 8, (Store(y, lane, square + square),))
    assert format_function(Function((x, y), (), task, 2, 0, (loop,)), "twice").splitlines() == [
        "twice(x: f32[8]) -> y: f32[8]:",
        "  parallel task < 2:",
        "    vector(8) lane < 8:",
        "      %1 = mul(x[lane], x[lane])",
        "      y[lane] = add(%1, %1)",
    ]
