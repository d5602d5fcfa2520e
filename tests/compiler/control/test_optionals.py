"""Optional values through branches and loops, and as a model's inputs and outputs."""

import numpy as np
import pytest

import tensorkiln as tk
from models import assert_agrees, assert_same, f32, i64, load, normal, parse

NUMBERS = {"zero": i64(0), "yes": np.array(True)}
SOMETIMES = """
    maybe = If(p) <then_branch = some () => (optional(float[n]) a) { a = Optional(x) },
                   else_branch = none () => (optional(float[n]) b) { b = Optional<type = float[n]>() }>
"""


def test_a_variable_that_starts_as_none_is_filled_by_a_loop(agrees):
    model = parse(
        """(float[n,m] x, int64 trips) => (bool found, float[m] y) {
            none = Optional<type = float[m]>()
            last = Loop(trips, yes, none) <body = step (int64 i, bool go, optional(float[m]) best)
                                                   => (bool again, optional(float[m]) better) {
                again = Identity(go)
                row = Gather(x, i)
                known = OptionalHasElement(best)
                top = If(known) <then_branch = later () => (float[m] a) { old = OptionalGetElement(best)
                                                                          a = Max(old, row) },
                                 else_branch = first () => (float[m] b) { b = Identity(row) }>
                better = Optional(top)
            }>
            found = OptionalHasElement(last)
            y = If(found) <then_branch = some () => (float[m] c) { c = OptionalGetElement(last) },
                           else_branch = other () => (float[m] d) { d = Gather(x, zero) }>
        }""",
        **NUMBERS,
    )
    agrees(model, *({"x": normal(4, 3), "trips": i64(trips)} for trips in (4, 1, 0)))
    assert tk.compile(model).outputs[1].shape == ("m",)


def test_an_optional_sequence_grows_in_a_loop():
    model = parse(
        """(float[n,2] x, int64 trips) => (float[] y) {
            none = Optional<type = seq(float[2])>()
            last = Loop(trips, yes, none) <body = step (int64 i, bool go, optional(seq(float[2])) rows)
                                                   => (bool again, optional(seq(float[2])) more) {
                again = Identity(go)
                known = OptionalHasElement(rows)
                before = If(known) <then_branch = later () => (seq(float[2]) a) { a = OptionalGetElement(rows) },
                                    else_branch = first () => (seq(float[2]) b) { b = SequenceEmpty() }>
                row = Gather(x, i)
                after = SequenceInsert(before, row)
                more = Optional(after)
            }>
            all = OptionalGetElement(last)
            y = ConcatFromSequence<axis=0, new_axis=1>(all)
        }""",
        **NUMBERS,
    )
    assert_agrees(model, *({"x": normal(3, 2), "trips": i64(trips)} for trips in (3, 1)))


@pytest.mark.parametrize(
    "rest",
    ["(float[n] y) {%s y = OptionalGetElement(maybe) }", "(optional(float[n]) maybe) {%s}"],
    ids=["get", "output"],
)
def test_an_empty_one_fails_only_the_run_that_needs_its_element(rest):
    with tk.compile(parse("(float[n] x, bool p) => " + rest % SOMETIMES)) as compiled:
        with pytest.raises(tk.RunError, match="empty"):
            compiled.run({"x": normal(3), "p": np.array(False)})
        assert_same(compiled.run({"x": normal(3), "p": np.array(True)}), [normal(3)])


def test_an_optional_input_is_present_unless_it_is_fixed_to_none():
    model = parse(
        """(float[2] x, optional(float[2]) bias) => (float[2] y) {
            given = OptionalHasElement(bias)
            y = If(given) <then_branch = some () => (float[2] a) { b = OptionalGetElement(bias) a = Add(x, b) },
                           else_branch = none () => (float[2] c) { c = Neg(x) }>
        }"""
    )
    assert_same(load(model)({"x": f32([1, 2]), "bias": f32([10, 20])}), [f32([11, 22])])
    with tk.compile(model, constants={"bias": None}) as compiled:
        assert_same(compiled.run({"x": f32([1, 2])}), [f32([-1, -2])])
