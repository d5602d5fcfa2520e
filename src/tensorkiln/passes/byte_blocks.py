"""`precision="int8"` on a CPU: a product with packed weights rounds its activations, and multiplies integers."""

from __future__ import annotations

from tensorkiln.graph.graph import Value
from tensorkiln.graph.rewrite import Declined
from tensorkiln.kernel.byte_scaling import TERMS
from tensorkiln.ops.primitives.byte_blocks import ByteMatMul, ByteRows, RoundableMatMul, interleaved
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.packed import Unpack


def multiply_in_int8(value: Value) -> Value | Declined | None:
    if not isinstance(value.op, MatMul) or not isinstance(unpack := value.operands[1].op, Unpack):
        return None
    graph, (x, weights) = value.graph, value.operands
    words, *others = weights.operands
    if weights.rank != 2 or words.data is None:
        return None
    if unpack.depth % TERMS or unpack.block % TERMS:
        return Declined(f"its depth or its blocks are no multiple of {TERMS}, so its activations stay in float32")
    if unpack.bits == 4:
        words = graph.weights(interleaved(words.data))
    return graph.add(ByteMatMul(unpack), graph.add(ByteRows(), x), words, *others)


def multiply_in_int8_where_allowed(value: Value) -> Value | Declined | None:
    return multiply_in_int8(value) if isinstance(value.op, RoundableMatMul) else None
