import json
from functools import partial
from pathlib import Path

import onnx
import pytest

from compiler.targets.runners import ARM_ROOT, layer, needs
from models import normal, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.compiler.records import Scope, read_choices, recorded_choices, update_choices
from tensorkiln.core.target import AVX2, DOTPROD, I8MM, NEON, TARGETS, host
from tensorkiln.support.machine import this_platform
from tensorkiln.tools.remote.link import LinkError
from tensorkiln.tools.remote.machine import RemoteMachine
from tensorkiln.tools.remote.timed import RemoteTimedModel
from tensorkiln.tools.tune.measurer import Measurer
from tensorkiln.tools.tune.session import on_remote_machine

A76 = f"qemu-aarch64 -L {ARM_ROOT} -cpu cortex-a76"
ON_A76 = Scope("aarch64 0x41 0xd0b", "dotprod", False, "aarch64-linux")


@pytest.mark.slow
def test_tune_records_for_the_devices_cpu_and_tier(tensorkiln):
    needs("qemu-aarch64")
    onnx.save(parse("(float[64] x) => (float[64] y) { y = Relu(x) }"), "relu.onnx")
    status, out, _ = tensorkiln(f"tune relu.onnx --target aarch64-linux --via '{A76}' --budget 3600 --records r --json")
    report = json.loads(out)
    assert (status, report["cpu"], report["tier"], report["failures"]) == (0, ON_A76.cpu, ON_A76.tier, [])
    assert report["candidates"] > 0
    assert read_choices(Path("r"), ON_A76) == {kernel["key"]: kernel["choice"] for kernel in report["kernels"]}


@pytest.mark.slow
def test_a_compile_for_the_target_uses_what_the_device_measured(tmp_path, monkeypatch):
    needs("qemu-aarch64")
    monkeypatch.setattr("tensorkiln.compiler.records.default_file", lambda: tmp_path / "records")
    onnx.save(layer()[0], source := str(tmp_path / "layer.onnx"))
    with on_remote_machine(A76.split(), source, Options(target="aarch64-linux"), {}, 1) as session:
        [kernel] = session.measurer.call("kernels")
    assert session.scope == ON_A76 and kernel.seconds > 0
    other = min(kernel.cycles.keys() - {kernel.default}, key=kernel.cycles.get)
    update_choices(tmp_path / "records", session.scope, {kernel.key: other})
    assert compile_model(source, Options(target="aarch64-linux")).planned.step_groups[-1].kernel.label == other


def test_which_targets_a_devices_records_serve(tmp_path):
    file = tmp_path / "records"
    update_choices(file, ON_A76, {"a": "first", "b": "first"})
    update_choices(file, ON_A76._replace(cpu="a later one"), {"a": "second"})
    update_choices(file, Scope("b", "avx512", False, "x86_64-linux"), {"a": "wide"})
    assert (
        recorded_choices(file, NEON, False) == recorded_choices(file, DOTPROD, False) == {"a": "second", "b": "first"}
    )
    for target in (I8MM, TARGETS["aarch64-android:dotprod"], AVX2, host()):
        assert recorded_choices(file, target, False) == {}
    assert recorded_choices(file, NEON, True) == {}
    update_choices(file, ON_A76, {})
    assert recorded_choices(file, NEON, False)["a"] == "first"


def test_a_measurer_starts_another_runner_after_a_crash(tmp_path):
    onnx.save(layer()[0], source := str(tmp_path / "layer.onnx"))
    measurer = Measurer(source, Options(), {}, 1, partial(RemoteMachine, ["env"], this_platform(), tmp_path))
    measurer._machine.link._process.kill()
    with pytest.raises(LinkError, match="died"):
        measurer.compare({}, {}, 0)
    assert measurer.compare({}, {}, 0).model.median > 0
    measurer._machine.link.close()


def test_a_cache_is_compared_without_its_spare_room(tmp_path):
    text = "(float[1, 8] x, float[before, 8] past) => (float[after, 8] present) { present = Concat<axis=0>(past, x) }"
    compilation = compile_model(parse(text), Options(state={"past": "present"}, timed=True))
    feed = {"x": normal(1, 8), "past": normal(3, 8)}
    with (
        RemoteMachine(["env"], this_platform(), tmp_path) as machine,
        RemoteTimedModel(machine, compilation, feed, 1) as model,
    ):
        model.run()
        assert model.outputs[0].tolist() == [*feed["past"].tolist(), *feed["x"].tolist()]
