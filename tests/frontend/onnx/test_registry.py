"""The table of operators against the standard's schemas, and against its page in the docs."""

import pytest
from onnx import defs

from frontend.onnx.operator_table import PAGE, page
from tensorkiln.frontend.onnx.operators import OPERATORS
from tensorkiln.frontend.onnx.registry import NEWEST_OPSET, OLDEST_OPSET

KNOWN_OPSET = min(NEWEST_OPSET, defs.onnx_opset_version())


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "run tests/frontend/onnx/operator_table.py"


@pytest.mark.parametrize("name", [name for name, meanings in OPERATORS.items() if meanings[0].since <= KNOWN_OPSET])
def test_each_operator_is_imported_from_its_first_opset(name):
    first = OPERATORS[name][0].since
    assert first == OLDEST_OPSET or not defs.has(name, first - 1)
