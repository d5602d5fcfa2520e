"""The models that are easy to compile wrongly, against ONNX Runtime."""

import pytest

from frontend.cases import CASES
from models import assert_agrees, load
from tensorkiln.core.errors import UnsupportedError

REFUSED = {
    "float16_weights_in_both_encodings": "float16",
    "if_branches_differ_in_rank": "compile time",
    "loop_may_not_run": "Loop",
    "lstm_first_output_omitted": "LSTM",
    "nested_if_reads_outer_scope": "compile time",
}


@pytest.mark.parametrize("name", [name for name in CASES if name not in REFUSED])
def test_agrees_with_onnxruntime(name):
    model, feeds = CASES[name]()
    assert_agrees(model, *feeds)


@pytest.mark.parametrize(("name", "cause"), REFUSED.items())
def test_is_refused_with_its_cause(name, cause):
    with pytest.raises(UnsupportedError, match=cause):
        load(CASES[name]()[0])
