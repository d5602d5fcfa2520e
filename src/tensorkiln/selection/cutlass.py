"""The kernel family of a fused group that CUTLASS has taken."""

from tensorkiln.core.target import Target
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.window import Conv
from tensorkiln.schedules.gpu.cutlass import Cutlass
from tensorkiln.schedules.gpu.cutlass_layers import Convolution, Product, Slide
from tensorkiln.selection.operands import Operands


def cutlass_family(operands: Operands, target: Target) -> Cutlass:
    anchor = operands.group.anchor
    assert anchor
    x, y = operands.of(anchor)
    if not isinstance(anchor.op, Conv):
        return Cutlass.of(target, operands.epilogue, Product.of(MatMul().algorithm(x, y), target.gpu))
    window = anchor.op.window
    befores = (before for before, _ in window.padding)
    slides = [*map(Slide, anchor.shape[1:-1], window.size, befores, window.strides, window.dilations)]
    return Cutlass.of(target, operands.epilogue, Convolution.of(x, y, slides, target.gpu))
