"""Data and sizes that C would crash on give an error or a defined result, and leave the model usable."""

import numpy as np
import pytest

import tensorkiln as tk
from compiler.networks import feed_of
from models import i64, normal, parse


@pytest.mark.parametrize("index", [50, -51, 2**31, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_fails_the_run(model, index):
    feed = feed_of(2, 4, 4, 9)
    good = model.run(feed)["summary"]
    bad = feed["ids"].copy()
    bad[1, 8] = index
    with pytest.raises(tk.RunError, match="out of range for an axis of size 50"):
        model.run(feed | {"ids": bad})
    np.testing.assert_array_equal(model.run(feed)["summary"], good)


@pytest.mark.parametrize("operator", ["Gather<axis=1>", "GatherElements", "GatherND"])
def test_every_gather_checks_its_indices(operator):
    with tk.compile(parse(f"(float[m,n] x, int64[1,2] i) => (float[] y) {{ y = {operator}(x, i) }}")) as model:
        for table, indices in [((3, 3), [0, 3]), ((3, 3), [-(2**62), 0]), ((0, 0), [0, 0])]:
            with pytest.raises((tk.RunError, tk.InputError), match=r"out of range|do not fit"):
                model(normal(*table), i64([indices]))
        assert (model(np.full((3, 3), 7, np.float32), i64([[2, -3]])) == 7).all()


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integer_division_never_traps(dtype):
    text = f"({dtype}[n] a, {dtype}[n] b) => ({dtype}[] q, {dtype}[] r) {{ q = Div(a, b) r = Mod(a, b) }}"
    least = np.iinfo(dtype).min
    with tk.compile(parse(text)) as model:
        quotients, remainders = model(np.array([least, -7] * 9, dtype), np.array([-1, 2] * 9, dtype))
        assert (quotients.tolist(), remainders.tolist()) == ([least, -3] * 9, [0, 1] * 9)
        quotients, _ = model(np.array([5, 6] * 9, dtype), np.array([0, 2] * 9, dtype))
        assert quotients.tolist() == [0, 3] * 9


@pytest.mark.parametrize("result", ["y = Neg(c)", "z = Softmax<axis=0>(c) y = ReduceSum(z)"])
def test_dimensions_whose_product_overflows_are_refused(result):
    body = f"s = Shape<start=1>(x) d = Concat<axis=0>(s, s, s) t = Sigmoid(v) c = Expand(t, d) {result}"
    model = parse(f"(float[e,a] x, float[1] v) => (float[] y) {{ {body} }}")
    with tk.compile(model) as compiled:
        with pytest.raises((tk.InputError, tk.RunError), match=r"overflow|too large|memory"):
            compiled(np.empty((0, 2**22), np.float32), normal(1))
        assert np.isfinite(compiled(normal(0, 2), normal(1))).all()
