"""benchmarks/sweep.py leaves out no operator."""

import importlib
from pathlib import Path

import tensorkiln.frontend.onnx.frontend  # noqa: F401 (it fills the tables)
from tensorkiln.frontend.onnx.registry import CONTRIB_OPERATORS, ML_DOMAIN, ML_OPERATORS, OPERATORS


def test_every_operator_has_a_case(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    cases = importlib.import_module("sweep_cases").CASES
    imported = {("", name) for name in OPERATORS} | {(ML_DOMAIN, name) for name in ML_OPERATORS} | {*CONTRIB_OPERATORS}
    assert imported - {operator for case in cases for operator in case.operators} == set()
    assert len({case.name for case in cases}) == len(cases)
