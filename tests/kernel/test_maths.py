"""The elementary functions against float64, with and without fused multiply-add, to the bounds that they state."""

import math
from functools import cache

import numpy as np
import pytest

from kernel.direct_calls import CompiledKernel
from tensorkiln.core.dtypes import BOOL, F32, F64, NATIVE_TYPES, DType
from tensorkiln.core.symbolic import symbol
from tensorkiln.core.target import SSE2, host
from tensorkiln.kernel import maths, single_maths
from tensorkiln.kernel.algorithm import Tensor, compute
from tensorkiln.kernel.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
on_each_target = pytest.mark.parametrize("target", [host(), SSE2], ids=lambda target: target.name)

LENGTH = symbol("length", 0, 1 << 30)
TINY, HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max
EDGES = np.array([0, 1e-45, 1e-40, TINY, 0.5, 1, 1.5, 2, 2.5, 3, 2**23 + 1, 2**24, 1e30, HUGE, np.inf, np.nan], "f")
EDGES = np.concatenate([EDGES, -EDGES])


def erf(x):
    return np.fromiter(map(math.erf, x.tolist()), float, len(x))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


SINES = [maths.sin, maths.cos, single_maths.sin, single_maths.cos]
ULP_BOUNDS = {
    maths.exp: (np.exp, 1.5),
    maths.log: (np.log, 1.5),
    maths.sin: (np.sin, 1),
    maths.cos: (np.cos, 1),
    single_maths.sin: (np.sin, 1),
    single_maths.cos: (np.cos, 1),
    maths.tanh: (np.tanh, 3),
    maths.erf: (erf, 2),
}
DISTRIBUTIONS = {
    maths.gelu: lambda x: (1 + erf(x / math.sqrt(2))) / 2,
    maths.gelu_tanh: lambda x: sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}


def name_of(function):
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


@cache
def compiled(function, target, dtype, arity):
    operands = [Tensor(f"x{n}", dtype, (LENGTH,)) for n in range(arity)]
    schedule = Schedule(compute("y", (LENGTH,), lambda i: function(*(x[i] for x in operands))))
    schedule.vectorize(schedule.loops(schedule.output)[0], target.lanes(F32))
    return CompiledKernel(schedule, target), operands


def run(function, target, *arrays):
    kernel, operands = compiled(function, target, DType(arrays[0].dtype.name), len(arrays))
    return kernel(dict(zip(operands, arrays, strict=True)), {LENGTH: len(arrays[0])})


@cache
def arguments():
    """Floats of every exponent, many where the functions bend, and the neighbours of where they change formula."""
    anywhere = np.arange(0, 1 << 32, 20011, dtype=np.uint32).view("f")
    seams = np.array([1, 4, 5.375, 10, 20, 87.33654, 88, 88.72284, 103.97208, math.sqrt(0.5), math.pi], "f")
    around = (seams.view("i")[:, None] + np.arange(-50, 51, dtype="i")).ravel().view("f")
    dense = [np.linspace(-reach, reach, 100_001, dtype="f") for reach in (6, 110)]
    return np.concatenate([anywhere, around, -around, *dense, EDGES])


def ulps(got, exact):
    """Errors in units of the last place. They are infinite where NaNs, infinities or the signs of zeros differ."""
    rounded = exact.astype("f")
    unit = 2.0 ** (np.frexp(np.maximum(np.abs(exact), TINY))[1] - 24)
    errors = np.where(np.isfinite(rounded) & (exact != 0), np.abs(got - exact) / unit, np.nan)
    return np.where(np.isnan(errors), np.where(identical(got, rounded), 0, np.inf), errors)


def identical(a, b):
    return np.where(np.isnan(b), np.isnan(a), (a == b) & (np.signbit(a) == np.signbit(b)))


def assert_within(errors, bound, *operands):
    worst = np.argmax(errors)
    assert errors[worst] <= bound, f"an error of {errors[worst]} at {[x[worst] for x in operands]}"


@on_each_target
@pytest.mark.parametrize("function", ULP_BOUNDS, ids=name_of)
def test_error_bound(function, target):
    x, (exact, bound) = arguments(), ULP_BOUNDS[function]
    assert_within(ulps(run(function, target, x), exact(x.astype(float))), bound, x)


@on_each_target
@pytest.mark.parametrize("function", [maths.tanh, maths.erf, maths.sigmoid, *SINES], ids=name_of)
def test_never_passes_one(function, target):
    assert np.nanmax(np.abs(run(function, target, arguments()))) == 1


@on_each_target
@pytest.mark.parametrize("function", SINES, ids=name_of)
def test_sines_keep_their_digits_next_to_a_zero(function, target):
    x = (np.arange(1, 1_000_000) * (math.pi / 2)).astype("f")
    exact, bound = ULP_BOUNDS[function]
    assert_within(ulps(run(function, target, x), exact(x.astype(float))), bound, x)


@on_each_target
def test_exp_nonpositive_flushes_exactly_the_subnormal_results(target):
    x = -np.abs(arguments())
    exact = np.exp(x.astype(float))
    assert_within(ulps(run(maths.exp_nonpositive, target, x), np.where(exact < TINY, 0, exact)), 3, x)
    assert run(maths.exp_nonpositive, target, np.array([0, -0.0], "f")).tolist() == [1, 1]


@on_each_target
def test_sigmoid_is_relatively_accurate_in_its_lower_tail(target):
    x = arguments()
    got, exact = run(maths.sigmoid, target, x), sigmoid(x.astype(float))
    assert_within(ulps(got, np.where((exact < TINY) & (got == 0), 0, exact)), 3, x)
    assert run(maths.sigmoid, target, np.array([-np.inf, 0, np.inf], "f")).tolist() == [0, 0.5, 1]


@on_each_target
@pytest.mark.parametrize("function", DISTRIBUTIONS, ids=name_of)
def test_gelu(function, target):
    x = arguments()[np.isfinite(arguments())]
    wide = x.astype(float)
    errors = np.abs(run(function, target, x) - wide * DISTRIBUTIONS[function](wide))
    assert_within(errors / np.maximum(1, np.abs(wide)), 2e-7, x)
    assert_within(errors / np.maximum(TINY, np.abs(wide)), 1e-6, x)
    got = run(function, target, np.array([0, -0.0, np.inf, np.nan, -np.inf, -6], "f"))
    assert identical(got, np.array([0, -0.0, np.inf, np.nan, 0, 0], "f")).all()


def powers():
    random = np.random.default_rng(0)
    bases = np.concatenate([np.abs(arguments()), random.uniform(0.999, 1.001, 50_000).astype("f")])
    exponents = (random.uniform(-110, 95, len(bases)) / np.log(bases)).astype("f")
    small = np.arange(-12, 13, dtype="f")
    grids = [np.meshgrid(values, values) for values in (EDGES, small)]
    x, y = (np.concatenate([first, *(grid[n].ravel() for grid in grids)]) for n, first in enumerate((bases, exponents)))
    return x, y, np.float_power(x.astype(float), y.astype(float))


@on_each_target
@pytest.mark.parametrize("function", [maths.power, single_maths.power], ids=name_of)
def test_power(function, target):
    x, y, exact = powers()
    assert_within(ulps(run(function, target, x, y), exact), 0.51, x, y)


def pairs():
    """Of any two magnitudes, of like ones, and of the edges."""
    x, grids = arguments(), np.meshgrid(EDGES, EDGES)
    others = np.random.default_rng(0).permutation(x)
    return np.concatenate([x, grids[0].ravel()]), np.concatenate([others, grids[1].ravel()])


@on_each_target
def test_remainder_is_exact(target):
    x, y = pairs()
    assert identical(run(maths.remainder, target, x, y), np.fmod(x, y)).all()


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize(
    ("function", "exact"),
    [(maths.floor, np.floor), (maths.ceil, np.ceil), (maths.round_even, np.rint), (maths.absolute, np.abs)],
)
def test_rounding_is_exact(function, exact, dtype):
    near_powers = (2.0 ** np.arange(60)[:, None] + np.arange(-3, 3, 0.25)).ravel()
    x = np.concatenate([arguments(), near_powers, -near_powers]).astype(dtype.numpy)
    x = np.concatenate([x, np.nextafter(x, np.zeros_like(x))])
    assert identical(run(function, host(), x), exact(x)).all()


@pytest.mark.parametrize("dtype", [dtype for dtype in NATIVE_TYPES if dtype not in (BOOL, F32, F64)], ids=str)
def test_absolute_of_integers(dtype):
    low, high = dtype.limits
    x = np.array([low, low + 1, max(low, -1), 0, 1, high - 1, high] * 3, dtype.numpy)
    assert np.array_equal(run(maths.absolute, host(), x), np.abs(x))
