"""Where the elements of a tensor are kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.core.symbolic import Shape, Size, at_most, highest, maximum, round_up
from tensorkiln.kernel.algorithm import Stage, Tensor
from tensorkiln.kernel.expr import Expr
from tensorkiln.kernel.layout import Layout
from tensorkiln.kernel.spans import Region
from tensorkiln.kernel.statements import STACK_BYTES, Buffer


@dataclass(frozen=True)
class Storage:
    """A box of a tensor, `shape` elements from `origin`, laid out in a buffer."""

    buffer: Buffer
    layout: Layout
    origin: Shape
    shape: Shape
    padded_axis: int | None = None
    """The innermost axis, if each of its rows has room for a whole number of vectors."""
    folded_axis: int | None = None
    """One that has room only for a sliding window, so that positions on it wrap around."""

    @staticmethod
    def whole(tensor: Tensor, name: str, layout: Layout) -> Storage:
        size, is_constant = tensor.planes * layout.size(tensor.shape), tensor.is_constant
        buffer = Buffer(name, tensor.dtype, size, is_padded=is_constant, is_constant=is_constant, planes=tensor.planes)
        return Storage(buffer, layout, (0,) * len(tensor.shape), tensor.shape)

    @staticmethod
    def local(tensor: Tensor, name: str, layout: Layout, region: Region, lanes: int, folded: int | None) -> Storage:
        """Storage that one task owns."""
        shape = [span.most for span in region]
        innermost = layout.panel_axis if layout.panel_axis is not None else layout.order[-1] if shape else None
        if (layout.panel_axis is not None and layout.panel_width % lanes) or innermost == folded:
            innermost = None
        elif innermost is not None:
            shape[innermost] = round_up(shape[innermost], lanes)
        # Accumulators that a symbolic size cuts short keep the room of a whole tile, so that they stay in registers.
        whole: list[Size] = [*map(highest, shape)]
        is_small = at_most(tensor.planes * layout.size(whole) * tensor.dtype.bytes, STACK_BYTES)
        shape = whole if is_small and isinstance(tensor, Stage) and tensor.reducer else shape
        buffer = Buffer(name, tensor.dtype, tensor.planes * layout.size(shape), is_padded=True, planes=tensor.planes)
        return Storage(buffer, layout, tuple(span.start for span in region), tuple(shape), innermost, folded)

    def offset(self, indices: Sequence[Size]) -> Size:
        within = [at - start for at, start in zip(indices, self.origin, strict=True)]
        if (axis := self.folded_axis) is not None:
            within[axis] = indices[axis] % maximum(self.shape[axis], 1)
        return self.layout.offset(within, self.shape)

    def load(self, indices: Sequence[Size]) -> Expr:
        return self.buffer.load(self.offset(indices))
