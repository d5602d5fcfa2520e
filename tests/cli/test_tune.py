"""`tune` and its records with the real compiler. Nothing here depends on how long anything took."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from models import normal, parse
from tensorkiln.cli.tune import print_report
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.compiler.records import Scope, read_choices, update_choices
from tensorkiln.core.target import host
from tensorkiln.tools.tune.measurer import Measurer
from tensorkiln.tools.tune.trials import TrialError

CONVOLUTION = "(float[1,32,16,16] x) => (float[1,32,16,16] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"


@pytest.fixture(scope="module")
def convolution(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "convolution.onnx"
    onnx.save(parse(CONVOLUTION, w=normal(32, 32, 3, 3)), path)
    return str(path)


@pytest.fixture(scope="module")
def measurer(convolution):
    return Measurer(convolution, Options(), {}, 1)


def label_used(model, **options):
    return compile_model(model, Options(**options)).planned.step_groups[-1].kernel.label


def cheapest_alternative(kernel, family=""):
    labels = (label for label in kernel.cycles if label != kernel.default and label.startswith(family))
    return min(labels, key=kernel.cycles.get)


def test_tune_tries_every_candidate_of_a_tiny_model(tensorkiln):
    onnx.save(parse("(float[64] x) => (float[64] y) { y = Relu(x) }"), "relu.onnx")
    [kernel] = Measurer("relu.onnx", Options(), {}, 1).kernels()
    status, out, err = tensorkiln("tune relu.onnx --budget 3600 --threads 1 --records new/found.jsonl --json")
    report = json.loads(out)
    assert (status, report["candidates"], report["failures"]) == (0, len(kernel.cycles) - 1, [])
    assert "search" in err
    reported = {kernel["key"]: kernel["choice"] for kernel in report["kernels"]}
    assert read_choices(Path("new/found.jsonl"), Scope.here(host(), False)) == reported


def test_a_loops_kernels_are_tuned_and_an_untaken_branch_is_not(looping):
    measurer = Measurer(str(looping), Options(), {"passes": np.array(5)}, 1)
    kernels = {kernel.name.partition(":")[2]: kernel for kernel in measurer.kernels()}
    assert "tanh" in kernels and "softmax" not in kernels
    product = kernels["matmul"]
    assert measurer.compare({}, {product.key: cheapest_alternative(product)}, 0).kernels[product.key].median > 0


def test_the_table_shows_what_changed(capsys):
    kernel = {"name": "0:conv", "default": "gemm a=1 b=1", "choice": "gemm a=1 b=2", "default_seconds": 1, "speedup": 2}
    totals = {"candidates": 9, "seconds": 5, "threads": 1, "interrupted": False, "speedup": 1.5, "records": "file"}
    print_report({**totals, "kernels": [kernel], "failures": []})
    assert ["0:conv", "b=2", "1.00", "s", "2.00x"] in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_bad_files_are_errors(tensorkiln, convolution):
    Path("bad.jsonl").write_text("\nnonsense\n")
    for command in ("tune", "compile -o out", "run", "verify", "bench", "profile"):
        status, _, err = tensorkiln(f"{command} {convolution} --records bad.jsonl")
        assert status == 1 and "bad.jsonl, line 2" in err
    status, _, err = tensorkiln("tune missing.onnx --records good.jsonl")
    assert status == 1 and "missing.onnx" in err
    with pytest.raises(tk.InputError, match="line 2"):
        tk.compile(convolution, records="bad.jsonl")


def test_compile_uses_a_record_unless_its_label_is_gone(measurer, convolution, tmp_path):
    [kernel], file = measurer.kernels(), tmp_path / "records.jsonl"
    other = cheapest_alternative(kernel)
    for recorded, used in ((other, other), ("gone tile=7", kernel.default)):
        update_choices(file, Scope.here(host(), False), {kernel.key: recorded})
        assert label_used(convolution, records=file) == used


def test_strict_math_takes_no_winograd_record(measurer, convolution, tmp_path):
    [kernel], file = measurer.kernels(), tmp_path / "records.jsonl"
    for strict_math in (False, True):
        update_choices(file, Scope.here(host(), strict_math), {kernel.key: cheapest_alternative(kernel, "winograd")})
    assert "winograd" not in label_used(convolution, records=file, strict_math=True)


def test_the_measurer_checks_a_trial_against_the_default(measurer, monkeypatch):
    [kernel] = measurer.kernels()
    trial = {kernel.key: cheapest_alternative(kernel)}
    assert set(measurer.compare({}, trial, 0).kernels) == {kernel.key}
    monkeypatch.setattr(measurer, "_expected", [output * 1.01 for output in measurer._expected])
    with pytest.raises(TrialError, match="outputs differ"):
        measurer.compare({}, trial, 0)


def test_a_decoder_is_tuned_with_the_kernels_that_it_ships_with(tensorkiln, decoder, monkeypatch):
    tuned = []

    def keep_the_measurer(*arguments):
        tuned.append(Measurer(*arguments))
        sys.exit()

    monkeypatch.setattr("tensorkiln.tools.tune.session.start_measurer", keep_the_measurer)
    tensorkiln(f"tune {decoder} --weights int4 --state past=present --threads 1")
    shipped = compile_model(decoder, Options(weights="int4", state={"past": "present"}))
    [measurer] = tuned
    assert {kernel.key for kernel in measurer.kernels()} == {group.key for group in shipped.optimized.groups}
    assert measurer.compare({}, {}, 0).model.median > 0


def test_a_budget_that_the_first_compile_uses_up_is_named(tensorkiln, convolution, monkeypatch):
    monkeypatch.setattr("tensorkiln.tools.tune.budget.Tuner._spend", lambda *_: None)
    status, _, err = tensorkiln(f"tune {convolution} --threads 1 --records found.jsonl")
    assert status == 0 and "larger --budget" in err
