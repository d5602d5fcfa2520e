"""The FLOPs and bytes that a profile counts."""

import numpy as np
from onnx import numpy_helper, parser

from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.graph.types import Dimensions
from tensorkiln.tools.profile.batches import with_batch
from tensorkiln.tools.profile.work import Work, count_work
from tensorkiln.tools.samples import tensors_of


def works(text, strict_math=False, **weights):
    """Of each kernel, with every dimension at 5."""
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> net {text}')
    random = np.random.default_rng(0)
    for name, shape in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(random.random(shape, np.float32), name))
    compilation = compile_model(model, Options(target="x86_64-linux:avx2", strict_math=strict_math))
    groups = {compiled.group: compiled for compiled in compilation.planned.step_groups}
    dimensions = Dimensions(dict.fromkeys(compilation.optimized.graph.dimensions, 5))
    return [count_work(group, dimensions, False) for group in groups.values()]


def test_a_fused_layer_is_counted_at_the_real_dimensions():
    found = works("(float[n, 32] x) => (float[n, 16] y) { p = MatMul(x, w) y = Relu(p) }", w=(32, 16))
    flops = 2 * 5 * 32 * 16 + 5 * 16
    assert found == [Work(flops, flops, weight_bytes=4 * 32 * 16, read_bytes=4 * 5 * 32, written_bytes=4 * 5 * 16)]


def test_a_gathered_table_counts_by_the_rows_taken():
    found = works("(int64[n] ids) => (float[n, 8] y) { y = Gather(table, ids) }", table=(1000, 8))
    assert sum(work.weight_bytes for work in found) == 4 * 5 * 8


def test_a_slice_counts_by_the_part_taken():
    (work,) = works("(float[99] x) => (float[9] y) <int64[1] a = {1}, int64[1] b = {10}> { y = Slice(x, a, b) }")
    assert (work.flops, work.bytes) == (0, 2 * 4 * 9)


def test_winograd_trades_arithmetic_for_larger_weights():
    text = "(float[1, 64, 56, 56] x) => (float[1, 64, 56, 56] y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }"
    direct, fast = (max(works(text, strict, w=(64, 64, 3, 3)), key=lambda w: w.flops) for strict in (True, False))
    assert fast.executed_flops < fast.flops == direct.executed_flops == 2 * 64 * 64 * 9 * 56 * 56
    assert fast.weight_bytes > direct.weight_bytes == 4 * 64 * 64 * 9


def test_a_batch_repeats_the_inputs_that_have_one():
    feed = {"rate": np.array(1), "x": np.array([[1, 2], [3, 4]]), "table": np.zeros(7)}
    batched = with_batch(tensors_of(feed), feed, 3)
    assert batched["x"].tolist() == [[1, 2], [3, 4], [1, 2]]
    assert (batched["rate"].shape, batched["table"].shape) == ((), (7,))
