"""Which groups CUTLASS takes. schedules/gpu/cutlass.py makes their kernels."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.compiler.providers.provider import Provider
from tensorkiln.core.dtypes import F32
from tensorkiln.core.symbolic import Shape, at_most
from tensorkiln.core.traversal import postorder
from tensorkiln.fusion.group import CUTLASS, Group
from tensorkiln.graph.graph import Value
from tensorkiln.graph.rewrite import NearMiss
from tensorkiln.ops.primitives.attention import Attention
from tensorkiln.ops.primitives.integer import IntegerLayer
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.movement import Gather
from tensorkiln.ops.primitives.packed import Unpack
from tensorkiln.ops.primitives.window import Conv, Depthwise, Window
from tensorkiln.toolchain import cutlass

_RULE = "offload_to_CUTLASS"
_LONGEST_WINDOW = 32
"""CUTLASS keeps a bit for each tap of an axis, in one word."""


class Cutlass(Provider):
    name = CUTLASS

    def take_groups(self, groups: Sequence[Group]) -> tuple[Sequence[Group], list[NearMiss]]:
        cutlass.headers()  # So that a missing extra is an error whatever the model.
        placed, misses = [], []
        for group in groups:
            anchor = None if group.provider else group.anchor
            if anchor is None or not isinstance(anchor.op, MatMul | Conv | Depthwise | Attention | IntegerLayer):
                placed.append(group)
            elif reason := _why_not(anchor, group):
                placed.append(group)
                misses.append(NearMiss(_RULE, anchor.origins, reason))
            else:
                placed.append(group.given_to(self.name))
        return placed, misses

    def notices(self) -> dict[str, bytes]:
        return {"CUTLASS_LICENSE.txt": cutlass.licence()}


def _why_not(anchor: Value, group: Group) -> str | None:
    match anchor.op:
        case Attention():
            return "its products are fused with their softmax, which stores no scores; strict_math keeps them apart"
        case Depthwise():
            return "it is depthwise, so it is no matrix product"
        case IntegerLayer():
            return "it multiplies integers; offload the float model, with precision half for tensor cores"
        case Conv(window=window) if len(window.size) > 2:
            return f"its window has {len(window.size)} axes, and only one or two are offloaded"
        case Conv(window=window) if max(window.size, default=1) > _LONGEST_WINDOW:
            return f"its window has {max(window.size)} taps along an axis, and CUTLASS takes up to {_LONGEST_WINDOW}"
        case Conv(window=window) if _meets_only_padding(window, anchor.shape):
            return "its window meets nothing but padding"
    if anchor.dtype != F32:
        return f"it multiplies {anchor.dtype}; only float32 is offloaded, which precision half may round"
    left, right = ([*postorder([x], lambda x: x.operands if x in group.members else ())] for x in anchor.operands)
    if any(isinstance(x.op, Unpack) for x in right):
        return "its weights are packed, and CUTLASS would need them stored unpacked; use float32 or float16 weights"
    if any(x in group.members and isinstance(x.op, Gather) and x.operands[0].rank > 2 for x in right):
        return "it picks a matrix for each block of rows, as a mixture of experts does, and CUTLASS would need copies"
    if any(x.data is not None and x.rank > 1 and x in left for x in right):
        return "both its operands read one constant, which can be stored in only one order"
    if any(0 in x.shape for x in anchor.operands):
        return "an operand is empty"
    return None


def _meets_only_padding(window: Window, result: Shape) -> bool:
    axes = zip(result[1:-1], window.strides, window.reach, window.padding, strict=True)
    return any(at_most((count - 1) * stride + reach, before) for count, stride, reach, (before, _) in axes)
