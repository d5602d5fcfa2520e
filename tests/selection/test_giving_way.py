"""A candidate that cannot be scheduled gives way to the next."""

import pytest

import tensorkiln as tk
from models import assert_same, normal, onnxruntime_outputs, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.kernel.schedule import ScheduleError
from tensorkiln.selection import candidates

MODEL = """(float[1,8,n,6] x) => (float[1,8,?,6] y) {
    c = Conv<pads=[1,1,1,1]>(x, w) p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(c)
    k = Transpose<perm=[0,1,3,2]>(p) s = MatMul(p, k) a = Softmax(s) m = MatMul(a, p)
    t = ReduceMean<axes=[2]>(m) d = Sub(m, t) e = MatMul(d, v) y = Softmax(e)
}"""


@pytest.fixture
def model(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path))
    return parse(MODEL, w=normal(8, 8, 3, 3) / 8, v=normal(6, 6))


def break_candidates(monkeypatch, is_broken):
    schedule = candidates._schedule

    def breaking(operands, candidate, *rest):
        if operands.group.anchor and is_broken(candidate):
            raise ScheduleError("it is broken")
        return schedule(operands, candidate, *rest)

    monkeypatch.setattr(candidates, "_schedule", breaking)


def test_the_automatic_schedule_stands_in_for_every_family(monkeypatch, model):
    monkeypatch.setenv("TENSORKILN_VERIFY", "0")
    break_candidates(monkeypatch, lambda candidate: candidate.family.name != "custom")
    compilation, feed = compile_model(model, Options()), {"x": normal(1, 8, 5, 6)}
    assert {each.kernel.label.split()[0] for each in compilation.planned.step_groups if each.group.anchor} == {"custom"}
    assert_same(tk.Model(compilation.bundle).run(feed), onnxruntime_outputs(model, feed))


def test_the_verifier_tells_that_one_gave_way(monkeypatch, model):
    tried = []
    break_candidates(monkeypatch, lambda candidate: not tried and not tried.append(candidate))
    with pytest.raises(AssertionError, match=r"gave way to .*: it is broken"):
        compile_model(model, Options())
