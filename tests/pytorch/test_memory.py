"""Code around a compiled graph sees the strides and the shared memory that eager PyTorch would give it."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from pytorch.programs import randn

graph_break = torch._dynamo.graph_break


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


def compiled(function, **settings):
    return torch.compile(function, backend="tensorkiln", options={"threads": 1}, **settings)


def assert_same_memory(got, expected):
    """Equal values and strides, and a write to any of them changes the same elements of the others."""
    assert [x.stride() for x in got] == [x.stride() for x in expected]
    for number, pair in enumerate(zip(got, expected, strict=True)):
        assert_close(got, expected)
        for x in pair:
            x.detach().fill_(number)
    assert_close(got, expected)


def views(x):
    y, z, last = x * 2, x + 1, (x - 1).contiguous(memory_format=torch.channels_last)
    of_one = y, y[1:, :, ::2], y.view(torch.int32), y.mT
    without_their_base = z[:, 1:], z[:, :-1], z[0, 0].expand(2, -1, -1)
    alone = F.pad(last, (1, 1)), x.sum(1, True).transpose(0, 1), x.exp()[..., -1], x.sin()[:0]
    return *of_one, *without_their_base, *alone, x[1].mT, x.view(torch.int32)[:, 1]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_results_have_the_memory_of_eager_mode(dynamic):
    fast = compiled(views, dynamic=dynamic)
    for shape, start in (((2, 3, 4, 5), 0), ((3, 4, 5, 6) if dynamic else (2, 3, 4, 5), 1)):
        ours, theirs = (randn(shape[0] + 1, *shape[1:])[start : start + shape[0]] for _ in range(2))
        assert_same_memory([ours, *fast(ours)], [theirs, *views(theirs)])


def test_a_write_after_a_graph_break_is_seen_through_other_views():
    def function(x):
        y = x * 2
        row, column = y[:1], y[:, 1]
        graph_break()
        row.zero_()
        graph_break()
        column.add_(y.sum(1))
        return y + row

    x = randn(2, 3).requires_grad_()
    with torch.no_grad():
        assert_close(compiled(function)(x), function(x))


@pytest.mark.slow
def test_arguments_may_overlap_in_one_call_and_not_in_another():
    def function(a, b):
        a.add_(1)
        return a * b, b[1:]

    fast = compiled(function)
    for first, second in ((0, 1), (0, 4), (3, 2), (5, 4)):
        ours, theirs = randn(9), randn(9)
        got, expected = (f(x[first : first + 4], x[second : second + 4]) for f, x in ((fast, ours), (function, theirs)))
        assert_same_memory([ours, *got], [theirs, *expected])
    a, b = randn(4), -randn(4)
    assert fast(a, b)[1].data_ptr() == b[1:].data_ptr()


@pytest.mark.slow
def test_results_whose_sizes_depend_on_the_data_share_memory_too():
    def function(x):
        chosen = x[x[:, 0] > 0]
        return chosen, chosen.T

    fast = compiled(function, fullgraph=True)
    for x in (randn(6, 3), randn(6, 3).abs()):
        assert_same_memory(fast(x), function(x))


@pytest.mark.slow
def test_a_result_that_needs_a_gradient_can_be_written_to():
    def function(x):
        y = x.T * 2
        return y, y[0]

    x = randn(2, 3).requires_grad_()
    y, row = compiled(function)(x)
    y.mul_(2)
    assert_close(row, x[:, 0] * 4)
