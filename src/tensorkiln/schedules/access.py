"""How a stage's axes move through the memory that it reads."""

from __future__ import annotations

from tensorkiln.core.indexing import flatten, stride_along
from tensorkiln.core.symbolic import Size, Symbol, symbols_of
from tensorkiln.kernel.algorithm import Stage, Tensor, extent_of
from tensorkiln.kernel.expr import Expr, Lookup, Read, walk
from tensorkiln.kernel.instructions import Word
from tensorkiln.kernel.placement import Placement
from tensorkiln.kernel.schedule import Schedule


class Access:
    """A stage's formula with every plain stage behind it inlined."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.body: Expr = Placement(Schedule(stage)).bodies[stage]
        self.nodes = list(walk(self.body))
        self.reads = [node for node in self.nodes if isinstance(node, Read)]
        self.offsets = [flatten(read.indices, read.tensor.shape) for read in self.reads]

    @property
    def viewed(self) -> Tensor | None:
        """The argument, if the stage only reads that at some index."""
        is_word = isinstance(self.body, Word) and list(self.body.operands) == self.reads
        is_word = is_word and all(offset - self.offsets[0] == n for n, offset in enumerate(self.offsets))
        is_view = (isinstance(self.body, Read) or is_word) and not isinstance(self.reads[0].tensor, Stage)
        return self.reads[0].tensor if is_view else None

    def stride(self, axis: Symbol) -> Size | None:
        """The stride through memory of a view, or None if the stage is no view or the stride varies."""
        return stride_along(self.offsets[0], axis) if self.viewed else None

    def contiguous_axis(self) -> int:
        """The axis along which most reads are contiguous. The last one wins a tie."""

        def score(axis: Symbol) -> int:
            return sum(stride_along(offset, axis) == 1 for offset in self.offsets) if axis.high != 0 else -1

        return max(reversed(range(len(self.stage.axes))), key=lambda place: score(self.stage.axes[place]))

    def is_one_run(self, outer: Symbol, inner: Symbol, stored_at: Size) -> bool:
        """Whether an iteration of `outer` is to every address and guard what a whole pass of `inner` is."""
        positions = [size for node in self.nodes if not isinstance(node, Read | Lookup) for size in node.sizes]
        for size in (stored_at, *self.offsets, *positions):
            if outer in symbols_of(size) or inner in symbols_of(size):
                far, near = stride_along(size, outer), stride_along(size, inner)
                if near is None or far != near * extent_of(inner):
                    return False
        return True
