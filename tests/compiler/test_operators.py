"""What the frontend's tests give to the interpreter, here compiled: the hard cases, and a sample of the standard's."""

import random

import pytest

import tensorkiln as tk
from frontend.cases import CASES
from frontend.onnx import test_standard as standard
from frontend.onnx.test_standard import tests_by_operator  # noqa: F401 (a fixture)
from models import assert_same, load, onnxruntime_outputs
from property_tests import seeds


@pytest.mark.parametrize("name", CASES)
def test_a_hard_case_agrees_with_onnxruntime(name):
    model, feeds = CASES[name]()
    try:
        load(model)
    except tk.UnsupportedError as error:
        pytest.skip(f"the frontend refuses it: {error}")
    with tk.compile(model) as compiled:
        for feed in feeds:
            assert_same(compiled.run(feed), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize("seed", seeds(1))
def test_a_sample_of_the_standard(seed, tests_by_operator, monkeypatch):  # noqa: F811
    monkeypatch.setattr(standard, "load", lambda model, **options: tk.compile(model, **options).run)
    single_nodes = [test for operator in sorted(standard.OPERATORS) for test in tests_by_operator[operator]]
    compiled = 0
    for test in random.Random(seed).sample(single_nodes, 24):
        inputs, outputs = (list(map(standard.as_array, arrays)) for arrays in test.data_sets[0])
        feed = {value.name: array for value, array in zip(test.model.graph.input, inputs, strict=True)}
        if (results := standard.run(test.model, feed)) is not None:
            print(test.name)
            assert_same(results, outputs, test.rtol, max(test.atol, 1e-5))
            compiled += 1
    assert compiled >= 12
