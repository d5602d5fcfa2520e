"""What a model computes from its own symbolic sizes stays a formula, and a small one."""

import itertools
from unittest import mock

import numpy as np
import pytest

import tensorkiln as tk
from models import assert_agrees, assert_same, i64, normal, onnxruntime_outputs, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.core.symbolic import highest
from tensorkiln.frontend.source import import_model
from tensorkiln.ops.primitives import control
from tensorkiln.runtime import native

END = 2**63 - 1
NUMBERS = {f"c{n}": i64([n]) for n in range(10)} | {f"m{n}": i64([-n]) for n in range(1, 10)} | {"end": i64([END])}


@pytest.mark.parametrize(
    "formula",
    [
        "r = Mod(n, c7) d = Sub(c7, r) s = Mod(d, c7)",
        "d = Sub(n, c5) s = Mod(d, m3)",
        "d = Sub(n, c5) s = Mod<fmod=1>(d, c3)",
        "d = Sub(c5, n) s = Div(d, c2)",
        "d = Sub(n, c5) q = Div(d, m2) s = Abs(q)",
        "k = Add(n, c1) s = Mod(c9, k)",
        "r = Mod(n, c2) even = Equal(r, c0) k = Add(n, c1) s = Where(even, n, k)",
        "a = Less(n, c3) b = Greater(n, c6) c = Or(a, b) d = Not(c) e = Xor(d, a) s = Cast<to=7>(e)",
        "both = Concat<axis=0>(n, c4) s = ReduceMax(both)",
    ],
)
def test_a_size_is_known_before_the_run(formula):
    body = f"n = Shape(x) {formula} amount = Add(s, c9) y = Expand(c1, amount)"
    model = parse(f"(float[n] x) => (int64[?] y) {{ {body} }}", **NUMBERS)
    assert not import_model(model).unknowns
    assert_agrees(model, *({"x": normal(n)} for n in range(16)))


def test_an_axis_that_is_padded_to_windows_and_cropped_has_its_old_size():
    model = parse(
        """(float[n] x) => (float[?] y) {
            n = Shape(x) r = Mod(n, c7) d = Sub(c7, r) amount = Mod(d, c7) pads = Concat<axis=0>(c0, amount)
            padded = Pad(x, pads) shape = Concat<axis=0>(m1, c7) windows = Reshape(padded, shape)
            mixed = Softmax(windows) flat = Reshape(mixed, m1) y = Slice(flat, c0, n)
        }""",
        **NUMBERS,
    )
    graph = import_model(model)
    assert graph.outputs["y"].shape == graph.inputs["x"].shape
    assert not graph.requirements


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_every_slice_of_a_symbolic_axis(step):
    bounds = list(itertools.product((-END, -4, -1, 0, 1, 3, END - 1), repeat=2))
    constants = {
        f"{name}{n}": i64([each]) for n, pair in enumerate(bounds) for name, each in zip("ab", pair, strict=True)
    }
    outputs = ", ".join(f"float[?] y{n}" for n in range(len(bounds)))
    body = " ".join(f"y{n} = Slice(x, a{n}, b{n}, axis, step)" for n in range(len(bounds)))
    model = parse(f"(float[n] x) => ({outputs}) {{ {body} }}", axis=i64([0]), step=i64([step]), **constants)
    assert_agrees(model, *({"x": normal(n)} for n in range(7)))


def test_the_last_token_is_at_most_one_and_goes_into_a_pool():
    model = parse(
        """(float[1,32,n] x) => (float[1,32,?] y) {
            last = Slice(x, m1, end, c2) y = MaxPool<kernel_shape=[3], pads=[1,1]>(last)
        }""",
        **NUMBERS,
    )
    assert highest(import_model(model).outputs["y"].shape[2]) == 1
    feed = {"x": normal(1, 32, 20)}
    assert_same(tk.compile(model).run(feed), onnxruntime_outputs(model, feed))


LINKS = {
    "both ends": "NEXT = Slice(THIS, c1, m1)",
    "the start": "NEXT = Slice(THIS, c2, end)",
    "reversed": "NEXT = Slice(THIS, m2, c0, c0, m1)",
    "a ninth": "n# = Shape(THIS) k# = Div(n#, c9) NEXT = Slice(THIS, k#, end)",
    "a remainder": "n# = Shape(THIS) k# = Mod(n#, c3) j# = Add(k#, c1) NEXT = Slice(THIS, j#, end)",
    "padded": "n# = Shape(THIS) k# = Mod(n#, c5) p# = Concat<axis=0>(k#, c1) NEXT = Pad(THIS, p#)",
}


def chain(link, length):
    links = (link.replace("THIS", f"v{n}").replace("NEXT", f"v{n + 1}").replace("#", f"_{n}") for n in range(length))
    return parse(f"(float[n] v0) => (float[?] v{length}) {{ {' '.join(links)} }}", **NUMBERS)


@pytest.mark.parametrize("link", LINKS)
def test_a_long_chain_of_crops_gives_little_code(link):
    """A formula that names the size before it twice would have 2 ** 30 terms if it were written out."""
    model, feed = chain(LINKS[link], 30), {"v0": normal(500)}
    compilation = compile_model(model, Options())
    routines = {routine.source for each in compilation.planned.step_groups for routine in each.kernel.routines}
    assert sum(map(len, routines)) < 200_000
    assert_same(tk.Model(compilation.bundle).run(feed), onnxruntime_outputs(model, feed))


def test_nested_loops_are_built_a_few_times_each():
    depth, body = 10, "o0 = Concat<axis=0>(a0, x)"
    for n in range(depth):
        signature = f"g{n} (int64 i{n}, bool c{n}, float[?] a{n}) => (bool k{n}, float[?] o{n})"
        inner = f"{signature} {{ {body} k{n} = Identity(c{n}) }}"
        body = f'o{n + 1} = Loop(count, "", {f"a{n + 1}" if n + 1 < depth else "x"}) <body = {inner}>'
    model = parse(f"(float[4] x, int64 count) => (float[?] o{depth}) {{ {body} }}")
    with mock.patch.object(control, "_settled_pass", wraps=control._settled_pass) as built:
        assert_agrees(model, {"x": normal(4), "count": i64(1)})
    assert built.call_count <= 2 * depth**2


def test_the_workspace_follows_the_product_of_measured_sizes_and_not_their_bounds():
    model = parse(
        """(float[n] x, int64[3] sides) => (float[?,?,?,?] y) {
            shape = Concat<axis=0>(m1, sides) a = Reshape(x, shape) b = Softmax(a)
            c = Reshape(b, shape) y = Softmax(c)
        }""",
        **NUMBERS,
    )
    with mock.patch.object(native, "allocate_pages", wraps=native.allocate_pages) as allocate:
        compiled = tk.compile(model, threads=1)
        for sides in ([20, 20, 20], [8000, 1, 1], [1, 8000, 1], [1, 1, 1]):
            feed = {"x": normal(16_000), "sides": np.array(sides)}
            assert_same(compiled.run(feed), onnxruntime_outputs(model, feed))
    assert max(call.args[0] for call in allocate.call_args_list) < 20 * feed["x"].nbytes
