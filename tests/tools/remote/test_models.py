from dataclasses import replace

import pytest

from compiler.differential import assert_close
from compiler.dynamic_models import FEEDS, MODEL, OUT_OF_RANGE, bundle_for
from compiler.targets.runners import needs
from models import i64, onnxruntime_outputs, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import build
from tensorkiln.core.errors import BundleError, RunError
from tensorkiln.tools.remote.machine import RemoteMachine
from tensorkiln.tools.remote.model import RemoteModel


@pytest.mark.parametrize(
    ("target", "via", "options"),
    [("host", "env", {}), ("host", "env", {"embed_weights": True, "freestanding": True}), ("wasm32", "node", {})],
)
def test_symbolic_and_measured_sizes_and_a_cache(target, via, options):
    needs(via)
    bundle = bundle_for(target, **options)
    with RemoteMachine([via], bundle.manifest.platform) as machine, RemoteModel(machine, bundle) as model:
        with pytest.raises(RunError, match="index"):
            model.run(OUT_OF_RANGE)
        for feed in FEEDS:
            assert_close(model.run(feed), onnxruntime_outputs(MODEL, feed), via)


@pytest.mark.parametrize(("target", "via"), [("host", "env"), ("wasm32", "node")])
def test_the_manifest_is_checked_against_the_library(target, via):
    needs(via)
    bundle = bundle_for(target)
    edited = replace(bundle, manifest=replace(bundle.manifest, outputs=bundle.manifest.outputs[::-1]))
    with RemoteMachine([via], bundle.manifest.platform) as machine, pytest.raises(BundleError, match="the output"):
        RemoteModel(machine, edited)


@pytest.mark.parametrize(("target", "via"), [("host", "env"), ("wasm32", "node")])
def test_a_long_call_is_not_taken_for_a_hang(target, via, monkeypatch):
    needs(via)
    bundle = bundle_for(target)
    with RemoteMachine([via], bundle.manifest.platform) as machine:
        model = RemoteModel(machine, bundle, 1)
        model.run(FEEDS[1])
        heard = []
        receive = machine.link._receive
        monkeypatch.setattr(machine.link, "_receive", lambda size: heard.append(receive(size)) or heard[-1])
        for _ in range(20):
            if b"." not in heard:
                model.context.run_again(seconds=0.6)
    assert b"." in heard


def test_an_interrupt_ends_an_endless_run():
    text = """(int64 trips) => (int64 y) { y = Loop(trips, , trips)
        <body = step (int64 i, bool c, int64 a) => (bool d, int64 b) { d = Identity(c) b = Add(a, i) }> }"""
    bundle = build(parse(text), Options())
    machine = RemoteMachine(["env"], bundle.manifest.platform)
    model = RemoteModel(machine, bundle, 1)
    assert model.run({"trips": i64(4)})["y"] == 10
    model.library.store("input 0", i64(2**62))

    def interrupt(size):
        raise KeyboardInterrupt

    machine.link._receive = interrupt
    with pytest.raises(KeyboardInterrupt):
        model.context.run_again()
    assert machine.link._process.returncode is not None
