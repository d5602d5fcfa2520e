"""Caches that grow on a GPU, and tensors of 16-bit floats."""

from functools import cache

import numpy as np
import pytest

import tensorkiln as tk
from gpu.llama import STATE, conversation, llama, reference
from gpu.machines import DEVICES
from models import assert_same, normal, onnxruntime_outputs, parse
from tensorkiln.runtime.native import OpenModel

GROWING = parse(
    """(float[2,past,4] cache, float[2,n,4] x) => (float[] grown, float[] old, float[] all) {
        grown = Concat<axis=1>(cache, x)
        old = Neg(cache)
        all = Abs(grown)
    }"""
)


@cache
def growing(device):
    return tk.compile(GROWING, target=device, state={"cache": "grown"})


def step(model, cache, count):
    feed = {"cache": cache, "x": normal(2, count, 4, seed=cache.shape[1])}
    results = model.run(feed)
    assert_same(results, onnxruntime_outputs(GROWING, feed | {"cache": cache.copy()}), rtol=0, atol=0)
    return results["grown"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_llama_agrees_for_a_prompt_and_then_for_single_tokens(device):
    with tk.compile(llama(), target=device, state=STATE) as model:
        for results, expected in zip(conversation(model.run), conversation(reference), strict=True):
            assert_same(results, expected.values(), atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_cache_outgrows_its_room_and_goes_back_and_takes_turns_with_another(device):
    model, caches, other = growing(device), [normal(2, 0, 4)], normal(2, 3, 4)
    for count in (5, 1, 0, 58, 1, 300):
        caches.append(step(model, caches[-1], count))
    assert len({id(each.base) for each in caches[1:]}) == 3
    for older in (caches[2], caches[-1][::-1], caches[-1][:, :-1]):
        step(model, older, 2)
    for _ in range(2):
        caches.append(step(model, caches[-1], 1))
        other = step(model, other, 1)
    for each in caches:
        np.testing.assert_array_equal(each, caches[-1][:, : each.shape[1]])


@pytest.mark.parametrize("device", DEVICES)
def test_a_cache_that_is_passed_back_is_not_sent_again_and_so_is_read_only(device):
    first = step(growing(device), normal(2, 3, 4), 2)
    with pytest.raises(ValueError, match="read-only"):
        first[...] = 0
    kept = first.copy()
    first.base[...] = 0
    results = growing(device).run({"cache": first, "x": normal(2, 1, 4)})
    np.testing.assert_array_equal(results["old"], -kept)
    assert not results["grown"][:, :5].any(), "only what is appended comes back"


@pytest.mark.parametrize("device", DEVICES)
def test_the_c_api_sends_a_cache_unless_it_is_trusted_and_the_same_buffer(device):
    native = OpenModel(growing(device)._resources().bundle, 1)
    context, x, buffers = native.new_context(), normal(2, 1, 4), normal(2, 2, 8, 4)

    def seen_by_the_device(buffer, past):
        sizes = {"past": past, "n": 1, "room for past": 8}
        context.prepare([], {each.name: sizes[each.name] for each in native._bundle.manifest.dimensions})
        old, everything = map(np.empty, context.output_shapes[1:], "ff")
        context.run([buffer, x], [buffer, old, everything])
        np.testing.assert_array_equal(buffer[:, past : past + 1], x)
        return -old

    def is_sent(buffer, past):
        buffer[:, 0] += 1
        return np.array_equal(seen_by_the_device(buffer, past), buffer[:, :past])

    assert is_sent(buffers[0], 2) and is_sent(buffers[0], 3)
    context.trust_states(True)
    assert not is_sent(buffers[0], 4) and not is_sent(buffers[0], 2)
    assert is_sent(buffers[0], 5), "the device has only three positions"
    assert is_sent(buffers[1], 5)
    native.close()
