"""Sequences of tensors: as lists, as the pieces of a tensor, and growing in loops and branches."""

import numpy as np
import pytest

import tensorkiln as tk
from models import assert_agrees, i64, load, normal, parse

NUMBERS = {"zero": i64(0), "one": i64(1), "two": i64(2), "last": i64(-1), "yes": np.array(True)}


def test_a_list_of_known_items_leaves_nothing_to_measure():
    model = parse(
        """(float[n,6] x) => (float[?,?] joined, float[?,?,?] stacked, int64 count) {
            halves = SplitToSequence<axis=1>(x, lengths)
            wide = SequenceAt(halves, last)
            longer = SequenceInsert(halves, x, one)
            shorter = SequenceErase(longer, zero)
            joined = ConcatFromSequence<axis=-1>(shorter)
            pair = SequenceConstruct(wide, wide)
            stacked = ConcatFromSequence<axis=1, new_axis=1>(pair)
            count = SequenceLength(longer)
        }""",
        lengths=i64([2, 4]),
        **NUMBERS,
    )
    assert_agrees(model, {"x": normal(3, 6)}, {"x": normal(1, 6)})
    with tk.compile(model) as compiled:
        assert [each.shape for each in compiled.outputs] == [("n", 10), ("n", 2, 4), ()]


@pytest.mark.parametrize(
    ("split", "axis"),
    [
        ("<axis=1, keepdims=0>(x)", 1),
        ("<axis=1, keepdims=0>(x, one)", 0),
        ("<axis=1>(x)", 2),
        ("<axis=1>(x, two)", 1),
        ("<axis=1>(x, cuts)", 1),
    ],
)
def test_pieces_of_a_tensor_are_picked_and_rearranged_by_data(split, axis):
    model = parse(
        f"""(float[2,t,3] x, int64[k] cuts, int64 at) => (float[] picked, float[] joined) {{
            pieces = SplitToSequence{split}
            picked = SequenceAt(pieces, at)
            fewer = SequenceErase(pieces, at)
            moved = SequenceInsert(fewer, picked, zero)
            joined = ConcatFromSequence<axis={axis}>(moved)
        }}""",
        **NUMBERS,
    )
    runs = [([2, 0, 3], -1), ([1, 1, 4, 2], 1), ([1], 0)]
    assert_agrees(model, *({"x": normal(2, sum(cuts), 3), "cuts": i64(cuts), "at": i64(at)} for cuts, at in runs))
    with pytest.raises(tk.RunError, match="out of range"):
        load(model)({"x": normal(2, 3, 3), "cuts": i64([1, 2]), "at": i64(3)})


def test_a_loop_appends_items_whose_sizes_differ(agrees):
    """This is how `repeat_interleave` is exported."""
    model = parse(
        """(float[2,t,3] x, int64[t] repeats) => (float[2,?,3] y) {
            pieces = SplitToSequence<axis=1>(x)
            count = SequenceLength(pieces)
            none = SequenceEmpty()
            all = Loop(count, yes, none) <body = step (int64 i, bool go, seq(float) done)
                                            => (bool on, seq(float) more) {
                on = Identity(go)
                piece = SequenceAt(pieces, i)
                times = Gather(repeats, i)
                middle = Reshape(times, single)
                shape = Concat<axis=0>(single, middle, single)
                repeated = Tile(piece, shape)
                more = SequenceInsert(done, repeated)
            }>
            y = ConcatFromSequence<axis=1>(all)
        }""",
        single=i64([1]),
        **NUMBERS,
    )
    agrees(model, *({"x": normal(2, len(r), 3), "repeats": i64(r)} for r in ([2, 0, 3, 1], [1], [7] * 300)))


def test_a_branch_in_a_loop_may_append_and_the_loop_reads_the_last_item(agrees):
    model = parse(
        """(float[n] x, int64 trips) => (float[n,?] y) {
            first = SequenceConstruct(x)
            all = Loop(trips, yes, first) <body = step (int64 i, bool go, seq(float) done)
                                             => (bool on, seq(float) more) {
                on = Identity(go)
                latest = SequenceAt(done, last)
                next = Cos(latest)
                rest = Mod(i, two)
                even = Equal(rest, zero)
                more = If(even) <
                    then_branch = add () => (seq(float) longer) { longer = SequenceInsert(done, next) },
                    else_branch = keep () => (seq(float) same) { same = Identity(done) }>
            }>
            y = ConcatFromSequence<axis=1, new_axis=1>(all)
        }""",
        **NUMBERS,
    )
    agrees(model, *({"x": normal(n), "trips": i64(trips)} for n, trips in [(3, 5), (2, 0), (1, 1)]))


@pytest.mark.parametrize("limits", ["count, yes", "two, any"])
def test_a_loop_over_an_empty_list_leaves_its_state(limits):
    model = parse(
        f"""(float[3] x) => (float[3] y) {{
            none = SequenceEmpty()
            count = SequenceLength(none)
            any = Greater(count, zero)
            y = Loop({limits}, x) <body = step (int64 i, bool go, float[3] sum) => (bool on, float[3] more) {{
                on = Identity(go)
                item = SequenceAt(none, i)
                more = Add(sum, item)
            }}>
        }}""",
        **NUMBERS,
    )
    assert_agrees(model, {"x": normal(3)})


def test_a_list_that_keeps_its_length_may_hold_any_ranks():
    model = parse(
        """(float[3] a, float[2,3] b, bool flag) => (float[2,3] y) {
            minus = Neg(b)
            pair = If(flag) <
                then_branch = plain () => (seq(float) p) { p = SequenceConstruct(a, b) },
                else_branch = negated () => (seq(float) q) { q = SequenceConstruct(a, minus) }>
            y = SequenceAt(pair, one)
        }""",
        **NUMBERS,
    )
    assert_agrees(model, *({"a": normal(3), "b": normal(2, 3), "flag": np.array(flag)} for flag in (True, False)))


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("y = SequenceConstruct(x)", tk.UnsupportedError, "outputs must be tensors"),
        ("s = SequenceConstruct(x) y = Relu(s)", tk.ModelError, "must be a tensor, not a sequence"),
        ("y = SequenceLength(x)", tk.ModelError, "must be a sequence"),
        ("s = SequenceConstruct(x) y = SequenceAt(s, one)", tk.ModelError, "position 1 is out of range"),
    ],
)
def test_a_misused_sequence_is_named(body, error, message):
    with pytest.raises(error, match=message):
        load(parse(f"(float[3] x) => (float[3] y) {{ {body} }}", **NUMBERS))


@pytest.mark.parametrize("sequence", ["SequenceConstruct(x, twice)", "SplitToSequence(x, cuts)"])
def test_a_sequence_is_mapped_with_another_and_a_tensor(agrees, sequence):
    model = parse(
        f"""(float[n,3] x, int64[k] cuts, float[3] shift) => (float[] joined, float[] peaks) {{
            twice = Concat<axis=0>(x, x)
            items = {sequence}
            sums, highest = SequenceMap(items, shift, items) <body = each (float[?,3] a, float[3] b, float[?,3] c)
                                                                    => (float[?,3] sum, float[3] peak) {{
                sum = Sum(a, b, c, shift)
                peak = ReduceMax<axes=[0], keepdims=0>(a)
            }}>
            joined = ConcatFromSequence<axis=0>(sums)
            peaks = ConcatFromSequence<axis=0, new_axis=1>(highest)
        }}"""
    )
    agrees(model, *({"x": normal(sum(cuts), 3), "cuts": i64(cuts), "shift": normal(3)} for cuts in ([2, 1, 3], [4])))
