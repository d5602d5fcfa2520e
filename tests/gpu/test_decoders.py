"""Caches that grow on a GPU, and tensors of 16-bit floats."""

from functools import cache
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as tk
from gpu import emulator
from gpu.environment import CUDA, TARGETS, has_nvidia_gpu, needs_nvidia_gpu
from gpu.llama import STATE, conversation, llama, reference
from models import assert_same, grouped_attention_with_cache, normal, onnxruntime_outputs, parse
from tensorkiln.runtime.native import OpenModel

GROWING = parse(
    """(float[2,past,4] cache, float[2,n,4] x) => (float[] grown, float[] old, float[] all) {
        grown = Concat<axis=1>(cache, x)
        old = Neg(cache)
        all = Abs(grown)
    }"""
)
NARROW = parse(
    """(bfloat16[2,past,4] cache, bfloat16[2,n,4] x, float16[2,n,4] half) => (bfloat16[] grown, float16[] product) {
        square = Mul(x, x)
        grown = Concat<axis=1>(cache, square)
        product = Mul(half, half)
    }"""
)
on_the_emulator = pytest.mark.skipif(has_nvidia_gpu(), reason="only the emulator takes NumPy's memory for its own")


@cache
def growing(target):
    return tk.compile(GROWING, target=target, state={"cache": "grown"})


def step(model, cache, count):
    feed = {"cache": cache, "x": normal(2, count, 4, seed=cache.shape[1])}
    results = model.run(feed)
    assert_same(results, onnxruntime_outputs(GROWING, feed | {"cache": cache.copy()}), rtol=0, atol=0)
    return results["grown"]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_llama_agrees_for_a_prompt_and_then_for_single_tokens(target):
    with tk.compile(llama(), target=target, state=STATE) as model:
        for results, expected in zip(conversation(model.run), conversation(reference), strict=True):
            assert_same(results, expected.values(), atol=1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_a_cache_outgrows_its_room_and_goes_back_and_takes_turns_with_another(target):
    model, caches, other = growing(target), [normal(2, 0, 4)], normal(2, 3, 4)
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


@pytest.mark.parametrize("target", TARGETS)
def test_a_cache_that_is_passed_back_is_not_sent_again_and_so_is_read_only(target):
    first = step(growing(target), normal(2, 3, 4), 2)
    with pytest.raises(ValueError, match="read-only"):
        first[...] = 0
    kept = first.copy()
    first.base[...] = 0
    results = growing(target).run({"cache": first, "x": normal(2, 1, 4)})
    np.testing.assert_array_equal(results["old"], -kept)
    assert not results["grown"][:, :5].any(), "only what is appended comes back"


@pytest.mark.parametrize("target", TARGETS)
def test_the_c_api_sends_a_cache_unless_it_is_trusted_and_the_same_buffer(target):
    native = OpenModel(growing(target)._resources().bundle, 1)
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


@cache
def narrow(target):
    return tk.compile(NARROW, target=target, state={"cache": "grown"})


def narrow_inputs(count):
    return normal(2, count, 4, seed=count).astype(ml_dtypes.bfloat16), normal(2, count, 4).astype(np.float16)


@pytest.mark.parametrize("target", TARGETS)
def test_bfloat16_and_float16_go_in_and_out(target):
    past = np.zeros((2, 0, 4), ml_dtypes.bfloat16)
    for x, half in map(narrow_inputs, (3, 1)):
        expected = np.concatenate([past, x * x], 1), half * half
        past, product = narrow(target)(past, x, half)
        assert [(a.dtype, a.tobytes()) for a in (past, product)] == [(a.dtype, a.tobytes()) for a in expected]


def view_of(array):
    return SimpleNamespace(__cuda_array_interface__=array.__array_interface__ | {"version": 3})


@on_the_emulator
@pytest.mark.cuda
def test_a_cuda_array_with_room_to_spare_is_appended_to_in_place():
    buffer, length, squares = emulator.DeviceArray(np.zeros((2, 6, 4), ml_dtypes.bfloat16)), 0, []
    model = narrow(CUDA)
    assert buffer.__cuda_array_interface__["typestr"] == "<V2", "as PyTorch's has"
    for count in (3, 1, 2):
        x, half, product = map(emulator.DeviceArray, (*narrow_inputs(count), np.zeros((2, count, 4), np.float16)))
        past, present = view_of(buffer.array[:, :length]), view_of(buffer.array[:, : length + count])
        length += count
        emulator.take_log()
        model.run({"cache": past, "x": x, "half": half}, out={"grown": present, "product": product})
        assert "load" not in emulator.take_log()
        squares.append(x.array * x.array)
        np.testing.assert_array_equal(product.array, half.array * half.array)
    assert buffer.array.tobytes() == np.concatenate(squares, 1).tobytes()


@on_the_emulator
@pytest.mark.cuda
def test_cuda_arrays_that_cannot_grow_in_place_are_refused():
    buffer, other = np.zeros((2, 2, 6, 4), ml_dtypes.bfloat16)
    x, half = narrow_inputs(1)
    product = np.empty_like(half)
    for past, present, new, message in (
        (buffer[:, :2], other[:, :3], x, "must be a longer view of its memory"),
        (buffer[:, :2], buffer[:, :4], x, r"must be bfloat16\[2, 3, 4\], got bfloat16\[2, 4, 4\]"),
        (buffer, buffer, x, "room for past must be at least"),
        (buffer[:, :4:2], buffer[:, ::2], x, "must be the start of axis 1 of a contiguous array"),
        (buffer[:, :2], buffer[:, :3], buffer[0, :2, None], "overlap"),
        (buffer[:, :2], buffer[:, :3], half, r"must be bfloat16\[2, n, 4\], got float16\[2, 1, 4\]"),
    ):
        feed = {"cache": view_of(past), "x": view_of(new), "half": view_of(half)}
        with pytest.raises(tk.InputError, match=message):
            narrow(CUDA).run(feed, out={"grown": view_of(present), "product": view_of(product)})


@needs_nvidia_gpu
def test_a_bfloat16_tensor_of_pytorchs_is_appended_to_in_place():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    x = torch.from_numpy(normal(2, 3, 4)).to("cuda", torch.bfloat16)
    buffer, half = x.new_zeros(2, 8, 4), x.half()
    for length in (0, 3):
        out = {"grown": buffer[:, : length + 3], "product": torch.empty_like(half)}
        narrow(CUDA).run({"cache": buffer[:, :length], "x": x, "half": half}, out=out)
    assert torch.equal(buffer[:, :6], (x * x).repeat(1, 2, 1))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_grouped_attention_appends_to_sequences_without_padding(target):
    source, empty = grouped_attention_with_cache(), normal(2, 2, 0, 16)
    model, feed = tk.compile(source, target=target, state="auto"), {"past_key": empty, "past_value": empty}
    for count, total in ((3, 3), (1, 4)):
        feed |= {"x": normal(2, count, 128), "last": np.full(2, total - 1, np.int32), "mask": np.ones(total, bool)}
        results = model.run(feed)
        assert_same(results, onnxruntime_outputs(source, {name: x.copy() for name, x in feed.items()}))
        feed |= {"past_key": results["present_key"], "past_value": results["present_value"]}
    with pytest.raises(tk.RunError, match="no padding"):
        model.run(feed | {"last": np.array([4, 2], np.int32), "mask": np.ones(5, bool)})
