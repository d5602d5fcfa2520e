"""The hard cases that the frontend's tests give to the interpreter, here compiled."""

import pytest

import tensorkiln as tk
from frontend.cases import CASES
from models import assert_same, load, onnxruntime_outputs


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
