"""Each form of a small model, as `--dump` writes it. `pytest tests/goldens --update-goldens` rewrites the files.

They show the shape of the code, so that a change to it is seen in review. Other tests show that it is right.
"""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from models import parse
from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_model
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import find_target

CPU, GPU = "x86_64-linux:avx2", "x86_64-linux:opencl"
MODELS = {
    CPU: """(float[4,8] x) => (float[] y) {
        product = MatMul(x, w) scaled = Mul(product, scale) positive = Relu(scaled) y = ReduceSum(positive, axes)
    }""",
    GPU: "(float[n,64] x) => (float[] y) { square = Mul(x, x) y = ReduceSum(square, axes) }",
}
GOLDENS = {
    "graph.txt": (CPU, "imported.txt"),
    "rewrites.txt": (CPU, "rewrites.txt"),
    "groups.txt": (CPU, "fusion.txt"),
    "loops.txt": (CPU, "loops.txt"),
    "kernels.c": (CPU, "kernels.c"),
    "plan.txt": (CPU, "plan.txt"),
    "gpu_loops.txt": (GPU, "loops.txt"),
    "gpu_kernels.c": (GPU, "kernels.c"),
}


@cache
def dump(target):
    """Less the prelude, which is a source file."""
    forms, prelude = {}, backend_for(find_target(target)).prelude

    class Forms(Progress):
        def artifact(self, name, text):
            forms[name] = text().removeprefix(prelude).lstrip()

    weights = np.arange(128, dtype=np.float32).reshape(8, 16)
    model = parse(MODELS[target], w=weights, scale=weights[1], axes=np.array([1]))
    for node in model.graph.node:
        node.name = node.output[0]
    compile_model(model, Options(target=target, emit="source", records=os.devnull), Forms())
    return forms


@pytest.mark.parametrize("name", GOLDENS)
def test_a_form_is_as_it_was(name, request):
    (target, form), golden = GOLDENS[name], Path(__file__).with_name(name)
    if request.config.getoption("--update-goldens"):
        golden.write_text(dump(target)[form], encoding="utf-8")
    assert dump(target)[form] == golden.read_text(encoding="utf-8"), "if that is meant, run with --update-goldens"
