import subprocess

import numpy as np
import pytest

import tensorkiln as tk
from models import assert_same, normal, onnxruntime_outputs, parse
from tensorkiln.passes.state_names import find_pairs

DECODER = parse(
    """(float[b,2,past,8] cache, float[b,2,n,8] x, float[b,8] h)
    => (float[b,2,?,8] grown, float[b,2,n,8] y, float[b,8] next) {
        grown = Concat<axis=2>(cache, x)
        keys = Transpose<perm=[0,1,3,2]>(grown)
        scores = MatMul(x, keys)
        weights = Softmax(scores)
        y = MatMul(weights, grown)
        next = MatMul(h, w)
    }""",
    w=normal(8, 8) / 3,
)
STATE = {"cache": "grown", "h": "next"}


@pytest.fixture(scope="module")
def decoder():
    return tk.compile(DECODER, state=STATE)


def step(decoder, cache, count, seed):
    feed = {"cache": cache, "x": normal(3, 2, count, 8, seed=seed), "h": normal(3, 8)}
    results = decoder.run(feed)
    assert_same(results, onnxruntime_outputs(DECODER, feed | {"cache": np.ascontiguousarray(cache)}))
    return results["grown"]


def test_a_cache_that_is_fed_back_grows_in_place(decoder):
    caches = [step(decoder, normal(3, 2, 0, 8), 5, seed=0)]
    for seed in range(1, 8):
        caches.append(step(decoder, caches[-1], 20, seed))
    buffers = {id(cache.base) for cache in caches}
    assert len(buffers) == 3, "it moves only when its room, which doubles, runs out"
    for cache in caches:
        np.testing.assert_array_equal(cache, caches[-1][:, :, : cache.shape[2]])


def test_an_older_or_rearranged_cache_is_copied_and_harms_no_other(decoder):
    first = step(decoder, normal(3, 2, 2, 8), 1, seed=0)
    second = step(decoder, first, 1, seed=1)
    kept = second.copy()
    for other in (first, second[::-1], second[:, :, :-1]):
        assert not np.shares_memory(step(decoder, other, 2, seed=2), second)
    np.testing.assert_array_equal(second, kept)
    assert np.shares_memory(step(decoder, second, 1, seed=3), second)


def test_python_shows_the_filled_shapes_and_c_shares_the_buffers(decoder, tmp_path):
    decoder.save(tmp_path)
    with tk.load(tmp_path) as loaded:
        assert loaded.inputs[0].shape == ("b", 2, "past", 8)
        step(loaded, normal(3, 2, 4, 8), 2, seed=0)
    normal(1, 8).tofile(tmp_path / "h.bin")
    for name, shape in (("cache", (1, 2, 2048, 8)), ("x", (1, 2, 512, 8))):
        np.zeros(shape, np.float32).tofile(tmp_path / f"{name}.bin")
    subprocess.run(["gcc", "example.c", "libmodel.so", "-Wl,-rpath,$ORIGIN"], cwd=tmp_path, check=True)
    printed = subprocess.check_output(["./a.out", "cache.bin", "x.bin", "h.bin"], cwd=tmp_path, text=True)
    numbers = printed.splitlines()[2].split(":")[1].split()[:6]
    np.testing.assert_allclose(np.array(numbers, float), (normal(1, 8) @ normal(8, 8) / 3)[0, :6], 1e-4)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"nothing": "grown"}, "names the input 'nothing'"),
        ({"cache": "nothing"}, "names the output 'nothing'"),
        ({"h": "grown"}, "must have the type of 'h'"),
        ({"cache": "grown", "x": "grown"}, "an output twice"),
        (["cache"], "must be a dict"),
        ("auto", "finds no input and output"),
    ],
)
def test_a_bad_declaration_says_why(state, message):
    with pytest.raises(tk.ModelError, match=message):
        tk.compile(DECODER, state=state)


def test_caches_of_one_length_may_grow_by_different_amounts():
    model = parse(
        """(float[p] a, float[p] b, float[1] x, float[3] z) => (float[?] c, float[?] d) {
            c = Concat<axis=0>(a, x)
            d = Concat<axis=0>(b, z)
        }"""
    )
    feed = {"a": normal(2), "b": normal(2, seed=1), "x": normal(1, seed=2), "z": normal(3, seed=3)}
    assert_same(tk.compile(model, state={"a": "c", "b": "d"}).run(feed), onnxruntime_outputs(model, feed))


def test_a_float16_cache_grows_in_place_and_is_read_as_it_is_stored():
    source = parse(
        """(float16[p] past, float16[3] x) => (float16[?] present, float[?] seen) {
            square = Mul(x, x)
            present = Concat<axis=0>(past, square)
            seen = Cast<to=1>(present)
        }"""
    )
    model, x = tk.compile(source, state={"past": "present"}), normal(3).astype(np.float16)
    first, _ = model(x, x)
    second, seen = model(first, x)
    assert np.shares_memory(first, second)
    np.testing.assert_equal((second, seen), [np.concatenate([x, x * x, x * x])] * 2)


def merged_decoder(first_step="Relu(x)", later_step="Concat<axis=1>(past, x)"):
    """As optimum merges them. Only the first step reads `encoded`, and only the others `past_encoder`."""
    return parse(
        f"""(float[1,s,4] x, float[1,p,4] past, float[e] encoded, float[e] past_encoder, bool[1] use_cache)
        => (float[1,1,1] y, float[1,?,4] present, float[?] present_encoder) {{
            y, present, present_encoder = If(use_cache) <
                then_branch = later () => (a, b, c) {{
                    b = {later_step}
                    keys = ReduceSum(past_encoder)
                    sum = ReduceSum(b)
                    a = Add(sum, keys)
                    c = Constant<value = float[0] {{}}>()
                }},
                else_branch = first () => (d, f, g) {{
                    f = {first_step}
                    d = ReduceSum(f)
                    g = Neg(encoded)
                }}>
        }}"""
    )


def test_a_cache_grows_in_place_through_a_branch_which_ignores_the_others_inputs():
    source = merged_decoder()
    model = tk.compile(source, state="auto")
    feed = {"past": normal(1, 0, 4), "encoded": normal(5), "past_encoder": normal(0), "use_cache": np.array([False])}
    for count in (3, 1, 2):
        feed["x"] = normal(1, count, 4, seed=count)
        results = model.run(feed)
        assert_same(results, onnxruntime_outputs(source, feed | {"past": feed["past"].copy()}))
        assert np.shares_memory(results["present"], feed["past"]) == feed["use_cache"].item()
        feed |= {"past": results["present"], "encoded": normal(0), "past_encoder": normal(5)}
        feed["use_cache"] = np.array([True])
    with pytest.raises(tk.RunError, match="'past' must be empty"):
        model.run(feed | {"use_cache": np.array([False])})
    with pytest.raises(tk.InputError, match="past_encoder"):
        model.run(feed | {"past_encoder": normal(5, 1)})


@pytest.mark.parametrize(
    ("source", "state", "message"),
    [
        (merged_decoder(), {"past_encoder": "present_encoder"}, "must have the type of"),
        (merged_decoder(later_step="Concat<axis=1>(x, past)"), "auto", "must have the type of"),
        (merged_decoder(first_step="Identity(past)"), "auto", "an amount that the shapes give"),
        (merged_decoder(first_step="Concat<axis=1>(past, x, x)"), "auto", "an amount that the shapes give"),
        (
            parse("(float[p] past, float[n] x) => (float[?] present) {present = Concat<axis=0>(x, past)}"),
            "auto",
            "type",
        ),
    ],
)
def test_a_pair_that_cannot_work_is_refused_when_compiling(source, state, message):
    with pytest.raises(tk.ModelError, match=message):
        tk.compile(source, state=state)


def test_pairs_are_found_by_name():
    pairs = {
        "past_key_values.0.key": "present.0.key",
        "past_key_values.10.decoder.value": "present.10.decoder.value",
        "past_key_values.1.key": "present_key_values.1.key",
        "past_key_self_0": "present_key_self_0",
        "past_3": "present_3",
        "cache.keys": "cache.keys_updated",
        "h": "new_h",
        "state_in": "state_out",
    }
    inputs = [*pairs, "input", "audio_in", "past_key_values.0.encoder.key", "past_key_cross_0", "mask"]
    outputs = [*pairs.values(), "output", "audio_out", "present.0.encoder.key", "present_key_cross_0", "mask"]
    assert find_pairs(inputs, outputs) == pairs
    with pytest.raises(tk.ModelError, match="cannot tell"):
        find_pairs(["h", "past_h"], ["new_h"])
