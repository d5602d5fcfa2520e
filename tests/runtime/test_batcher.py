import multiprocessing
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkiln as tk
from models import f32, i64, parse
from tensorkiln import Batcher, images

NEVER = 3600


def lookup(batch):
    text = f"(int64[{batch}, n] x) => (float[{batch}, n] y) {{ y = Gather(table, x) }}"
    return tk.compile(parse(text, table=f32(range(0, 1000, 10))), threads=1)


class Watched:
    """Notes each batch, and can hold it up."""

    def __init__(self, model):
        self.model = model
        self.shapes, self.started, self.may_finish = [], threading.Event(), threading.Event()
        self.may_finish.set()

    def __getattr__(self, name):
        return getattr(self.model, name)

    def __call__(self, x, *others):
        self.shapes.append(x.shape)
        self.started.set()
        self.may_finish.wait()
        return self.model(x, *others)


@pytest.fixture(scope="module")
def compiled():
    return lookup("batch")


@pytest.fixture
def model(compiled):
    return Watched(compiled)


def test_concurrent_requests_are_gathered_and_each_gets_its_own_answer(model):
    with Batcher(model, max_size=4, max_delay=NEVER) as batcher, ThreadPoolExecutor(8) as clients:
        answers = [*clients.map(lambda n: batcher(i64([n, 1])).tolist(), range(40))]
    assert answers == [[10 * n, 10] for n in range(40)]
    assert model.shapes == [(4, 2)] * 10


def test_a_lone_request_runs_at_its_deadline(model):
    with Batcher(model, max_delay=0.001) as batcher:
        assert batcher.submit(i64([3])).result(60).tolist() == [30]


def test_shapes_are_batched_apart_and_closing_finishes_what_waits(model):
    with Batcher(model, max_size=2, max_delay=NEVER) as batcher:
        reused = i64([1])
        first, cancelled = batcher.submit(reused), batcher.submit(i64([1, 2, 3]))
        reused[0] = 2
        assert cancelled.cancel()
        assert [future.result(60)[0] for future in [batcher.submit(i64([n, n])) for n in (4, 5)]] == [40, 50]
    assert (first.result(0).tolist(), model.shapes) == ([10], [(2, 2), (1, 1)])
    with pytest.raises(tk.RunError, match="closed"):
        batcher.submit(reused)


def test_a_bad_request_fails_alone(model):
    with Batcher(model, max_size=5, max_delay=NEVER) as batcher:
        for malformed in ([f32([1])], [i64([[1]])], []):
            with pytest.raises(tk.InputError):
                batcher.submit(*malformed)
        futures = [batcher.submit(i64([n])) for n in (1, 2, 100, 4, 5)]
    assert "out of range" in str(futures.pop(2).exception())
    assert [future.result()[0] for future in futures] == [10, 20, 40, 50]


def test_a_full_queue_pushes_back(model):
    model.may_finish.clear()
    with Batcher(model, max_size=1, capacity=2) as batcher:
        futures = [batcher.submit(i64([0]))]
        model.started.wait()
        futures += [batcher.submit(i64([n])) for n in (1, 2)]
        try:
            with pytest.raises(queue.Full):
                batcher.submit(i64([9]), timeout=0)
        finally:
            model.may_finish.set()
        futures.append(batcher.submit(i64([3])))
    assert [future.result()[0] for future in futures] == [0, 10, 20, 30]


def test_a_fixed_batch_is_filled_up():
    with Batcher(lookup(3), max_delay=NEVER) as batcher:
        futures = [batcher.submit(i64([n])) for n in range(4)]
    np.testing.assert_array_equal([future.result() for future in futures], [[0], [10], [20], [30]])


def test_the_batcher_of_pictures_is_the_same_class():
    assert images.Batcher is Batcher


@pytest.fixture(scope="module")
def encoder():
    text = """(int64[batch, n] ids, float[batch, n] mask)
        => (float[batch, n] each, float[batch] total, float[batch, ?] odd) {
        each = Gather(table, ids)
        masked = Mul(each, mask)
        total = ReduceSum<keepdims = 0>(masked, one)
        odd = Slice(each, one, end, one, two)
    }"""
    return tk.compile(parse(text, table=f32(range(1, 99)), one=i64([1]), two=i64([2]), end=i64([2**62])), threads=1)


def test_texts_of_all_lengths_share_batches_and_get_what_they_would_alone(encoder):
    texts = [{"ids": list(range(length)), "mask": [1] * length} for length in range(32)]
    model = Watched(encoder)
    with Batcher(model, pad="n", max_delay=NEVER) as batcher, ThreadPoolExecutor(32) as clients:
        results = [*clients.map(batcher.run, texts)]
    assert [size for size, _ in model.shapes] == [8] * 4
    for text, result in zip(texts, results, strict=True):
        alone = encoder.run({name: [numbers] for name, numbers in text.items()})
        assert list(result) == list(alone)
        for name in alone:
            np.testing.assert_array_equal(result[name], alone[name][0], strict=True)


def test_the_oldest_request_goes_with_those_nearest_in_length(model):
    model.may_finish.clear()
    with Batcher(model, max_size=2, max_delay=0, pad=["n"]) as batcher:
        batcher.submit([0])
        model.started.wait()
        for length in (2, 50, 3, 60):
            batcher.submit([0] * length)
        model.may_finish.set()
    assert model.shapes == [(1, 1), (2, 3), (2, 60)]


def test_the_padding_is_chosen_by_input(encoder):
    with Batcher(encoder, max_size=2, max_delay=NEVER, pad="n", fill={"ids": 9, "mask": 0.5}) as batcher:
        short, _ = batcher.submit([0], [1]), batcher.submit([0, 0], [1, 1])
        assert short.result(60)[1] == 1 + 10 * 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": "batch"}, "cannot pad along 'batch'"),
        ({"pad": "n", "fill": {"tokens": 0}}, "fill names 'tokens'"),
        ({"pad": "n", "fill": {"ids": 0.5}}, "do not fit int64"),
    ],
)
def test_wrong_padding_is_refused(encoder, options, message):
    with pytest.raises(tk.InputError, match=message):
        Batcher(encoder, **options)


def test_results_that_would_depend_on_the_other_requests_are_refused():
    text = """(float[batch, n] x, float[batch, length] z) => (float[?, ?] joined, float[?, ?] pairs) {
        joined = Concat<axis = 1>(x, z)
        turned = Transpose(x)
        pairs = MatMul(x, turned)
    }"""
    joined, pairs = (tk.compile(parse(text), outputs=[name], threads=1) for name in ("joined", "pairs"))
    with pytest.raises(tk.InputError, match="joins length and n"):
        Batcher(joined, pad="n")
    with pytest.raises(tk.InputError, match="one batch axis"):
        Batcher(pairs)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
def test_a_forked_child_is_served_too(compiled):
    with Batcher(compiled, max_delay=0) as batcher:
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(int(batcher.submit([3]).result(20)[0]))
        )
        child.start()
        child.join()
    assert child.exitcode == 30
