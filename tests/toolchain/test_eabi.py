"""The divisions and conversions that a library for 32-bit ARM brings with it."""

import itertools

import numpy as np

from compiler.targets.runners import run_elsewhere
from models import assert_same, load, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build

_MODEL = """(int64[n] a, int64[n] b, float[n] x) => (int64[n] q, int32[n] q32, uint64[n] uq, uint32[n] uq32,
        int64[n] rest, float[n] f, double[n] d, float[n] uf, double[n] ud, int64[n] whole, int64[n] from_double) {
    q = Div(a, b) rest = Mod(a, b) a32 = Cast<to=6>(a) b32 = Cast<to=6>(b) q32 = Div(a32, b32)
    ua = Cast<to=13>(a) ub = Cast<to=13>(b) uq = Div(ua, ub)
    ua32 = Cast<to=12>(a) ub32 = Cast<to=12>(b) uq32 = Div(ua32, ub32)
    f = Cast<to=1>(a) d = Cast<to=11>(a) uf = Cast<to=1>(ua) ud = Cast<to=11>(ua)
    whole = Cast<to=7>(x) wide = Cast<to=11>(x) thirds = Div(wide, three) from_double = Cast<to=7>(thirds)
}"""


def test_at_the_edges_of_the_types_and_at_ties(tmp_path):
    sizes = [0, 1, 7, 2**31 - 1, 2**32 + 5, 2**40 + 2**16, 2**40 + 2**16 + 1, 2**53 + 1, 2**62 + 2**38 + 1, 2**63 - 1]
    numbers = [sign * size for size in sizes for sign in (1, -1)]
    a, b = np.array([*itertools.product(numbers, numbers)]).T
    model = parse(_MODEL, three=np.float64(3))
    feed = {"a": a.copy(), "b": b.copy(), "x": np.float32(a * 0.75)}
    expected = list(load(model)(feed).values())
    bundle = build(model, Options(name="net", target="armv7-linux"))
    assert_same(run_elsewhere(bundle, feed, expected, tmp_path, "cortex-a8")[1], expected, rtol=0, atol=0)
