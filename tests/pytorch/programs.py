"""Exports small PyTorch programs, and compares what tensorkiln makes of them with PyTorch's own results."""

import torch
from torch.utils._pytree import tree_leaves

from models import load
from tensorkiln.frontend.torch.tensors import as_array, as_tensor


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def export(function, *inputs, dynamic=None):
    module = function if isinstance(function, torch.nn.Module) else Function(function)
    return torch.export.export(module, inputs, dynamic_shapes=dynamic)


def interpreted(source, **options):
    """A function from tensors by name to a list of tensors."""
    run = load(source, **options)
    return lambda **feed: [as_tensor(x.copy()) for x in run({k: as_array(v) for k, v in feed.items()}).values()]


def assert_same(got, expected, **tolerances):
    """Also in type and shape."""
    torch.testing.assert_close(list(got), tree_leaves(expected), equal_nan=True, **tolerances)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape))).to(dtype)
