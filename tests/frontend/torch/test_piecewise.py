import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

from pytorch.programs import assert_same, export, interpreted, randn
from tensorkiln.frontend.torch import piecewise

X = randn(3, 4)


def in_blocks(x):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return (x.sin() @ x.T).transpose(0, 1)


def in_place(x):
    y = F.hardswish(x)
    y += x
    return F.relu(y, inplace=True)


def under_an_earlier_view(x):
    y = x.sin()
    row = y[0]
    y += 1
    return row


def through(alias):
    def write(x):
        y = x.sin()
        alias(y).add_(1)
        return y

    return write


@pytest.mark.parametrize(
    ("function", "is_piecewise"),
    [
        (lambda x: (x.flatten(), x.unflatten(1, (2, 2)).unbind(2), torch.zeros(2), F.silu(x.square())), True),
        (in_blocks, True),
        (in_place, True),
        (lambda x: x.sin().ge_(0) - 2, True),  # It stays a float, where `ge` gives a bool.
        (under_an_earlier_view, False),
        (through(lambda y: y.T), False),
        (through(lambda y: torch.einsum("ij->ji", y)), False),
        (through(lambda y: F.feature_alpha_dropout(y, training=False)), False),
        (through(torch.atleast_1d), False),
        (through(lambda y: y.to(torch.float32)), False),
        (lambda x: x.T.contiguous().as_strided((2,), (2,)), False),
    ],
)
def test_only_what_depends_on_values_alone_is_decomposed_piecewise(function, is_piecewise):
    program = export(function, X, dynamic=[{0: Dim.AUTO}])
    before = str(program.graph)
    assert (piecewise.decomposed_piecewise(program.graph_module, ()) is not None) == is_piecewise
    assert_same(interpreted(program)(x=X), function(X))
    assert str(program.graph) == before


def test_nodes_of_one_kind_are_traced_once(monkeypatch):
    traced, make_fx = [], piecewise.make_fx
    monkeypatch.setattr(piecewise, "make_fx", lambda *given, **named: traced.append(1) or make_fx(*given, **named))

    def function(x):
        return x.square().square().square(), torch.outer(x[0], x[1]), torch.outer(x[0], x[:, 0])

    assert_same(interpreted(export(function, X))(x=X), function(X))
    assert len(traced) == 3
