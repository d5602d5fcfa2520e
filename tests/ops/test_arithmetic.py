"""Composed functions against NumPy in double precision, over their whole range."""

import numpy as np
import pytest

from models import assert_same, f32, i64, load, normal, one_node

MAGNITUDES = np.concatenate([np.logspace(-30, 38, 300), np.linspace(0, 3, 301), [88.9, 89.3, np.inf, np.nan]])
FLOATS = f32(np.concatenate([MAGNITUDES, -MAGNITUDES]))


def run(op_type, inputs, constants=(), **attributes):
    model, feed = one_node(op_type, inputs, constants, **attributes)
    return load(model)(feed)


def rounded(function, *arrays):
    with np.errstate(all="ignore"):
        return f32(function(*(array.astype(np.float64) for array in arrays)))


@pytest.mark.parametrize(
    ("op_type", "meaning"),
    [
        ("Asin", np.arcsin),
        ("Acos", np.arccos),
        ("Atan", np.arctan),
        ("Sinh", np.sinh),
        ("Cosh", np.cosh),
        ("Asinh", np.arcsinh),
        ("Acosh", np.arccosh),
        ("Atanh", np.arctanh),
        ("Expm1", np.expm1),
        ("Log1p", np.log1p),
        ("Sign", np.sign),
        ("Softplus", lambda x: np.logaddexp(x, 0)),
        ("Elu", lambda x: np.where(x < 0, np.expm1(x), x)),
    ],
)
def test_relative_error(op_type, meaning):
    opset = 29 if op_type in ("Expm1", "Log1p") else 19
    assert_same(run(op_type, [FLOATS], opset=opset), [rounded(meaning, FLOATS)], rtol=2e-6, atol=1e-37)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.5, 17])
def test_a_constant_power(exponent):
    x = f32([0, 0.01, 0.5, 1, 3, 40, -2, np.inf, np.nan])
    assert_same(run("Pow", [x], [f32([[exponent]])]), [rounded(lambda x: x[None] ** exponent, x)], rtol=1e-5, atol=0)


def test_integer_powers_are_exact():
    bases, exponents = i64([3, -3, 2, 0, -1, -1, 2, -1]), i64([39, 5, 62, 0, 1001, 1000, -1, -3])
    assert_same(run("Pow", [bases, exponents]), [i64([3**39, -243, 2**62, 1, -1, 1, 0, -1])])


@pytest.mark.parametrize(("fmod", "meaning"), [(0, np.remainder), (1, np.fmod)])
def test_float_remainders_are_exact(fmod, meaning):
    a, b = FLOATS[::7, None], FLOATS[None, 3::5]
    assert_same(run("Mod", [a, b], opset=28, fmod=fmod), [rounded(meaning, a, b)], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bqc,bchw->bqhw", [(2, 3, 4), (2, 4, 5, 6)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("i,j", [(3,), (4,)]),
        ("ij,ij->", [(3, 1), (3, 4)]),
        ("iij,k->kj", [(3, 3, 2), (4,)]),
        ("aB", [(2, 3)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_same(run("Einsum", operands, equation=equation), [f32(np.einsum(equation, *operands))])


@pytest.mark.parametrize(("op_type", "meaning"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
def test_searches_take_the_first_of_ties_and_of_nans(op_type, meaning):
    x = f32([[1, 5, 5, 1], [0, np.nan, 9, np.nan], [-np.inf] * 4])
    assert_same(run(op_type, [x], axis=1, keepdims=0), [meaning(x, 1)])


@pytest.mark.parametrize("name", ["Atan", "Asin", "Acos", "Tan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"])
def test_composed_functions_keep_the_precision_of_float64(name):
    x = np.concatenate([np.linspace(-3, 3, 601), np.geomspace(1e-12, 1e12, 200)])
    model, feed = one_node(name, [x])
    with np.errstate(all="ignore"):
        expected = getattr(np, name.lower())(x)
    np.testing.assert_allclose(load(model)(feed)["y0"], expected, rtol=2e-15)


def test_exp_gives_subnormal_results_and_overflows():
    x = np.concatenate([FLOATS, f32(np.linspace(-105, -86, 200))])
    (y,) = run("Exp", [x]).values()
    np.testing.assert_allclose(y, rounded(np.exp, x), rtol=2e-7, atol=1.5e-45)
