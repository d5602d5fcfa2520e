"""Models with control flow, odd names, or a structure that could blow up."""

import numpy as np

from frontend.cases.common import Random, case, rename
from models import f32, i64, parse

# Control flow


@case
def loop_may_not_run():
    """With no trips or a false first condition, Loop returns its initial state."""
    model = parse(
        """(int64 trips, bool start, float[3] x) => (float[3] y) {
            y = Loop(trips, start, x) <body = step (int64 i, bool go, float[3] state)
                                                => (bool again, float[3] updated) {
                again = Identity(go)
                count = Cast<to=1>(i)
                grown = Add(state, x)
                updated = Add(grown, count)
            }>
        }"""
    )
    x = f32([1, -2, 0.5])
    runs = [(3, True), (0, True), (3, False), (1, True)]
    return model, [{"trips": i64(n), "start": np.array(go), "x": x} for n, go in runs]


@case
def if_branches_differ_in_rank():
    """A conditional squeeze exports as an If whose branches give different ranks."""
    rng = Random(28)
    model = parse(
        """(float[2,c,3] x) => (float[2,?] y, int64 rank) {
            shape = Shape(x)
            channels = Gather(shape, one)
            single = Equal(channels, one)
            chosen = If(single) <
                then_branch = squeeze () => (float[2,3] dropped) { dropped = Squeeze(x, axes) },
                else_branch = keep () => (float[2,c,3] same) { same = Identity(x) }>
            y = Flatten(chosen)
            chosen_shape = Shape(chosen)
            rank = Size(chosen_shape)
        }""",
        one=i64(1),
        axes=i64([1]),
    )
    return model, [{"x": rng.normal(2, c, 3)} for c in (1, 4)]


@case
def nested_if_reads_outer_scope():
    """Branches at any depth see the inputs, initializers and values of enclosing graphs."""
    model = parse(
        """(bool p, bool q, float[3] x) => (float[3] y) {
            magnitude = Abs(x)
            y = If(p) <
                then_branch = outer_yes () => (float[3] a) {
                    local = Mul(x, w)
                    a = If(q) <
                        then_branch = yes () => (float[3] b) { b = Add(local, magnitude) },
                        else_branch = no () => (float[3] c) { c = Sub(w, local) }>
                },
                else_branch = outer_no () => (float[3] d) {
                    local = Neg(magnitude)
                    d = Div(local, w)
                }>
        }""",
        w=f32([2, -3, 0.5]),
    )
    x = f32([-1, 4, 2.5])
    choices = [(True, True), (True, False), (False, True)]
    return model, [{"p": np.array(p), "q": np.array(q), "x": x} for p, q in choices]


# Names


@case
def names_are_not_identifiers():
    """Exported names hold colons, slashes, dots, spaces, digits and non-ASCII letters."""
    rng = Random(29)
    model = parse(
        """(float[2,3] a, float[3] b) => (float[2,3] y, float[2,3] z) {
            s = Add(a, b)
            y = Mul(s, w)
            z = Neg(s)
        }""",
        w=rng.normal(3),
    )
    names = {
        "a": "tower_1/pixels:0",
        "b": "17",
        "s": "/block.0/Add_output_0",
        "w": "onnx::Mul_42",
        "y": "class scores [%]",
        "z": "größe",
    }
    rename(model, names)
    return model, [{names["a"]: rng.normal(2, 3), names["b"]: rng.normal(3)}]


# Compile time and size


@case
def densely_connected_block():
    """Each of 40 layers reads all earlier ones, so the graph has 2**40 paths to its end."""
    rng = Random(30)
    layers, weights = [], {}
    for i in range(40):
        earlier = ", ".join(f"f{j}" for j in range(i + 1))
        layers += [
            f"joined{i} = Concat<axis=1>({earlier})",
            f"mixed{i} = Conv(joined{i}, w{i})",
            f"f{i + 1} = Tanh(mixed{i})",
        ]
        weights[f"w{i}"] = rng.normal(2, 2 * (i + 1), 1, 1, scale=(2 * (i + 1)) ** -0.5)
    body = "\n".join(layers)
    model = parse(f"(float[1,2,3,3] f0) => (float[1,2,3,3] f40) {{ {body} }}", **weights)
    return model, [{"f0": rng.normal(1, 2, 3, 3)}]


@case
def constant_expands_hugely():
    """Folding this Tile would turn 16 bytes of weights into 16 MiB of constants."""
    model = parse(
        """(int64[3] rows) => (float[3,2048] y) {
            table = Tile(seed, repeats)
            y = Gather(table, rows)
        }""",
        seed=f32([[1, 2], [3, 4]]),
        repeats=i64([1024, 1024]),
    )
    return model, [{"rows": i64([0, 1001, 2047])}]
