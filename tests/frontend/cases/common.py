"""What the cases are built with. A case is a function that returns a model and one or more feeds."""

import numpy as np

from models import f32

CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


def rename(model, names):
    """Give tensors names that the text syntax cannot spell."""
    graph = model.graph
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]


class Random:
    """Seeded arrays, from the NumPy generator whose stream never changes."""

    def __init__(self, seed):
        self._state = np.random.RandomState(seed)

    def normal(self, *shape, scale=1.0):
        return f32(scale * self._state.standard_normal(shape))

    def positive(self, *shape):
        return f32(self._state.uniform(0.5, 2.0, shape))

    def integers(self, low, high, *shape, dtype):
        return self._state.randint(low, high + 1, shape, dtype=np.int64).astype(dtype)
