import numpy as np
import pytest

import tensorkiln as tk
from compiler.integer.layers import convolved, integer_model
from compiler.targets.runners import run_elsewhere
from models import one_node
from tensorkiln.compiler.backends import backend_for
from tensorkiln.compiler.options import Options
from tensorkiln.compiler.pipeline import compile_optimized, optimize
from tensorkiln.core.progress import Progress
from tensorkiln.core.target import PLATFORMS, find_target, host
from tensorkiln.graph.interpreter import interpret
from tensorkiln.ops.primitives.integer import IntegerLayer
from tensorkiln.selection.operands import Operands

NATIVE = [target.name for target in PLATFORMS[host().platform] if target.tier in host().features]
FAMILIES = DIRECT, SMALL_TILES, LARGE_TILES = "contraction", "winograd points=(4", "winograd points=(6"
FOLDED = "folded"


def assert_exact(results, expected):
    for name, wanted in expected.items():
        np.testing.assert_array_equal(results[name], wanted, name, strict=True)


def with_each_family(optimized, target, families=FAMILIES):
    """A compilation for the cheapest direct candidates, and one for those of each size of Winograd tile."""
    options = {
        group.key: backend_for(find_target(target)).candidates(Operands(group), Options().techniques)
        for group in optimized.groups
    }
    for wanted in families:
        matching = {key: [each for each in some if each.label.startswith(wanted)] for key, some in options.items()}
        if choices := {key: min(some, key=lambda each: each.cycles).label for key, some in matching.items() if some}:
            yield (
                wanted,
                compile_optimized(optimized, "net", Options(target=target, choices=choices), Progress()).bundle,
            )


def test_the_layers_become_integer_ones_with_the_same_meaning():
    model, feed, expected = integer_model()
    graph = optimize(model, Options(), Progress()).graph
    assert sum(isinstance(value.op, IntegerLayer) for value in graph.order()) == len(expected) - 1  # One is depthwise.
    assert_exact(interpret(graph, feed), expected)


@pytest.mark.parametrize("target", NATIVE)
def test_each_family_is_exact_at_extreme_values(target):
    model, feed, expected = integer_model()
    families = FAMILIES if target == NATIVE[-1] else (DIRECT, SMALL_TILES) if "avx2" in target else (DIRECT,)
    families += (FOLDED,) * (target in (NATIVE[0], NATIVE[-1]))
    bundles = dict(with_each_family(optimize(model, Options(), Progress()), target, families))
    assert len(bundles) == len(families)
    for bundle in bundles.values():
        assert_exact(tk.Model(bundle).run(feed), expected)


@pytest.mark.parametrize("target", NATIVE)
@pytest.mark.parametrize("largest", [128, 129])
def test_pairs_of_weights_at_the_edge_of_16_bits(target, largest):
    """255 * 128 fits in an int16, and 255 * 129 does not."""
    random = np.random.default_rng(0)
    weights = random.integers(2, 127, (68, 24))
    weights[1::2] = largest - weights[::2]
    weights = (weights[:-1] * (-1) ** np.arange(24)).astype(np.int8)
    x = np.where(random.random((7, 67)) < 0.8, 255, 0).astype(np.uint8)
    model, feed = one_node("MatMulInteger", [x], [weights])
    (group,) = optimize(model, Options(), Progress()).groups
    assert group.anchor.op.has_small_pairs == (largest == 128)
    assert_exact(tk.compile(model, target=target).run(feed), {"y0": x.astype(np.int32) @ weights})


@pytest.mark.parametrize(("inputs", "families"), [(112, 3), (116, 2)])
def test_winograd_is_offered_only_while_its_sums_have_bits_to_spare(inputs, families):
    """255 * 128 * 9 * 114 is just under 2^25. The checkerboard gives the input transform its largest values."""
    filters = np.full((8, inputs, 3, 3), -128, np.int8)
    x = np.full((2, inputs, 8, 8), 255, np.uint8)
    x[1] *= (np.indices((8, 8)) // 2).sum(0).astype(np.uint8) % 2
    model, feed = one_node("ConvInteger", [x], [filters], pads=[1] * 4)
    bundles = dict(with_each_family(optimize(model, Options(), Progress()), "host"))
    assert len(bundles) == families
    for bundle in bundles.values():
        assert_exact(tk.Model(bundle).run(feed), {"y0": convolved(x.astype(np.int32), filters.astype(np.int32), 1, 1)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "cpu", "families"),
    [
        ("aarch64-linux:neon", "cortex-a53", (DIRECT, LARGE_TILES)),
        ("aarch64-linux:dotprod", "cortex-a76", (DIRECT,)),
        ("aarch64-linux:i8mm", "max", (DIRECT, "row_pairs")),
        ("wasm32", None, (DIRECT, SMALL_TILES)),
    ],
)
def test_other_architectures_give_the_same_bits(tmp_path, target, cpu, families):
    model, feed, expected = integer_model()
    for number, (_, bundle) in enumerate(with_each_family(optimize(model, Options(), Progress()), target, families)):
        _, results = run_elsewhere(bundle, feed, expected.values(), tmp_path / str(number), cpu)
        assert_exact(results, expected)
