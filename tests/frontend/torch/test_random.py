"""The numbers are not PyTorch's, so they are compared with its own as samples of a distribution."""

import pytest
import torch
from torch._higher_order_ops import scan

import tensorkiln as tk
from pytorch.programs import export, interpreted

COUNT = 20_000
WEIGHTS = torch.tensor([1.0, 0, 6, 3])


def draws(x):
    return (
        *(torch.rand(COUNT), torch.rand_like(x, dtype=torch.bfloat16), x.clone().uniform_(-2, 5)),
        *(torch.randn(COUNT, dtype=torch.float64), torch.randn_like(x) - torch.randn_like(x), x.clone().normal_(1, 2)),
        *(torch.normal(x, 3.0), torch.normal(1.0, x), torch.normal(2.0, 0.5, (COUNT,)), x.clone().log_normal_()),
        *(torch.randint(-3, 4, (COUNT,)), torch.randint_like(x, 5), torch.randint(-(2**63), 2**63 - 1, (COUNT,))),
        *(x.bernoulli(), x.clone().bernoulli_(0.9), x.clone().exponential_(2), x.clone().geometric_(0.2)),
        *(x.clone().cauchy_(1, 2), WEIGHTS.multinomial(COUNT, True), WEIGHTS.expand(COUNT, 4).multinomial(2)[:, 1]),
    )


def distance(a, b):
    """Kolmogorov and Smirnov's. For two samples of one distribution, 0.025 has odds of 1 in 100,000."""
    a, b = a.double().sort().values, b.double().sort().values
    points = torch.cat([a, b])
    return (torch.searchsorted(a, points, right=True) - torch.searchsorted(b, points, right=True)).abs().max() / COUNT


def test_each_operator_has_pytorchs_distribution():
    torch.manual_seed(0)
    x = torch.full((COUNT,), 0.3)
    got = interpreted(export(draws, x))(x=x)
    for number, (ours, theirs) in enumerate(zip(got, draws(x), strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert distance(ours, theirs) < 0.025, number
    assert got[1].max() < 1


@pytest.mark.slow
def test_passes_of_a_loop_draw_their_own_numbers():
    def function(x):
        return scan(lambda total, item: (total + item, torch.rand_like(item)), x[0] * 2, x)[1], torch.randperm(50)

    rows, order = interpreted(export(function, x := torch.zeros(4, 3)))(x=x)
    assert len(rows.unique()) == 12
    assert sorted(order.tolist()) == list(range(50)) != order.tolist()


@pytest.mark.slow
def test_under_torch_compile_each_call_draws_anew_from_pytorchs_seed():
    def sample(weights):
        return torch.randn(8), weights.multinomial(1)

    fast = torch.compile(sample, backend="tensorkiln", options={"threads": 1})
    torch.manual_seed(1)
    first, second = fast(WEIGHTS)[0], fast(WEIGHTS)[0]
    torch.manual_seed(1)
    assert torch.equal(fast(WEIGHTS)[0], first)
    assert not torch.isin(first, second).any()
    with pytest.raises(tk.RunError, match="weights of a multinomial"):
        fast(-WEIGHTS)
