"""Runs the passes on a model, holding each one to the verifier and to the values that the model had before."""

from collections import Counter

import numpy as np

from models import parse
from tensorkiln.compiler.options import Options
from tensorkiln.core.symbolic import typical
from tensorkiln.frontend.source import import_model
from tensorkiln.fusion.fusing import fuse
from tensorkiln.graph.interpreter import interpret
from tensorkiln.graph.verify import verify
from tensorkiln.passes.pipeline import graph_passes


def random_feed(graph):
    """Symbolic dimensions are at most 7, and integers are 0 or 1."""
    random, feed = np.random.default_rng(0), {}
    for name, value in graph.inputs.items():
        shape = [size if isinstance(size, int) else min(typical(size), 7) for size in value.shape]
        data = random.standard_normal(shape) if value.dtype.is_float else random.integers(0, 2, shape)
        feed[name] = np.asarray(data, value.dtype.numpy)
    return feed


class Optimized:
    """A graph in ONNX's text syntax, with its initializers. A tuple stands for random weights of that shape."""

    def __init__(self, text, strict_math=False, feed=None, **initializers):
        random = np.random.default_rng(1)

        def array(given):
            data = np.asarray(random.standard_normal(given) if isinstance(given, tuple) else given)
            return data.astype(np.float32) if data.dtype.kind == "f" else data

        self.model = parse(text, 20, **{name: array(given) for name, given in initializers.items()})
        self.graph, self.reasons = import_model(self.model), []
        feed = feed or random_feed(self.graph)
        self.before = interpret(self.graph, feed)
        for step in graph_passes(Options(strict_math=strict_math).techniques):
            self.reasons += [miss.reason for miss in step.run(self.graph)]
            verify(self.graph)
            self.after = interpret(self.graph, feed)
            for name, wanted in self.before.items():
                bound = 1e-5 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                np.testing.assert_allclose(self.after[name], wanted, 0, bound, err_msg=step.name, strict=True)
        self.ops = Counter(value.op.name for value in self.graph.order() if value.operands)
        self.groups, unfused = fuse(self.graph, bands=True)
        verify(self.graph)
        self.reasons += [miss.reason for miss in unfused]

    @property
    def kernels(self):
        """The names of each kernel's operators."""
        return [[member.op.name for member in group.members] for group in self.groups]

    def only(self, name):
        (value,) = (value for value in self.graph.order() if value.op.name == name)
        return value

    def declined(self, words):
        return any(words in reason for reason in self.reasons)
