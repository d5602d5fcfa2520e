"""What a loop carries is not copied in each pass, and is still right wherever the old value is needed."""

import numpy as np
import pytest

from models import i64, normal, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.plan.plan import Verb

NUMBERS = {"zero": i64(0), "last": i64(-1), "ones": i64([1, 1]), "front": i64([0]), "yes": np.array(True)}


def work_in_a_pass(model):
    """The most bytes that an action of the loop copies, with 1000 for every size, and how many kernels only copy."""
    planned = compile_model(model, Options()).planned
    actions, slots = planned.plan.actions, planned.plan.sizes.evaluate([1000] * len(planned.symbols))
    end = max(n for n, action in enumerate(actions) if action.verb == Verb.JUMP and action.a < n)
    inside = actions[actions[end].a : end]
    steps = [planned.steps[n] for action in inside if action.verb == Verb.RUN for n in range(action.a, action.b)]
    copies = sum(step.routine.only_copies for step in steps)
    return max(slots[action.a] for action in inside if action.verb == Verb.COPY), copies


def test_a_tensor_is_passed_on_and_another_is_written_row_by_row(agrees):
    model = parse(
        """(float[n,8] x, int64 trips) => (float[?,?] same, float[?,?] written) {
            doubled = Add(x, x)
            same, written = Loop(trips, yes, x, doubled) <body = step (int64 i, bool go, float[?,8] a, float[?,8] b)
                => (bool again, float[?,8] c, float[?,8] d) {
                again = Identity(go)
                c = Identity(a)
                at = Reshape(i, ones)
                row = GatherND(a, at)
                d = ScatterND(b, at, row)
            }>
        }""",
        **NUMBERS,
    )
    agrees(model, *({"x": normal(n, 8), "trips": i64(trips)} for n, trips in [(5, 0), (5, 3), (40, 40)]))
    assert work_in_a_pass(model) == (8, 0)


def test_a_state_is_not_overwritten_while_it_is_needed(agrees):
    model = parse(
        """(float[8,8] x, int64 trips) => (float[?,?] p, float[?,?] q, float[?,?] r, float[?,?,?] seen) {
            minus = Neg(x)
            p, q, r, seen = Loop(trips, yes, x, minus, x) <body = step (int64 i, bool go, float[8,8] a, float[8,8] b,
                float[8,8] c) => (bool again, float[8,8] d, float[8,8] e, float[8,8] f, float[8,8] old) {
                again = Identity(go)
                d = Add(a, b)
                e = Identity(a)
                turned = Transpose(c)
                f = Add(turned, c)
                old = Identity(b)
            }>
        }""",
        **NUMBERS,
    )
    agrees(model, {"x": normal(8, 8), "trips": i64(4)})


def test_both_sides_of_a_branch_pass_a_state_on(agrees):
    model = parse(
        """(float x, float[n,8] table, int64 trips) => (float p, float[?,?] q) {
            p, q = Loop(trips, yes, x, table) <body = step (int64 i, bool go, float a, float[?,8] b)
                => (bool again, float c, float[?,8] d) {
                again = Identity(go)
                is_later = Less(zero, i)
                c, d = If(is_later) <
                    then_branch = later () => (float e, float[?,8] f) { e = Identity(a) f = Identity(b) },
                    else_branch = first () => (float g, float[?,8] h) { g = Identity(a) h = Identity(b) }>
            }>
        }""",
        **NUMBERS,
    )
    agrees(model, {"x": normal(), "table": normal(3, 8), "trips": i64(2)})


APPENDING = {
    "always": "longer = SequenceInsert(list, item)",
    "after reading": "top = SequenceAt(list, last) sum = Add(top, item) longer = SequenceInsert(list, sum)",
    "sometimes": """peak = ReduceMin<keepdims=0>(item) floor = Constant<value_float=-1.3>() keeps = Less(floor, peak)
        longer = If(keeps) <
            then_branch = a () => (seq(float[?,8]) twice) {
                once = SequenceInsert(list, item) other = Neg(item) twice = SequenceInsert(once, other) },
            else_branch = b () => (seq(float[?,8]) same) { same = Identity(list) }>""",
}


@pytest.mark.parametrize("appending", APPENDING.values(), ids=APPENDING)
def test_a_sequence_grows_where_it_lies(agrees, appending):
    model = parse(
        f"""(float[n,8] x, int64 trips) => (float[?,?] y) {{
            first = Gather(x, front)
            start = SequenceConstruct(first)
            all = Loop(trips, yes, start) <body = step (int64 i, bool go, seq(float[?,8]) list)
                => (bool again, seq(float[?,8]) longer) {{
                again = Identity(go)
                at = Unsqueeze(i, front)
                item = Gather(x, at)
                {appending}
            }}>
            y = ConcatFromSequence<axis=0>(all)
        }}""",
        **NUMBERS,
    )
    agrees(model, *({"x": normal(300, 8), "trips": i64(trips)} for trips in (0, 1, 300, 7)))
    assert work_in_a_pass(model)[0] == 8
