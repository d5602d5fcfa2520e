import re
from dataclasses import replace

import pytest

import tensorkiln as tk
from runtime import plans
from tensorkiln.compiler.bundling import load_kernels
from tensorkiln.core.target import SSE2, host
from tensorkiln.toolchain import zig

ANSWER = "int answer(void) { return 42; }"


def forbid_the_toolchain(monkeypatch):
    monkeypatch.setattr(zig, "_run", lambda *arguments, **options: pytest.fail("the toolchain ran"))


def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path))
    load_kernels(ANSWER, host())
    entries = list(tmp_path.glob("objects/*/*"))
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-100])
    assert load_kernels(ANSWER, host()).answer() == 42
    forbid_the_toolchain(monkeypatch)
    assert load_kernels(ANSWER, host()).answer() == 42


def test_an_unwritable_cache_does_not_stop_a_build(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "file"))
    assert load_kernels(ANSWER, host()).answer() == 42


def test_new_weights_compile_no_c(monkeypatch):
    plans.build(plans.layers())
    forbid_the_toolchain(monkeypatch)
    model = tk.Model(plans.build(plans.layers(weights=(5, 6, 7, 8))))
    plans.assert_right(model, plans.rows_of(3), weights=(5, 6, 7, 8))


def test_a_bundle_is_the_same_whatever_the_cache_and_the_order_of_kernels(tmp_path, monkeypatch):
    padded = {name: f"/*{' ' * 6000}*/{text}" for name, text in plans.FUNCTIONS.items()}  # enough for several files
    results = []
    for number, functions in enumerate([padded, dict(reversed(padded.items()))]):
        monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / f"cache{number}"))
        plans.build(plans.layers(), functions=functions).save(tmp_path / "net")
        results.append({path.name: path.read_bytes() for path in (tmp_path / "net").iterdir()})
    assert results[0] == results[1]
    plans.assert_right(tk.load(tmp_path / "net"), plans.rows_of(3))


def test_a_plan_with_no_steps_builds():
    plan = replace(plans.addition(), steps=(), outputs=())
    model = tk.Model(plans.build(plan, functions={}))
    assert model(*plans.rows_of(2)) == ()


def test_a_named_target_asks_for_nothing_newer_than_glibc_2_17():
    bundle = plans.build(plans.layers(), target=SSE2)
    assert max(map(int, re.findall(rb"GLIBC_2\.(\d+)", bundle.library))) <= 17
    plans.assert_right(tk.Model(bundle, 2), plans.rows_of(100))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("int f(void) { return oops; }", "undeclared identifier 'oops'"),
        ("float expf(float); float f(float x) { return expf(x); }", "undefined symbol: expf"),
    ],
)
def test_failures_carry_the_diagnostics(source, message):
    with pytest.raises(tk.ToolchainError, match=message):
        load_kernels(source, host())
