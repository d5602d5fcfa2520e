"""ONNX Runtime's operators for language models, against ONNX Runtime. Each model is loaded once for all its sizes."""

import numpy as np
import onnx
import pytest
from onnx import helper

import tensorkiln as tk
from models import (
    assert_agrees,
    assert_same,
    f32,
    grouped_attention_with_cache,
    i64,
    load,
    normal,
    onnxruntime_outputs,
    with_graph,
)
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import optimize
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import host
from tensorkiln.selection.cpu import cpu_families
from tensorkiln.selection.operands import Operands


def i32(values):
    return np.array(values, np.int32)


def u8(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def layer(name, *calls, outputs=1, **attributes):
    """A model of one node and its feeds, from each call's inputs, in order or by their numbers.

    An array that is the very same in all the calls is a constant. An axis is symbolic if its size differs between them,
    and two have one symbol if they always agree.
    """
    calls = [{n: x for n, x in (c.items() if isinstance(c, dict) else enumerate(c)) if x is not None} for c in calls]
    weights = {n: x for n, x in calls[0].items() if all(call[n] is x for call in calls)}
    declared = []
    for n in sorted(calls[0].keys() - weights.keys()):
        axes = zip(*(call[n].shape for call in calls), strict=True)
        shape = [sizes[0] if len(set(sizes)) == 1 else "n" + "_".join(map(str, sizes)) for sizes in axes]
        declared.append(
            helper.make_tensor_value_info(f"x{n}", helper.np_dtype_to_tensor_dtype(calls[0][n].dtype), shape)
        )
    ports = [f"x{n}" * (n in calls[0]) for n in range(max(calls[0]) + 1)]
    node = helper.make_node(name, ports, [f"y{n}" for n in range(outputs)], domain="com.microsoft", **attributes)
    graph = helper.make_graph([node], "main", declared, [onnx.ValueInfoProto(name=port) for port in node.output])
    model = with_graph(graph, 21, {f"x{n}": x for n, x in weights.items()})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, *({f"x{n}": x for n, x in call.items() if n not in weights} for call in calls)


def assert_compiled_agrees(model, *feeds, **options):
    compiled = tk.compile(model, threads=1, **options)
    for feed in feeds:
        assert_same(compiled.run(feed), onnxruntime_outputs(model, feed))


# GroupQueryAttention

ROTARY = {7: np.cos(normal(16, 8)), 8: np.sin(normal(16, 8))}
POSITION_IDS, BIAS, SINKS, KEY_SCALE, VALUE_SCALE, QUERY_NORM, KEY_NORM, QUERY_LENGTHS = range(9, 17)


def step(length, past, ends, more=None, added=None, cache=lambda *shape, seed: normal(*shape, 16, seed=seed)):
    """The inputs for `length` queries, after which the sequences are as long as `ends`."""
    batch, added = len(ends), length if added is None else added
    new = [normal(batch, length, 64), normal(batch, added, 32, seed=1), normal(batch, added, 32, seed=2)]
    caches = [cache(batch, 2, past, seed=seed) for seed in (3, 4)]
    return dict(enumerate([*new, *caches, i32(ends) - 1, i32(max(ends))])) | (more or {})


def decoding(more=None, **how):
    """A prompt, a padded one, a token, a later chunk, and tokens in a cache that has room to spare."""
    sizes = [(4, 0, [4]), (6, 0, [6, 2]), (1, 4, [5]), (3, 4, [7]), (1, 9, [6, 3])]
    return [step(*each, more, **how) for each in sizes]


def borrowing(more=None):
    sizes = [(4, 4, [4]), (1, 6, [6, 4]), (3, 7, [7]), (4, 9, [4, 2])]
    return [step(*each, more, added=0) for each in sizes]


def grouped(*calls, outputs=3, **attributes):
    return layer("GroupQueryAttention", *calls, outputs=outputs, num_heads=4, kv_num_heads=2, **attributes)


def biased(call):
    return call | {BIAS: normal(1, 4, call[0].shape[1], int(call[6]))}


def quantized(kind, bits, scale, cache):
    calls = decoding({KEY_SCALE: scale, VALUE_SCALE: scale * 1.5}, cache=cache)
    return grouped(*calls, k_quant_type=kind, v_quant_type=kind, kv_cache_bit_width=bits)


NO_KEYS = normal(1, 0, 32)
WITH_SINKS = grouped(*decoding(ROTARY | {SINKS: normal(4)}), do_rotary=1)
GROUPED = {
    "padded prompts": grouped(*decoding()),
    "window": grouped(*decoding(ROTARY), do_rotary=1, local_window_size=3),
    "borrowed cache": grouped(*borrowing()),
    "always borrowed": grouped(*(call | dict.fromkeys((1, 2), NO_KEYS) for call in borrowing()[::2])),
    "borrowed or own": grouped(*borrowing(ROTARY), *decoding(ROTARY), do_rotary=1, local_window_size=3),
    "borrowed with positions": grouped(
        *(call | {POSITION_IDS: i64(u8(*call[0].shape[:2]) % 9)} for call in borrowing(ROTARY)), do_rotary=1
    ),
    "sinks": WITH_SINKS,
    "sinks, bias and cap": grouped(*map(biased, decoding({SINKS: normal(4)})), softcap=1.5),
    "smooth softmax": grouped(*decoding(), smooth_softmax=1),
    "not causal": grouped(*decoding(), causal=0),
    "scores": grouped(*map(biased, decoding()), outputs=4, qk_output=1, softcap=0.5),
    "weights": grouped(*decoding({SINKS: normal(4)}), outputs=4, qk_output=2),
    "int8 cache": quantized("PER_TENSOR", 8, f32([0.02]), lambda *shape, seed: u8(*shape, 16, seed=seed).view(np.int8)),
    "4-bit cache": quantized("PER_CHANNEL", 4, np.exp(normal(1, 2, 1, 16)) / 4, lambda *s, seed: u8(*s, 8, seed=seed)),
}


@pytest.mark.parametrize("name", GROUPED)
def test_grouped_attention(name):
    assert_agrees(*GROUPED[name])


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float16, marks=pytest.mark.slow)])
def test_grouped_attention_appends_in_place(dtype):
    source = grouped_attention_with_cache(dtype)
    model = tk.compile(source, state="auto", threads=1)
    # A prompt with padding, in a cache that grows, and then in one that has room to spare.
    for capacity in (0, 9):
        caches = dict.fromkeys(("past_key", "past_value"), np.zeros((2, 2, capacity, 16), dtype))
        for count, ends in ((5, [5, 2]), (1, [6, 3]), (1, [7, 4])):
            feed = {"x": normal(2, count, 128, seed=ends[0]).astype(dtype), "last": i32(ends) - 1}
            feed["mask"] = np.ones(ends[0], bool)
            expected = onnxruntime_outputs(source, feed | {name: cache.copy() for name, cache in caches.items()})
            results = model.run(feed | caches)
            for array, wanted in zip(results.values(), expected, strict=True):
                np.testing.assert_allclose(array, wanted, atol=1e-5 if dtype is np.float32 else 4e-3)
            assert count > 1 or np.shares_memory(results["present_key"], caches["past_key"])
            caches = {"past_key": results["present_key"], "past_value": results["present_value"]}
    with pytest.raises(tk.RunError, match="does not fit its cache"):
        model.run(feed | caches | {"last": i32([40, 3])})


@pytest.mark.parametrize("capacity", [3, 5])
def test_a_sliding_cache_gives_the_results_of_a_whole_one(capacity):
    """Its entries past the resident ones are unspecified, so each step is fed the cache that the last one gave."""
    more, lengths = ROTARY | {SINKS: normal(4)}, [7, 1, 1, 4, 1, 2]
    calls = [biased(step(n, capacity, [end], more)) for n, end in zip(lengths, np.cumsum(lengths), strict=True)]
    model, *feeds = grouped(*calls, do_rotary=1, local_window_size=3, sliding_window_cache=1)
    run, ours, theirs = load(model), {}, {}
    for feed in feeds:
        y, theirs["x3"], theirs["x4"] = onnxruntime_outputs(model, feed | theirs)
        result, ours["x3"], ours["x4"] = run(feed | ours).values()
        assert_same({"y": result, "keys": ours["x3"][:, :, :3]}, [y, theirs["x3"][:, :, :3]])


def test_padded_chunks():
    """The rows in the padding, and what they leave in the cache, are unspecified."""
    sizes = [(3, [7, 3], [2, 3]), (1, [4, 9], [0, 1]), (4, [13, 2], [1, 2])]
    calls = [step(length, 16, ends, ROTARY | {6: i32(16), QUERY_LENGTHS: i32(real)}) for length, ends, real in sizes]
    model, *feeds = grouped(*calls, do_rotary=1)
    for feed, (_, ends, real) in zip(feeds, sizes, strict=True):
        (y, keys, _), (wanted_y, wanted_keys, _) = load(model)(feed).values(), onnxruntime_outputs(model, feed)
        for n in range(2):
            results = {"y": y[n, : real[n]], "keys": keys[n, :, : ends[n]]}
            assert_same(results, [wanted_y[n, : real[n]], wanted_keys[n, :, : ends[n]]])


def test_norms_of_the_heads_mean_the_same_as_norms_before_the_operator():
    """ONNX Runtime has them only on a GPU."""

    def normalized(x, weight, epsilon):
        heads = x.reshape(*x.shape[:2], -1, 16)
        return (heads / np.sqrt((heads**2).mean(3, keepdims=True) + epsilon) * weight).reshape(x.shape)

    norms = {QUERY_NORM: normal(16), KEY_NORM: normal(16, seed=1)}
    model, *feeds = grouped(*decoding(ROTARY | norms), do_rotary=1, qk_norm_epsilon=0.5, k_norm_epsilon=0.25)
    plain, *_ = grouped(*decoding(ROTARY), do_rotary=1)
    for feed in feeds:
        before = {
            "x0": normalized(feed["x0"], norms[QUERY_NORM], 0.5),
            "x1": normalized(feed["x1"], norms[KEY_NORM], 0.25),
        }
        assert_same(load(model)(feed), onnxruntime_outputs(plain, feed | before))


def test_sinks_leave_the_attention_fused():
    assert "attention" in {value.op.name for value in optimize(WITH_SINKS[0], Options(), Progress()).graph.order()}


def test_keys_are_as_many_as_the_queries_or_none():
    model, feed, _ = grouped(step(4, 3, [5], added=2), step(1, 3, [4]))
    with pytest.raises(tk.InputError, match="a key for each query, or no keys"):
        load(model)(feed)


# MultiHeadAttention


@pytest.mark.parametrize("searches", [False, True])
def test_a_cache_of_a_fixed_capacity(searches):
    def call(batch, past):
        new, caches = (
            [normal(*shape, seed=seed) for seed in range(3)] for shape in ((batch, 1, 32), (batch, 2, 6, 16))
        )
        return [*new, None, None, None, *caches[1:], i32([past]), i32(u8(batch // 2, 2, 6) % 2) if searches else None]

    assert_agrees(*layer("MultiHeadAttention", call(2, 3), call(4, 5), outputs=3, num_heads=2))


def test_the_scores_are_an_output():
    calls = ([*(normal(2, length, 32, seed=seed) for seed in range(3)), None, i32([length, 2])] for length in (3, 5))
    model, *feeds = layer("MultiHeadAttention", *calls, outputs=4, num_heads=2, unidirectional=1)
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_agrees(model, *feeds)


# Linear attention and its neighbours


def linear(rule, heads=(2, 2, 2), decays=1, rates=None, has_past=True, dtype=np.float32, **attributes):
    """`heads` are those of the queries, the keys and the values."""

    def call(batch, length):
        sizes = zip(heads, (4, 4, 6), strict=True)
        query, key, value = (normal(batch, length, count * size, seed=n) / 2 for n, (count, size) in enumerate(sizes))
        decay, rate = (
            -np.abs(normal(batch, length, heads[2] * decays)),
            np.cos(normal(batch, length, rates or heads[2])),
        )
        past = normal(batch, heads[2], 4, 6) if has_past else None
        return [*(x.astype(dtype) for x in (query, key, value)), past, decay.astype(dtype), rate.astype(dtype)]

    attributes |= {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    return layer("LinearAttention", call(2, 5), call(1, 1), outputs=2, **attributes)


def causal_conv(*channels, has_past=True, taps=4, dilation=1, channels_last=0, **attributes):
    weights = normal(6, 1, taps), normal(6)

    def call(batch, length):
        x, past = (normal(batch, n, *channels, seed=n) for n in (length, (taps - 1) * dilation))
        x, past = (each if channels_last else each.transpose(0, 2, 1).copy() for each in (x, past))
        return [x, *weights, past if has_past else None]

    attributes |= {"dilation": dilation, "channels_last": channels_last}
    return layer("CausalConvWithState", call(2, 9), call(1, 1), call(1, 2), outputs=2, **attributes)


HYBRID = {
    "linear": linear("linear", has_past=False, scale=0.3),
    "gated by rows": linear("gated", decays=4),
    "delta with one rate": linear("delta", rates=1),
    "queries share states": linear("gated_delta", (4, 2, 2)),
    "states share queries and keys": linear("gated_delta", (2, 2, 4)),
    "states share keys": linear("gated_delta", (4, 2, 4), decays=4),
    "convolution": causal_conv(6, activation="silu"),
    "dilated from rest": causal_conv(6, dilation=2, has_past=False),
    "one tap": causal_conv(6, taps=1, has_past=False),
    "channels last": causal_conv(2, 3, channels_last=1, dilation=2),
}


@pytest.mark.parametrize("name", HYBRID)
def test_layers_with_a_state(name):
    assert_agrees(*HYBRID[name])


def test_a_float32_state_stays_float32_among_halves():
    model, feed, _ = linear("gated_delta", dtype=np.float16)
    y, state = onnxruntime_outputs(linear("gated_delta")[0], {name: f32(x) for name, x in feed.items()})
    assert_same(load(model)(feed), [y.astype(np.float16), state])


def test_a_rule_needs_its_inputs():
    model, *_ = linear("gated")
    del model.graph.node[0].input[4:]
    with pytest.raises(tk.ModelError, match="needs the input 'decay'"):
        load(model)


# Mixtures of experts

EXPERTS, WIDTH, INNER = 5, 32, 64
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
BOUNDED = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def routed(*weights):
    """One token, a few, ties between all experts, and more than a block of tokens that all want the same experts."""
    sizes = [(1, 1), (2, 3), (1, 2), (3, 50)]
    logits = [
        normal(1, EXPERTS),
        normal(6, EXPERTS),
        np.zeros((2, EXPERTS)),
        normal(150, EXPERTS) + f32([9, 0, -9, 0, 0]),
    ]
    return [[normal(*size, WIDTH, seed=1), f32(each), *weights] for size, each in zip(sizes, logits, strict=True)]


def float_weights(outputs=INNER):
    first, last = normal(EXPERTS, outputs, WIDTH) / 6, normal(EXPERTS, WIDTH, INNER, seed=1) / 8
    return [first, normal(EXPERTS, outputs), last, normal(EXPERTS, WIDTH)]


def integer_weights(bits=(4, 4), block=None, has_zeros=False):
    weights, zeros = [], []
    for width, outputs, inputs in zip(bits, (2 * INNER, WIDTH), (WIDTH, INNER), strict=True):
        scales = np.exp(normal(EXPERTS, outputs, *([inputs // block] if block else [])) / 4) / 2**width / 2
        weights += [u8(EXPERTS, outputs, inputs * width // 8), scales, normal(EXPERTS, outputs)]
        zeros.append(u8(*scales.shape[:-1], -(-scales.shape[-1] * width // 8), seed=1))
    return [*weights, None, None, None, *(zeros if has_zeros else [None, None])]


def with_router_weights(**attributes):
    calls = [[*call, None, normal(*call[1].shape, seed=2) + 1] for call in routed(*integer_weights())[:3]]
    return layer("QMoE", *calls, k=2, **SWIGLU, **attributes)


def in_the_old_layout(first, first_bias, last, last_bias):
    return first.reshape(EXPERTS, WIDTH, -1), first_bias, last.reshape(EXPERTS, -1, WIDTH), last_bias


MIXTURES = {
    "one choice": layer("MoE", *routed(*float_weights())),
    "gelu": layer("MoE", *routed(*float_weights()), k=2, activation_type="gelu", normalize_routing_weights=1),
    "all experts": layer("MoE", *routed(*float_weights()), k=EXPERTS, activation_type="silu"),
    "old layout": layer("MoE", *routed(*in_the_old_layout(*float_weights())), k=2, activation_type="identity"),
    "swiglu": layer("MoE", *routed(*float_weights(2 * INNER)), k=3, **SWIGLU, **BOUNDED),
    "always one token": layer(
        "MoE", *([normal(1, WIDTH), normal(1, EXPERTS, seed=n), *w] for w in [float_weights()] for n in (0, 1)), k=2
    ),
    "4 bits": layer("QMoE", *routed(*integer_weights()), k=2, **SWIGLU, **BOUNDED),
    "8 bits": layer("QMoE", *routed(*integer_weights((8, 8))), k=2, expert_weight_bits=8, **SWIGLU),
    "2 bits in blocks": layer(
        "QMoE", *routed(*integer_weights((2, 2), 16)), k=2, expert_weight_bits=2, block_size=16, **SWIGLU
    ),
    "zero points": layer("QMoE", *routed(*integer_weights(has_zeros=True)), k=2, **SWIGLU),
    "zero points in blocks": layer("QMoE", *routed(*integer_weights((4, 4), 32, True)), k=2, block_size=32, **SWIGLU),
    "router weights": with_router_weights(),
    "normalised router weights": with_router_weights(normalize_routing_weights=1),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_mixtures(name):
    assert_agrees(*MIXTURES[name])


def test_the_layouts_of_swiglu_mean_the_same():
    """ONNX Runtime has only the interleaved one on a CPU."""
    first, bias, *last = float_weights(2 * INNER)
    gate, linear = ((first[:, start::2], bias[:, start::2]) for start in (0, 1))
    joined = (np.concatenate(pair, 1) for pair in zip(gate, linear, strict=True))
    reference, *_ = MIXTURES["swiglu"]
    for fusion, weights in ((0, [*gate, *last, *linear]), (2, [*joined, *last])):
        model, *feeds = layer("MoE", *routed(*weights), k=3, activation_type="swiglu", swiglu_fusion=fusion, **BOUNDED)
        assert_same(load(model)(feeds[1]), onnxruntime_outputs(reference, feeds[1]))


def test_each_layer_may_have_a_width_of_its_own():
    """ONNX Runtime's CPU lacks this, so the last layer's nibbles become bytes that stand for the same numbers."""
    weights = integer_weights()
    weights[3] = np.stack([weights[3] & 15, weights[3] >> 4], 3).reshape(EXPERTS, WIDTH, INNER) + (128 - 8)
    model, *feeds = layer("QMoE", *routed(*weights), k=2, fc2_expert_weight_bits=8, **SWIGLU, **BOUNDED)
    assert_same(load(model)(feeds[1]), onnxruntime_outputs(MIXTURES["4 bits"][0], feeds[1]))


def test_an_expert_that_no_token_chose_plays_no_part():
    weights = float_weights()
    weights[0][2] = np.nan
    model, *feeds = layer("MoE", *routed(*weights), k=2)
    assert np.isfinite(load(model)(feeds[3])["y0"]).all()


@pytest.mark.parametrize("name", ["swiglu", "4 bits"])
def test_the_experts_weights_are_read_in_place(name):
    groups = optimize(MIXTURES[name][0], Options(), Progress()).groups
    products = [group.template for group in groups if group.anchor and group.anchor.op.name == "matmul"]
    families = [family for group in products for family in cpu_families(Operands(group), host(), frozenset())]
    assert [bool(family.packed) for family in families] == [True, True]


@pytest.mark.parametrize(
    ("number", "weights", "cause"),
    [(2, normal(3, WIDTH), "a bias of"), (1, None, "need scales"), (4, normal(EXPERTS, 7), "is not a scale for each")],
)
def test_experts_that_do_not_fit_together(number, weights, cause):
    given = integer_weights()
    given[number] = weights
    with pytest.raises(tk.ModelError, match=cause):
        load(layer("QMoE", *routed(*given), **SWIGLU)[0])


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(MIXTURES["zero points in blocks"], id="QMoE"),
        pytest.param(MIXTURES["swiglu"], id="MoE", marks=pytest.mark.slow),
        pytest.param(MIXTURES["always one token"], id="one token", marks=pytest.mark.slow),
        pytest.param(HYBRID["states share queries and keys"], id="LinearAttention"),
        pytest.param(HYBRID["convolution"], id="CausalConvWithState"),
        pytest.param(GROUPED["borrowed or own"], id="borrowed cache", marks=pytest.mark.slow),
        pytest.param(WITH_SINKS, id="sinks", marks=pytest.mark.slow),
        pytest.param(GROUPED["4-bit cache"], id="4-bit cache", marks=pytest.mark.slow),
    ],
)
def test_compiled(case):
    assert_compiled_agrees(*case)
