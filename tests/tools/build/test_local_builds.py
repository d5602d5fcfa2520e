"""Real builds on this machine."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

import tensorkiln as tk
from tensorkiln.cli.build_file import read_build_file
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.records import Scope, update_choices
from tensorkiln.core.target import find_target, host
from tensorkiln.tools.build import freshness
from tensorkiln.tools.build.state import State, exclusive_state
from tensorkiln.tools.tune.measurer import Measurer

BUNDLE = Path("out/host/net")


def start_build(*arguments):
    command = [sys.executable, "-m", "tensorkiln", "build", "--json", *arguments]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def first_job(build):
    while not (jobs := build.children()):
        assert build.poll() is None
    return jobs[0]


def test_bundles_equal_those_of_compile_and_new_weights_compile_no_c(project, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "cache"))
    project.list('source = "net.onnx"\ntargets = ["host", "x86_64-linux:sse2"]')
    first = project.build()
    assert (first.status, first.column("status")) == (0, ["built", "built"])
    assert all("compile C" in timings for timings in first.column("timings"))
    tk.compile("net.onnx", target="x86_64-linux:sse2").save("direct")
    assert project.contents("out/x86_64-linux-sse2/net") == project.contents("direct")

    cached = set(Path("cache").rglob("*"))
    project.save_model("net.onnx", seed=1)
    second = project.build()
    assert second.column("reason") == ["the external data changed"] * 2
    assert set(Path("cache").rglob("*")) == cached
    assert not any("compile C" in timings for timings in second.column("timings"))
    project.assert_computes(BUNDLE, seed=1)


def test_other_platforms_forms_and_tuning_records_give_what_compile_gives(project):
    [kernel] = Measurer("net.onnx", Options(target="x86_64-linux:sse2"), {}, 1).kernels()
    other = min(kernel.cycles.keys() - {kernel.default}, key=kernel.cycles.get)
    update_choices(Path("r.jsonl"), Scope.here(find_target("x86_64-linux:sse2"), False), {kernel.key: other})
    project.list(
        'source = "net.onnx"\ntarget = "x86_64-linux"\nemit = "source"\nrecords = "r.jsonl"',
        'source = "net.onnx"\ntarget = "aarch64-linux:neon"\nemit = "source"\nembed-weights = true',
    )
    assert project.build().status == 0
    tk.compile("net.onnx", target="x86_64-linux", emit="source").save("untuned")
    tk.compile("net.onnx", target="x86_64-linux", emit="source", records="r.jsonl").save("tuned")
    tk.compile("net.onnx", target="aarch64-linux:neon", emit="source", embed_weights=True).save("arm")
    assert project.contents("out/x86_64-linux/net") == project.contents("tuned") != project.contents("untuned")
    assert project.contents("out/aarch64-linux-neon/net") == project.contents("arm")


def test_each_change_is_noticed_and_nothing_else(project, monkeypatch):
    Path("records.jsonl").touch()
    table = 'source = "net.onnx"\nrecords = "records.jsonl"'
    project.list(table)
    project.build()
    state = State(Path("out/.tensorkiln"))
    [kernel] = state.records["host/net"].kernels

    def reason():
        stale = freshness.check(read_build_file(Path("tensorkiln.toml")).jobs[0], BUNDLE.absolute(), state)
        return stale and stale.reason

    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert reason() is None
    Path("net.onnx").touch()
    project.list(f'# a comment\nmemory = "9GB"\n{table}')
    update_choices(Path("records.jsonl"), Scope.here(host(), False), {"another model's kernel": "choice"})
    assert reason() is None

    (BUNDLE / "net.h").unlink()
    assert reason() == "the bundle was missing or damaged"
    update_choices(Path("records.jsonl"), Scope.here(host(), False), {kernel: "choice"})
    assert reason() == "the tuning records changed"
    monkeypatch.setattr(freshness, "host_identity", lambda: "another")
    assert reason() == "the CPU changed"
    monkeypatch.setattr(freshness, "compiler_identity", lambda: "another")
    assert reason() == "the compiler changed"
    project.list(f"{table}\nshapes.x = [2, 32]")
    assert reason() == "the options changed"
    before = os.stat("net.data")
    Path("net.data").write_bytes(bytes(before.st_size))
    os.utime("net.data", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reason() == "the external data changed"
    project.save_model("other.onnx")
    shutil.copy("other.onnx", "net.onnx")
    assert reason() == "the source changed"


def test_a_damaged_bundle_is_repaired_and_then_the_compiler_is_not_even_imported(project):
    project.build()
    (BUNDLE / "manifest.json").write_text("damaged")
    (BUNDLE / "notes.txt").write_text("mine")
    assert project.build().column("status") == ["built"]
    project.assert_computes(BUNDLE)
    assert (BUNDLE / "notes.txt").read_text() == "mine"

    command = [sys.executable, "-X", "importtime", "-m", "tensorkiln", "build"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("1 unchanged") and "tensorkiln.tools.build.build" in imported
    assert not imported & {"tensorkiln.compiler.pipeline", "tensorkiln.graph", "google.protobuf", "onnx", "distributed"}


def test_failures_stop_no_other_job(project):
    Path("out/host/occupied").mkdir(parents=True)
    Path("out/host/occupied/thesis.tex").touch()
    project.list(
        'source = "missing.onnx"',
        'name = "capped"\nsource = "net.onnx"\nmemory = "20MB"',
        'name = "wrong"\nsource = "net.onnx"\noutputs = ["<\\u001b&"]',
        'name = "occupied"\nsource = "net.onnx"',
        'name = "net-2.0"\nsource = "net.onnx"',
    )
    built = project.build("--junit", "reports/junit.xml")
    assert (built.status, built.column("status")) == (1, ["failed"] * 4 + ["built"])
    causes = ["missing.onnx", "its memory cap, 20 MB", "<", "neither empty nor a bundle"]
    assert all(cause in error for cause, error in zip(causes, built.column("error"), strict=False))
    assert "\x1b" not in built.err and "Traceback" not in built.err
    project.assert_computes("out/host/net-2.0")
    assert Path("out/host/net-2.0/net_2_0.h").exists()

    suite = ElementTree.parse("reports/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("5", "4")
    assert [case.find("failure") is None for case in suite] == [False] * 4 + [True]


def test_a_crash_stops_no_other_job(project):
    project.list('name = "first"\nsource = "net.onnx"', 'source = "net.onnx"')
    build = start_build("--jobs", "1")
    first_job(build).kill()
    crashed, other = json.loads(build.communicate()[0])["jobs"]
    assert (build.returncode, crashed["error"], other["status"]) == (1, "the compiling process died (Killed)", "built")


def test_ctrl_c_ends_the_jobs_and_leaves_nothing_behind(project):
    build = start_build()
    job = first_job(build)
    while "serve" not in " ".join(job.cmdline()):
        pass
    job.suspend()
    build.send_signal(signal.SIGINT)
    out, err = build.communicate()
    assert (build.returncode, json.loads(out)["cancelled"], job.is_running()) == (130, 1, False)
    assert "Traceback" not in err
    assert {path.name for path in Path("out").rglob("*")} == {".tensorkiln", "lock", "state.json"}


@pytest.mark.parametrize("state", ["{", '{"version": 1, "records": []}'])
def test_a_damaged_state_counts_as_none(tmp_path, state):
    (tmp_path / "state.json").write_text(state)
    assert State(tmp_path).records == {}


def test_a_second_build_waits_for_the_first(project):
    with exclusive_state(Path("out"), print):
        builds = [start_build(), start_build()]
        assert all("waiting for another build" in build.stderr.readline() for build in builds)
    assert sorted(json.loads(build.communicate()[0])["built"] for build in builds) == [0, 1]
    project.assert_computes(BUNDLE)
