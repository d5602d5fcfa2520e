"""The ONNX standard's tests of single nodes, interpreted. A refusal is allowed, a wrong answer never.

tests/compiler/test_standard.py compiles all of its tests, and pins those that are refused.
"""

import pytest

from frontend.onnx.standard_cases import standard_cases
from tensorkiln.frontend.onnx.operators import OPERATORS


@pytest.mark.parametrize("operator", sorted(OPERATORS.keys() - {"Bernoulli"}))  # Its tests expect NumPy's draws.
def test_operator(operator):
    single = [case for case in standard_cases() if len(case.model.graph.node) == 1]
    cases = [case for case in single if case.model.graph.node[0].op_type == operator and case.is_on_tensors]
    if not cases:
        pytest.skip("the installed onnx package has no test of it")
    accepted = [case for case in cases if case.constants is not None]
    assert accepted, "every test of it was refused"
    for case in accepted:
        case.check(case.interpret())
