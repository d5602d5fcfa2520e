"""Reductions of several values. The random schedules and the families' tests have an argmax too."""

import numpy as np
import pytest

from gpu.environment import DEVICES
from gpu.launchers import CudaKernel, OpenClKernel
from kernel import random_schedules
from kernel.algorithms import last_peaks
from kernel.direct_calls import CompiledKernel
from kernel.shared_library import PendingKernel, build_together
from tensorkiln.core.dtypes import BOOL, F32, F64, I8, I32, U32
from tensorkiln.core.indexing import flatten
from tensorkiln.core.symbolic import index, symbol
from tensorkiln.core.target import find_target, host
from tensorkiln.kernel.algorithm import Reducer, Reduction, Tensor, TupleReducer, compute
from tensorkiln.kernel.expr import Index, constant, fma
from tensorkiln.kernel.maths import exp_nonpositive
from tensorkiln.kernel.schedule import Schedule, ScheduleError
from tensorkiln.kernel.tuples import tuple_of
from tensorkiln.ops.primitives.reduce import Peak, numpy_softmax
from tensorkiln.schedules.cpu.automatic import Automatic
from tensorkiln.schedules.cpu.strips import Grouping
from tensorkiln.schedules.family import Epilogue
from tensorkiln.schedules.gpu.blocks import Blocks
from tensorkiln.schedules.vectors import unrolled_vectors, vector_total

M, N = symbol("m", 0, 1000, 64), symbol("n", 0, 1000, 200)
X, K = Tensor("x", F32, (M, N)), index("k", N)
SIZES = [(1, 1), (3, 7), (17, 32), (9, 301)]
PLAIN_STORE = Epilogue(lambda at, value: (value, flatten(at, (M, N))), 0)


class OnlineSoftmax(TupleReducer):
    """The peak, and the sum of the exponentials once that is taken off. It starts finite, so no NaN is made."""

    identities = (constant(F32, np.finfo(np.float32).min), constant(F32, 0))

    def combine_values(self, totals, terms):
        peak = Reducer.MAX_NUMBER.combine(totals[0], terms[0])
        return peak, fma(totals[1], exp_nonpositive(totals[0] - peak), terms[1] * exp_nonpositive(terms[0] - peak))


class ComplexProduct(TupleReducer):
    """Each new value needs both old ones, so no order of separate assignments is right."""

    identities = (constant(I32, 1), constant(I32, 0))

    def combine_values(self, totals, terms):
        (a, b), (c, d) = totals, terms
        return a * c - b * d, a * d + b * c


class Maxima(TupleReducer):
    """Of types that must all come back from one kind of word."""

    identities = tuple(map(Reducer.MAX.identity, (BOOL, I8, U32, F32, F64)))

    def combine_values(self, totals, terms):
        return tuple(map(Reducer.MAX.combine, totals, terms))


def over_rows(reducer, terms, element):
    """`element` takes an element of `X` and the totals of its row."""
    totals = compute("totals", (M,), lambda i: Reduction(reducer, (K,), tuple_of(*terms(X[i, K]))))
    return compute("out", (M, N), lambda i, j: element(X[i, j], *reducer.values(totals[i]))), totals


def softmax():
    def element(x, peak, total):
        return exp_nonpositive(x - peak) / total

    return *over_rows(OnlineSoftmax(), lambda x: (x, constant(F32, 1)), element), numpy_softmax


def argmax():
    def expected(x):
        return x - x.max(1, keepdims=True) + 1000 * x.argmax(1, keepdims=True)

    def element(x, peak, at):
        return x - peak + 1000 * at.cast(F32)

    return *over_rows(Peak(False, F32, I32), lambda x: (x, Index(K).cast(I32)), element), expected


def rotations():
    def expected(x):
        turned = np.where(x > 0, 1j, 1).prod(1, keepdims=True)
        return x + turned.real + 2 * turned.imag

    def terms(x):
        return (x <= 0).cast(I32), (x > 0).cast(I32)

    return *over_rows(ComplexProduct(), terms, lambda x, a, b: x + (a + 2 * b).cast(F32)), expected


def maxima():
    def expected(x):
        top = x.max(1, keepdims=True)
        return x + (top > 0) + 3 * (top - 50) + (x.clip(0) > 0).max(1, keepdims=True) * 2.0**31 / 2**24

    def terms(x):
        return x > 0, (x - 50).cast(I8), (x > 0).cast(U32) << 31, x - 50, (x - 50).cast(F64)

    def element(x, flag, byte, unsigned, single, double):
        return x + flag.cast(F32) + byte.cast(F32) + unsigned.cast(F32) / 2**24 + single + double.cast(F32)

    return *over_rows(Maxima(), terms, element), expected


EXAMPLES = [softmax, argmax, rotations, maxima]


def at_the_root(out, totals):
    return Schedule(out)


def vectors_along_terms(out, totals):
    s = Schedule(out)
    s.compute_at(totals, s.loops(out)[0])
    vector_total(s, totals, 8)
    return s


def register_tile(out, totals):
    s = Schedule(out)
    s.compute_at(totals, s.split(s.loops(out)[0], 8)[0])
    rows, terms = s.loops(totals)
    s.reorder(terms, *unrolled_vectors(s, rows, 4))
    return s


def automatic(out, totals):
    return Automatic(host(), PLAIN_STORE, out, None).schedule(Grouping())


def assert_correct(kernel, expected, note):
    generator = np.random.default_rng(0)
    for m, n in SIZES:
        x = generator.integers(-9, 9, (m, n)).astype(np.float32)
        np.testing.assert_allclose(kernel({X: x}, {M: m, N: n}, (M, N)), expected(x), 1e-5, err_msg=note)


def test_schedules_on_a_cpu():
    kernels = {}
    for example in EXAMPLES:
        for schedule in (at_the_root, vectors_along_terms, register_tile, automatic):
            out, totals, expected = example()
            kernels[PendingKernel(schedule(out, totals))] = expected, f"{example.__name__} {schedule.__name__}"
    build_together(kernels)
    for kernel, (expected, note) in kernels.items():
        assert_correct(kernel, expected, note)


def test_ties_do_not_depend_on_the_order_of_the_terms():
    example = last_peaks(random_schedules.M, random_schedules.N)
    s, (best,) = Schedule(example.output), example.output.sources
    s.reorder(*reversed(s.loops(best)))
    random_schedules.assert_correct(example, CompiledKernel(s))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("example", EXAMPLES)
def test_row_programs_on_a_gpu(example, device):
    out, _, expected = example()
    schedule = Blocks(find_target(device), PLAIN_STORE, out).schedule(1.0)
    kernel = {"opencl": OpenClKernel, "cuda": CudaKernel}[device](schedule)
    assert schedule.programs and len(kernel.functions) == 1
    assert_correct(kernel, expected, device)


def test_a_tuple_is_no_output():
    with pytest.raises(ScheduleError, match="totals has several values"):
        PendingKernel(Schedule(softmax()[1]))


def test_a_term_must_have_the_types_of_its_reducer():
    with pytest.raises(TypeError, match=r"combines \(f32, f32\), and its term is \(f32\)"):
        Reduction(OnlineSoftmax(), (K,), X[0, K])
    with pytest.raises(TypeError, match=r"its term is \(f32, i64\)"):
        Reduction(Reducer.SUM, (K,), tuple_of(X[0, K], Index(K)))
