"""A small Llama with a key-value cache and seeded weights, and a conversation to run it through."""

from functools import cache

import numpy as np

from models import f32, i64, onnxruntime_outputs, parse

LAYERS, HIDDEN, HEADS, SHARED_HEADS, HEAD_SIZE, INNER, VOCABULARY = 2, 64, 4, 2, 16, 160, 200
STATE = {f"past_{kind}{layer}": f"present_{kind}{layer}" for layer in range(LAYERS) for kind in "kv"}

_POSITIONS = """
    embedded = Gather(embedding, ids)
    known = Shape<start=2, end=3>(past_k0)  fresh = Shape<start=1, end=2>(ids)
    first = Squeeze(known)  count = Squeeze(fresh)  end = Add(first, count)
    rows = Range(first, end, one)  columns = Range(zero, end, one)  row = Unsqueeze(rows, last)
    visible = LessOrEqual(columns, row)  mask = Where(visible, nothing, lowest)
    position = Cast<to=1>(row)  angles = Mul(position, frequencies)  cos = Cos(angles)  sin = Sin(angles)
"""


def _norm(y, x):
    return f"""
    {y}_squares = Mul({x}, {x})  {y}_mean = ReduceMean<axes=[-1]>({y}_squares)  {y}_safe = Add({y}_mean, epsilon)
    {y}_root = Sqrt({y}_safe)  {y}_unit = Div({x}, {y}_root)  {y} = Mul({y}_unit, {y}_gain)"""


def _heads(y, x):
    return f"""
    {y}_flat = MatMul({x}, {y}_weights)  {y}_split = Reshape({y}_flat, by_head)
    {y} = Transpose<perm=[0,2,1,3]>({y}_split)"""


def _rotated(y, x):
    return f"""
    {y}_low, {y}_high = Split<axis=-1>({x})  {y}_minus = Neg({y}_high)  {y}_turned = Concat<axis=-1>({y}_minus, {y}_low)
    {y}_cos = Mul({x}, cos)  {y}_sin = Mul({y}_turned, sin)  {y} = Add({y}_cos, {y}_sin)"""


def _cached(y, x):
    """Appends to the cache, and repeats each of its heads for the queries that share it."""
    return f"""
    present_{y} = Concat<axis=2>(past_{y}, {x})  {y}_single = Unsqueeze(present_{y}, third)
    {y}_repeated = Expand({y}_single, by_group)  {y} = Reshape({y}_repeated, all_heads)"""


def _layer(y, x, n):
    return f"""
    {_norm(f"a{n}", x)} {_heads(f"query{n}", f"a{n}")} {_heads(f"key{n}", f"a{n}")} {_heads(f"value{n}", f"a{n}")}
    {_rotated(f"q{n}", f"query{n}")} {_rotated(f"new{n}", f"key{n}")}
    {_cached(f"k{n}", f"new{n}")} {_cached(f"v{n}", f"value{n}")}
    across{n} = Transpose<perm=[0,1,3,2]>(k{n})  scores{n} = MatMul(q{n}, across{n})  scaled{n} = Mul(scores{n}, scale)
    masked{n} = Add(scaled{n}, mask)  shares{n} = Softmax<axis=-1>(masked{n})  mixed{n} = MatMul(shares{n}, v{n})
    by_token{n} = Transpose<perm=[0,2,1,3]>(mixed{n})  joined{n} = Reshape(by_token{n}, flat)
    out{n} = MatMul(joined{n}, out{n}_weights)  middle{n} = Add({x}, out{n})
    {_norm(f"b{n}", f"middle{n}")}
    gate{n} = MatMul(b{n}, gate{n}_weights)  up{n} = MatMul(b{n}, up{n}_weights)
    sigmoid{n} = Sigmoid(gate{n})  silu{n} = Mul(gate{n}, sigmoid{n})  gated{n} = Mul(silu{n}, up{n})
    down{n} = MatMul(gated{n}, down{n}_weights)  {y} = Add(middle{n}, down{n})"""


def _weights():
    rng, queries, shared = np.random.default_rng(0), HEADS * HEAD_SIZE, SHARED_HEADS * HEAD_SIZE
    layer = {"query": (HIDDEN, queries), "key": (HIDDEN, shared), "value": (HIDDEN, shared), "out": (queries, HIDDEN)}
    layer |= {"gate": (HIDDEN, INNER), "up": (HIDDEN, INNER), "down": (INNER, HIDDEN)}
    shapes = {f"{name}{n}": shape for n in range(LAYERS) for name, shape in layer.items()}
    shapes["logits"] = HIDDEN, VOCABULARY
    norms = ["final", *(f"{name}{n}" for n in range(LAYERS) for name in "ab")]
    return {
        "embedding": f32(rng.normal(size=(VOCABULARY, HIDDEN))),
        **{f"{name}_weights": f32(rng.normal(0, shape[0] ** -0.5, shape)) for name, shape in shapes.items()},
        **{f"{name}_gain": f32(rng.uniform(0.5, 1.5, HIDDEN)) for name in norms},
    }


@cache
def llama():
    """It takes `ids` and the keys of STATE, and gives `logits` and the values of STATE."""
    pasts = ", ".join(f"float[1,{SHARED_HEADS},past,{HEAD_SIZE}] {name}" for name in STATE)
    presents = ", ".join(f"float[] {name}" for name in STATE.values())
    streams = ["embedded", *(f"x{n}" for n in range(LAYERS))]
    layers = "".join(_layer(streams[n + 1], streams[n], n) for n in range(LAYERS))
    body = f"{_POSITIONS} {layers} {_norm('final', streams[-1])} logits = MatMul(final, logits_weights)"
    return parse(
        f"(int64[1,tokens] ids, {pasts}) => (float[] logits, {presents}) {{ {body} }}",
        zero=i64(0),
        one=i64(1),
        last=i64([-1]),
        third=i64([2]),
        nothing=f32(0),
        lowest=f32(-np.inf),
        epsilon=f32(1e-5),
        scale=f32(HEAD_SIZE**-0.5),
        frequencies=f32(np.tile(10000 ** -np.arange(0, 1, 2 / HEAD_SIZE), 2)),
        by_head=i64([0, 0, -1, HEAD_SIZE]),
        by_group=i64([1, 1, HEADS // SHARED_HEADS, 1, 1]),
        all_heads=i64([1, HEADS, -1, HEAD_SIZE]),
        flat=i64([0, 0, HEADS * HEAD_SIZE]),
        **_weights(),
    )


def reference(feed):
    return dict(zip(["logits", *STATE.values()], onnxruntime_outputs(llama(), feed), strict=True))


def conversation(run, counts=(7, 1, 1, 1)):
    """What `run` gives for a prompt and then for more tokens, each time with the cache that it returned last."""
    rng, past = np.random.default_rng(1), dict.fromkeys(STATE, np.zeros((1, SHARED_HEADS, 0, HEAD_SIZE), np.float32))
    for count in counts:
        yield (results := run({"ids": rng.integers(VOCABULARY, size=(1, count)), **past}))
        past = {old: results[new] for old, new in STATE.items()}
