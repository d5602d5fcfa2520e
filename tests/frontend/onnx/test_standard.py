"""The ONNX standard's own operator tests. A refusal is allowed, a wrong answer never."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest

from models import assert_same, load
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.onnx.operators import OPERATORS
from tensorkiln.frontend.onnx.registry import OLDEST_OPSET


@pytest.fixture(scope="module")
def tests_by_operator():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    found = defaultdict(list)
    for test in tests:
        ports = (*test.model.graph.input, *test.model.graph.output)
        is_on_tensors = all(value.type.HasField("tensor_type") for value in ports)
        if len(test.model.graph.node) == 1 and is_on_tensors:
            operator, opset = test.model.graph.node[0].op_type, test.model.opset_import[0]
            # A test names the opset in which its operator last changed, so it holds in every later one.
            opset.version = max(opset.version, OLDEST_OPSET)
            found[operator].append(test)
    return found


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def run(model, feed):
    """Many tests pass shapes and axes as inputs, so a refusal is retried with the small inputs fixed."""
    small = [name for name, array in feed.items() if array.ndim <= 1 and array.size <= 16]
    for fixed in ([], [name for name in small if name != next(iter(feed))], small):
        try:
            loaded = load(model, constants={name: feed[name] for name in fixed})
        except UnsupportedError:
            continue
        return loaded({name: array for name, array in feed.items() if name not in fixed})
    return None


@pytest.mark.parametrize("operator", sorted(OPERATORS.keys() - {"Bernoulli"}))  # Its tests expect NumPy's draws.
def test_operator(operator, tests_by_operator):
    if not tests_by_operator[operator]:
        pytest.skip("the installed onnx package has no test of it")
    passed = 0
    for test in tests_by_operator[operator]:
        for inputs, outputs in test.data_sets:
            feed = {value.name: as_array(data) for value, data in zip(test.model.graph.input, inputs, strict=True)}
            if (results := run(test.model, feed)) is not None:
                try:
                    assert_same(results, map(as_array, outputs), test.rtol, max(test.atol, 1e-5))
                except AssertionError as error:
                    error.add_note(f"in {test.name}")
                    raise
                passed += 1
    assert passed, "every test of it was refused"
