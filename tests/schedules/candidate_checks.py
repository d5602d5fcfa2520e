"""Runs every kernel of a small graph under a chosen candidate, on guarded buffers, against the NumPy meaning."""

from dataclasses import replace

import numpy as np

from kernel.shared_library import PendingKernel, build_together
from tensorkiln.compiler.backends import backend_for
from tensorkiln.core.dtypes import BOOL, F32
from tensorkiln.core.symbolic import Symbol, symbol
from tensorkiln.core.target import AVX2, AVX512, SSE2, host
from tensorkiln.core.techniques import Technique
from tensorkiln.fusion.fusing import fuse
from tensorkiln.graph.graph import Graph
from tensorkiln.graph.printer import format_graph
from tensorkiln.graph.rewrite import rewrite
from tensorkiln.graph.types import Dimensions, TensorType
from tensorkiln.ops.primitives.halves import from_half
from tensorkiln.selection.operands import Operands

TARGETS = {
    "host": host(),
    "sse2": SSE2,
    # The tiles of AVX-512, in instructions that this CPU has.
    "wide": replace(host(), vector_bytes=AVX512.vector_bytes, registers=AVX512.registers),
}
if "avx512" in host().features:  # Then the host is the wide one, and it is AVX2 that would go untested.
    del TARGETS["wide"]
    TARGETS["avx2"] = AVX2
CACHE_BYTES = 1 << 20
# Each is a share of the largest result. Winograd's is the bound that its module states for its most points.
_ERROR = {np.dtype(np.float32): 1e-5, np.dtype(np.float64): 1e-13}
_WINOGRAD_ERROR = 1e-4
_HALF_WEIGHTS_ERROR = 2**-10
"""An attention on float16 operands rounds its softmax to float16 too, which its NumPy meaning does not."""


class GraphBuilder:
    """A graph in the making, with sizes and data drawn from a seed."""

    def __init__(self, seed, target):
        self.graph, self.random, self.target = Graph(), np.random.default_rng(seed), target
        self.lanes = target.lanes(F32)
        self._is_symbolic = seed % 2
        self._runs = [{}, {}, {}, {}]
        self._edits = {}

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def edge(self, *tiles):
        """A size next to a multiple of one of the tiles."""
        tile = self.pick(*tiles)
        return max(self.pick(1, tile - 1, tile, tile + 1, 2 * tile, 2 * tile + 1, 3 * tile - 1), 1)

    def free(self, *tiles, least=0):
        """A size that half of all graphs leave to the run: two edges, the least above zero, and a mix of those."""
        if not self._is_symbolic or self.random.random() < 0.25:
            return max(self.edge(*tiles) if self.random.random() < 0.95 else 0, least)
        sizes = [max(size, least) for size in (self.edge(*tiles), self.edge(*tiles), 1)]
        dimension = symbol(f"n{len(self._runs[0])}", 0, 2**31 - 1, self.pick(*sizes, 64))
        for run, size in zip(self._runs, [*sizes, self.pick(least, sizes[0])], strict=True):
            run[dimension] = size
        return dimension

    def data(self, shape, dtype):
        if dtype.is_float:
            return np.asarray(self.random.standard_normal(shape), dtype.numpy)
        low, high = (0, 2) if dtype == BOOL else (-100, 100)
        return np.asarray(self.random.integers(low, high, shape)).astype(dtype.numpy)

    def input(self, *shape, dtype=F32, edit=None):
        """`edit` changes each run's random array in place."""
        value = self.graph.add_input(f"x{len(self.graph.inputs)}", TensorType(dtype, shape))
        self._edits[value] = edit
        return value

    def weights(self, *shape, dtype=F32):
        return self.graph.constant(self.data(shape, dtype))

    def operand(self, *shape, dtype=F32):
        """An input or, where its shape allows, a constant."""
        can_be_constant = not any(isinstance(size, Symbol) for size in shape)
        return self.pick(self.input, self.weights if can_be_constant else self.input)(*shape, dtype=dtype)

    def evaluations(self):
        """For each run, its sizes and the array of every value."""
        for sizes in {tuple(run.values()): run for run in self._runs}.values():
            dimensions, arrays = Dimensions(sizes), {}
            for value in self.graph.order():
                if value in self._edits:
                    arrays[value] = self.data(dimensions.shape(value.shape), value.dtype)
                    if self._edits[value] and arrays[value].size:
                        self._edits[value](arrays[value])
                else:
                    with np.errstate(all="ignore"):
                        result = value.op.evaluate(dimensions, *(arrays[x] for x in value.operands))
                        arrays[value] = np.asarray(result, value.dtype.numpy)
            yield sizes, arrays


class ScheduledGraph:
    def __init__(self, builder, result, wanted="", kernel=PendingKernel, rules=(), place=lambda groups: groups):
        """Where some of a group's candidates have `wanted` in their label, one of those is taken.

        `place` may give some of the groups to a provider.
        """
        builder.graph.add_output("y", result)
        builder.graph.prune()
        if rules:
            rewrite(builder.graph, rules)
        self.builder, self.kernels, self.labels = builder, [], []
        for group in place(fuse(builder.graph, not builder.target.device, CACHE_BYTES * (wanted == "chain"))[0]):
            operands = Operands(group)
            options = backend_for(builder.target).candidates(operands, set(Technique))
            options = [option for option in options if wanted in option.label] or options
            options = [option for option in options if option.label.startswith(wanted)] or options
            cheapest = min(options, key=lambda option: option.cycles)
            chosen = cheapest if builder.random.random() < 0.25 else builder.pick(*options)
            self.labels.append(chosen.label)
            self.kernels.append((operands, kernel(chosen.family.schedule(chosen.config))))

    def check(self):
        for sizes, arrays in self.builder.evaluations():
            for label, (operands, kernel) in zip(self.labels, self.kernels, strict=True):
                group = operands.group
                result = kernel({operands.tensors[x]: arrays[x] for x in group.inputs}, sizes, group.output.shape)
                expected = arrays[group.output]
                error = _WINOGRAD_ERROR if label.startswith("winograd") else _ERROR.get(expected.dtype, 0)
                if label.startswith("flash") and group.anchor.operands[0].op is from_half:
                    error = _HALF_WEIGHTS_ERROR
                context = f"{label} at {sizes} in\n{format_graph(self.builder.graph)}"
                if error:
                    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
                    np.testing.assert_allclose(result, expected, 0, error * largest, err_msg=context)
                else:
                    np.testing.assert_array_equal(result, expected, context)


def check_generated(draw, seeds, target, wanted=""):
    """Checks the graph that `draw` makes from each seed. Returns the labels of the candidates that ran."""
    builders = [GraphBuilder(seed, TARGETS[target]) for seed in seeds]
    graphs = [ScheduledGraph(builder, draw(builder), wanted) for builder in builders]
    build_together([kernel for scheduled in graphs for _, kernel in scheduled.kernels], TARGETS[target])
    for scheduled in graphs:
        scheduled.check()
    return [label for scheduled in graphs for label in scheduled.labels]
