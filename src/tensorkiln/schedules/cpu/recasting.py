"""Changes to a user's algorithm that let it be scheduled better, and that keep its meaning as a schedule would."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import reduce

from tensorkiln.core.dtypes import I8, I16, I32, U8, DType
from tensorkiln.core.symbolic import ceil_div, highest, index, product
from tensorkiln.core.target import Target
from tensorkiln.kernel.algorithm import Reducer, Reduction, Stage, define, extent_of, reads, tensors_behind
from tensorkiln.kernel.copying import copied
from tensorkiln.kernel.expr import Constant, Expr, Opcode, Operation, Read, fma, guard, substitute, transform, walk
from tensorkiln.kernel.factoring import as_reduction, factored
from tensorkiln.kernel.instructions import Word, dot_product_for
from tensorkiln.kernel.regrouping import as_scatter, in_one_pass, terms_at
from tensorkiln.kernel.schedule import Schedule, ScheduleError
from tensorkiln.kernel.statements import LoopKind
from tensorkiln.kernel.updates import Update
from tensorkiln.schedules.costs import sized
from tensorkiln.schedules.cpu.searches import offset_axes
from tensorkiln.schedules.cpu.stage_loops import channel_axis, shared_axis

_STRIPS = 16
_UPDATES_PER_ELEMENT = 8
"""With fewer for each element of the strips' copies, clearing and merging those costs more than threads save."""
_SMALL_TABLE = 4096
"""Elements whose copies cost too little to matter, if the update turns out to be short."""
_FEWEST_TERMS = 8
_MOST_UNROLLED_NODES = 600
_MOST_JOINT_TERMS = 1024
"""A sum in a tuple is not added in blocks, so it must be too short to need that."""


class DotProductWanted(ScheduleError):
    """A schedule asks for a sum in words. It is made again from the start, on an algorithm that has them."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} cannot use a dot-product instruction in a schedule for a GPU")
        self.name = name


@dataclass(frozen=True)
class Recasting:
    """Each set names the stages that get one change."""

    factored: frozenset[str] = frozenset()
    """An associative update takes its parallel form."""
    in_words: frozenset[str] = frozenset()
    """A product of narrow integers becomes one of words, for the target's dot-product instruction."""
    written_out: frozenset[str] = frozenset()
    """A short reduction becomes a plain formula."""
    regroups: bool = False
    """Any sum by key becomes a scatter, and reductions whose terms share work become one."""

    @staticmethod
    def of(output: Stage, is_unscheduled: bool) -> Recasting:
        def names(gains: Callable[[Stage], object]) -> frozenset[str]:
            return frozenset(x.name for x in tensors_behind(output) if isinstance(x, Stage) and gains(x))

        small = names(lambda x: is_unscheduled and _is_small(x))
        return Recasting(names(_is_worth_factoring), names(_is_narrow_contraction), small, is_unscheduled)

    def beside(self, s: Schedule, consumers: Mapping[Stage, Stage], own: Set[Stage], target: Target) -> Recasting:
        """Without the changes that a user's schedule, made on the algorithm as it is written, would not survive."""
        scheduled = {x.owner.name for x in s.stages if isinstance(x, Update) and (x in own or s.placements[x])}
        for total, consumer in consumers.items():
            if not (
                (consumer not in own or fills_registers(s, consumer, target)) and own.isdisjoint(tensors_behind(total))
            ):
                scheduled |= {total.name, consumer.name}
        return Recasting(self.factored - scheduled, self.in_words - scheduled)

    def with_words(self, name: str, output: Stage) -> Recasting:
        if not any(x.name == name and isinstance(x, Stage) and _narrow_factors(x) for x in tensors_behind(output)):
            raise ScheduleError(
                f"{name} is no dot product: it must be an int32 sum of products of two int8, uint8 or int16 factors, "
                "each widened by astype, of which just one varies along the last axis"
            )
        return replace(self, in_words=self.in_words | {name})

    def apply(self, output: Stage, target: Target) -> Stage:
        searches = (offset_axes(x) for x in tensors_behind(output) if self.regroups and isinstance(x, Stage))
        offsets = {stage: places for search in searches for stage, places in search.items()}

        def wrap(original: Stage, stage: Stage) -> Stage:
            return _with_first(recast(stage), offsets.get(original, ()))

        def recast(stage: Stage) -> Stage:
            if self.regroups and (bins := as_scatter(stage)):
                return factored(bins, _STRIPS) if _is_worth_factoring(bins) else bins
            if stage.name in self.factored and _is_worth_factoring(stage):
                return factored(stage, _STRIPS)
            if stage.name in self.in_words and (factors := _narrow_factors(stage)):
                return _in_words(stage, *factors, target)
            if stage.name in self.written_out and _is_small(stage):
                return _written_out(stage)
            if stage.updates or stage.reducer:
                return stage
            if self.regroups and len(totals := _sharing_work(stage)) > 1:
                stage = in_one_pass(stage, totals)
            return replace(stage, body=transform(stage.body, _fused))

        return copied(output, {}, wrap=wrap)


def _with_first(stage: Stage, places: Sequence[int]) -> Stage:
    """A view of a stage that has these axes in front of its others, so that its vectors run along those."""
    first = [stage.axes[place] for place in sorted(places)]
    axes = (*first, *(axis for axis in stage.axes if axis not in first))
    if axes == stage.axes or stage.updates or isinstance(stage.body, Read):
        return stage
    body = Reduction(stage.reducer, stage.reduced, stage.body) if stage.reducer else stage.body
    return define(f"{stage.name}.view", stage.axes, define(stage.name, axes, body)[axes])


def fills_registers(s: Schedule, stage: Stage, target: Target) -> bool:
    """Whether its vectors are those of a dot-product instruction: whole registers of int32, along the last axis."""
    vectors = [(loop.axis, loop.lanes) for loop in s.loops(stage) if loop.kind == LoopKind.VECTOR]
    return vectors == [(*stage.axes[-1:], target.lanes(I32))]


def _fused(node: Expr) -> Expr:
    """A product by a power of two is exact unless it leaves the normal range, so fusing it changes no rounding."""
    if isinstance(node, Operation) and node.opcode == Opcode.ADD and node.dtype.is_float:
        for term, other in (node.operands[::-1], node.operands):
            if isinstance(term, Operation) and term.opcode == Opcode.MUL and any(map(_is_power_of_two, term.operands)):
                return fma(term.operands[0], term.operands[1], other)
    return node


def _is_power_of_two(factor: Expr) -> bool:
    return isinstance(factor, Constant) and abs(math.frexp(factor.value)[0]) == 0.5 and factor.value != 1


def _sharing_work(reader: Stage) -> list[Stage]:
    """The short reductions that it reads element for element, and whose terms have much in common with the first's.

    A weighted mean is the usual case: both of its sums need the weight. The later ones may ignore the channel.
    """
    whole, pixel = ((reader.axes[:stop], reader.shape[:stop]) for stop in (None, channel_axis(reader)))
    own = [
        x.tensor
        for each in dict.fromkeys((whole, pixel))
        for x in reads(reader.body)
        if (x.indices, x.tensor.shape) == each
    ]
    totals = [x for x in own if isinstance(x, Stage) and isinstance(x.reducer, Reducer)]
    totals = [x for x in totals if highest(product(map(extent_of, x.reduced))) <= _MOST_JOINT_TERMS]

    def shares(total: Stage) -> bool:
        first = totals[0]
        if (total.dtype, *map(extent_of, total.reduced)) != (first.dtype, *map(extent_of, first.reduced)):
            return False
        common = set(walk(terms_at(total, first))) & set(walk(first.body))
        moving = [node for node in common if not node.symbols.isdisjoint(first.reduced)]
        return shared_axis(total) is None and any(isinstance(node, Read) for node in moving)

    return list(filter(shares, totals))


def _is_worth_factoring(stage: Stage) -> bool:
    if len(stage.updates) != 1 or (update := stage.updates[0]).free_axes or not update.axes:
        return False
    elements, steps = product(stage.shape), product(update.shape)
    is_long = sized(steps) >= _UPDATES_PER_ELEMENT * _STRIPS * sized(elements)
    may_be_long = not isinstance(steps, int) and highest(elements) <= _SMALL_TABLE
    return (is_long or may_be_long) and as_reduction(update) is not None


def _is_narrow_contraction(total: Stage) -> bool:
    """Whether it is a product with enough rows and terms to repay the packing of its factors into words."""
    if not _narrow_factors(total) or channel_axis(total) or shared_axis(total) is None:
        return False
    return sized(extent_of(total.reduced[-1])) >= _FEWEST_TERMS


def _narrow_factors(total: Stage) -> tuple[Expr, Expr] | None:
    """In an int32 sum of products of 8-bit or 16-bit integers: the factor that ignores the columns, and the other."""
    if total.reducer != Reducer.SUM or total.dtype != I32 or not total.axes:
        return None
    match total.body:
        case Operation(Opcode.MUL, _, (Operation(Opcode.CAST, _, (a,)), Operation(Opcode.CAST, _, (b,)))):
            left, right = sorted((a, b), key=lambda factor: total.axes[-1] in factor.symbols)
            is_narrow = {a.dtype, b.dtype} <= {U8, I8, I16}
            if is_narrow and total.axes[-1] in right.symbols - left.symbols and total.axes[-1].high != 0:
                return left, right
    return None


def _in_words(total: Stage, left: Expr, right: Expr, target: Target) -> Stage:
    instruction = dot_product_for(target)
    if (instruction.left, instruction.right, instruction.accumulator) != (left.dtype, right.dtype, I32):
        instruction = dot_product_for(target, I16)
    *outer, term = total.reduced
    word = index(term.name, ceil_div(extent_of(term), instruction.depth))

    def packed(side: str, factor: Expr, dtype: DType) -> Expr:
        places = (instruction.depth * word + n for n in range(instruction.depth))
        parts = tuple(guard([term.high - at], substitute(factor, {term: at}).cast(dtype), 0) for at in places)
        used = [axis for axis in (*total.axes[:-1], *outer) if axis in factor.symbols]
        axes = (*used, word, *(axis for axis in total.axes[-1:] if axis in factor.symbols))
        return define(f"{total.name}.{side}", axes, Word(I32, parts))[axes]

    dot = instruction(packed("left", left, instruction.left), packed("right", right, instruction.right))
    return define(total.name, total.axes, Reduction(Reducer.SUM, (*outer, word), dot))


def _is_small(total: Stage) -> bool:
    """A window of a few taps is a stencil like any other. A product is better off with its register tile."""
    if not total.reducer:
        return False
    terms = math.prod(highest(extent_of(axis)) if isinstance(axis.high, int) else math.inf for axis in total.reduced)
    is_short = 0 < terms * len(list(walk(total.body))) <= _MOST_UNROLLED_NODES and terms <= 64
    is_window = total.planes == 1 and sum(size != 1 for size in total.shape) > 1 and shared_axis(total) is None
    return is_short and is_window and not offset_axes(total)


def _written_out(total: Stage) -> Stage:
    assert total.reducer
    positions = itertools.product(*(range(axis.highest + 1) for axis in total.reduced))
    terms = (substitute(total.body, dict(zip(total.reduced, at, strict=True))) for at in positions)
    return define(total.name, total.axes, reduce(total.reducer.extend, terms, total.reducer.identity(total.dtype)))
