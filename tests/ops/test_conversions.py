"""The compiled conversions against `ml_dtypes`: every code, and every tie with its neighbours."""

import numpy as np
import onnx
import pytest
from onnx import helper

import tensorkiln as tk
from models import load, with_graph
from tensorkiln.core.dtypes import F32, F64, FLOAT_FORMATS, DType, Specials
from tensorkiln.frontend.onnx.tensors import TYPE_CODES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

POWERS = DType.F8E8M0
FLOATS = [dtype for dtype in FLOAT_FORMATS if dtype in TYPE_CODES and dtype != POWERS]
INTEGERS = [dtype for dtype in TYPE_CODES if dtype.is_narrow and dtype.is_integer]


def run_casts(*casts):
    """Each cast is an array, a type and attributes. The interpreter and the compiled model must agree."""
    feed = {f"x{n}": x for n, (x, _, _) in enumerate(casts)}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    nodes = [
        helper.make_node("Cast", [f"x{n}"], [f"y{n}"], to=TYPE_CODES[dtype], **attributes)
        for n, (_, dtype, attributes) in enumerate(casts)
    ]
    outputs = [onnx.ValueInfoProto(name=node.output[0]) for node in nodes]
    model = with_graph(helper.make_graph(nodes, "main", declared, outputs), 25, {})
    results = list(tk.compile(model, threads=1).run(feed).values())
    for compiled, interpreted in zip(results, load(model)(feed).values(), strict=True):
        assert_identical(compiled, interpreted)
    return results


def assert_identical(got, expected):
    assert got.dtype == expected.dtype
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


def every_code(dtype):
    return np.arange(1 << dtype.bits).astype(dtype.storage.numpy).view(dtype.numpy)


def neighbours_and_ties(dtype):
    """Each number that is not negative, the next one, and the float64 half way between them."""
    below = np.unique(np.abs(every_code(dtype).astype(np.float64)))
    below = below[np.isfinite(below)]
    above = np.append(below[1:], 2 * below[-1] - below[-2])
    return below, above, (below + above) / 2


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats(dtype):
    below, above, ties = neighbours_and_ties(dtype)
    edges = np.concatenate([below, ties, [1e-45, 3.4e38, np.inf, np.nan]]).astype(np.float32)
    x = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf)])
    x, codes, largest = np.concatenate([x, -x]), every_code(dtype), FLOAT_FORMATS[dtype].largest
    # Rounding these to float32 first would make ties of them.
    barely = np.concatenate([np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    plain = {"saturate": 0}
    wide, narrow, saturated, once = run_casts(
        (codes, F32, {}), (x, dtype, plain), (x, dtype, {}), (barely, dtype, plain)
    )
    assert_identical(wide, codes.astype(np.float32))
    assert_identical(narrow, x.astype(dtype.numpy))
    saturates = dtype.bits == 8 or FLOAT_FORMATS[dtype].specials == Specials.NONE
    assert_identical(saturated, (np.clip(x, -largest, largest) if saturates else x).astype(dtype.numpy))
    assert_identical(once, np.concatenate([below, above]).astype(np.float32).astype(dtype.numpy))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(dtype):
    codes, whole, (low, high) = every_code(dtype), np.arange(-300, 300), dtype.limits
    real = np.array([low - 1, low - 0.5, low, 0.9, high + 0.5, high + 1, np.nan], np.float32)
    wide, wrapped, truncated = run_casts((codes, F64, {}), (whole, dtype, {}), (real, dtype, {}))
    assert_identical(wide, codes.astype(np.float64))
    assert wrapped.astype(int).tolist() == ((whole - low) % (1 << dtype.bits) + low).tolist()
    assert truncated.astype(int).tolist() == [0, low, low, 0, high, 0, 0]


def test_powers_of_two():
    tiny, nan = 2.0**-127, np.nan
    x = np.array([0, tiny / 2, tiny, 1.25 * tiny, 1.5 * tiny, 1, 1.25, 1.5, 2.0**127, 3e38, np.inf, nan], np.float32)
    inside = {"up": [1, 2, 2], "down": [1, 1, 1], "nearest": [1, 1, 2]}
    cases = [{"round_mode": mode, "saturate": saturate} for mode in inside for saturate in (0, 1)]
    wide, *results = run_casts((every_code(POWERS), F32, {}), *((x, POWERS, case) for case in cases))
    assert_identical(wide, every_code(POWERS).astype(np.float32))
    for case, result in zip(cases, results, strict=True):
        low, high = (tiny, 2.0**127) if case["saturate"] else (nan, nan)
        steps = inside[case["round_mode"]]
        expected = [low, low, *(tiny * step for step in steps), *steps, 2.0**127, high, high, nan]
        np.testing.assert_array_equal(result.astype(np.float64), expected)
