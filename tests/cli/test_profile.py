"""`profile` end to end, and its page in a browser. Nothing here depends on how long anything took."""

import json
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
from playwright.sync_api import sync_playwright

from tensorkiln.runtime.manifest import Tensor
from tensorkiln.tools.profile.batches import with_batch
from tensorkiln.tools.profile.ceilings import Ceilings, Level

QUICKLY = "--threads 2 --seconds 0.01"


@pytest.fixture(scope="module")
def written(layers, tmp_path_factory):
    """The folder of one run that wrote every format."""
    folder = tmp_path_factory.mktemp("profile")
    arguments = f"{QUICKLY} --shape x=3,32 --batch 4,1 --html page.html --trace trace.json --json".split()
    with (folder / "report.json").open("w") as report:
        command = [sys.executable, "-m", "tensorkiln", "profile", layers, *arguments]
        subprocess.run(command, cwd=folder, stdout=report, check=True)
    return folder


def test_the_json_accounts_for_each_kernel(written):
    report = json.loads((written / "report.json").read_text())
    kernels = {kernel["nodes"][-1]: kernel for kernel in report["kernels"]}
    assert set(kernels) == {"positive", "y", "z"}
    assert (kernels["y"]["flops"], kernels["y"]["bytes"]) == (2 * 3 * 64 * 16, 4 * (3 * 64 + 64 * 16 + 3 * 16))
    assert sum(kernel["seconds"] for kernel in kernels.values()) + report["control_seconds"] == pytest.approx(
        report["seconds"]
    )
    savings = [max(kernel["seconds"] - kernel["ceiling_seconds"], 0) for kernel in report["kernels"]]
    assert savings == sorted(savings, reverse=True)
    assert [timing["batch"] for timing in report["batches"]] == [1, 4]
    levels = report["ceilings"]["levels"]
    assert (levels[0]["name"], levels[-1]["name"]) == ("L1", "DRAM")


def test_the_trace_has_a_track_for_each_thread(written):
    events = json.loads((written / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"] for event in events if event["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    assert len(tracks) == 2 and len({span["name"] for span in spans}) == 3
    assert all(span["tid"] in tracks and span["ts"] >= 0 and span["dur"] >= 0 for span in spans)


@pytest.fixture
def made_up_ceilings(monkeypatch):
    machine = Ceilings(1e11, (Level("L1", 1 << 15, 2e11, 2e11, 2e11), Level("DRAM", None, 2e10, 2e10, 2e10)))
    monkeypatch.setattr("tensorkiln.tools.profile.ceilings.measure_ceilings", lambda *_: machine)


@pytest.mark.parametrize(("passes", "threads"), [(7, 1), (7, 2), (0, 2)])
def test_a_kernel_counts_as_often_as_it_runs(tensorkiln, looping, made_up_ceilings, passes, threads):
    np.save("passes.npy", np.int64(passes))
    options = f"-i passes=passes.npy --threads {threads} --seconds 0.001 --html page.html --trace trace.json --json"
    report = json.loads(tensorkiln(f"profile {looping} {options}").out)
    kernels = {node: kernel for kernel in report["kernels"] for node in kernel["nodes"]}
    assert [kernels[node]["calls"] for node in ("next", "taken", "skipped")] == [passes, 1, 0]
    assert kernels["next"]["flops"] == passes * 2 * 64 * 32 * 32
    assert all((kernel["seconds"] > 0) == (kernel["calls"] > 0) for kernel in kernels.values())
    spans = [event for event in json.loads(Path("trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert {span["name"] for span in spans} == {kernel["name"] for kernel in report["kernels"] if kernel["calls"]}
    for thread in range(threads):
        own = [span for span in spans if span["tid"] == thread + 1]
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(own))


def test_the_text_fits_eighty_columns(tensorkiln, layers, made_up_ceilings, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, _ = tensorkiln(f"profile {layers} {QUICKLY} --top 2 --batch 1")
    assert status == 0
    assert "100 GFLOP/s" in out and "and 1 more" in out and "items/s" in out
    assert max(map(len, out.splitlines())) <= 80


def test_the_batch_axis_is_found_by_its_name():
    feed = {"x": np.arange(3).reshape(3, 1), "state": np.zeros((3, 1, 5))}
    for name, expected in {"batch_size": [(3, 2), (3, 2, 5)], "n": [(2, 1), (2, 1, 5)]}.items():
        tensors = [Tensor(key, x.dtype, (3, name, *x.shape[2:])) for key, x in feed.items()]
        assert [x.shape for x in with_batch(tensors, feed, 2).values()] == expected


@pytest.mark.parametrize("option", ["--batch 0", "--batch 1,two", "--html absent/page.html", "--trace ."])
def test_wrong_usage_is_refused_before_compiling(tensorkiln, option):
    assert tensorkiln(f"profile absent.onnx {option}").status == 2


def test_the_page_works_offline_and_keeps_names_as_text(written, layers):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")
    markup, address = onnx.load(layers).graph.node[0].name, (written / "page.html").as_uri()
    requests, errors, warning = [], [], json.loads((written / "report.json").read_text())["warning"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(address)

        assert page.locator("#warning").is_visible() == bool(warning)
        assert page.locator("#roofline .mark").count() == 3
        assert page.locator("#timeline .mark").count() >= 3
        assert page.locator("#arena .mark").count() >= 1
        assert page.locator("#batches circle").count() == 2

        heading, names = page.get_by_role("button", name="Kernel"), page.locator("#kernels td b")
        heading.click()
        assert [name[0] for name in names.all_inner_texts()] == ["0", "1", "2"]
        heading.click()
        assert [name[0] for name in names.all_inner_texts()] == ["2", "1", "0"]

        page.locator("#arena .mark").first.hover()
        assert markup in page.locator("#tooltip").inner_text()
        assert markup in page.locator("#kernels tr.chosen").inner_text()
        assert (page.title(), page.locator("img").count()) == ("layers: tensorkiln profile", 0)
    assert (requests, errors) == ([address], [])


def test_a_decoder_is_profiled_with_its_packed_weights_and_its_cache(tensorkiln, decoder, made_up_ceilings):
    line = f"profile {decoder} {QUICKLY} --shape past=before:typical=100,128 --weights int4 --state past=present"
    kernels = json.loads(tensorkiln(f"{line} --json").out)["kernels"]
    moved = {kernel["name"].partition(":")[2]: kernel["bytes"] for kernel in kernels}
    assert moved["matmul"] < 128 * 128 and moved["append"] == 2 * 4 * 128
    status, _, err = tensorkiln(f"{line} --batch 2")
    assert status == 2 and "--state" in err


@pytest.mark.parametrize("waited", [0, 1000])
def test_each_report_says_if_the_machine_was_busy(tensorkiln, layers, made_up_ceilings, monkeypatch, waited):
    monkeypatch.setattr("tensorkiln.tools.profile.measure.system.seconds_queued", iter([0, waited]).__next__)
    _, out, err = tensorkiln(f"profile {layers} {QUICKLY} --html page.html --json")
    reports = (out, err, Path("page.html").read_text(encoding="utf-8"))
    assert {"waited for a CPU" in report for report in reports} == {waited > 0}
