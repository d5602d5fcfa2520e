"""Each row of kernel/instructions.py against its own meaning, and that against NumPy, on a CPU that has it."""

from string import Formatter

import numpy as np
import pytest

import tensorkiln as tk
from compiler.targets.runners import run_elsewhere
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import Optimized, compile_optimized
from tensorkiln.core.dtypes import F16, I32, DType
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import TARGETS, host
from tensorkiln.fusion.fusing import fuse
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.types import TensorType
from tensorkiln.kernel.algorithm import Tensor, compute
from tensorkiln.kernel.instructions import (
    DOT_PRODUCTS,
    FLOAT16_MULTIPLY_ADD,
    MATRIX_MULTIPLY_ADD,
    RUN_DOT_PRODUCT,
    Dot,
    RowPair,
    WordRun,
)
from tensorkiln.ops.primitives.custom import Custom
from tensorkiln.ops.primitives.integer import LARGEST_SMALL_PAIR

ROWS, COLUMNS = 48, 64
EMULATED = {"neon": "cortex-a53", "dotprod": "cortex-a76", "i8mm": "max", "simd128": None}
EMULATED |= {"neonv7": "cortex-a8", "scalar": "rv64", "dsp": None, "helium": None}


def elements(random, dtype, lines, *shape):
    """Lines of the lowest value, of the highest, of a mixture of extremes, and of any."""
    if dtype == F16:
        extremes = [-65504, 65504, 0, 2.0**-24, -(2.0**-14), np.inf, -np.inf, np.nan]
        array = random.standard_normal((lines, *shape)) * 2.0 ** random.integers(-12, 8, (lines, *shape))
    else:
        extremes, array = dtype.limits, random.integers(*dtype.limits, (lines, *shape), endpoint=True)
    array[: lines // 3] = random.choice(extremes, (lines // 3, *shape))
    array[0], array[1] = extremes[:2]
    return array.astype(dtype.numpy)


def operands_and_result(instruction):
    random, is_float = np.random.default_rng(0), instruction.accumulator == F16
    depth = instruction.depth * instruction.words
    left = elements(random, instruction.left, ROWS, instruction.rows, depth)
    right = elements(random, instruction.right, COLUMNS, depth)
    total = random.permutation(elements(random, F16 if is_float else I32, ROWS, COLUMNS, instruction.rows))
    if instruction.keeps_pairs:
        right >>= 4
    elif instruction.needs_small_pairs:
        first, second = right[:, ::2].astype(int), right[:, 1::2].astype(int)
        right[:, 1::2] = np.clip(first + second, -LARGEST_SMALL_PAIR, LARGEST_SMALL_PAIR) - first
    wide = np.float64 if is_float else np.int64
    with np.errstate(all="ignore"):
        result = (total + (left[:, None].astype(wide) * right[:, None]).sum(-1)).astype(total.dtype)
    if instruction.keeps_pairs:
        pairs = (left[:, None].astype(wide) * right[:, None]).reshape(ROWS, COLUMNS, 2, 2).sum(-1)
        result = (total.view(np.int16) + pairs).astype(np.int16).view(np.int32)
    lane = instruction.accumulator.storage.numpy
    arrays = {"total": total, "left": left, "right": right}
    words = {name: array.view(lane).reshape(len(array), -1) for name, array in arrays.items()}
    return words, result


def bundle_of(instruction, feed, target):
    """Its outputs are from the instruction, and from its meaning."""
    graph = Graph()
    total, left, right = tensors = tuple(Tensor(name, DType(x.dtype.name), x.shape) for name, x in feed.items())
    inputs = [graph.add_input(each.name, TensorType(each.dtype, each.shape)) for each in tensors]

    def in_vectors(s, *_):
        lanes = target.vector_bytes * instruction.rows // instruction.accumulator.bytes
        s.vectorize(s.loops(s.output)[-1], lanes)
        return {s.output}

    def stage(formula):
        def element(row, column):
            if instruction.words > 1:
                runs = (tuple(x[at, n] for n in range(instruction.words)) for x, at in ((left, row), (right, column)))
                return formula(total[row, column], *(WordRun(I32, run) for run in runs))
            word = left[row, 0] if instruction.rows == 1 else RowPair(left.dtype, (left[row, 0], left[row, 1]))
            return formula(total[row, column], word, right[column, 0])

        return compute("result", total.shape, element)

    for name, formula in {"spelled": lambda *x: Dot(instruction, *x), "meant": instruction.meaning}.items():
        graph.add_output(name, graph.add(Custom(name, stage(formula), tensors, (), in_vectors), *inputs))
    optimized = Optimized(graph, fuse(graph, bands=False)[0], [], [])
    compilation = compile_optimized(optimized, "net", Options(target=target.name), Progress())
    spelled, meant = (each.kernel.routines[0].source for each in compilation.planned.step_groups)
    if instruction.spelling:
        longest_text = max((text for text, *_ in Formatter().parse(instruction.spelling)), key=len)
        assert longest_text in spelled and longest_text not in meant
    return compilation.bundle


@pytest.mark.parametrize(
    "instruction",
    [
        pytest.param(each, id=each.name, marks=[pytest.mark.slow] * (each.needs not in host().features))
        for each in (*DOT_PRODUCTS, MATRIX_MULTIPLY_ADD, RUN_DOT_PRODUCT, FLOAT16_MULTIPLY_ADD)
    ],
)
def test_an_instruction_does_what_it_means(tmp_path, instruction):
    is_native = instruction.needs in host().features
    if not is_native and instruction.needs not in EMULATED:
        pytest.skip(f"needs a CPU with {instruction.needs}")
    targets = (each for each in TARGETS.values() if each.tier == instruction.needs)
    target = next(each for each in targets if each.platform == host().platform or not is_native)
    feed, exact = operands_and_result(instruction)
    bundle = bundle_of(instruction, feed, target)
    if is_native:
        results = tk.Model(bundle).run(feed)
    else:
        _, results = run_elsewhere(bundle, feed, [feed["total"]] * 2, tmp_path, EMULATED[instruction.needs])
    for name, result in results.items():
        np.testing.assert_array_equal(result[..., None].view(exact.dtype), exact, name)
