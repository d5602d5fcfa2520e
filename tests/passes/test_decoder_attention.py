"""Masks that become windows, and repeated heads that become a broadcast. `Optimized` checks the values too."""

import numpy as np
import pytest

import tensorkiln as tk
from models import assert_same, load, normal
from passes.optimized import Optimized

LOWEST = np.finfo(np.float32).min
POSITIONS = """
    known = Shape<start=2, end=3>(past) fresh = Shape<start=2, end=3>(q) all = Add(known, fresh)
    from = Squeeze(known) to = Squeeze(all) key = Range(nought, to, one) places = Range(from, to, one)
    query = Unsqueeze(places, second) causal = LessOrEqual(key, query) future = Greater(key, query)
    oldest = Sub(query, reach) recent = Greater(key, oldest) band = And(causal, recent)
"""
ADDED = " l = Add(s, m)"


def decoder(masking, queries="seq", past="past", cache="float", depth=4, reach=3, **constants):
    """Six heads share two heads of a cache, whose keys are also its values."""
    inputs = f"float[1,6,{queries},{depth}] q, {cache}[1,2,{past},{depth}] past, {cache}[1,2,{queries},{depth}] new"
    text = f"""({inputs}, bool[1,1,{queries},1] keep) => (float[] y) {{ {POSITIONS}
        present = Concat<axis=2>(past, new) wide = Cast<to=1>(present) apart = Unsqueeze(wide, third)
        thrice = Expand(apart, repeats) v = Reshape(thrice, heads) k = Transpose<perm=[0,1,3,2]>(v) s = MatMul(q, k)
        {masking} p = Softmax(l) y = MatMul(p, v)
    }}"""
    numbers = {"nought": 0, "one": 1, "reach": reach, "zero": 0.0, "unit": 1.0, "never": -np.inf, "lowest": LOWEST}
    axes = {"second": [1], "third": [2], "repeats": [1, 1, 3, 1, 1], "heads": [1, 6, -1, depth]}
    return Optimized(text, **numbers, **axes, **constants)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("masking", "description"),
    [
        ("m = Where(causal, zero, never)" + ADDED, "window ..past"),
        ("m = Where(future, lowest, zero)" + ADDED, "window ..past"),
        ("l = Where(band, s, never)", "window past - 2..past"),
        ("hidden = Not(band) l = Where(hidden, lowest, s)", "window past - 2..past"),
        ("old = Not(recent) hidden = Or(future, old) l = Where(hidden, never, s)", "window past - 2..past"),
        ("f = Cast<to=1>(causal) g = Sub(unit, f) m = Mul(g, lowest)" + ADDED, "window ..past"),
        (
            "size = Shape(s) full = Expand(never, size) above = Add(from, one) m = Trilu(full, above)" + ADDED,
            "window ..past",
        ),
        (
            "a = Cast<to=2>(causal) b = Cast<to=2>(recent) c = BitwiseAnd(a, b) "
            "d = Cast<to=9>(c) l = Where(d, s, never)",
            "window past - 2..past",
        ),
        # What depends on the data stays, inside the window.
        ("both = And(causal, keep) m = Where(both, zero, never)" + ADDED, "add, window ..past"),
        # A query that sees nothing has equal weights for all keys.
        ("both = And(causal, keep) m = Where(both, zero, lowest)" + ADDED, "add"),
        ("l = Where(future, s, lowest)", "where"),
        ("either = Or(causal, keep) l = Where(either, s, never)", "where"),
        ("m = Where(causal, zero, unit)" + ADDED, "add"),
        ("masked = Where(causal, s, never) l = Tanh(masked)", "where, tanh"),
        ("double = Add(query, query) wider = LessOrEqual(key, double) l = Where(wider, s, never)", "where"),
    ],
)
def test_masks_of_positions(masking, description):
    assert str(decoder(masking).only("attention").op) == f"attention<{description}>"


@pytest.mark.parametrize(
    ("shown", "description"),
    [
        (np.tri(5, 7, 2), "window ..2"),
        (np.tri(5, 7, 2) - np.tri(5, 7, -2), "window -1..2"),
        (np.tri(5, 7, 2) - np.eye(5, 7), "add"),
    ],
)
def test_constant_masks(shown, description):
    result = decoder(ADDED, queries=5, past=2, m=np.where(shown, 0, LOWEST))
    assert str(result.only("attention").op) == f"attention<{description}>"


def test_a_slice_of_a_constant_triangle():
    masking = (
        "rows = Slice(triangle, known, all, first) shown = Slice(rows, first, all, second) l = Where(shown, s, never)"
    )
    result = decoder(masking, queries=3, past=4, triangle=np.tri(16, dtype=bool), first=[0])
    assert str(result.only("attention").op) == "attention<window ..4>"


def test_repeated_heads_are_broadcast():
    queries, keys, values = decoder("l = Identity(s)").only("attention").operands
    assert [x.shape[:3] for x in (queries, keys, values)] == [(1, 2, 3), (1, 2, 1), (1, 2, 1)]


@pytest.mark.parametrize(
    ("mask", "cache", "precision", "tolerance"),
    [
        ("causal", "float", "float32", 1e-5),
        ("band", "float16", "half", 3e-3),
        pytest.param("causal", "float16", "half", 3e-3, marks=pytest.mark.slow),
        pytest.param("band", "float", "float32", 1e-5, marks=pytest.mark.slow),
    ],
)
def test_prompts_and_single_tokens(mask, cache, precision, tolerance):
    model = decoder(f"l = Where({mask}, s, never)", cache=cache, depth=32, reach=300).model
    compiled, exact = tk.compile(model, precision=precision), load(model)
    dtype = np.float16 if cache == "float16" else np.float32
    for queries, past in ((1, 0), (1, 255), (1, 256), (1, 700), (2, 0), (150, 0), (70, 450)):
        feed = {"q": normal(1, 6, queries, 32) / 4, "keep": np.ones((1, 1, queries, 1), bool)}
        feed |= {name: normal(1, 2, n, 32, seed=n).astype(dtype) for name, n in (("past", past), ("new", queries))}
        assert_same(compiled.run(feed), list(exact(feed).values()), tolerance, tolerance)
