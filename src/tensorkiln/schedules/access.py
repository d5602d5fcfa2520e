"""How a stage's axes move through the memory that it reads."""

from __future__ import annotations

from collections.abc import Iterable

from tensorkiln.core.indexing import flatten, stride_along
from tensorkiln.core.symbolic import (
    Binary,
    Quotient,
    Remainder,
    Size,
    Substitution,
    Symbol,
    highest,
    index,
    symbols_of,
    terms_of,
)
from tensorkiln.kernel.algorithm import Scatter, Stage, Tensor, define, extent_of
from tensorkiln.kernel.expr import Expr, Lookup, Read, substitute, walk
from tensorkiln.kernel.instructions import Word
from tensorkiln.kernel.placement import Placement
from tensorkiln.kernel.schedule import Schedule

_SHORTEST_PART = 8
"""A remainder by less is a pattern within a vector, which shuffles deal with."""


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

    def picks_along(self, axis: Symbol) -> bool:
        """Whether some gather has an index of its own for each position on it."""
        return any(isinstance(node, Lookup) and axis in node.value.symbols for node in self.nodes)

    @property
    def gathered_axis(self) -> Symbol | None:
        """One along which all its gathers read whole rows, and those are long enough for vectors."""
        positions = {node.position for node in self.nodes if isinstance(node, Lookup)}
        gathered = [at for at, read in zip(self.offsets, self.reads, strict=True) if read.symbols & positions]
        for axis in self.stage.axes if gathered else ():
            is_free = highest(extent_of(axis)) >= _SHORTEST_PART and not self.picks_along(axis)
            if is_free and all(stride_along(at, axis) == 1 for at in gathered):
                return axis
        return None

    def contiguous_axis(self) -> int:
        """That of gathered rows, or else the one along which most reads are contiguous. The last one wins a tie."""
        if rows := self.gathered_axis:
            return self.stage.axes.index(rows)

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


def atoms_in(sizes: Iterable[Size]) -> list[Binary]:
    """The divisions, remainders and clamps in them, at any depth. Each is visited once, however often it is shared."""
    found: dict[Binary, None] = {}

    def visit(size: Size) -> None:
        for atom in (atom for monomial in terms_of(size) for atom in monomial):
            if isinstance(atom, Binary) and atom not in found:
                found[atom] = None
                visit(atom.left)
                visit(atom.right)

    for size in sizes:
        visit(size)
    return list(found)


def without_divisions(out: Stage, first_axis: int = 0) -> Access:
    """A kernel's output, in which each axis that its addresses divide evenly has become two.

    Repeats, shuffles and reshapes of symbolic sizes then have steady strides.
    """
    access = Access(out)
    assert out.scatter
    # A reshape's divisions cancel in its address, but by a symbolic size they no longer do once loops are fused.
    indices = [at for read in access.reads for at in read.indices] if not first_axis else []
    symbolic = (atom for atom in atoms_in(indices) if not isinstance(atom.right, int))
    for atom in (*atoms_in((out.scatter.offset, *access.offsets)), *symbolic):
        axis, part = atom.left, atom.right
        if not isinstance(atom, Quotient | Remainder) or axis not in out.axes[first_axis:]:
            continue
        assert isinstance(axis, Symbol)
        is_long = not isinstance(part, int) or part >= _SHORTEST_PART
        if is_long and symbols_of(part).isdisjoint(out.axes) and extent_of(axis) % part == 0:
            outer, inner = index(f"{axis.name}_outer", extent_of(axis) // part), index(f"{axis.name}_inner", part)
            axes = [each for own in out.axes for each in ((outer, inner) if own is axis else (own,))]
            joined = {axis: outer * part + inner}
            scatter = Scatter(Substitution(joined)(out.scatter.offset))
            return without_divisions(define(out.name, axes, substitute(out.body, joined), scatter), first_axis)
    return access
