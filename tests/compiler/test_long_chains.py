"""Chains of data movement, whose formulas would double with each link if one kernel inlined them all."""

import pytest

from models import assert_same, i64, normal, onnxruntime_outputs, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.runtime.model import Model

LINKS = 16
HEAD, TAIL = "a{n} = Slice({x}, one, end, one) ", "b{n} = Slice({x}, zero, back, one) "
SHUFFLE = "a{n} = Transpose({x}) b{n} = Reshape(a{n}, shape) "
# The input's shape, the first node, and one link from {x} to {y}.
CHAINS = {
    "roll": ("rows,columns", "Neg(x)", HEAD + "b{n} = Slice({x}, zero, one, one) {y} = Concat<axis=1>(a{n}, b{n})"),
    "doubling": ("rows,35", "Neg(x)", "a{n} = Concat<axis=1>({x}, {x}) {y} = Slice(a{n}, one, end, one, two)"),
    "stencil": ("rows,35", "Neg(x)", HEAD + TAIL + "c{n} = Max(a{n}, b{n}) {y} = Pad(c{n}, pads)"),
    "pads": ("rows,columns", "Neg(x)", "a{n} = Pad({x}, pads) {y} = Neg(a{n})"),
    "shuffles": ("6,35", "Neg(x)", SHUFFLE + "{y} = Identity(b{n})"),
    "shuffles in an epilogue": ("6,35", "Softmax(x)", SHUFFLE + "{y} = Neg(b{n})"),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_cut_into_kernels(name):
    shape, first, link = CHAINS[name]
    links = " ".join(link.format(n=n, x=f"t{n}", y=f"t{n + 1}") for n in range(LINKS))
    numbers = {
        "zero": [0],
        "one": [1],
        "two": [2],
        "back": [-1],
        "end": [2**40],
        "pads": [0, 1, 0, 0],
        "shape": [10, 21],
    }
    text = f"(float[{shape}] x) => (float[] t{LINKS}) {{ t0 = {first} {links} }}"
    model, feed = parse(text, **{key: i64(values) for key, values in numbers.items()}), {"x": normal(6, 35)}
    compilation = compile_model(model, Options())
    assert len(compilation.optimized.groups) > 1
    with Model(compilation.bundle) as compiled:
        assert_same(compiled.run(feed), onnxruntime_outputs(model, feed))
