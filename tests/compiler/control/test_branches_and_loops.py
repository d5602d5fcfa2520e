import signal
import subprocess
import sys

import numpy as np
import pytest

import tensorkiln as tk
from models import assert_agrees, f32, i64, load, normal, one_node, parse

YES, NO = np.array(True), np.array(False)


def test_branches_of_different_shapes(agrees):
    model = parse(
        """(bool c, float[n,3] x) => (float[?,3] y, float[3] total) {
            y = If(c) <then_branch = a () => (float[?,3] twice) { twice = Concat<axis=0>(x, x) },
                       else_branch = b () => (float[1,3] row) { row = Identity(w) }>
            total = ReduceSum<keepdims=0>(y, axes)
        }""",
        w=normal(1, 3),
        axes=i64([0]),
    )
    agrees(model, *({"c": c, "x": normal(n, 3)} for c, n in [(YES, 2), (NO, 2), (YES, 40), (NO, 1), (YES, 1)]))


def test_a_branch_is_checked_only_when_it_is_taken(agrees):
    model = parse(
        """(bool c, float[n] x) => (float[?] y) {
            y = If(c) <then_branch = a () => (float[6] z) { z = Reshape(x, six) },
                       else_branch = b () => (float[?] z) { z = Neg(x) }>
        }""",
        six=i64([6]),
    )
    agrees(model, {"c": NO, "x": normal(5)}, {"c": YES, "x": normal(6)})
    with pytest.raises(tk.RunError, match="cannot reshape"):
        tk.compile(model).run({"c": YES, "x": normal(5)})


def test_a_branch_that_can_never_run_fails_only_if_it_is_reached():
    model = parse(
        """(bool c, float[5] x) => (float[?] y) {
            y = If(c) <then_branch = a () => (float[6] z) { z = Reshape(x, six) },
                       else_branch = b () => (float[5] z) { z = Neg(x) }>
        }""",
        six=i64([6]),
    )
    compiled = tk.compile(model)
    np.testing.assert_array_equal(compiled(NO, normal(5)), -normal(5))
    with pytest.raises(tk.RunError, match="cannot reshape"):
        compiled(YES, normal(5))


def test_a_loop_grows_its_state_and_collects_until_the_data_stops_it(agrees):
    model = parse(
        """(float[1] x, float limit) => (float[?] all, float[?] sums) {
            all, sums = Loop("", go, x) <body = step (int64 i, bool c, float[?] seen)
                => (bool again, float[?] more, float sum) {
                sum = ReduceSum<keepdims=0>(seen)
                again = Less(sum, limit)
                more = Concat<axis=0>(seen, x)
            }>
        }""",
        go=YES,
    )
    agrees(model, *({"x": f32([1]), "limit": f32(limit)} for limit in (0, 3, 300, 2)))


def test_nested_loops_keep_what_they_read_from_outside(agrees):
    model = parse(
        """(int64 n, float[4,4] x) => (float[4,4] y, float[?,4,4] each) {
            a = MatMul(x, w)
            y, each = Loop(n, go, x) <body = outer (int64 i, bool c, float[4,4] s)
                => (bool d, float[4,4] t, float[4,4] e) {
                d = Identity(c)
                u = Loop(i, go, s) <body = inner (int64 j, bool k, float[4,4] v)
                => (bool l, float[4,4] z) {
                    l = Identity(k)
                    p = MatMul(v, w)
                    q = Add(p, a)
                    z = Tanh(q)
                }>
                t = Mul(u, a)
                e = Identity(s)
            }>
        }""",
        go=YES,
        w=normal(4, 4) / 3,
    )
    agrees(model, *({"n": i64(n), "x": normal(4, 4, seed=n)} for n in (3, 1, 12)))


def test_a_loop_may_swap_its_state(agrees):
    model = parse(
        """(int64 n, float[2] a, float[2] b) => (float[2] p, float[2] q) {
            p, q = Loop(n, go, a, b) <body = step (int64 i, bool c, float[2] s, float[2] t)
                => (bool d, float[2] u, float[2] v) {
                d = Identity(c)
                u = Identity(t)
                v = Identity(s)
            }>
        }""",
        go=YES,
    )
    agrees(model, *({"n": i64(n), "a": f32([1, 2]), "b": f32([3, 4])} for n in (0, 1, 2, -1)))


def test_scan_in_reverse_along_another_axis(agrees):
    model = parse(
        """(float[3] first, float[3,n] x) => (float[3] last, float[3,n] sums) {
            last, sums = Scan(first, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
                scan_output_axes=[-1], scan_output_directions=[1],
                body = step (float[3] s, float[3] item)
                => (float[3] t, float[3] kept) { t = Add(s, item) kept = Neg(t) }>
        }"""
    )
    agrees(model, *({"first": normal(3), "x": normal(3, n)} for n in (1, 5)))


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("RNN", 1, {"activations": ["Relu", "Tanh"]}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1, "clip": 0.7}),
        ("RNN", 1, {"activations": ["HardSigmoid", "Elu"], "activation_alpha": [0.3, 0.8], "activation_beta": [0.4]}),
        ("LSTM", 4, {}),
        ("LSTM", 4, {"input_forget": 1, "clip": 0.7}),
    ],
)
def test_recurrent_layers_with_padded_sequences(agrees, op, gates, attributes):
    weights = [normal(2, gates * 9, 4, seed=1) / 3, normal(2, gates * 9, 9, seed=2) / 3, normal(2, 18 * gates, seed=3)]
    lengths, state = np.array([5, 2, 3], np.int32), normal(2, 3, 9, seed=4)
    more = [normal(2, 3, 9, seed=5), normal(2, 27, seed=6)] if op == "LSTM" else []
    model, feed = one_node(
        op,
        [normal(5, 3, 4)],
        [*weights, lengths, state, *more],
        outputs=2 + bool(more),
        symbolic=(0,),
        hidden_size=9,
        direction="bidirectional",
        **attributes,
    )
    agrees(model, feed, {"x0": normal(7, 3, 4)})


def test_a_loop_collects_slices_whose_size_it_measures(agrees):
    model = parse(
        """(int64 n, float[5] x) => (float[?,?] y) {
            y = Loop(n, go) <body = step (int64 i, bool c)
                => (bool d, float[?] pair) {
                d = Identity(c)
                start = Unsqueeze(i, zero)
                stop = Add(start, two)
                pair = Slice(x, start, stop)
            }>
        }""",
        go=YES,
        zero=i64([0]),
        two=i64([2]),
    )
    agrees(model, {"n": i64(4), "x": normal(5)})
    with pytest.raises(tk.RunError, match="same shape in every pass"):
        tk.compile(model)(i64(5), normal(5))


def test_a_loop_that_changes_a_rank_is_refused():
    model = parse(
        """(int64 n, float[2] x) => (float[?] y) {
            y = Loop(n, go, x) <body = step (int64 i, bool c, float[2] s)
                => (bool d, float[1,2] t) {
                d = Identity(c)
                t = Unsqueeze(s, axes)
            }>
        }""",
        go=YES,
        axes=i64([0]),
    )
    with pytest.raises(tk.UnsupportedError, match="must keep its element type and its rank"):
        tk.compile(model)


ENDLESS = """(int64 n, float[2] x) => (float[2] y) {
    y = Loop(n, go, x) <body = step (int64 i, bool c, float[2] s)
                => (bool d, float[2] t) { d = Identity(c) t = Neg(s) }>
}"""


def test_ctrl_c_stops_an_endless_loop_and_the_model_still_works(tmp_path):
    tk.compile(parse(ENDLESS, go=YES)).save(tmp_path / "bundle")
    script = f"""
import signal, threading, numpy as np, tensorkiln as tk
model, x = tk.load({str(tmp_path / "bundle")!r}), np.ones(2, "f")
threading.Timer(0.2, signal.raise_signal, [{int(signal.SIGINT)}]).start()
try:
    model(np.array(2**62), x)
except KeyboardInterrupt:
    print("stopped", model(np.array(3), x))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("stopped [-1. -1.]\n", "")


CANCELLING = """
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include "model.h"
static atomic_int stopped;
static void *cancel(void *context) { while (!stopped) model_context_cancel(context); return NULL; }
int main(void) {
    static _Alignas(64) char workspace[4096];
    model_model *model; model_context *context; size_t size; pthread_t thread;
    int64_t n = INT64_MAX; float x[2] = {1, 2}, y[2];
    if (model_model_open("model.weights", NULL, &model) || model_context_create(model, NULL, &context)) return 1;
    if (model_context_prepare(context, NULL, &size) || size > sizeof workspace) return 2;
    pthread_create(&thread, NULL, cancel, context);
    int status = model_context_run(context, (const void *[]){&n, x}, (void *[]){y}, workspace, size);
    stopped = 1;
    pthread_join(thread, NULL);
    n = 1;
    int again = model_context_run(context, (const void *[]){&n, x}, (void *[]){y}, workspace, size);
    printf("%d %d %g", status == TENSORKILN_CANCELLED, again, y[1]);
}
"""


def test_another_thread_cancels_a_run_in_c(tmp_path):
    tk.compile(parse(ENDLESS, go=YES)).save(tmp_path)
    (tmp_path / "main.c").write_text(CANCELLING)
    subprocess.run(["gcc", "main.c", "libmodel.so", "-pthread", "-Wl,-rpath,$ORIGIN"], cwd=tmp_path, check=True)
    assert subprocess.check_output(["./a.out"], cwd=tmp_path, text=True, timeout=60) == "1 0 -2"


def test_a_condition_keeps_its_shape_after_branches_of_different_rank(agrees):
    model = parse(
        """(bool[1] c, float[1,3] x) => (float[3] y, bool[1] other) {
            z = If(c) <then_branch = a () => (float[3] s) { s = Squeeze(x) },
                       else_branch = b () => (float[1,3] t) { t = Neg(x) }>
            y = Reshape(z, three)
            count = Size(z)
            positive = Greater(count, zero)
            other = Xor(c, positive)
        }""",
        three=i64([3]),
        zero=i64(0),
    )
    agrees(model, *({"c": np.array([c]), "x": normal(1, 3)} for c in (True, False)))


def test_impossible_else_sides_nest_without_multiplying_the_work():
    body = "r0 = Neg(x)"
    for depth in range(1, 25):
        body = f"""r{depth} = If(c) <then_branch = a () => (float[5] r{depth - 1}) {{ {body} }},
                                     else_branch = b () => (float[6] z) {{ z = Reshape(x, six) }}>"""
    compiled = tk.compile(parse(f"(bool c, float[5] x) => (float[5] r24) {{ {body} }}", six=i64([6])))
    np.testing.assert_array_equal(compiled(YES, normal(5)), -normal(5))
    with pytest.raises(tk.RunError, match="cannot reshape"):
        compiled(NO, normal(5))


def test_a_cycle_in_a_branch_is_not_put_off_until_it_runs():
    model = parse(
        """(bool c, float[5] x) => (float[5] y) {
            y = If(c) <then_branch = a () => (float[5] p) { p = Neg(q) q = Neg(p) },
                       else_branch = b () => (float[5] z) { z = Neg(x) }>
        }"""
    )
    with pytest.raises(tk.ModelError, match="cycle"):
        tk.compile(model)


def test_the_body_ends_a_loop_that_has_no_condition_input(agrees):
    model = parse(
        """(int64 n, float x) => (float y) {
            y = Loop(n, "", x) <body = step (int64 i, bool c, float s) => (bool d, float t) {
                t = Add(s, s)
                d = Less(t, three)
            }>
        }""",
        three=f32(3),
    )
    agrees(model, {"n": i64(5), "x": f32(1)})


@pytest.mark.parametrize(("declared", "fits", "other"), [("n,3", 2, 1), ("3", 1, 2)])
def test_an_output_whose_rank_depends_on_a_branch_has_the_declared_one(declared, fits, other):
    model = parse(
        f"""(float[n,3] x) => (float[{declared}] y) {{
            rows = Shape<end=1>(x)
            single = Equal(rows, one)
            z = If(single) <then_branch = a () => (s) {{ s = Squeeze(x, zero) }},
                            else_branch = b () => (t) {{ t = Identity(x) }}>
            y = Relu(z)
        }}""",
        zero=i64([0]),
        one=i64([1]),
    )
    assert_agrees(model, {"x": normal(fits, 3)})
    with pytest.raises(tk.RunError, match="'y' would not have its declared rank"):
        load(model)({"x": normal(other, 3)})
