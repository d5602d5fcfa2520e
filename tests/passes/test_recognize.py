"""Activations and norms as exporters spell them, and lookalikes that must be left alone."""

import math

import pytest

from passes.optimized import Optimized

NUMBERS = {
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "six": 6.0,
    "root2": math.sqrt(2),
    "inverse_root2": math.sqrt(0.5),
    "root2_pi": math.sqrt(2 / math.pi),
    "cubic": 0.044715,
    "epsilon": 1e-5,
}
ERF = "a = Div(x, root2) b = Erf(a) g = Add(b, one) "
TANH = "c = Mul(p, cubic) s = Add(x, c) a = Mul(root2_pi, s) b = Tanh(a) g = Add(one, b) h = Mul(half, x) y = Mul(h, g)"
RAMP = "a = Add(x, three) g = Clip(a, zero, six) "
CENTER = "m = ReduceMean(x, last) d = Sub(x, m) "
SCALE = "s = Pow(d, two) v = ReduceMean(s, last) e = Add(v, epsilon) r = Sqrt(e) "

ACTIVATIONS = [
    ("gelu", "y = Gelu(x)"),
    ("gelu", ERF + "h = Mul(x, g) y = Mul(h, half)"),
    ("gelu", ERF + "h = Mul(x, half) y = Mul(h, g)"),
    ("gelu", ERF + "h = Mul(half, g) y = Mul(x, h)"),
    ("gelu", "a = Mul(x, inverse_root2) b = Erf(a) g = Add(one, b) h = Mul(g, x) y = Div(h, two)"),
    ("gelu_tanh", 'y = Gelu<approximate="tanh">(x)'),
    ("gelu_tanh", "p = Pow(x, three) " + TANH),
    ("gelu_tanh", "q = Mul(x, x) p = Mul(x, q) " + TANH),
    ("hard_swish", "y = HardSwish(x)"),
    ("hard_swish", RAMP + "h = Mul(x, g) y = Div(h, six)"),
    ("hard_swish", RAMP + "h = Div(g, six) y = Mul(x, h)"),
    ("hard_swish", "g = HardSigmoid<alpha=0.16666667, beta=0.5>(x) y = Mul(x, g)"),
]


def optimized(body, width="12", **changed):
    text = f"(float[batch,12,{width}] x, float[batch,12,{width}] z) => (float[] y) {{ {body} }}"
    return Optimized(text, last=[-1], middle=[1], **NUMBERS | changed)


@pytest.mark.parametrize(("name", "body"), ACTIVATIONS)
def test_an_activation_becomes_one_node(name, body):
    assert optimized(body).ops == {name: 1}


@pytest.mark.parametrize(
    ("body", "changed"),
    [
        (ERF + "h = Mul(x, g) y = Mul(h, half)", {"root2": 1.414}),
        (ERF + "h = Mul(x, g) y = Mul(h, half)", {"half": 0.501}),
        (ERF + "h = Mul(z, g) y = Mul(h, half)", {}),
        ("p = Pow(x, two) " + TANH, {}),
        ("p = Pow(x, three) " + TANH, {"cubic": 0.045}),
        (RAMP + "h = Mul(x, g) y = Div(h, six)", {"three": 2.0}),
        (RAMP + "h = Mul(z, g) y = Div(h, six)", {}),
        ("g = HardSigmoid(x) y = Mul(x, g)", {}),
    ],
)
def test_a_lookalike_of_an_activation_stays_as_written(body, changed):
    assert not {"gelu", "gelu_tanh", "hard_swish"} & optimized(body, **changed).ops.keys()


@pytest.mark.parametrize("width", ["12", "width"])
@pytest.mark.parametrize(
    ("body", "centered"),
    [
        (CENTER + SCALE + "y = Div(d, r)", True),
        (CENTER + SCALE.replace("Pow(d, two)", "Mul(d, d)") + "i = Reciprocal(r) y = Mul(i, d)", True),
        ("d = Identity(x) " + SCALE + "i = Div(one, r) y = Mul(d, i)", False),
    ],
)
def test_a_norm_becomes_one_node(body, centered, width):
    result = optimized(body, width)
    assert result.ops == {"normalize": 1}
    assert result.only("normalize").op.centered == centered


def test_layer_normalization_is_one_kernel():
    assert optimized("y = LayerNormalization(x, w, b)", w=(12,), b=(12,)).kernels == [["normalize", "multiply", "add"]]


def test_the_mean_of_another_value_is_not_taken_for_centring():
    result = optimized("m = ReduceMean(z, last) d = Sub(x, m) " + SCALE + "y = Div(d, r)")
    assert not result.only("normalize").op.centered


@pytest.mark.parametrize(
    "body",
    [
        CENTER + SCALE + "y = Div(x, r)",
        CENTER + SCALE.replace("last", "middle") + "y = Div(d, r)",
        CENTER + SCALE.replace("ReduceMean", "ReduceSum") + "y = Div(d, r)",
        CENTER + "s = Pow(d, two) v = ReduceMean(s, last) e = Sqrt(v) r = Add(e, epsilon) y = Div(d, r)",
    ],
)
def test_a_lookalike_of_a_norm_stays_as_written(body):
    assert "normalize" not in optimized(body).ops
