import pytest

import tensorkiln as tk
from models import assert_same, load, onnxruntime_outputs


@pytest.fixture
def agrees():
    """The compiled model and the interpreter both give ONNX Runtime's results for every feed."""

    def check(model, *feeds):
        interpreted = load(model)
        with tk.compile(model, threads=2) as compiled:
            for feed in feeds:
                expected = onnxruntime_outputs(model, feed)
                assert_same(interpreted(feed), expected)
                assert_same(compiled.run(feed), expected)

    return check
