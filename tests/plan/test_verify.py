"""Faults planted in plans, and in the planner."""

from dataclasses import replace
from functools import cache

import pytest

from models import normal, parse
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.plan import planner
from tensorkiln.plan.arena import Allocation, arrange
from tensorkiln.plan.plan import Location, Space, Verb
from tensorkiln.plan.sequence import Sequencer
from tensorkiln.plan.verify import verify

CHAIN = """(float[n,8] x) => (float[] y) {
    a = MatMul(x, w) b = Softmax(a) c = Softmax(b) d = Add(a, c) e = Softmax(d) y = Softmax(e)
}"""
LOOP = """(float[8,8] x, int64 count, bool go) => (float[] y) {
    outer = Softmax(x)
    y = Loop(count, go, x) <body = body (int64 i, bool c, float[8,8] state) => (bool d, float[8,8] next) {
        d = Identity(c) a = MatMul(state, outer) b = MatMul(a, a) e = MatMul(b, b) next = MatMul(e, e)
    }>
}"""
BRANCH = """(float[8] x, bool flag) => (float[] y) {
    y = If(flag) <then_branch = yes () => (float[8] a) { a = Neg(x) },
        else_branch = no () => (float[8] b) { b = Abs(x) }>
}"""


def plan_of(text):
    return compile_model(parse(text, w=normal(8, 8)), Options(emit="source")).planned


sound = cache(plan_of)


def with_item(items, number, **changes):
    return (*items[:number], replace(items[number], **changes), *items[number + 1 :])


def with_plan(planned, **changes):
    return replace(planned, plan=replace(planned.plan, **changes))


def with_call(planned, number, **changes):
    return with_plan(planned, steps=with_item(planned.plan.steps, number, **changes))


def with_place(planned, number, place):
    """For a buffer of the first step."""
    places = [*planned.steps[0].places]
    buffers = [*planned.plan.steps[0].buffers]
    places[number] = buffers[number] = place
    return with_call(replace(planned, steps=with_item(planned.steps, 0, places=places)), 0, buffers=buffers)


def with_last_step_first(planned):
    (*calls, call), (*steps, step) = planned.plan.steps, planned.steps
    return with_plan(replace(planned, steps=(step, *steps)), steps=(call, *calls))


FAULTS = {
    "step 1 .*there is no slot 999": lambda p: with_call(p, 1, tasks=999),
    "takes 3 buffers, and is given 2": lambda p: with_call(p, 0, buffers=p.plan.steps[0].buffers[1:]),
    "sizes, and is given 9": lambda p: with_call(p, 0, sizes=(0,) * 9),
    "there is no input 1": lambda p: with_place(p, 0, Location(Space.INPUT, 1)),
    "at weights 64 do not fit": lambda p: with_place(p, 1, Location(Space.WEIGHTS, 64)),
    "it writes to input 0": lambda p: with_place(p, 2, Location(Space.INPUT, 0)),
    "the actions run 1 steps": lambda p: with_plan(p, actions=with_item(p.plan.actions, 0, b=1)),
    "step 0 reads its buffer 0 before it is written": with_last_step_first,
    "of an arena of 0": lambda p: with_plan(p, arena_bytes=p.plan.sizes.constant(0)),
    "reads dimension 0, which is none": lambda p: with_plan(p, dimensions=()),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_planted_fault_is_found(message):
    with pytest.raises(AssertionError, match=message):
        verify(FAULTS[message](sound(CHAIN)))


def test_a_result_must_be_written_on_both_sides_of_a_branch():
    planned = sound(BRANCH)
    verbs = [action.verb for action in planned.plan.actions]
    jump = verbs.index(Verb.JUMP_UNLESS)
    with pytest.raises(AssertionError, match="before it is written"):
        past_the_other_side = planned.plan.actions[verbs.index(Verb.JUMP)].a
        verify(with_plan(planned, actions=with_item(planned.plan.actions, jump, a=past_the_other_side)))
    with pytest.raises(AssertionError, match="there is no action 99"):
        verify(with_plan(planned, actions=with_item(planned.plan.actions, jump, a=99)))


def test_an_arena_that_holds_only_at_small_sizes_is_found(monkeypatch):
    monkeypatch.setattr("tensorkiln.plan.slots.Slots._aligned", lambda slots, *_: slots.of(64))
    with pytest.raises(AssertionError, match=r"at the sizes \{n: \d+\}"):
        plan_of(CHAIN)


def test_buffers_that_are_live_together_must_not_overlap(monkeypatch):
    monkeypatch.setattr(planner, "arrange", lambda allocations, **_: dict.fromkeys(arrange(allocations), ()))
    with pytest.raises(AssertionError, match="the result of step 2 overlaps that of step 0"):
        plan_of(CHAIN)


def test_what_a_loop_reads_from_outside_must_last_through_all_its_passes(monkeypatch):
    def arrange_as_if_there_were_one_pass(allocations, **_):
        (outer,) = (each for each in allocations if each.first_step == 1)
        outer.last_step = 4  # The step that reads it.
        return arrange(allocations)

    plan_of(LOOP)
    monkeypatch.setattr(planner, "arrange", arrange_as_if_there_were_one_pass)
    with pytest.raises(AssertionError, match=r"overlaps that of step 1, which action \d+ needs"):
        plan_of(LOOP)


def test_an_update_in_place_must_spare_a_value_that_is_read_later(monkeypatch):
    def any_input(sequencer, compiled, _):
        return next((x for x in map(sequencer._places.get, compiled.group.inputs) if isinstance(x, Allocation)), None)

    monkeypatch.setattr(Sequencer, "_overwritable", any_input)
    with pytest.raises(AssertionError, match=r"reads matmul.* which has been overwritten"):
        plan_of(CHAIN)
