"""The prefetches of a layer on a large image cover what it reads and writes."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from tensorkiln.compiler.backends import backend_for
from tensorkiln.core.dtypes import F32
from tensorkiln.core.symbolic import Substitution
from tensorkiln.core.target import AVX2
from tensorkiln.core.techniques import Technique
from tensorkiln.fusion.fusing import fuse
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.types import TensorType
from tensorkiln.kernel.lowering import lower
from tensorkiln.kernel.statements import For, If, Let, Prefetch, StartPrefetch, statements_in
from tensorkiln.ops.primitives.elementwise import add
from tensorkiln.ops.primitives.window import Window, conv
from tensorkiln.selection.operands import Operands

LINE_BYTES = 64


def fetched_lines(function):
    """Follows the loops of every task, and gives the cache lines of each buffer."""
    lines, cursors = defaultdict(set), {}

    def follow(block, values):
        for statement in block:
            at = Substitution(values)
            match statement:
                case Let(variable, value):
                    values = values | {variable: at(value)}
                case If(margins, then, otherwise):
                    follow(then if all(at(margin) >= 0 for margin in margins) else otherwise, values)
                case For() if any(isinstance(each, Prefetch) for each in statements_in(statement.body)):
                    for position in range(at(statement.extent)):
                        follow(statement.body, values | {statement.variable: position})
                case StartPrefetch(buffer, offset, cursor):
                    cursors[buffer, cursor] = at(offset) * buffer.dtype.bytes
                case Prefetch(buffer, stride, cursor):
                    start = cursors[buffer, cursor]
                    lines[buffer].update(address // LINE_BYTES for address in range(start, start + stride, LINE_BYTES))
                    cursors[buffer, cursor] += stride

    for task in range(function.tasks):
        follow(function.body, {function.task: task})
    return lines


def images_fetched(size, stride, family, l2_bytes):
    """For the input, a residual and the output: the share of the lines."""
    graph, window = Graph(), Window((size,) * 2, (stride,) * 2, (1, 1), ((size // 2,) * 2,) * 2)
    x = graph.add_input("x", TensorType(F32, (1, 48 * stride, 36, 16)))
    y = conv(x, graph.constant(np.ones((32, 16, size, size), np.float32)), window)
    graph.add_output("y", add(y, graph.add_input("residual", y.type)))
    graph.prune()
    (group,), _ = fuse(graph, bands=True)
    options = backend_for(replace(AVX2, l2_bytes=l2_bytes)).candidates(Operands(group), set(Technique))
    small = (each for each in options if each.label.startswith(family) and "step" not in each.label)
    chosen = min(small, key=lambda each: (each.config.row_tiles * getattr(each.config, "band", 1), each.cycles))
    function = lower(chosen.family.schedule(chosen.config)).functions[-1]
    lines = fetched_lines(function)
    images = [buffer for buffer in function.buffers if buffer.name.startswith(("in", "out"))]
    counts = [buffer.size * buffer.dtype.bytes // LINE_BYTES for buffer in images]
    return [len(lines[buffer] & set(range(count))) / count for buffer, count in zip(images, counts, strict=True)]


@pytest.mark.parametrize(
    ("size", "stride", "family"), [(1, 1, "contraction"), (3, 2, "contraction"), (3, 1, "winograd"), (3, 2, "winograd")]
)
def test_large_images_are_fetched_ahead(size, stride, family):
    shares = images_fetched(size, stride, family, 64 << 10)
    assert len(shares) == 3 and min(shares) > 0.8


def test_images_that_fit_in_the_cache_are_not():
    assert images_fetched(3, 1, "winograd", 4 << 20) == [0, 0, 0]
