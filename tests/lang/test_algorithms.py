import numpy as np
import pytest
import torch

import tensorkiln as tk
from lang.definitions import CASES, SIZES, listed, tensors
from lang.nests import loop_nests
from tensorkiln import lang


@pytest.mark.parametrize("name", CASES)
def test_the_automatic_schedule_is_right_at_every_size(name):
    operator, meaning, shapes = CASES[name]
    for sizes in SIZES:
        inputs = tensors(shapes(*sizes))
        for got, expected in zip(listed(operator(*inputs)), listed(meaning(*inputs)), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["blur", "attention", "convolve"])
def test_the_automatic_schedule_is_right_at_fixed_sizes(name):
    operator, meaning, shapes = CASES[name]
    arrays = [tensor.numpy() for tensor in tensors(shapes(*SIZES[-1]))]
    got = tk.compile(operator.bind(*arrays))(*arrays)
    np.testing.assert_allclose(got, meaning(*map(torch.from_numpy, arrays)), rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        *((name, 0) for name in ("pointwise", "blur", "convolve", "strided", "enlarge", "moments")),
        *((name, 1) for name in ("pointwise", "attention", "convolve")),
    ],
)
def test_derived_gradients_match_autograd(name, wanted):
    operator, meaning, shapes = CASES[name]
    gradient = operator.gradient(operator._definition.inputs[wanted])
    for sizes in SIZES[1::2]:
        inputs = [tensor.requires_grad_() for tensor in tensors(shapes(*sizes))]
        results = listed(meaning(*inputs))
        upstream = tensors([result.shape for result in results])
        got = gradient(*(tensor.detach() for tensor in inputs), *upstream)
        np.testing.assert_allclose(got, *torch.autograd.grad(results, inputs[wanted], upstream), rtol=1e-4, atol=1e-4)


def test_the_derivative_of_each_function():
    unary = ["sqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid", "erf", "floor", "round"]

    def formula(module, a, b):
        pairs = module.atan2(a, b) + module.maximum(a, b) - 2 * module.minimum(a, b) + a**b + abs(a - b) / b
        return sum((n * getattr(module, name)(a) for n, name in enumerate(unary, 1)), pairs)

    operator = lang.operator(lambda a, b: lang.stage(lambda i: formula(lang, a[i], b[i])))
    a, b = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in ([0.3, 1.7, 2.2], [1.2, 0.4, 2.2]))
    for name, expected in zip("ab", torch.autograd.grad(formula(torch, a, b).sum(), (a, b)), strict=True):
        np.testing.assert_allclose(operator.gradient(name)(a.detach(), b.detach(), np.ones(3)), expected, rtol=1e-12)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_boundaries_mean_what_they_do_in_numpy(mode):
    @lang.operator
    def pad(x):
        extended = lang.extend(x, mode)
        return lang.stage(lambda i: extended[i - 7], shape=(x.shape[0] + 12,))

    for length in (1, 2, 5, 40):
        x = np.arange(1, length + 1, dtype=np.int32)
        np.testing.assert_array_equal(pad(x), np.pad(x, (7, 5), mode))


def test_an_index_from_data_is_clamped_and_its_gradient_is_scattered():
    take = lang.operator(lambda table, ids: lang.stage(lambda i, j: 2 * table[ids[i], j]))
    table, ids = np.arange(12, dtype=np.float32).reshape(4, 3), np.array([3, -5, 3, 99, 1])
    np.testing.assert_array_equal(take(table, ids), 2 * table[[3, 0, 3, 3, 1]])
    gradient = take.gradient("table")(table, ids, np.ones((5, 3), np.float32))
    np.testing.assert_array_equal(gradient, np.repeat([[2], [2], [0], [6]], 3, 1))


def test_integers_divide_as_in_python_and_types_are_promoted():
    @lang.operator
    def mixed(a, b):
        formulas = (
            lambda i: a[i] // b[i],
            lambda i: a[i] % -3 + a[i] // 3,
            lambda i: a[i] / b[i],
            lambda i: (a[i] > 0) & (i % 2 == 0),
            lambda i: (a[i].astype("uint8") >> 1) + 1,
        )
        return [lang.stage(formula) for formula in formulas]

    a, b = np.arange(-20, 20, dtype=np.int16), np.array([3, -3, 7, -1] * 10, np.int32)
    even = np.arange(40) % 2 == 0
    expected = (a // b, a % -3 + a // 3, (a / b).astype(np.float32), (a > 0) & even, (a.astype(np.uint8) >> 1) + 1)
    for got, wanted in zip(mixed(a, b), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_integers_stay_exact_under_powers_rounding_and_a_zero_divisor():
    exact = lang.operator(
        lambda a, b: lang.stage(lambda i: a[i] % b[i] + b[i] ** 11 + b[i] ** 0 + lang.floor(a[i]) + lang.round(i))
    )
    a, b = np.array([2**60 + 1, -7, 5]), np.array([0, 13, -3])
    with np.errstate(divide="ignore"):
        np.testing.assert_array_equal(exact(a, b), a % b + b**11 + 1 + a + np.arange(3), strict=True)


def test_a_hash_of_an_index_wraps_as_int64_does():
    def mixed(i):
        return (i * 6364136223846793005 + i**9) % 1000

    hashed = lang.operator(lambda x: lang.stage(lambda i: x[i] + mixed(i)))
    np.testing.assert_array_equal(hashed(np.zeros(50_000, np.int64)), mixed(np.arange(50_000)))


def test_positions_as_values_have_vector_forms():
    def pattern(module, y, x):
        return (
            (x + y) % 2 + (x - 40) * (x - y) + module.minimum(x + y, 50) + (x + 2 * y) // 3 + (x - y) // 4 + x % (y + 1)
        )

    drawn = lang.operator(lambda a: lang.stage(lambda y, x: a[y, x] + pattern(lang, y, x).astype("int32")))
    np.testing.assert_array_equal(drawn(np.zeros((9, 100), np.int32)), pattern(np, *np.indices((9, 100))))


def test_a_stage_is_computed_only_at_the_position_that_data_picks():
    @lang.operator
    def picked(x, ids):
        edge = lang.extend(x, "edge")
        planes = lang.stage(lambda k, i: edge[i + 1] * (k + 1) + x[k], shape=(5, *x.shape))
        return lang.stage(lambda i: planes[ids[i], i])

    x, ids = np.arange(100, dtype=np.float32), np.arange(100) % 9 - 2
    np.testing.assert_array_equal(picked(x, ids), np.minimum(x + 1, 99) * (ids.clip(0, 4) + 1) + ids.clip(0, 4))


@pytest.mark.parametrize("dtypes", [("uint8", "int8"), ("int16", "int16"), ("int8", "uint8")])
def test_a_product_of_narrow_integers_uses_dot_products_and_is_exact(dtypes):
    @lang.operator
    def product(a, b):
        return lang.stage(lambda i, j: lang.sum(lambda k: a[i, k].astype("int32") * b[k, j].astype("int32")))

    assert "dot(" in loop_nests(product.bind(lang.Input(("m", "k"), dtypes[0]), lang.Input(("k", "n"), dtypes[1])))
    rng = np.random.default_rng(0)
    for m, k, n in ((1, 1, 1), (13, 67, 70)):
        a, b = (rng.integers(0, 1 << 16, shape).astype(t) for shape, t in zip(((m, k), (k, n)), dtypes, strict=True))
        np.testing.assert_array_equal(product(a, b), a.astype(np.int32) @ b.astype(np.int32))


def test_attributes_that_are_equal_but_not_the_same_get_their_own_kernels():
    scaled, x = lang.operator(lambda x, *, by: lang.stage(lambda i: x[i] * by[0][0])), np.ones(1, np.int32)
    results = [scaled(x, by=[[zero]]) for zero in (0, 0.0, -0.0)]
    assert [repr(result.item()) for result in results] == ["0", "0.0", "-0.0"]


def test_a_comparison_of_sizes_that_always_holds_does_not_fix_them():
    @lang.operator
    def first(a, b):
        assert a.shape[0] == b.shape[0] and not a.shape[0] + 1 <= b.shape[0]
        return a

    np.testing.assert_array_equal(tk.compile(first.bind(*[lang.Input(("n",), "int64")] * 2))([1, 2], [3, 4]), [1, 2])
    with pytest.raises(tk.ModelError, match="so that must be fixed"):
        tk.compile(first.bind(lang.Input(("n",)), lang.Input(("m",))))


def test_a_size_that_python_uses_is_fixed_and_the_others_stay_symbolic():
    traced = []

    @lang.operator
    def horner(x, coefficients):
        degree = int(coefficients.shape[0])
        traced.append(degree)
        return lang.stage(lambda i: sum(coefficients[n] * x[i] ** (n + 1) for n in range(degree)))

    for length, count in ((3, 2), (50, 2), (4, 3), (9, 2)):
        x, coefficients = np.linspace(0, 1, length), np.arange(1.0, count + 1)
        np.testing.assert_allclose(horner(x, coefficients), np.polyval([*coefficients[::-1], 0], x))
        if length == 4:
            before = len(traced)
    assert set(traced) == {2, 3} and len(traced) == before


def test_an_operator_may_read_no_tensor():
    positions = lang.operator(lambda x: lang.stage(lambda i: i * x.shape[0], shape=x.shape))
    np.testing.assert_array_equal(positions(np.ones(3)), [0, 3, 6])


def test_optional_inputs_scalars_halves_and_out():
    @lang.operator
    def affine(x, scale, bias=None):
        return lang.stage(lambda *i: x[i] * scale[()] + (0 if bias is None else bias[i[-1]]), shape=x.shape)

    x, out = np.arange(6, dtype=np.float32).reshape(2, 3), torch.zeros(2, 3)
    assert affine(x, 2.0, bias=x[0], out=out) is out
    np.testing.assert_array_equal(out, 2 * x + x[0])
    half = x.astype(np.float16)
    np.testing.assert_array_equal(affine(half.T, half[0, 2]), 2 * half.T, strict=True)
    assert affine(x[:0], 1.0).shape == (0, 3)
