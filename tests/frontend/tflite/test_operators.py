"""Each operator against LiteRT's reference kernels: as imported, and then compiled."""

from functools import partial

import pytest

import tensorkiln as tk
from frontend.tflite.builder import Builder, LiteRT, assert_agree, fresh_state, stepped
from frontend.tflite.cases import CASES
from tensorkiln.frontend.source import import_model
from tensorkiln.frontend.tflite.operators import BUILTIN
from tensorkiln.graph.interpreter import interpret

IN_ONE_MODEL = 40


def expected_of(builder, case):
    """The results of two runs, of which the second sees what the first left in the variables."""
    reference = LiteRT(builder, case.kernels)
    return reference(builder.feed), reference(builder.feed)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.kind)
def test_imported(case):
    builder = case.add_to(Builder())
    graph = import_model(bytes(builder))
    state = fresh_state(graph.inputs)
    for expected in expected_of(builder, case):
        assert_agree(stepped(partial(interpret, graph), builder.feed, state), expected, case.steps)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, len(CASES), IN_ONE_MODEL))
def test_compiled(first):
    whole, expectations = Builder(), []
    for case in CASES[first : first + IN_ONE_MODEL]:
        whole.random = Builder().random
        case.add_to(whole)
        expectations.append((case, expected_of(case.add_to(Builder()), case)))
    model = tk.compile(bytes(whole), threads=1)
    state = fresh_state(model.inputs)
    for run in range(2):
        results = iter(stepped(model.run, whole.feed, state))
        for number, (case, expected) in enumerate(expectations, first):
            assert_agree(
                [next(results) for _ in expected[run]], expected[run], case.steps, f"{case.kind}, case {number}"
            )


def test_every_built_in_operator_has_a_case():
    in_whole_models = {"DENSIFY", "MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "RFFT2D"}
    assert BUILTIN.keys() - {case.kind for case in CASES} == in_whole_models
