import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tensorkiln as tk
from runtime.plans import assert_right, build, layers, rows_of


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_results_are_the_same_at_every_thread_count(bundle, threads):
    with tk.Model(bundle, threads) as model:
        for seed, rows in enumerate([0, 1, 2, 3, 17, 511, 512, 513, 4097, 99_999, 5] * 2):
            assert_right(model, rows_of(rows, seed))


def test_steps_of_one_task_each_run_once_and_in_order():
    with tk.Model(build(layers(flips=9, whole={0, 1, 2, 4, 7, 8})), 3) as model:
        for seed, rows in enumerate([1, 2, 17, 4097] * 20):
            assert_right(model, rows_of(rows, seed), flips=9)


def test_many_threads_run_one_model(model):
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda seed: assert_right(model, rows_of(seed * 37 % 2000, seed)), range(200)))


def test_closing_lets_running_calls_finish(model):
    running = threading.Barrier(5)

    def run_until_closed():
        x = rows_of(20_000)
        running.wait()
        while True:
            assert_right(model, x)

    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(run_until_closed) for _ in range(4)]
        running.wait()
        assert_right(model, rows_of(20_000))
        model.close()
    assert [str(future.exception()) for future in futures] == ["the model net is closed"] * 4


def test_workers_sleep_when_idle_and_end_on_close(bundle):
    before = thread_ids()
    with tk.Model(bundle, 4) as model:
        workers = thread_ids() - before
        assert len(workers) == 3
        assert_right(model, rows_of(1000))
        assert eventually(lambda: all(") S " in Path(f"/proc/self/task/{id}/stat").read_text() for id in workers))
    assert eventually(lambda: not workers & thread_ids())


def test_a_forgotten_model_releases_its_threads(bundle):
    before = thread_ids()
    assert_right(tk.Model(bundle, 3), rows_of(9))
    assert eventually(lambda: thread_ids() <= before)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_and_closes_the_model(model):
    assert_right(model, rows_of(1000))
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            assert_right(model, rows_of(1000, seed=1))
            model.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert_right(model, rows_of(1000, seed=2))
    assert os.waitpid(child, 0)[1] == 0


def test_the_default_thread_count_follows_the_affinity_mask(bundle):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert tk.Model(bundle).threads == 1
    finally:
        os.sched_setaffinity(0, allowed)
