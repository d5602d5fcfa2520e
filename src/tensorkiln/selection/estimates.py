"""What a layer would cost on a CPU, for a pass that has several forms of it to choose from."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from tensorkiln.core.indexing import static_shape
from tensorkiln.core.symbolic import highest
from tensorkiln.core.target import Target
from tensorkiln.core.techniques import Technique
from tensorkiln.fusion.group import Group
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.leaves import Constant
from tensorkiln.graph.types import Op, TensorType
from tensorkiln.schedules import costs
from tensorkiln.schedules.cpu.contraction import Contraction
from tensorkiln.selection.candidates import candidates_of
from tensorkiln.selection.cpu import cpu_families
from tensorkiln.selection.operands import Operands

_UNHIDDEN_SHARE = 0.2
"""Of the time that the weights take to come from memory, even while there is arithmetic to hide it."""


@lru_cache(1024)
def layer_cycles(
    target: Target, techniques: frozenset[Technique], op: Op, x: TensorType, *weights: TensorType
) -> float:
    graph = Graph()
    operands = [graph.add_input("x", x)]
    for each in weights:
        zeros = np.broadcast_to(np.zeros((), each.dtype.numpy), static_shape(each.shape))
        operands.append(Value(graph, Constant(zeros, may_merge=False), (), each))
    layer = graph.add_unfolded(op, *operands)
    # A contraction's own estimate leaves this out, since it is the same for all its configs.
    fetching = sum(highest(each.bytes) for each in weights) / costs.MEMORY_BYTES_PER_CYCLE
    return min(
        max(cycles + _UNHIDDEN_SHARE * fetching, fetching) if isinstance(family, Contraction) else cycles
        for family, _, cycles in candidates_of(cpu_families(Operands(Group(layer, (), (layer,))), target, techniques))
    )
