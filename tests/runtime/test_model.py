import copy
import itertools
import multiprocessing
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

import tensorkiln as tk
from runtime import plans
from runtime.plans import assert_right, layers_reference, rows_of
from tensorkiln.core.target import PLATFORMS, can_run, host
from tensorkiln.plan.sizes import Opcode, SizeProgram
from tensorkiln.runtime.arguments import as_input
from tensorkiln.runtime.manifest import Tensor
from tensorkiln.support.machine import this_cpu


@pytest.fixture(scope="module")
def adder():
    with tk.Model(plans.build(plans.addition()), 1) as model:
        yield model


def misaligned(array):
    shifted = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


AWKWARD = [np.asfortranarray, misaligned, lambda x: x.astype(">f4"), lambda x: x[::-1]]


def test_a_model_describes_itself(model):
    assert [(t.name, t.dtype, t.shape) for t in model.inputs] == [("x", np.float32, ("rows", 4))]
    assert [t.name for t in model.outputs] == list(model.run({"x": rows_of(1)})) == ["y", "sums"]


def test_a_positional_call_gives_an_array_or_a_tuple(model, adder):
    x = rows_of(2)
    np.testing.assert_equal(model(x), tuple(layers_reference(x).values()))
    np.testing.assert_array_equal(adder(x[0], x[1]), x[0] + x[1], strict=True)
    with pytest.raises(tk.InputError, match="got 1 inputs; the model takes 'a'"):
        adder(x[0])


@pytest.mark.parametrize("disguise", [*AWKWARD, read_only])
def test_any_array_layout_is_accepted(model, disguise):
    assert_right(model, disguise(rows_of(5)))


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"z": rows_of(1)}, "unknown input 'z', missing input 'x'; the model takes 'x': float32[rows, 4]"),
        ({"x": np.zeros((2, 4))}, "input 'x' must be float32[rows, 4], got float64[2, 4]"),
        ({"x": np.zeros((2, 5), "f")}, "input 'x' must be float32[rows, 4], got float32[2, 5]"),
        ({"x": np.zeros(4, "f")}, "input 'x' must be float32[rows, 4], got float32[4]"),
        ({"x": [[1], [2, 3]]}, "input 'x' must be float32[rows, 4], got a list"),
        ({"x": rows_of(100_001)}, "dimension 'rows' must be from 0 to 100000; got rows=100001"),
        (rows_of(1), "expected a dict"),
    ],
)
def test_a_wrong_input_is_told_what_was_expected(model, feed, message):
    assert_right(model, rows_of(2))
    with pytest.raises(tk.InputError) as caught:
        model.run(feed)
    assert message in str(caught.value)
    assert_right(model, rows_of(2))


def test_dimensions_must_agree_and_meet_the_requirements(adder):
    with pytest.raises(tk.InputError, match="with n=2 as in input 'a', got float32"):
        adder(np.ones(2, "f"), np.ones(4, "f"))
    with pytest.raises(tk.InputError, match="n must be even; got n=3"):
        adder(np.ones(3, "f"), np.ones(3, "f"))


def test_prepare_agrees_with_the_size_program_and_catches_overflow():
    sizes = SizeProgram()
    a, b = (sizes.apply(Opcode.ADD, sizes.dimension(i), sizes.constant(-7)) for i in range(2))
    for opcode in list(Opcode)[Opcode.ADD :]:
        sizes.apply(opcode, a, b)
    sizes.apply(Opcode.MUL, a, sizes.apply(Opcode.MUL, a, b))
    with tk.Model(plans.build(plans.slot_values(sizes)), 1) as model:
        for dimensions in itertools.product([0, 1, 7, 8, 10, 20], repeat=2):
            values = model(*(np.empty((size, 0), "f") for size in dimensions))
            assert values.tolist() == sizes.evaluate(list(dimensions))[: len(values)]
        with pytest.raises(tk.InputError, match="overflows"):
            model(*[np.empty((2**30, 0), "f")] * 2)


@pytest.mark.parametrize("disguise", [np.array, *AWKWARD])
def test_out_receives_the_result(model, disguise):
    x, y = rows_of(5), disguise(np.zeros((5, 4), "f"))
    results = model.run({"x": x}, out={"y": y})
    assert results["y"] is y
    np.testing.assert_equal(results, layers_reference(x))


def test_out_may_overlap_an_input(adder):
    memory = np.arange(5, dtype="f")
    adder.run({"a": memory[:4], "b": memory[:4]}, out={"c": memory[1:]})
    assert memory.tolist() == [0, 0, 2, 4, 6]


def test_a_wrong_out_is_refused(model):
    y = rows_of(4)
    for out, message in [
        ({"z": y}, "unknown output 'z'"),
        ({"y": y[:3]}, r"must be float32\[4, 4\], got float32\[3, 4\]"),
        ({"y": y.astype("i4")}, "got int32"),
        ({"y": y.tolist()}, "must be a NumPy array"),
        ({"y": read_only(y)}, "writable"),
        ({"y": y, "sums": y[0]}, "overlap"),
    ]:
        with pytest.raises(tk.InputError, match=message):
            model.run({"x": rows_of(4)}, out=out)


def test_a_large_output_is_reused_only_when_no_view_of_it_is_left(model):
    x = rows_of(80_000)
    y = model(x)[0]
    address, view, expected = y.ctypes.data, y[5:].T[1], y[5:, 1].copy()
    del y
    others = [model(-x)[0] for _ in range(3)]
    np.testing.assert_equal(view, expected)
    assert address not in [other.ctypes.data for other in others]
    del view
    assert model(x)[0].ctypes.data == address


def test_outputs_outlive_the_model(model):
    x = rows_of(80_000)
    results = model.run({"x": x})
    model.close()
    np.testing.assert_equal(results, layers_reference(x))
    with pytest.raises(tk.RunError, match="closed"):
        model(x)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", 2**32 + 1])
def test_a_wrong_thread_count_is_refused(bundle, threads):
    with pytest.raises(tk.InputError, match="threads must be"):
        tk.Model(bundle, threads)


def test_a_library_refuses_a_cpu_that_lacks_its_instructions():
    lacking = [target for target in PLATFORMS[host().platform] if not can_run(this_cpu(), target)]
    if not lacking:
        pytest.skip("this CPU has every tier")
    with pytest.raises(tk.BundleError, match=rf"lacks instructions.*{lacking[0].tier}"):
        tk.Model(plans.build(plans.layers(), target=lacking[0]))


def test_loading_imports_only_numpy(folder):
    script = f"""
import sys
before = set(sys.modules)
import numpy, tensorkiln
tensorkiln.load({str(folder)!r})(numpy.zeros((1, 4), "f"))
print(*sorted({{name.split(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["numpy", "tensorkiln"]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_does_not_outlive_what_the_original_closes(model, duplicate):
    other = duplicate(model)
    assert_right(other, rows_of(3))
    model.close()
    with pytest.raises(tk.RunError, match="closed"):
        other(rows_of(3))


def test_a_pickled_model_outlives_the_original_and_runs_in_a_worker(model):
    pickled, x = pickle.dumps(model), rows_of(3)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_equal(pool.apply(model.run, [{"x": x}]), layers_reference(x))
    model.close()
    with pickle.loads(pickled) as twin:
        assert twin.threads == model.threads
        assert_right(twin, x)
    with pytest.raises(tk.RunError, match="closed"):
        pickle.dumps(model)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("disguise", [np.ndarray.tolist, lambda x: tuple(x.astype(float)), OnlyDLPack])
def test_lists_and_dlpack_tensors_are_accepted(model, disguise):
    x = rows_of(5)[::2]
    np.testing.assert_equal(model.run({"x": disguise(x)}), layers_reference(x))


@pytest.mark.parametrize(
    ("dtype", "numbers"), [("i8", [0.5]), ("u1", [256]), ("?", [2]), ("f", ["1"]), ("i8", [2**70])]
)
def test_a_list_is_refused_if_its_numbers_would_change(dtype, numbers):
    with pytest.raises(tk.InputError, match="got a list: it holds"):
        as_input(Tensor("x", np.dtype(dtype), (1,)), numbers)


@pytest.mark.parametrize(("dtype", "numbers"), [("u8", [2**63 + 1, 1]), ("i8", [2**60 + 1, 1.0])])
def test_a_list_keeps_integers_that_no_float_holds(dtype, numbers):
    assert as_input(Tensor("x", np.dtype(dtype), (2,)), numbers).tolist() == numbers


def test_a_mistaken_call_names_the_right_one(model):
    x, right_call = rows_of(1), re.escape("model.run({'x': ...})")
    for mistake in (
        lambda: model.run(None, {"x": x}),
        lambda: model.run(None, input_feed={"x": x}),
        lambda: model.run(x),
        lambda: model({"x": x}),
        lambda: model(x=x),
    ):
        with pytest.raises(tk.InputError, match=right_call):
            mistake()
    with pytest.raises(AttributeError, match=r"use \.inputs.*tensorkiln\.ort"):
        model.get_inputs()
