"""Which stages are stored in global memory, each by a nest of its own, and which are computed where they are read.

Cube and vector cores meet only in global memory, so a product is stored, and so is an operand that it cannot read
as it lies. A reduction is folded into its reader if each task then needs totals of its own, as in a softmax.
A stage with guards, such as a padded copy, is stored in pieces. One that the user's schedule speaks of is stored too.
All else is inlined.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from tensorkiln.core.dtypes import F16, F32
from tensorkiln.core.indexing import flatten, stride_along
from tensorkiln.core.symbolic import Shape, Size, Symbol, index, product, round_up
from tensorkiln.core.traversal import postorder
from tensorkiln.kernel.algorithm import Reducer, Stage, Tensor, axes_of, define, extent_of, reads, tensors_behind
from tensorkiln.kernel.expr import Expr, Load, Read, constant, substitute, transform
from tensorkiln.kernel.statements import Buffer
from tensorkiln.kernel.traced import TracedOperator
from tensorkiln.schedules.ascend.chip import FRACTAL, NoAscendForm
from tensorkiln.schedules.ascend.formulas import in_floats
from tensorkiln.schedules.ascend.fusing import fused_product, fused_vector
from tensorkiln.schedules.ascend.moves import Cuts, moved, scheduled_stages
from tensorkiln.schedules.ascend.nests import COMBINE, Axes, Fold, Form, ProductNest, Total, VectorNest
from tensorkiln.schedules.ascend.partial_totals import PARTS, with_partial_totals
from tensorkiln.schedules.ascend.pieces import Piece, has_guards, without_guards
from tensorkiln.schedules.ascend.products import Factors, as_product, is_matrix


@dataclass(frozen=True)
class _Place:
    """The tensor's axes lie in `order`, with the extents of `shape`."""

    buffer: Buffer
    order: Sequence[int]
    shape: Shape

    def load(self, indices: Sequence[Size]) -> Load:
        return Load(F32, self.buffer, flatten([indices[axis] for axis in self.order], self.shape))


class Partition:
    def __init__(self, operator: TracedOperator) -> None:
        self.nests: list[VectorNest | ProductNest] = []
        """Producers first."""
        self.workspace: dict[Buffer, Shape] = {}
        self._dimensions = frozenset(operator.dimensions)
        ports = (*operator.inputs, *operator.outputs)
        self.arguments = tuple(Buffer(port.name, port.stored, product(port.tensor.shape), False) for port in ports)
        places = [
            _Place(buffer, range(len(port.tensor.shape)), port.tensor.shape)
            for port, buffer in zip(ports, self.arguments, strict=True)
        ]
        self._places = {port.tensor: place for port, place in zip(operator.inputs, places, strict=False)}
        tensors = tensors_behind(*(port.tensor for port in operator.outputs))
        results = {_original(port.tensor) for port in operator.outputs}
        stages = [self._checked(tensor) for tensor in tensors if tensor not in self._places]
        self._scheduled = scheduled_stages(operator)
        wanted = self._scheduled.keys() & {source for stage in stages for source in stage.sources}
        for stage in stages:
            if stage.reducer == Reducer.SUM and 0 not in map(extent_of, stage.reduced):
                self._store_if_product(stage)
            if stage in wanted or (not stage.reducer and stage not in results and has_guards(stage.body)):
                self._stored(Read(F32, stage, stage.axes))
        for port, place in zip(operator.outputs, places[len(operator.inputs) :], strict=True):
            self._compute(port.tensor, place)

    @staticmethod
    def _checked(tensor: Tensor) -> Stage:
        if not isinstance(tensor, Stage):
            raise NoAscendForm(f"the C function {tensor.name}")
        if tensor.updates:
            raise NoAscendForm(f"{tensor.name}, which is scattered or updated step by step,")
        if tensor.reducer and tensor.reducer not in COMBINE:
            raise NoAscendForm(f"{tensor.name}, a reduction that is no sum, maximum or minimum,")
        return tensor

    def _new_place(self, order: Sequence[int], shape: Shape) -> _Place:
        buffer = Buffer(f"stage{len(self.workspace)}", F32, product(shape), False)
        self.workspace[buffer] = shape
        return _Place(buffer, order, shape)

    def _stored(self, read: Read) -> Load:
        """The stage is given a nest if it has none yet."""
        if (tensor := read.tensor) not in self._places:
            place = self._new_place(range(len(tensor.shape)), tensor.shape)
            self._compute(tensor, place)
            self._places[tensor] = place
        return self._places[tensor].load(read.indices)

    def _inlined(self, formula: Expr) -> Expr:
        """It then reads only what is stored, and reductions."""

        @cache
        def definition(read: Read) -> Expr | None:
            if not isinstance(read.tensor, Stage) or read.tensor in self._places:
                return None
            reduced, term = _term(read.tensor, read.indices)
            return None if reduced else term

        def sources(read: Read) -> list[Read]:
            return [] if (body := definition(read)) is None else list(reads(body))

        done: dict[Expr, Expr] = {}
        for read in postorder(list(reads(formula)), sources):
            if (body := definition(read)) is not None:
                done[read] = transform(body, lambda node: done.get(node, node))
        return transform(formula, lambda node: done.get(node, node))

    def _compute(self, tensor: Tensor, place: _Place) -> None:
        axes, indices = _loops(tensor.shape, "at")
        cuts = {} if tensor in self._places else self._cuts_of(tensor)
        for piece in without_guards(tensor.name, Piece(axes, tuple(indices), self._inlined(tensor[indices]))):
            own = {**cuts, **moved(cuts, zip(axes, piece.axes, strict=True))}
            self._add_nest(tensor.name, piece.axes, in_floats(piece.formula), place.load(piece.indices), own)

    def _cuts_of(self, stage: Tensor) -> Cuts:
        """Along the axes that `_loops` gives it."""
        if not isinstance(stage, Stage) or stage not in self._scheduled:
            return {}
        loops = axes_of(stage.shape, "at") + axes_of([*map(extent_of, stage.reduced)], "term")
        return moved(self._scheduled[stage], zip(stage.axes + stage.reduced, loops, strict=True))

    def _add_nest(self, name: str, axes: Axes, formula: Expr, target: Load, cuts: Cuts) -> None:
        form, kept = self._choose_form(formula, axes)
        folds: list[Fold] = []
        totals: dict[Expr, Expr] = {}

        def load(node: Expr) -> Expr:
            return self._stored(node) if isinstance(node, Read) else node

        def resolve(node: Expr) -> Expr:
            if not isinstance(node, Read):
                return node
            is_own = node.tensor not in self._places and node.symbols - self._dimensions == set(kept)
            if node not in totals and is_own and self._form_of(node) == form:
                assert isinstance(node.tensor, Stage) and isinstance(node.tensor.reducer, Reducer)
                reduced, term = _term(node.tensor, node.indices)
                term = transform(in_floats(self._inlined(term)), resolve if kept else load)
                folds.append(Fold(node.tensor.reducer, reduced, term))
                totals[node] = Total(len(folds) - 1)
            return totals[node] if node in totals else self._stored(node)

        formula = transform(formula, resolve)
        swept = tuple(axis for axis in axes if axis not in kept)
        nest = fused_vector(VectorNest(name, form, kept, (*folds,), swept, formula, target, cuts))
        if kept:
            self.nests.append(nest)
        else:
            self.nests += with_partial_totals(nest, lambda part: self._new_place([0], (PARTS,)).load([part]))

    def _choose_form(self, formula: Expr, axes: Axes) -> tuple[Form, Axes]:
        """That of the reduction with the most totals, of those that leave a tile's columns along the last axis."""
        choices = []
        for read in reads(formula):
            if read.tensor not in self._places:
                form, kept = self._form_of(read), tuple(axis for axis in axes if axis in read.symbols)
                if kept == axes or (kept and (axes[-1] in kept) == (form == Form.COLUMNS)):
                    choices.append((form, kept))
        return max(choices, key=lambda choice: len(choice[1]), default=(Form.MAP, axes))

    def _form_of(self, total: Read) -> Form:
        """The one in which more of the reduction's reads are consecutive."""
        assert isinstance(total.tensor, Stage)
        kept = total.symbols - self._dimensions
        reduced, term = _term(total.tensor, total.indices)
        votes = 0
        for read in reads(self._inlined(term)):
            if not read.symbols.isdisjoint(kept) and not read.symbols.isdisjoint(reduced):
                place = self._places.get(read.tensor)
                offset = place.load(read.indices).offset if place else flatten(read.indices, read.tensor.shape)
                votes += _is_consecutive(offset, reduced) - _is_consecutive(offset, tuple(kept))
        return Form.ROWS if votes >= 0 else Form.COLUMNS

    def _store_if_product(self, stage: Stage) -> None:
        axes, indices = _loops(stage.shape, "at")
        reduced, term = _term(stage, indices)
        if not (factors := as_product(term, axes, reduced) or as_product(self._inlined(term), axes, reduced)):
            return
        row, column = factors.row, factors.column
        batch = [axis for axis in axes if axis not in (row, column)]
        depth = [*(axis for axis in reduced if axis is not factors.depth), factors.depth]
        left, right = self._operands(stage.name, factors, batch, depth)
        # The cube unit writes whole fractals' worth of columns.
        order = [indices.index(axis) for axis in (*batch, row, column)]
        shape = (*map(extent_of, (*batch, row)), round_up(extent_of(column), FRACTAL))
        place = self._places[stage] = self._new_place(order, shape)
        target, cuts = place.load(indices), self._cuts_of(stage)
        nest = fused_product(ProductNest(stage.name, (*batch,), row, column, (*depth,), left, right, target, cuts))
        self.nests.append(nest)
        if nest.has_terms != 1:
            # The cube unit does nothing with no terms, as in the gradient for weights over an empty batch.
            at = index("i0", place.buffer.size * (1 - nest.has_terms))
            zeros = VectorNest(
                f"{stage.name}.empty", Form.MAP, (at,), (), (), constant(F32, 0), Load(F32, place.buffer, at)
            )
            self.nests.append(zeros)

    def _operands(self, name: str, factors: Factors, batch: Sequence[Symbol], depth: Sequence[Symbol]) -> list[Load]:
        """Both are float16 if both lie so in memory. Otherwise both are float32, as the formulas are."""
        sides = [("left", factors.left, factors.row), ("right", factors.right, factors.column)]
        lying = [self._as_it_lies(formula, side, factors.depth) for _, formula, side in sides]
        dtype = F16 if all(load is not None and load.buffer.dtype == F16 for load in lying) else F32
        operands = []
        for load, (role, formula, side) in zip(lying, sides, strict=True):
            if load is None or load.buffer.dtype != dtype:
                axes = [axis for axis in (*batch, side, *depth) if axis in formula.symbols]
                load = self._stored(Read(F32, define(f"{name}.{role}", axes, formula), (*axes,)))
            operands.append(load)
        return operands

    def _as_it_lies(self, formula: Expr, side: Symbol, depth: Symbol) -> Load | None:
        """A stage that would suit is stored under its own name, so that its other readers need not compute it again."""
        if not isinstance(read := self._inlined(formula), Read):
            if not (isinstance(formula, Read) and formula.indices[-1] is depth):
                return None
            read = formula
        load = self._stored(read)
        return load if is_matrix(load, side, depth) else None


def _original(tensor: Tensor) -> Tensor:
    """What it is a plain copy of."""
    while isinstance(tensor, Stage) and isinstance(tensor.body, Read) and tensor.body.indices == tensor.axes:
        tensor = tensor.body.tensor
    return tensor


def _loops(shape: Sequence[Size], prefix: str) -> tuple[Axes, list[Size]]:
    """An axis for each extent that is not 1, and the index for every extent."""
    indices = [0 if extent == 1 else index(f"{prefix}{number}", extent) for number, extent in enumerate(shape)]
    return tuple(at for at in indices if isinstance(at, Symbol)), [*indices]


def _term(stage: Stage, indices: Sequence[Size]) -> tuple[Axes, Expr]:
    """The axes that it reduces, and its body at these indices."""
    axes, terms = _loops([extent_of(axis) for axis in stage.reduced], "term")
    return axes, substitute(stage.body, dict(zip(stage.axes + stage.reduced, (*indices, *terms), strict=True)))


def _is_consecutive(offset: Size, axes: Sequence[Symbol]) -> bool:
    return any(stride_along(offset, axis) == 1 for axis in axes)
