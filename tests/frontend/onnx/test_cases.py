"""The models that are easy to compile wrongly, against ONNX Runtime."""

import pytest

from frontend.cases import CASES
from models import assert_agrees


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnxruntime(name):
    model, feeds = CASES[name]()
    assert_agrees(model, *feeds)
