"""`tune` on a GPU. Nothing here depends on how long anything took."""

import json
import sys

import onnx
import pytest

from gpu import emulator
from gpu.environment import cuda_environment, has_nvidia_gpu, succeed
from models import normal, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.compiler.records import Scope, recorded_choices, update_choices
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import find_target, host
from tensorkiln.tools.tune import session as tuning
from tensorkiln.tools.tune.measurer import Measurer
from tensorkiln.tools.tune.trials import Comparison, DeviceFaultError, Ratio, TrialError

TARGET = "cuda:sm_80"
PRODUCT = parse("(float[32,128] x) => (float[32,64] y) { y = MatMul(x, w) }", w=normal(128, 64))


@pytest.fixture
def measurer(tmp_path, driver_of_a_test_marked_cuda):
    onnx.save(PRODUCT, tmp_path / "product.onnx")
    return Measurer(str(tmp_path / "product.onnx"), Options(target=TARGET, precision="half"), {}, 1)


def another_tiling(measurer):
    kernel = max(measurer.kernels(), key=lambda kernel: len(kernel.cycles))
    return {kernel.key: min(kernel.cycles.keys() - {kernel.default}, key=lambda label: (kernel.cycles[label], label))}


def test_records_serve_only_their_own_target(tmp_path):
    file, targets = tmp_path / "records.jsonl", ("cuda", "cuda:sm_90", "cuda:sm_80,sm_90", "opencl")
    for name in targets:
        update_choices(file, Scope.here(find_target(name), False)._replace(cpu="A GPU"), {"kernel": name})
    for name in targets:
        assert recorded_choices(file, find_target(name), False) == {"kernel": name}
    for name in ("host", host().platform, "cuda:sm_80", "x86_64-windows:cuda"):
        assert recorded_choices(file, find_target(name), False) == {}


@pytest.mark.cuda
def test_a_winner_is_recorded_for_the_gpu_and_a_compile_uses_it(measurer, tmp_path):
    [(key, winner)] = another_tiling(measurer).items()

    class WhereOneTilingWins:
        def call(self, method, *arguments, timeout=None):
            if method != "compare":
                return getattr(measurer, method)()
            old, new = (0.5 if choices.get(key) == winner else 1 for choices in arguments[:2])
            ratio = Ratio(new / old, new / old)
            return Comparison(ratio, dict.fromkeys(arguments[1], ratio))

    session = tuning.Session(WhereOneTilingWins(), Scope.here(find_target(TARGET), False), 1)
    tuning.tune(session, file := tmp_path / "records.jsonl", 3600, Progress())
    record = json.loads(file.read_text())
    assert (record["version"], record["cpu"], record["tier"]) == (1, measurer.gpu_name(), TARGET) and record["cpu"]
    compiled = compile_model(PRODUCT, Options(target=TARGET, precision="half", records=file))
    assert winner in [each.kernel.label for each in compiled.planned.step_groups]


@pytest.mark.cuda
def test_the_check_of_a_trial_allows_for_half_precision_and_no_more(measurer):
    trial, right = another_tiling(measurer), measurer._expected
    measurer._expected = [output * 1.01 for output in right]
    assert all(measurer.compare({}, trial, 0).kernels[key].median > 0 for key in trial)
    measurer._expected = [output * 1.03 for output in right]
    with pytest.raises(TrialError, match="outputs differ") as raised:
        measurer.compare({}, trial, 0)
    assert raised.type is TrialError


@pytest.mark.cuda
@pytest.mark.skipif(has_nvidia_gpu(), reason="only the emulator fails on request")
def test_a_failure_of_the_device_asks_for_a_new_process(measurer):
    with emulator.settings(calls_until_failure=40), pytest.raises(DeviceFaultError, match="CUDA error"):
        measurer.compare({}, {}, 0)


@pytest.mark.cuda
def test_the_command_tunes_on_the_gpu(tmp_path):
    onnx.save(parse("(float[64] x) => (float[64] y) { y = Relu(x) }"), tmp_path / "relu.onnx")
    options = ["--target", TARGET, "--budget", "4", "--records", "found.jsonl", "--json"]
    command = [sys.executable, "-m", "tensorkiln", "tune", "relu.onnx", *options]
    report = json.loads(succeed(command, tmp_path, **cuda_environment()).stdout)
    assert report["cpu"] and (report["tier"], report["failures"]) == (TARGET, [])
