import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tensorkiln as tk
from pytorch.programs import randn


@pytest.fixture(autouse=True)
def models(monkeypatch):
    """Weak references to the models that the test has had compiled."""
    made, real = [], tk.compile

    def recording(*arguments, **options):
        made.append(weakref.ref(model := real(*arguments, **options)))
        return model

    monkeypatch.setattr(tk, "compile", recording)
    torch.manual_seed(0)
    yield made
    torch.compiler.reset()


def compiled(model, **settings):
    return torch.compile(model, backend="tensorkiln", options={"threads": 1}, **settings)


def network():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh()).eval()


X = randn(5, 4)


@torch.no_grad()
def test_a_changed_weight_never_gives_a_stale_answer(models):
    model = network()
    fast = compiled(model)
    changes = (
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: model.load_state_dict(network().state_dict()),
        lambda: setattr(model[0].bias, "data", randn(3)),
        lambda: setattr(model[0], "weight", nn.Parameter(randn(3, 4))),
        lambda: (model.train()(X), model.eval()),
    )
    for count, change in enumerate(changes, 1):
        change()
        assert_close(fast(X), model(X))
        assert_close(fast(-X), model(-X))
        assert len(models) == count
    assert [tensor.shape for tensor in models[-1]().inputs] == [(5, 4)]
    assert models[-1]().threads == 1


@torch.no_grad()
def test_instances_share_a_graph_but_not_a_model(models):
    first, second = network(), network()
    for model in (first, second, first, second):
        assert_close(compiled(model)(X), model(X))
    assert len(models) == 2
    del model, second
    gc.collect()
    assert models[1]() is None


@torch.inference_mode()
def test_weights_that_count_no_versions_are_read_at_each_call(models):
    fast = compiled(model := network())
    fast(X)
    model[0].weight.mul_(2)
    assert_close(fast(X), model(X))
    assert len(models) == 1


def test_dynamic_sizes_and_numbers(models):
    def function(x, start, factor):
        return x.reshape(-1)[start : start + 2] * factor, (x > 0).sum(0), x.shape[0] * 2

    fast = compiled(function, dynamic=True)
    for arguments in ((X, 3, 0.5), (randn(7, 2), 6, 0.5), (randn(3, 9), 4, 0.5)):
        assert_close(fast(*arguments), function(*arguments))
    assert len(models) == 1
    assert_close(fast(X, 3, 1.5), function(X, 3, 1.5))


def test_gradients_may_be_enabled_but_not_asked_for():
    model = network()
    y = compiled(model)(X)
    assert_close(y, model(X))
    with pytest.raises(tk.UnsupportedError, match="for inference"):
        y.mul_(2).sum().backward()


@torch.no_grad()
def test_writes_reach_buffers_and_inputs_across_a_graph_break(models):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total += x.sum(0)
            row = x[1]
            torch._dynamo.graph_break()
            row.add_(self.total)
            return row * 2

    model, ours, theirs = Counter(), X.clone(), X.clone()
    fast = compiled(copy.deepcopy(model))
    for _ in range(2):
        assert_close((fast(ours), ours, fast.total), (model(theirs), theirs, model.total))
    assert models[0]() is not None, "the graph that writes to the buffer was compiled again"


@torch.no_grad()
def test_autocast_gives_its_types():
    layer = nn.Linear(4, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(lambda x: layer(x).relu())(X), layer(X).relu())


def test_what_cannot_be_compiled_is_an_error():
    with pytest.raises(tk.UnsupportedError, match=r"(?s)aten::lgamma.*aten::digamma"):
        compiled(lambda x: x.lgamma() + x.digamma())(X)
    with pytest.raises(tk.UnsupportedError, match="training mode"):
        compiled(network().train())(X)
    with pytest.raises(tk.UnsupportedError, match="on the CPU, not on meta"):
        compiled(lambda x: x + 1)(X.to("meta"))
    with pytest.raises(Exception, match="takes the options threads and strict_math, not"):
        torch.compile(lambda x: x + 2, backend="tensorkiln", options={"thread": 1})(X)
