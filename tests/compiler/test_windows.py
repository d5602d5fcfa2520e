"""Windows do work in proportion to the taps that meet the image."""

import numpy as np
import pytest

import tensorkiln as tk
from models import assert_same, onnxruntime_outputs, parse
from tensorkiln.compiler.pipeline import Options, compile_model

RANDOM = np.random.default_rng(0)
GIANT = "kernel_shape = [1280, 1280], strides = [1280, 1280], ceil_mode = 1"
CASES = {
    "average": (f"y = AveragePool <{GIANT}, count_include_pad = 1> (x)", None, (7, 5)),
    "maximum": (f"y = MaxPool <{GIANT}> (x)", None, (7, 5)),
    "dilated": ("y = Conv <dilations = [36, 4], pads = [36, 4, 36, 4]> (x, w)", (6, 4, 3, 3), (1, 3)),
    "depthwise": ("y = Conv <dilations = [9, 9], pads = [9, 9, 9, 9], group = 4> (x, w)", (4, 1, 3, 3), (1, 1)),
    "strided": ("y = Conv <dilations = [11, 1], pads = [9, 0, 8, 0], strides = [3, 1]> (x, w)", (2, 4, 3, 1), (1, 1)),
    "causal": ("p = Pad(x, pads) y = Conv <dilations = [1, 64]> (p, w)", (6, 4, 1, 3), (1, 1)),
}


def compiled_case(name, space):
    nodes, filters, _ = CASES[name]
    constants = {"w": RANDOM.standard_normal(filters or 1, np.float32), "pads": np.array([0, 0, 0, 128, 0, 0, 0, 0])}
    model = parse(f"(float[1, 4, {space}] x) => (y) {{ {nodes} }}", 19, **constants)
    return model, compile_model(model, Options())


def assert_agrees(model, compilation, *space):
    feed = {"x": RANDOM.standard_normal((1, 4, *space), np.float32)}
    with tk.Model(compilation.bundle) as compiled:
        assert_same(compiled.run(feed), onnxruntime_outputs(model, feed), atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_taps_that_only_meet_padding_are_dropped(name):
    model, compilation = compiled_case(name, "7, 5")
    windows = [value.op.window.size for value in compilation.optimized.graph.order() if hasattr(value.op, "window")]
    assert (windows or [(1, 1)]) == [CASES[name][2]]
    assert_agrees(model, compilation, 7, 5)


@pytest.mark.parametrize("name", CASES)
def test_at_symbolic_sizes_the_loops_skip_them(name):
    model, compilation = compiled_case(name, "h, w")
    assert any(each.kernel.label.startswith("clamped") for each in compilation.planned.step_groups)
    for space in ((7, 5), (40, 131)):
        assert_agrees(model, compilation, *space)


@pytest.mark.parametrize("layer", ["MatMul(x, w)", "Gemm <transB = 1> (x, w)"])
def test_a_batch_of_unknown_size_has_code_for_one_row_and_for_many(layer):
    model = parse(f"(float[m, 128] x) => (y) {{ y = {layer} }}", 19, w=RANDOM.standard_normal((128, 128), np.float32))
    compilation = compile_model(model, Options())
    many, _ = compilation.planned.step_groups
    assert "tile=1x" not in many.kernel.label
    with tk.Model(compilation.bundle) as compiled:
        for rows in (1, 2, 131):
            feed = {"x": RANDOM.standard_normal((rows, 128), np.float32)}
            assert_same(compiled.run(feed), onnxruntime_outputs(model, feed), atol=1e-4)
