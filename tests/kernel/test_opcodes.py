"""Every opcode on every type that it takes, in scalars and in vectors, against NumPy."""

import itertools

import numpy as np
import pytest

from kernel.shared_library import PendingKernel, build_together
from tensorkiln.core.dtypes import BOOL, NATIVE_TYPES, DType
from tensorkiln.kernel.algorithm import Tensor, compute
from tensorkiln.kernel.expr import Opcode, Operation, apply, constant, select, walk
from tensorkiln.kernel.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def divide(a, b):
    if a.dtype.kind == "f":
        return a / b
    quotients = [
        y and abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1) for x, y in zip(a.tolist(), b.tolist(), strict=True)
    ]
    return np.array([q % 2**64 for q in quotients], np.uint64).astype(a.dtype)


BINARY = {
    Opcode.ADD: ("iuf", np.add),
    Opcode.SUB: ("iuf", np.subtract),
    Opcode.MUL: ("iuf", np.multiply),
    Opcode.DIV: ("iuf", divide),
    Opcode.MIN: ("biuf", lambda a, b: np.where(a < b, a, b)),
    Opcode.MAX: ("biuf", lambda a, b: np.where(a > b, a, b)),
    Opcode.LT: ("biuf", np.less),
    Opcode.LE: ("biuf", np.less_equal),
    Opcode.EQ: ("biuf", np.equal),
    Opcode.NE: ("biuf", np.not_equal),
    Opcode.AND: ("biu", np.bitwise_and),
    Opcode.OR: ("biu", np.bitwise_or),
    Opcode.XOR: ("biu", np.bitwise_xor),
}


def awkward_values(dtype):
    if dtype.is_float:
        info = np.finfo(dtype.numpy)
        values = [0, -0.0, 1, -1.5, 2.75, 100, 1e10, info.max, info.smallest_subnormal, np.inf, -np.inf, np.nan, -7]
    else:
        low, high = dtype.limits
        values = [low, low + 1, max(low, -7), max(low, -1), 0, 1, 2, 3, 100, high // 2 + 1, high]
    return np.array(values, dtype.numpy)


def checks(dtype):
    """A name, a formula, its operands and what it must give."""
    kind, values = dtype.numpy.kind, awkward_values(dtype)
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    for opcode, (kinds, meaning) in BINARY.items():
        if kind in kinds:
            yield opcode, lambda x, y, opcode=opcode: apply(opcode, x, y), (a, b), meaning(a, b)
    yield "select", select, (a < b, a, b), np.where(a < b, a, b)
    for value in values[[0, 1, -2, -1]]:
        yield value, lambda c, x, v=value: select(c, x, constant(dtype, v)), (a < b, a), np.where(a < b, a, value)
    if kind != "b":
        yield "negate", lambda x: -x, (a,), -a
    if kind == "f":
        small = np.arange(len(a), dtype=a.dtype)  # Exact whether or not the target fuses.
        yield "fma", lambda *x: apply(Opcode.FMA, *x), (small, small + 2, -small), small * (small + 1)
        yield "sqrt", lambda x: apply(Opcode.SQRT, x), (a,), np.sqrt(a)
    else:
        yield "invert", lambda x: ~x, (a,), ~a
    if kind in "iu":
        counts = (np.arange(len(a)) % (8 * dtype.bytes)).astype(a.dtype)
        yield "left", lambda x, n: x << n, (a, counts), a << counts
        yield "right", lambda x, n: x >> n, (a, counts), a >> counts
    for other in NATIVE_TYPES:
        fits = (a > other.limits[0] - 1) & (a < other.limits[1]) if kind == "f" and other.is_integer else True
        source = np.where(fits, a, a.dtype.type(0))
        yield f"to {other}", lambda x, other=other: x.cast(other), (source,), source.astype(other.numpy)
        if other.bytes == dtype.bytes and BOOL not in (dtype, other):
            yield f"as {other}", lambda x, other=other: x.bitcast(other), (a,), a.view(other.numpy)


def scheduled(formula, arrays, lanes):
    inputs = {Tensor(f"x{n}", DType(array.dtype.name), array.shape): array for n, array in enumerate(arrays)}
    schedule = Schedule(compute("y", arrays[0].shape, lambda i: formula(*(x[i] for x in inputs))))
    schedule.vectorize(schedule.loops(schedule.output)[0], lanes)
    return schedule, inputs


def assert_same(got, expected, note):
    np.testing.assert_array_equal(got, expected, strict=True, err_msg=note)
    if expected.dtype.kind == "f":
        assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all(), note
    else:
        assert got.tobytes() == expected.tobytes(), note  # A true boolean must be exactly 1.


@pytest.mark.parametrize("dtype", NATIVE_TYPES, ids=str)
def test_scalars_and_vectors_agree_with_numpy(dtype):
    runs = []
    for (name, formula, arrays, expected), lanes in itertools.product(checks(dtype), (1, 8)):
        schedule, inputs = scheduled(formula, arrays, lanes)
        runs.append((PendingKernel(schedule), inputs, expected, f"{name} in {lanes} lanes"))
    build_together([kernel for kernel, *_ in runs])
    for kernel, inputs, expected, note in runs:
        assert_same(kernel(inputs), expected, note)


@pytest.mark.parametrize("lanes", [2, 4, 16, 32, 64])
def test_every_vector_width(lanes):
    x = np.arange(-70, 71, dtype=np.int8)
    schedule, inputs = scheduled(lambda x: select(x < 3, -x, x * 2), [x], lanes)
    build_together([kernel := PendingKernel(schedule)])
    assert_same(kernel(inputs), np.where(x < 3, -x, x * 2), "")


def test_no_opcode_is_left_out():
    bodies = [scheduled(formula, arrays, 1)[0].output.body for d in NATIVE_TYPES for _, formula, arrays, _ in checks(d)]
    assert {node.opcode for node in walk(*bodies) if isinstance(node, Operation)} == set(Opcode)
