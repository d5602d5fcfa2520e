"""The table of operators against the standard's schemas, and against its page in the docs."""

import pytest
from onnx import defs

from frontend.onnx.operator_table import PAGE, page
from tensorkiln.frontend.onnx.operators import OPERATORS, find_operator
from tensorkiln.frontend.onnx.registry import NEWEST_OPSET, OLDEST_OPSET

KNOWN_OPSET = min(NEWEST_OPSET, defs.onnx_opset_version())


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "run tests/frontend/onnx/operator_table.py"


@pytest.mark.parametrize("name", [name for name, meanings in OPERATORS.items() if meanings[0].since <= KNOWN_OPSET])
def test_every_version_has_the_standards_attributes_and_defaults(name):
    first = OPERATORS[name][0].since
    assert first == OLDEST_OPSET or not defs.has(name, first - 1)
    for opset in range(first, KNOWN_OPSET + 1):
        operator = find_operator(name, opset)
        for key, attribute in defs.get_schema(name, opset).attributes.items() if operator.translate else ():
            if key.endswith(("_string", "_strings")):
                continue
            default, own = attribute.default_value, operator.parameters[key].default
            if default.type == default.STRING:
                assert own == default.s.decode().removeprefix("bi"), (opset, key)
            elif default.type and isinstance(own, int | float):
                assert own == pytest.approx(default.f or default.i), (opset, key)
