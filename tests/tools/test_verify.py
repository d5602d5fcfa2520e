"""Finding a fault that is planted in one node of a model."""

import numpy as np
import pytest
from onnx import parser
from onnx.reference import ReferenceEvaluator

from tensorkiln.core.errors import RunError
from tensorkiln.core.progress import Progress
from tensorkiln.frontend.source import frontend_for
from tensorkiln.tools.verify import compare

X = np.linspace(1, 2, 4, dtype=np.float32)
# `hidden` is right whatever `a` is, and `left` and `right` do not depend on each other.
BRANCHES = """a = Sqrt(x) hidden = Sub(a, a) b = Add(hidden, x) c = Add(b, a)
              left = Sqrt(c) right = Exp(c) both = Mul(left, right) y = Sqrt(both)"""
CHAIN = " ".join(["v0 = Neg(x)", *(f"v{i + 1} = Neg(v{i})" for i in range(128)), "y = Neg(v128)"])


def find(nodes, faulty_nodes, can_keep=lambda name: True):
    """The verification, and how many values it tried."""
    header = '<ir_version: 8, opset_import: ["" : 17]> net (float[4] x) => (float[4] y)'
    model, faulty = (parser.parse_model(f"{header} {{ {text} }}") for text in (nodes, faulty_nodes))
    trials = []

    def subject(names):
        trials.append(names)
        return evaluate(faulty, names)

    def reference(names):
        if not all(map(can_keep, names)):
            raise RunError("it cannot be kept")
        return evaluate(model, names)

    found = compare(frontend_for(model), ["y"], subject, reference, 1e-3, Progress())
    return found, len(trials)


def evaluate(model, names):
    return dict(zip(names, ReferenceEvaluator(model).run(names, {"x": X}), strict=True))


def test_a_right_model_is_run_once():
    verification, trials = find(BRANCHES, BRANCHES)
    assert (verification.matches, verification.culprit, trials) == (True, None, 1)


@pytest.mark.parametrize(
    ("node", "fault"),
    [("a = Sqrt", "a = Abs"), ("c = Add", "c = Mul"), ("left = Sqrt", "left = Abs"), ("right = Exp", "right = Abs")],
)
def test_the_faulty_node_is_named(node, fault):
    verification, _ = find(BRANCHES, BRANCHES.replace(node, fault))
    culprit = verification.culprit
    assert not verification.matches
    assert f"{culprit.node} = {culprit.operator}" == node
    assert all(operand.matches for operand in culprit.operands)


def test_a_long_chain_takes_few_trials():
    verification, trials = find(CHAIN, CHAIN.replace("v37 = Neg", "v37 = Identity"))
    assert verification.culprit.node == "v37"
    assert trials <= 10


def test_a_stray_nan_is_a_mismatch():
    verification, _ = find("n = Neg(x) y = Abs(n)", "n = Neg(x) y = Sqrt(n)")
    assert (verification.culprit.node, verification.culprit.result.difference) == ("y", None)


def test_the_search_goes_around_a_value_that_the_reference_cannot_give():
    verification, _ = find(BRANCHES, BRANCHES.replace("c = Add", "c = Mul"), lambda name: name != "b")
    culprit = verification.culprit
    assert (culprit.node, culprit.unchecked, [operand.name for operand in culprit.operands]) == ("c", ["b"], ["a"])


def test_a_search_that_fails_is_given_up_and_the_outputs_are_still_reported():
    verification, trials = find(CHAIN, CHAIN.replace("v37 = Neg", "v37 = Identity"), lambda name: name == "y")
    assert (verification.matches, verification.culprit, verification.search_failure) == (
        False,
        None,
        "it cannot be kept",
    )
    assert trials <= 10
