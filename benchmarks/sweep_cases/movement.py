"""Operators that move or make elements, and control flow."""

import numpy as np

from sweep_cases.notation import (
    BATCH,
    HEIGHT,
    MAP,
    TEXT,
    TOKENS,
    WIDTH,
    Free,
    Tensor,
    floats,
    graph,
    integers,
    node,
    octets,
    size_of,
    steady,
    uniform,
    weights,
)

X, WORDS = floats(*MAP), floats(*TEXT)
IDS, MANY = integers(BATCH, TOKENS, below=2000), Free(20_000)
TRIPS = Free(200)
ROWS = floats(TRIPS, 256)


def _distinct_rows(count: Free) -> Tensor:
    return Tensor((count, 1), lambda random, shape, _: random.permutation(shape[0])[:, None])


SHAPING = [
    node("Reshape", WORDS, [0, 0, 12, 64]),
    node("Flatten", X),
    node("Squeeze", floats(TOKENS, 1, 768), [1]),
    node("Unsqueeze", WORDS, [1]),
    node("Shape", X),
    node("Size", X),
    node("Transpose of a matrix", floats(Free(320), steady(320))),
    node("Transpose to channels last", X, perm=[0, 2, 3, 1]),
    node("Transpose to channels first", floats(BATCH, HEIGHT, WIDTH, 64), perm=[0, 3, 1, 2]),
    node("Transpose of three colours", floats(BATCH, Free(200), steady(200), 3), perm=[0, 3, 1, 2]),
    node("Transpose of bytes", octets(*MAP), perm=[0, 2, 3, 1]),
    node("Transpose of heads", floats(BATCH, TOKENS, 12, 64), perm=[0, 2, 1, 3]),
    node("DepthToSpace", X, blocksize=2, mode="CRD"),
    node("SpaceToDepth", X, blocksize=2),
    node("Concat", X, X, axis=1),
    node("Concat of short rows", floats(MANY, 4), floats(MANY, 1), floats(MANY, 2), axis=1),
    node("Split", WORDS, axis=2, num_outputs=3, outputs=3),
    node("Slice", X, [1, 1], [-1, -1], [2, 3]),
    node("Slice of every other", X, [0, 0], [2**31, 2**31], [2, 3], [2, 2]),
    node("Slice backwards", WORDS, [-1], [-(2**31)], [2], [-1]),
    *(node(f"Pad {mode}", X, [0, 0, 2, 2] * 2, mode=mode) for mode in ("constant", "reflect", "edge", "wrap")),
    node("CenterCropPad", X, [32, 48], axes=[2, 3]),
    node("Expand", floats(BATCH, 1, HEIGHT, WIDTH), [1, 64, 1, 1]),
    node("Tile", floats(BATCH, 16, HEIGHT, WIDTH), [1, 2, 1, 2]),
    node("Trilu", floats(Free(320), steady(320))),
    node("ReverseSequence", floats(TOKENS, steady(8), 128), integers(steady(8), below=TOKENS)),
    graph(
        "Col2Im",
        "size = Shape(like) y = Col2Im<pads=[1,1,1,1]>(x, size, block)",
        x=floats(BATCH, 16 * 9, Free(1600)),
        like=floats(HEIGHT, WIDTH),
        block=[3, 3],
    ),
    node("Pack", integers(TOKENS, 768, below=16, dtype=np.uint8), bits=4, opset=29),
    node("Unpack", octets(TOKENS, 384), 768, bits=4, opset=29),
]

INDEXING = [
    node("Gather of embeddings", weights(2000, 768), IDS),
    node("Gather of columns", WORDS, integers(steady(300), below=768), axis=2),
    node("Gather of elements", floats(MANY), integers(MANY, below=MANY)),
    node("GatherElements", WORDS, integers(*TEXT, below=768), axis=2),
    node("GatherND", floats(HEIGHT, WIDTH, 64), integers(Free(1000), 2, below=40)),
    node("com.microsoft.GatherBlockQuantized", octets(2000, 384).constant, IDS, weights(2000, 24), block_size=32),
    node("Scatter", WORDS, integers(*TEXT, below=768), WORDS, axis=2, opset=10),
    node("ScatterElements", WORDS, integers(*TEXT, below=TOKENS), WORDS, axis=1, reduction="add"),
    node("ScatterND", floats(Free(1000), 64), _distinct_rows(Free(500)), floats(Free(500), 64)),
    node("TensorScatter", floats(BATCH, 8, Free(256), 64), floats(BATCH, 8, 1, 64), size_of(7, BATCH), opset=24),
    node("OneHot", integers(TOKENS, below=1000), 1000, [0.0, 1.0]),
    node(
        "MaxUnpool",
        floats(BATCH, 64, Free(20), steady(20)),
        Tensor((BATCH, 64, Free(20), steady(20)), lambda _, shape, __: 4 * np.arange(np.prod(shape)).reshape(shape)),
        kernel_shape=[2, 2],
        strides=[2, 2],
    ),
]

MAKING = [
    graph("ConstantOfShape", "size = Shape(x) y = ConstantOfShape(size)", x=X),
    node("EyeLike", floats(Free(320), steady(320))),
    node("Range", 0, size_of(MANY), 1),
    *(node(f"{name}Window", size_of(Free(2048))) for name in ("Blackman", "Hamming", "Hann")),
    node("MelWeightMatrix", 80, size_of(Free(512)), 16_000, 0.0, 8000.0),
    graph(
        "AffineGrid",
        "size = Shape(x) y = AffineGrid(theta, size)",
        theta=floats(BATCH, 2, 3),
        x=floats(BATCH, 1, Free(128), steady(128)),
    ),
    *(node(f"Random{name}Like", X) for name in ("Normal", "Uniform")),
    *(
        graph(f"Random{name}", f"r = Random{name}<shape=[64,1,40]>() y = Add(x, r)", x=X)
        for name in ("Normal", "Uniform")
    ),
    node("Bernoulli", uniform(*MAP)),
]

CONTROL = [
    graph(
        "If",
        """y = If(test) <then_branch = yes () => (float[?,?,?,?] a) { a = Relu(x) },
                         else_branch = no () => (float[?,?,?,?] b) { b = Neg(x) }>""",
        test=size_of(1, dtype=np.bool_),
        x=X,
    ),
    graph(
        "Loop that passes a tensor on",
        """same, y = Loop(trips, yes, x, start) <body = step (int64 i, bool go, float[?,256] table, float[256] sum)
            => (bool again, float[?,256] passed, float[256] more) {
                again = Identity(go) passed = Identity(table) row = Gather(table, i) more = Add(sum, row) }>""",
        trips=size_of(TRIPS),
        yes=True,
        x=ROWS,
        start=floats(256),
    ),
    graph(
        "Loop that writes a row in each pass",
        """y = Loop(trips, yes, x) <body = step (int64 i, bool go, float[?,256] table)
            => (bool again, float[?,256] new) {
                again = Identity(go) at = Reshape(i, ones) new = ScatterND(table, at, row) }>""",
        trips=size_of(TRIPS),
        yes=True,
        ones=[1, 1],
        x=ROWS,
        row=floats(1, 256),
    ),
    graph(
        "Loop that appends to a sequence",
        """empty = SequenceEmpty()
        rows = Loop(trips, yes, empty) <body = step (int64 i, bool go, seq(float[256]) list)
            => (bool again, seq(float[256]) longer) {
                again = Identity(go) row = Gather(x, i) bent = Tanh(row) longer = SequenceInsert(list, bent) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(rows)""",
        trips=size_of(TRIPS),
        yes=True,
        x=ROWS,
    ),
    graph(
        "Scan",
        """last, y = Scan(start, x) <num_scan_inputs = 1, body = step (float[256] sum, float[256] row)
            => (float[256] more, float[256] bent) { more = Add(sum, row) bent = Tanh(more) }>""",
        start=floats(256),
        x=ROWS,
    ),
    graph(
        "SequenceMap",
        """rows = SplitToSequence(x)
        bent = SequenceMap(rows) <body = each (float[1,256] row) => (float[1,256] new) { new = Tanh(row) }>
        y = ConcatFromSequence<axis=0>(bent)""",
        x=floats(Free(20), 256),
    ),
    graph(
        "SequenceAt",
        """three = SequenceConstruct(x, x, x) two = SequenceErase(three)
        count = SequenceLength(two) at = Sub(count, back) y = SequenceAt(two, at)""",
        x=X,
        back=size_of(1),
    ),
    graph(
        "Optional",
        "maybe = Optional(x) has = OptionalHasElement(maybe) got = OptionalGetElement(maybe) y = Where(has, got, zero)",
        x=X,
        zero=0.0,
    ),
]

CASES = [*SHAPING, *INDEXING, *MAKING, *CONTROL]
