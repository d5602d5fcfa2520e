"""Models whose sizes change from run to run, for whatever drives the C API from outside."""

from functools import cache

import numpy as np

from models import i64, normal, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build

MODEL = parse(
    """(float[b,2,past,8] cache, float[b,2,n,8] x, int64 limit, int64[picks] ids)
    => (float[b,2,?,8] grown, float[b,2,n,?] scores, int64[?] counted, float[picks,8] picked) {
        grown = Concat<axis=2>(cache, x)
        keys = Transpose<perm=[0,1,3,2]>(grown)
        scores = MatMul(x, keys)
        counted = Range(zero, limit, one)
        picked = Gather(table, ids)
    }""",
    zero=i64(0),
    one=i64(1),
    table=normal(5, 8),
)


def feed_of(past, limit, ids):
    return {
        "cache": normal(3, 2, past, 8),
        "x": normal(3, 2, 2, 8, seed=1),
        "limit": i64(limit),
        "ids": np.array(ids, int),
    }


FEEDS = [feed_of(0, 3, [1, -2]), feed_of(70, 50_000, []), feed_of(5, 0, [4])]
OUT_OF_RANGE = feed_of(1, 1, [5])


@cache
def bundle_for(target, **options):
    return build(MODEL, Options(name="net", target=target, state={"cache": "grown"}, **options))
