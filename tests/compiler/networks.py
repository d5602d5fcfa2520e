"""One small network that uses every kernel family, with all its sizes symbolic."""

import numpy as np

from models import normal, parse

_TEXT = """(float[batch,3,height,width] image, int64[batch,tokens] ids) => (float[] features, float[] summary) {
    stem = Conv<pads=[1,1,1,1]>(image, stem_w) a = Relu(stem)
    wide = Conv<pads=[1,1,1,1]>(a, square_w, bias) b = Add(wide, a)
    expanded = Conv(b, expand_w) c = HardSwish(expanded)
    features = Conv<pads=[1,1,1,1], strides=[2,2], group=32>(c, depthwise_w)
    pooled = GlobalAveragePool(features) context = Reshape(pooled, one_token)
    embedded = Gather(table, ids) d = Add(embedded, context) e = LayerNormalization(d, gain)
    q = MatMul(e, query_w) k = Transpose<perm=[0,2,1]>(e)
    scores = MatMul(q, k) scaled = Mul(scores, eighth) p = Softmax(scaled) mixed = MatMul(p, e)
    g = Gelu(mixed) summary = ReduceSum(g, token_axis)
}"""
_WEIGHTS = {
    "stem_w": (16, 3, 3, 3),
    "square_w": (16, 16, 3, 3),
    "bias": (16,),
    "expand_w": (32, 16, 1, 1),
    "depthwise_w": (32, 1, 3, 3),
    "table": (50, 32),
    "gain": (32,),
    "query_w": (32, 32),
}


def network(seed=0):
    weights = {name: normal(*shape, seed=seed) / float(np.prod(shape[1:])) ** 0.5 for name, shape in _WEIGHTS.items()}
    fixed = {"one_token": np.array([0, 1, 32]), "eighth": np.float32(0.125), "token_axis": np.array([1])}
    return parse(_TEXT, 20, **weights, **fixed)


def feed_of(batch, height, width, tokens, seed=0):
    ids = np.random.default_rng(seed).integers(-50, 50, (batch, tokens))
    return {"image": normal(batch, 3, height, width, seed=seed), "ids": ids}
