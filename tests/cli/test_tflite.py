"""The commands on TFLite files, with LiteRT as the reference and the peer."""

import json
import sys
from pathlib import Path

import numpy as np

from frontend.tflite import models
from tensorkiln.frontend.tflite.operators import BUILTIN


def written(builder):
    Path("net.tflite").write_bytes(bytes(builder))
    return "net.tflite"


def test_verify_compares_a_model_with_variables_from_a_fresh_start(tensorkiln):
    outcome = tensorkiln(f"verify {written(models.wake_word())} --json")
    report = json.loads(outcome.out)
    assert (outcome.status, report["reference"]) == (0, "litert")
    assert [output["difference"] for output in report["outputs"]] == [0]
    np.save("state.npy", np.ones((1, 2, 1, 8), np.int8))
    assert "cannot be given the variable" in tensorkiln("verify net.tflite -i past.first=state.npy").err


def test_verify_takes_the_compile_options(tensorkiln):
    file = written(models.two_signatures())
    assert "negated" in tensorkiln(f"verify {file} --signature negate --shape x=5").out
    assert tensorkiln(f"verify {file} --constant a=[1,2,3] --keep b").status == 0
    assert "cannot run this TFLite file" in tensorkiln(f"verify {file} --against onnxruntime").err


def test_verify_names_the_first_wrong_operator(tensorkiln, monkeypatch):
    monkeypatch.setitem(BUILTIN, "MAX_POOL_2D", BUILTIN["AVERAGE_POOL_2D"])
    outcome = tensorkiln(f"verify {written(models.classifier())} --json")
    assert (outcome.status, json.loads(outcome.out)["first_difference"]["operator"]) == (1, "MAX_POOL_2D")


def test_bench_races_litert(tensorkiln):
    report = json.loads(tensorkiln(f"bench {written(models.wake_word())} --seconds 0.01 --threads 1 --json").out)
    assert [engine["engine"] for engine in report["engines"]] == ["tensorkiln", "ai_edge_litert"]
    assert report["engines"][1]["difference"] < 0.05


def test_a_saved_model_is_not_taken_for_a_bundle(tensorkiln, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    Path("net").mkdir()
    Path("net/saved_model.pb").write_bytes(b"\x08\x01")
    for line in ("compile net -o out", "run net", "bench net", "verify net", "inspect net"):
        assert "tensorkiln[tensorflow]" in tensorkiln(line).err
