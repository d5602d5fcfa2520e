"""How much arithmetic a node nominally has: two operations for each product in a sum, else one for each element."""

from tensorkiln.core.symbolic import Size, product
from tensorkiln.graph.graph import Value
from tensorkiln.ops.primitives.attention import Attention
from tensorkiln.ops.primitives.byte_blocks import ByteMatMul
from tensorkiln.ops.primitives.elementwise import Elementwise, is_copy
from tensorkiln.ops.primitives.float16 import Float16Layer
from tensorkiln.ops.primitives.integer import IntegerConv, IntegerMatMul
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.reduce import LogSoftmax, Normalize, Reduce, Softmax
from tensorkiln.ops.primitives.scaled import RoundRows, ScaledLayer
from tensorkiln.ops.primitives.stepwise import Stepwise
from tensorkiln.ops.primitives.window import Conv, Depthwise, Pool


def nominal_flops(value: Value) -> Size:
    elements, shapes = value.type.elements, [operand.shape for operand in value.operands]
    match op := value.op:
        case MatMul() | IntegerMatMul():
            return 2 * elements * shapes[0][-1]
        case Conv():
            return 2 * elements * product(shapes[1][1:-1])
        case IntegerConv():
            return 2 * elements * product(op.window.size) * shapes[0][-1] // shapes[1][0]
        case ByteMatMul():
            return 2 * elements * op.weights.depth
        case Float16Layer():
            return 2 * elements * product(shapes[1][:-1])
        case ScaledLayer():
            return 4 * elements * product(shapes[1][:-2]) * (shapes[1][-2] - 1)
        case Depthwise():
            return 2 * elements * product(op.window.size)
        case Pool():
            return elements * product(op.window.size)
        case Attention():
            scores = product(value.shape[:-1]) * shapes[1][-1]
            return scores * (2 * shapes[0][-1] + 2 * value.shape[-1] + len(op.adjustments) + 4)
        case Stepwise():
            return op.operations(*shapes)
        case Reduce():
            return product(shapes[0])
        case Softmax() | LogSoftmax() | Normalize() | RoundRows():
            return 5 * product(shapes[0])
    return elements if isinstance(op, Elementwise) and not is_copy(value) else 0
