import math

import numpy as np
import onnx
import pytest
from onnx import parser

import tensorkiln as tk
from runtime import plans
from tensorkiln.compiler.options import Options
from tensorkiln.core.progress import Progress
from tensorkiln.tools.bench.engines import PEERS
from tensorkiln.tools.bench.race import bench, difference

INSTALLED = [peer.package for peer in PEERS if peer.is_installed]
INPUTS = {"a": np.array([1, 2], "f"), "b": np.array([3, 6], "f")}


def test_peers_get_the_same_inputs_and_constants(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        sum (float[n] a, float[n] b, float scale) => (float[n] c) { s = Add(a, b)  c = Mul(s, scale) }"""
    onnx.save(parser.parse_model(text), tmp_path / "sum.onnx")
    report = bench(
        plans.build(plans.addition()),
        INPUTS,
        1,
        0.01,
        Progress(),
        tmp_path / "sum.onnx",
        Options(constants={"scale": 2}),
    )
    assert not report.failures
    assert {m.engine: m.difference for m in report.engines} == {"tensorkiln": 0, **dict.fromkeys(INSTALLED, 0.5)}
    for measured in report.engines:
        assert 0 < measured.median_seconds <= measured.p90_seconds <= measured.p99_seconds
        assert measured.peak_memory_bytes > 1 << 20


def test_a_peer_that_fails_is_reported_and_left_out(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17, "mine" : 1]>
        sum (float[n] a, float[n] b) => (float[n] c) { c = mine.Unheard(a, b) }"""
    onnx.save(parser.parse_model(text), tmp_path / "sum.onnx")
    report = bench(plans.build(plans.addition()), INPUTS, 1, 0.01, Progress(), tmp_path / "sum.onnx")
    assert [measured.engine for measured in report.engines] == ["tensorkiln"]
    assert list(report.failures) == INSTALLED


def test_our_own_failure_is_an_error():
    with pytest.raises(tk.RunError, match="x starts with NaN"):
        bench(plans.build(plans.layers()), {"x": plans.rows_of(1) * math.nan}, 1, 0.01, Progress())


@pytest.mark.parametrize(
    ("got", "expected", "share"),
    [
        ([1, 3], [1, -4], 1.75),
        ([0.5], [0.0], 0.5),
        ([math.nan, math.inf, 1], [math.nan, math.inf, 2], 0.5),
        ([math.nan], [1.0], math.inf),
        ([1], [1, 1], math.inf),
        ([True], [False], 1),
        ([], [], 0),
    ],
)
def test_difference(got, expected, share):
    assert difference([np.array(got)], [np.array(expected)]) == share
