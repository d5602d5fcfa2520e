import json
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from compiler.differential import assert_close
from compiler.dynamic_models import FEEDS, MODEL, OUT_OF_RANGE, bundle_for
from compiler.networks import feed_of, network
from compiler.targets.runners import FEED, needs, network_for, shell
from models import onnxruntime_outputs, parse
from tensorkiln import Dim
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build

EXCHANGE = Path(__file__).with_name("exchange.mjs")
TYPES = {"float32": "Float32Array", "float64": "Float64Array", "int64": "BigInt64Array"}
NETWORK_FEEDS = [FEED, feed_of(1, 64, 80, 3), feed_of(3, 5, 4, 40)]


def encode(feed):
    return {
        name: {"type": TYPES[a.dtype.name], "values": a.ravel().tolist(), "shape": a.shape} for name, a in feed.items()
    }


def assert_agree(results, model, feeds):
    dtypes = {name: dtype for dtype, name in TYPES.items()}
    for result, feed in zip(results, feeds, strict=True):
        arrays = {name: np.array(t["values"], dtypes[t["type"]]).reshape(t["shape"]) for name, t in result.items()}
        assert_close(arrays, onnxruntime_outputs(model, feed), "in JavaScript")


def in_node(folder, feeds, source=None):
    needs("node")
    program = f"""import fs from "node:fs"; import {{ exchange }} from "{EXCHANGE.as_uri()}";
        console.log(JSON.stringify(await exchange(...JSON.parse(fs.readFileSync(0)))));"""
    request = json.dumps([(folder / "loader.mjs").as_uri(), source, feeds])
    return json.loads(subprocess.check_output(["node", "--input-type=module", "-e", program], input=request, text=True))


@pytest.fixture
def folder(tmp_path):
    network_for("wasm32").save(folder := tmp_path / "odd #1 ?%")
    return folder


def test_sizes_change_from_run_to_run(folder):
    assert_agree(in_node(folder, [*map(encode, NETWORK_FEEDS)], str(folder)), network(), NETWORK_FEEDS)


def test_the_example_runs(folder):
    needs("node")
    assert [line.split()[0] for line in shell("node example.mjs", folder).splitlines()] == ["features", "summary"]


@pytest.mark.parametrize("options", [{}, {"embed_weights": True, "freestanding": True}])
def test_measured_sizes_and_a_cache(tmp_path, options):
    bundle_for("wasm32", **options).save(tmp_path)
    refusal, *results = in_node(tmp_path, [*map(encode, [OUT_OF_RANGE, *FEEDS])])
    assert "index" in refusal
    assert_agree(results, MODEL, FEEDS)


def test_bad_feeds_are_explained(folder):
    good = encode(FEED)
    cases = {
        'missing input "ids"; the model takes "image": float32[batch, 3, height, width]': {"image": good["image"]},
        'unknown input "more"': good | {"more": good["ids"]},
        "needs a BigInt64Array, got Float32Array": good | {"ids": good["image"]},
        "needs { data, shape }": good | {"ids": good["ids"] | {"shape": None}},
        "cannot have the shape [22]": good | {"ids": good["ids"] | {"shape": [22]}},
        "has 22 elements, and [2,12] needs 24": good | {"ids": good["ids"] | {"shape": [2, 12]}},
        "has batch=1, but it is 2 elsewhere": good | {"ids": good["ids"] | {"shape": [1, 22]}},
    }
    for wanted, message in zip(cases, in_node(folder, [*cases.values()]), strict=True):
        assert wanted in message


def test_names_stay_text_and_one_open_size_is_inferred(tmp_path):
    model = parse("(float[n,2] x) => (float[n,2] y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "__proto__"
    model.graph.output[0].name = model.graph.node[0].output[0] = name = '`${é}`"</script>'
    build(model, Options(shapes={"__proto__": (Dim("n", max=3), 2)}, target="wasm32")).save(tmp_path)
    feeds = [{"__proto__": {"type": "Float32Array", "values": [1, 2] * rows}} for rows in (2, 4)]
    result, refusal = in_node(tmp_path, feeds)
    assert result == {name: {"type": "Float32Array", "values": [-1, -2, -1, -2], "shape": [2, 2]}}
    assert "got n=4" in refusal


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("net.weights", None, "cannot read net.weights"),
        ("net.weights", b"short", "cut off"),
        ("libnet.wasm", b"<html>", "cannot load libnet.wasm"),
        ("manifest.json", b"<html>", "manifest.json is damaged"),
        ("manifest.json", b"{}", "not a WebAssembly bundle"),
    ],
)
def test_a_damaged_bundle_is_explained(folder, file, content, message):
    (folder / file).write_bytes(content) if content else (folder / file).unlink()
    assert message in in_node(folder, [])


@pytest.mark.parametrize(("old", "new"), [('"float32"', '"float16"'), ('"batch"', '"rows"'), (" 3,", " 1,")])
def test_a_manifest_must_describe_its_module(folder, old, new):
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    assert "manifest.json does not describe the module" in in_node(folder, [])


@pytest.mark.slow
def test_it_runs_in_chromium(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")
    network_for("wasm32").save(tmp_path / "net")
    shutil.copy(EXCHANGE, tmp_path)
    (tmp_path / "index.html").write_text('<script type="module" src="net/example.mjs"></script>')
    run = "async (given) => (await import('/exchange.mjs')).exchange('/net/loader.mjs', ...JSON.parse(given))"
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            page = playwright.chromium.launch(executable_path=chromium).new_page()
            with page.expect_console_message(lambda message: message.text.startswith("summary [")):
                page.goto(f"http://127.0.0.1:{server.server_port}/")
            results = page.evaluate(run, json.dumps(["net", [*map(encode, NETWORK_FEEDS)]]))
            assert "status 404" in page.evaluate(run, json.dumps(["absent/", []]))
        finally:
            server.shutdown()
    assert_agree(results, network(), NETWORK_FEEDS)
