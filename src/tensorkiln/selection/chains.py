"""A fused group of several layers, as the links of a chain."""

from __future__ import annotations

from tensorkiln.core.target import Target
from tensorkiln.fusion.chains import is_band_pair
from tensorkiln.fusion.group import Group, reduces
from tensorkiln.graph.graph import Value
from tensorkiln.kernel.algorithm import Stage, alias
from tensorkiln.kernel.expr import Operation
from tensorkiln.kernel.instructions import multiply_add_for
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.window import Conv, Depthwise, Pool
from tensorkiln.schedules.access import Access
from tensorkiln.schedules.cpu.chain import Chain, Link, ProductLayer, WindowLayer
from tensorkiln.schedules.cpu.contraction import Halo
from tensorkiln.schedules.cpu.window_kernel import WindowKernel
from tensorkiln.selection.operands import Operands, is_view
from tensorkiln.selection.windows import halo_of, padded_source


def is_chain(group: Group) -> bool:
    """Whether it has several layers, and they are more than a pointwise one and the window after it."""
    layers = [member.op for member in group.members if isinstance(member.op, MatMul | Conv | Depthwise | Pool)]
    return len(layers) > 1 and not is_band_pair(layers)


def chain(operands: Operands, target: Target) -> Chain:
    layers = list(filter(reduces, operands.group.members))
    stages = [_define(operands, layer) for layer in layers]
    epilogue = operands.epilogue
    after = (sum(isinstance(node, Operation) for node in Access(source).nodes) for _, source in stages[1:])
    links = [
        _link(operands, target, layer, sums, source, operations)
        for layer, (sums, source), operations in zip(layers, stages, (*after, epilogue.operations), strict=True)
    ]
    return Chain(target, epilogue, stages[-1][0], links, is_view(links[0].source, contiguous=True))


def _define(operands: Operands, layer: Value) -> tuple[Stage, Stage]:
    """A layer's sums, which the members after it then read, and the stage that those are taken over."""
    x, *others = operands.of(layer)
    assert isinstance(layer.op, MatMul | Conv | Depthwise | Pool)
    operands.tensors[layer] = sums = layer.op.algorithm(
        alias("left", x) if isinstance(layer.op, MatMul) else x, *others
    )
    return sums, padded_source(sums)


def _link(operands: Operands, target: Target, layer: Value, sums: Stage, source: Stage, operations: int) -> Link:
    op, (_, *weights), lanes = layer.op, operands.of(layer), min(target.lanes(sums.dtype), 16)
    halo = halo_of(op.window) if isinstance(op, Conv | Depthwise | Pool) else Halo()
    if isinstance(op, MatMul | Conv):
        return Link(ProductLayer(target, lanes, multiply_add_for(target), sums, weights[0], operations), halo, source)
    kernel = WindowKernel(target, lanes, sums, next(iter(weights), None), halo.strides[1], operations)
    return Link(WindowLayer(kernel), halo, source)
