"""Holds a random graph to ONNX Runtime at each stage: as imported, after every pass, and compiled."""

from unittest import mock

import numpy as np
import pytest

import tensorkiln as tk
from models import onnxruntime_outputs
from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_optimized, optimize
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import find_target
from tensorkiln.frontend.source import import_model
from tensorkiln.graph.interpreter import interpret
from tensorkiln.graph.verify import verify
from tensorkiln.passes.pipeline import graph_passes
from tensorkiln.runtime import native
from tensorkiln.runtime.memory import allocate_pages
from tensorkiln.selection.operands import Operands

_ERROR = 2e-4
"""Of an output's largest element: a Winograd layer's bound, with as much again for the layers around it."""
_LARGEST_WORKSPACE = 32 << 20
"""Over a hundred of the largest tensors that a random graph has."""


def assert_close(results, expected, stage):
    for (name, result), wanted in zip(results.items(), expected, strict=True):
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(result, wanted, 0, _ERROR * largest, err_msg=f"{name} {stage}", strict=True)


def _allocate_modestly(size):
    assert size <= _LARGEST_WORKSPACE, f"it asks for a workspace of {size >> 20} MiB"
    return allocate_pages(size)


def check_passes(generate, seed):
    model, (feed, *_), _, shapes = generate(seed)
    graph, expected = import_model(model, shapes), onnxruntime_outputs(model, feed)
    assert_close(interpret(graph, feed), expected, "as imported")
    for step in graph_passes(Options().techniques):
        step.run(graph)
        verify(graph)
        assert_close(interpret(graph, feed), expected, f"after {step.name}")


def check_compiled(generate, seed):
    """The seed also picks the target, and whether each kernel gets its default candidate or a random one."""
    model, feeds, doubtful_feed, shapes = generate(seed)
    random = np.random.default_rng(seed)
    target = "x86_64-linux:sse2" if random.random() < 0.2 else "host"
    optimized = optimize(model, Options(shapes=shapes), Progress())
    choices = {}
    for group in optimized.groups if random.random() < 0.5 else ():
        options = backend_for(find_target(target)).candidates(Operands(group), Options().techniques)
        choices[group.key] = options[random.integers(len(options))].label
    compilation = compile_optimized(optimized, "model", Options(target=target, choices=choices), Progress())
    with tk.Model(compilation.bundle, threads=2) as compiled:
        for feed in feeds:
            with mock.patch.object(native, "allocate_pages", _allocate_modestly):
                results = compiled.run(feed)
            assert_close(results, onnxruntime_outputs(model, feed), "compiled")
        # ONNX Runtime is no authority on empty tensors, so here the unoptimised graph decides.
        try:
            expected = interpret(import_model(model), doubtful_feed)
        except (tk.InputError, tk.RunError) as error:
            with pytest.raises(type(error)):
                compiled.run(doubtful_feed)
        else:
            assert_close(compiled.run(doubtful_feed), expected.values(), "compiled, with a dimension shrunk")
