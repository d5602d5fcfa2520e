"""Each kind of formula and of access, and random ones, on the simulator against NumPy."""

import os
import random

import numpy as np
import pytest

from ascend.operators import erf, softmax_in_numpy
from ascend.simulator import Kernels
from tensorkiln import lang
from tensorkiln.lang import Input, stage

ROUNDS = int(os.environ.get("TENSORKILN_TEST_ROUNDS", "1"))
SIZES = [
    {"a": 1, "b": 1, "c": 1},
    {"a": 3, "b": 5, "c": 7},
    {"a": 4, "b": 132, "c": 67},
    {"a": 70, "b": 2, "c": 33},
    {"a": 1, "b": 2, "c": 9001},
]


def softmax_down(x):
    weight = stage(lambda i, j: lang.exp(x[i, j] - lang.max(lambda k: x[k, j])))
    return stage(lambda i, j: weight[i, j] / lang.sum(lambda k: weight[k, j]))


def moments(x):
    mean = stage(lambda i: lang.sum(lambda j, k: x[i, j, k]) / (x.shape[1] * x.shape[2]))
    return mean, stage(lambda i: lang.sum(lambda j, k: (x[i, j, k] - mean[i]) ** 2))


def functions(x):
    return (
        stage(lambda i: lang.sin(x[i] * 1000) + lang.cos(x[i] * 100)),
        stage(lambda i: lang.atan2(x[i], x[i] * x[i] - 1)),
        stage(lambda i: x[i] ** lang.round(x[i] * 2) + abs(x[i]) ** 1.5),
        stage(lambda i: lang.floor(x[i] * 4) + (x[i] * 4).astype("int32")),
        stage(lambda i: lang.tanh(x[i] / 4096) * 4096 + lang.erf(x[i] / 4096) * 4096),
    )


def functions_in_numpy(x):
    narrow = x.astype(np.float32)
    return (
        np.sin((narrow * 1000).astype(float)) + np.cos((narrow * 100).astype(float)),
        np.arctan2(x, x * x - 1),
        x ** np.rint(x * 2) + abs(x) ** 1.5,
        np.floor(x * 4) + np.trunc(x * 4),
        np.tanh(x / 4096) * 4096 + erf(x / 4096) * 4096,
    )


def positions(x):
    def element(i, j):
        is_kept = ((j <= i) | (j - i > 3)) & ~(x[i, j] < -1) ^ ((i + j) % 3 == j // 5 - 1)
        return lang.select(is_kept, x[i, j], i * j - lang.maximum(j - 2, 0))

    return stage(element)


def positions_in_numpy(x):
    i, j = np.indices(x.shape)
    return np.where(((j <= i) | (j - i > 3)) & ~(x < -1) ^ ((i + j) % 3 == j // 5 - 1), x, i * j - np.maximum(j - 2, 0))


def stencil(x):
    padded = lang.extend(x, value=2)
    return stage(lambda i, j: padded[i - 1, j] * padded[i, j + 2], shape=x.shape)


def stencil_in_numpy(x):
    padded = np.pad(x, 2, constant_values=2)
    return padded[1:-3, 2:-2] * padded[2:-2, 4:]


def gated(x):
    half = x.shape[1] // 2
    return stage(lambda i, j: lang.tanh(x[i, j]) * x[i, half + j], shape=(x.shape[0], half))


def gated_in_numpy(x):
    half = x.shape[1] // 2
    return np.tanh(x[:, :half]) * x[:, half : 2 * half]


def rotary(x, angle):
    def element(i, j):
        partner = lang.select(j % 2 == 0, -x[i, j // 2 * 2 + 1], x[i, j // 2 * 2])
        return x[i, j] + partner * angle[i, j // 2]

    return stage(element, shape=(x.shape[0], x.shape[1] // 2 * 2))


def rotary_in_numpy(x, angle):
    j = np.arange(x.shape[1] // 2 * 2)
    return x[:, j] + np.where(j % 2 == 0, -1, 1) * x[:, j ^ 1] * angle[:, j // 2]


def shifted(mode):
    def definition(x):
        return stage(lambda i, j: lang.extend(x, mode)[i + 1, j - 2])

    return definition, lambda x: np.pad(x, 2, mode)[3:-1, :-4], ["bc"]


def sheared(x):
    return stage(lambda i: lang.sum(lambda j: x[i, (i % 3 + j) // 3], x.shape[1:]), shape=x.shape[:1])


def sheared_in_numpy(x):
    i, j = np.indices(x.shape)
    return x[i, (i % 3 + j) // 3].sum(1)


def product(term):
    return lambda x, y: stage(lambda i, j: lang.sum(lambda k: term(x, y, i, j, k)))


# The definition, its meaning, and its inputs' shapes. One in capitals holds float16.
CASES = {
    "scalar": (lambda x: stage(lambda: x[()] * 3), lambda x: x * 3, [""]),
    "scaled": (lambda x, s: stage(lambda i, j: x[i, j] / s[()]), np.divide, ["bc", ""]),
    "outer": (lambda x, y: stage(lambda i, j: x[i] - y[j]), np.subtract.outer, ["b", "C"]),
    "channels": (lambda x, y: stage(lambda i, j, k: x[i, j, k] + y[j]), lambda x, y: x + y[:, None], ["abc", "b"]),
    "constant": (lambda x: stage(lambda i, j: 2.5, shape=x.shape), lambda x: np.full(x.shape, 2.5), ["bc"]),
    "transposed": (lambda x, y: stage(lambda i, j: x[j, i] + y[i, j]), lambda x, y: x.T + y, ["BC", "cb"]),
    "permuted": (lambda x: stage(lambda i, j, k: x[k, j, i]), np.transpose, ["abc"]),
    "strided": (lambda x: stage(lambda i, j: x[i // 2, 2 * j]), lambda x: x.repeat(2, 0)[:, ::2], ["bc"]),
    "flipped_rows": (lambda x: stage(lambda i, j: x[x.shape[0] - 1 - i, j], shape=x.shape), np.flipud, ["bc"]),
    "flipped": (lambda x: stage(lambda i, j: x[i, x.shape[1] - 1 - j], shape=x.shape), np.fliplr, ["BC"]),
    "rotary": (rotary, rotary_in_numpy, ["bc", "bc"]),
    "edge": shifted("edge"),
    "sampled_edge": (
        lambda x: stage(lambda i: lang.extend(x, "edge")[3 * i - 7], shape=x.shape),
        lambda x: x.take(3 * np.arange(len(x)) - 7, mode="clip"),
        ["c"],
    ),
    "sheared": (sheared, sheared_in_numpy, ["bc"]),
    "stencil": (stencil, stencil_in_numpy, ["bc"]),
    "gated": (gated, gated_in_numpy, ["bc"]),
    "softmax_down": (softmax_down, lambda x: softmax_in_numpy(x, 0), ["cb"]),
    "moments": (moments, lambda x: (x.mean((1, 2)), x.var((1, 2)) * x[0].size), ["abc"]),
    "outer_sums": (lambda x: stage(lambda j: lang.sum(lambda i, k: x[i, j, k])), lambda x: x.sum((0, 2)), ["abc"]),
    "middle": (lambda x: stage(lambda i, k: lang.min(lambda j: x[i, j, k])), lambda x: x.min(1), ["abc"]),
    "whole": (lambda x: stage(lambda i, j: x[i, j] - lang.max(lambda k, n: x[k, n])), lambda x: x - x.max(), ["bc"]),
    "total": (lambda x: stage(lambda: lang.sum(lambda i, j, k: x[i, j, k] ** 2)), lambda x: (x * x).sum(), ["abc"]),
    "count": (lambda x: stage(lambda i: lang.sum(lambda j: x[i, j] > 0) * 1.0), lambda x: (x > 0).sum(1) * 1.0, ["bc"]),
    "matrix_vector": (lambda x, y: stage(lambda i: lang.sum(lambda j: x[i, j] * y[j])), np.matmul, ["bc", "c"]),
    "functions": (functions, functions_in_numpy, ["c"]),
    "positions": (positions, positions_in_numpy, ["bc"]),
    "plain_product": (product(lambda x, y, i, j, k: x[i, k] * y[k, j]), np.matmul, ["ab", "bc"]),
    "mixed_product": (product(lambda x, y, i, j, k: x[i, k] * y[j, k]), lambda x, y: x @ y.T, ["AC", "bc"]),
    "turned_halves": (product(lambda x, y, i, j, k: x[k, i] * y[j, k]), lambda x, y: x.T @ y.T, ["BA", "CB"]),
    "two_depths": (
        lambda x, y: stage(lambda i, j: lang.sum(lambda k, n: x[k, i, n] * y[k, j, n])),
        lambda x, y: np.einsum("kin,kjn->ij", x, y),
        ["abc", "abc"],
    ),
    "batched_rows": (
        lambda x, y: stage(lambda n, i, j: lang.sum(lambda k: x[n, i, k] * y[j, k])),
        lambda x, y: x @ y.T,
        ["abc", "bc"],
    ),
}

# Each keeps values of about 1 so, and has no step that rounding could fall on the other side of.
UNARY = [
    (lambda x: -x, np.negative),
    (abs, abs),
    (lang.tanh, np.tanh),
    (lang.erf, erf),
    (lang.sin, np.sin),
    (lang.cos, np.cos),
    (lang.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    (lambda x: lang.exp(-x * x), lambda x: np.exp(-x * x)),
    (lambda x: lang.log(x * x + 1), lambda x: np.log(x * x + 1)),
    (lambda x: lang.sqrt(x * x + 1), lambda x: np.sqrt(x * x + 1)),
    (lambda x: 0.75 - x,) * 2,
]
BINARY = [
    (lambda a, b: a + b,) * 2,
    (lambda a, b: a - b,) * 2,
    (lambda a, b: a * b,) * 2,
    (lambda a, b: a / (b * b + 1),) * 2,
    (lang.maximum, np.maximum),
    (lang.minimum, np.minimum),
    (lambda a, b: lang.select(a < b, a, 2 * b - a), lambda a, b: np.where(a < b, a, 2 * b - a)),
]
REDUCTIONS = [
    (lambda term, shape: lang.sum(term, shape) / np.prod(shape), np.mean),
    (lang.max, np.max),
    (lang.min, np.min),
]


def random_formula(rng, depth):
    """As a function of the inputs and a position in [a, b, c], and as one of arrays that broadcast to that shape."""
    choice = rng.random() if depth else 1
    if choice < 0.2:
        (own, numpy), (x, x_numpy) = rng.choice(UNARY), random_formula(rng, depth - 1)
        return lambda inputs, at: own(x(inputs, at)), lambda arrays: numpy(x_numpy(arrays))
    if choice < 0.65:
        own, numpy = rng.choice(BINARY)
        (x, x_numpy), (y, y_numpy) = random_formula(rng, depth - 1), random_formula(rng, depth - 1)
        return lambda inputs, at: own(x(inputs, at), y(inputs, at)), lambda arrays: numpy(
            x_numpy(arrays), y_numpy(arrays)
        )
    if choice < 0.9:
        return random_reduction(rng, *random_formula(rng, depth - 1))
    number = rng.choice([0, 0, 1, 2, 3])
    axes = [(0, 1, 2), (2,), (0, 1), (1, 2)][number]
    absent = tuple({0, 1, 2} - set(axes))
    return lambda inputs, at: inputs[number][tuple(at[n] for n in axes)], lambda arrays: np.expand_dims(
        arrays[number], absent
    )


def random_reduction(rng, x, x_numpy):
    (own, numpy), axes = rng.choice(REDUCTIONS), rng.choice([(2,), (2,), (1,), (0,), (1, 2), (0, 1), (0, 2), (0, 1, 2)])

    def formula(inputs, at):
        def term(*along):
            return x(inputs, [dict(zip(axes, along, strict=True)).get(n, at[n]) for n in range(3)])

        return own(term, [inputs[0].shape[n] for n in axes])

    return formula, lambda arrays: numpy(np.broadcast_to(x_numpy(arrays), arrays[0].shape), axes, keepdims=True)


def random_case(seed):
    rng = random.Random(seed)
    formula, numpy = random_formula(rng, 4)

    def definition(w, x, y, z):
        return stage(lambda *at: formula([w, x, y, z], at) + w[at] / 4, shape=w.shape)

    shapes = [rng.choice([shape, shape.upper()]) for shape in ("abc", "c", "ab")]
    return definition, lambda *arrays: numpy(arrays) + arrays[0] / 4, [*shapes, "bc"]


CASES |= {f"random{seed}": random_case(seed) for seed in range(12 * ROUNDS)}
FIXED = {f"fixed_{name}": CASES[name] for name in ("softmax_down", "moments", "transposed", "plain_product", "total")}
FIXED |= {f"fixed_{mode}": shifted(mode) for mode in ("wrap", "reflect")}
DIFFERENTIATED = ["stencil", "gated", "softmax_down", "two_depths", *(f"random{seed}" for seed in range(2 * ROUNDS))]


def dtype_of(shape):
    return np.float16 if shape.isupper() else np.float32


@pytest.fixture(scope="module")
def kernels(machine, tmp_path_factory):
    def bound(definition, shapes, sizes):
        inputs = [Input([sizes.get(axis, axis) for axis in shape.lower()], dtype_of(shape)) for shape in shapes]
        return lang.operator(definition).bind(*inputs)

    operators = {name: bound(definition, shapes, {}) for name, (definition, _, shapes) in CASES.items()}
    operators |= {name: bound(definition, shapes, SIZES[2]) for name, (definition, _, shapes) in FIXED.items()}
    operators["power"] = bound(lambda x, y: stage(lambda i: x[i] ** y[i]), ["c", "c"], {})
    return Kernels(machine, tmp_path_factory.mktemp("formulas"), operators, DIFFERENTIATED)


def normal(shapes, sizes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=[sizes[axis] for axis in shape.lower()]).astype(dtype_of(shape)) for shape in shapes]


@pytest.mark.parametrize("name", CASES | FIXED)
def test_it_agrees_with_numpy(kernels, name):
    _, meaning, shapes = (CASES | FIXED)[name]
    for sizes in SIZES if name in CASES else SIZES[2:3]:
        inputs = normal(shapes, sizes)
        expected = meaning(*(x.astype(float) for x in inputs))
        kernels.check(name, inputs, expected, kernels.projects[name].outputs[0].dtype)


def test_powers_at_special_values(kernels):
    x, y = np.array([[-np.inf, -np.inf, -np.inf, -2, 0, 0, -1], [1.5, -0.5, 3, 0.5, 0, -2, np.inf]], np.float32)
    kernels.check("power", [x, y], np.array([np.inf, 0, -np.inf, np.nan, 1, np.inf, 1]))


def test_a_long_sum_is_added_in_blocks(kernels):
    x = np.full((20_001, 2, 3), 0.1, np.float32)
    kernels.check("outer_sums", [x], x.sum((0, 2), float))


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_its_gradients_agree_with_finite_differences(kernels, name):
    _, meaning, shapes = CASES[name]
    rng, inputs = np.random.default_rng(1), normal(shapes, SIZES[1])
    wide = [x.astype(float) for x in inputs]
    upstream = rng.normal(size=meaning(*wide).shape).astype(kernels.projects[name].outputs[0].dtype)
    for number, x in enumerate(inputs):
        step = 1e-6 * rng.normal(size=x.shape)
        ahead, behind = (meaning(*wide[:number], wide[number] + each, *wide[number + 1 :]) for each in (step, -step))
        (gradient,) = kernels.run(f"{name}_gradient{number}", [*inputs, upstream], [np.zeros_like(x)])
        tolerance = (1e-3 if x.dtype == np.float16 else 1e-5) * (np.abs(gradient * step).sum() + 1e-6)
        assert np.vdot(gradient, step) == pytest.approx(np.vdot(upstream, ahead - behind) / 2, abs=tolerance)
