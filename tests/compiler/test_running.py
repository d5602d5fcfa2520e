"""One compiled network at many sizes, and from many threads."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorkiln as tk
from compiler.differential import assert_close
from compiler.networks import feed_of, network
from models import onnxruntime_outputs
from tensorkiln.frontend.source import import_model
from tensorkiln.graph.interpreter import interpret


def bits(results):
    return [array.tobytes() for array in results.values()]


def test_the_network_uses_every_family(compilation):
    families = {compiled.kernel.label.split()[0] for compiled in compilation.planned.step_groups}
    assert families >= {"contraction", "winograd", "band", "reduce", "rows", "attention"}


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1), (2, 7, 5, 3), (1, 33, 64, 17), (3, 2, 131, 130), (1, 97, 1, 16)], ids=str
)
def test_agrees_with_onnxruntime_at_any_size(model, sizes):
    feed = feed_of(*sizes)
    assert_close(model.run(feed), onnxruntime_outputs(network(), feed), "compiled")


@pytest.mark.parametrize("sizes", [(0, 4, 4, 3), (2, 4, 4, 0), (0, 1, 1, 0)], ids=str)
def test_empty_axes(model, sizes):
    feed = feed_of(*sizes)
    assert_close(model.run(feed), interpret(import_model(network()), feed).values(), "compiled")


def test_an_image_smaller_than_a_window_is_refused(model):
    with pytest.raises(tk.InputError, match="does not fit"):
        model.run(feed_of(1, 0, 4, 3))


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_every_thread_count_gives_the_same_bits(compilation, model, threads):
    feed = feed_of(2, 75, 90, 200)
    with tk.Model(compilation.bundle, threads) as other:
        assert bits(other.run(feed)) == bits(model.run(feed))


def test_eight_threads_share_one_model(model):
    feeds = [feed_of(1 + n % 2, 20 + n, 40 - n, 5 * n + 1, seed=n) for n in range(8)]
    expected = [bits(model.run(feed)) for feed in feeds]
    with ThreadPoolExecutor(8) as executor:
        assert [bits(results) for results in executor.map(model.run, feeds * 10)] == expected * 10


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gives_the_same_bits(model):
    feed = feed_of(1, 60, 60, 40)
    expected = bits(model.run(feed))
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(bits(model.run(feed)) != expected)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
