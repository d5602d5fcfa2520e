import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkiln as tk
from models import f32, i64, parse
from tensorkiln.images import Batcher

NEVER = 3600


def lookup(batch):
    text = f"(int64[{batch}, n] x) => (float[{batch}, n] y) {{ y = Gather(table, x) }}"
    return tk.compile(parse(text, table=f32(range(0, 1000, 10))), threads=1)


class Watched:
    """Notes each batch, and can hold it up."""

    def __init__(self, model):
        self.model, self.inputs, self.outputs = model, model.inputs, model.outputs
        self.shapes, self.started, self.may_finish = [], threading.Event(), threading.Event()
        self.may_finish.set()

    def __call__(self, x):
        self.shapes.append(x.shape)
        self.started.set()
        self.may_finish.wait()
        return self.model(x)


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
