"""State pairs: an input and the output that replaces it in the next call, kept in one buffer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Size, Symbol, at_most, sorted_symbols, symbol, symbols_of, terms_of, typical
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import TensorType
from tensorkiln.kernel.algorithm import Reducer
from tensorkiln.ops.composites.transformer import extended_by_gathering
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.control import Branch, Result
from tensorkiln.ops.primitives.conversions import convert, is_held_wide, widened
from tensorkiln.ops.primitives.movement import Concat, concat
from tensorkiln.ops.primitives.reduce import reduce
from tensorkiln.ops.primitives.reindex import Reindex, respell, slice_axis, with_shape
from tensorkiln.ops.primitives.state import Append, Extend, Growth, RaggedAppend, StatePair
from tensorkiln.passes.state_names import find_pairs


class _Side(NamedTuple):
    """A pair as one side of a branch has it."""

    body: Graph
    past: Value | None
    """None if this side does not read it."""
    present: Value


def declare_state(graph: Graph, pairs: Mapping[str, str] | str | None) -> list[StatePair]:
    """Makes the pairs that grow do so in place. Any other cache is copied."""
    names = {**graph.variables, **_checked(graph, pairs)}
    # Buffers that are filled to one length share one room, so its typical size must serve them all.
    longest = max((typical(size) for name in names.values() for size in graph.outputs[name].shape), default=0)
    declared = [StatePair(old, new, _grow_in_place(graph, old, new, 2 * longest)) for old, new in names.items()]
    for each in graph.family():
        for value in each.order():
            if isinstance(value.op, Extend):
                with each.deriving_from(value.origins):
                    cache, new, filled = value.operands
                    each.replace(value, extended_by_gathering(cache, new, filled, value.op.length))
        each.prune()
    return declared


def _checked(graph: Graph, pairs: object) -> Mapping[str, str]:
    if pairs is None:
        return {}
    if isinstance(pairs, str) and pairs == "auto":
        return find_pairs(graph.inputs, graph.outputs)
    if not isinstance(pairs, Mapping):
        raise ModelError(f"state must be a dict from input names to output names, or 'auto', not {pairs!r}")
    for names, known, kind in ((pairs, graph.inputs, "input"), (pairs.values(), graph.outputs, "output")):
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise ModelError(f"state names the {kind} {name!r}, but the model has {', '.join(map(repr, known))}")
    if len(set(pairs.values())) < len(pairs):
        raise ModelError("state names an output twice")
    return pairs


def _grow_in_place(graph: Graph, input_name: str, output_name: str, typical_room: int) -> Growth | None:
    past, present = graph.inputs[input_name], graph.outputs[output_name]
    message = f"the state {output_name!r} must have the type of {input_name!r}, or be that with more appended"
    if (past.dtype, past.rank) != (present.dtype, present.rank):
        raise ModelError(message)
    ends = _ends(past, present)
    if ends <= {None}:
        if _changes_shape(past.type, present):
            raise ModelError(message)
        unequal = f"the state {output_name!r} must have the type of {input_name!r}, and would be {present.type}"
        graph.require_shape(past.shape, present.shape, unequal)
        return None
    (axis, after), *others = filter(None, ends)
    before = past.shape[axis]
    if others or None in ends or not isinstance(before, Symbol) or not symbols_of(after).isdisjoint(graph.unknowns):
        raise ModelError(f"axis {axis} of {input_name!r} must be symbolic, and grow by an amount that the shapes give")

    room = symbol(f"room for {before.name}", 0, LARGEST_DIMENSION, min(typical_room, LARGEST_DIMENSION))
    graph.require(room - after, f"{room.name} must be at least {after}")
    graph.other_dimensions.append(before)
    buffer = graph.add_input(input_name, TensorType(past.dtype, (*past.shape[:axis], room, *past.shape[axis + 1 :])))
    growth = Growth(axis, room, before, after)
    _Appender(growth, input_name).give(output_name, past, buffer)
    return growth


def _ends(past: Value, present: Value) -> set[tuple[int, Size] | None]:
    """For each way through the branches that reads `past`: the axis and the length to which it grows, if it does."""
    if joined := _joining(past, present):
        axis = joined.op.axis if isinstance(joined.op, Concat) else 2
        return {(axis, joined.shape[axis])}
    if sides := _sides(past, present):
        return {end for side in sides if side.past for end in _ends(side.past, side.present)}
    return {None}


def _joining(past: Value, present: Value) -> Value | None:
    """The node that puts more after `past`. Importers join 16-bit floats in float32, to put off the rounding."""
    joined, start = (widened(present), widened(past)) if is_held_wide(present) else (present, past)
    if not isinstance(joined.op, Concat | Extend) or not _is_respelling(joined.operands[0], start):
        return None
    if isinstance(joined.op, Concat):
        return joined
    # It may write over the padding of a short sequence, which nothing else must see.
    is_only_reader = all(len(x.users) == 1 for x in (past, start, joined.operands[0]))
    return joined if is_only_reader and isinstance(past.shape[2], Symbol) and joined.shape[2] != past.shape[2] else None


def _is_respelling(value: Value, source: Value) -> bool:
    is_view = isinstance(value.op, Reindex) and value.rank == source.rank and value.operands[0] is source
    return value is source or (is_view and respell(source, value.shape) is value)


def _sides(past: Value | None, present: Value) -> list[_Side]:
    """Empty unless `present` is the result of a branch."""
    if not isinstance(present.op, Result) or not isinstance(present.operands[0].op, Branch):
        return []
    node, sides = present.operands[0], []
    operands = iter(node.operands[1:])
    for body in node.op.bodies:
        captured = {next(operands): inner for inner in body.inputs.values()}
        sides.append(_Side(body, captured.get(past) if past else None, body.outputs[str(present.op.number)]))
    return sides


def _changes_shape(past: TensorType, present: Value) -> bool:
    """Whether it is longer than the input, or is the empty tensor that an exporter gives for no result."""
    if sides := _sides(None, present):
        return any(_changes_shape(past, side.present) for side in sides)
    return (present.type.elements == 0 and past.elements != 0) or any(
        after != before and (before,) in terms_of(after) and at_most(before, after)
        for before, after in zip(past.shape, present.shape, strict=True)
    )


@dataclass(frozen=True)
class _Appender:
    growth: Growth
    name: str

    def give(self, output: str, past: Value | None, buffer: Value) -> None:
        """Make the output the buffer with more in it, and whatever read the old or the new cache read the buffer."""
        graph, axis = buffer.graph, self.growth.axis
        present = graph.outputs[output]
        with graph.deriving_from(present.origins):
            if past and (joined := _joining(past, present)):
                filled = self._append(joined, buffer)
                graph.set_output(output, filled)
                view = respell(slice_axis(filled, axis, 0, self.growth.after), present.shape)
                if joined is not present:
                    graph.replace(joined, widened(view))
                graph.replace(present, view)
            elif past and any(_ends(past, present)):
                filled = self._append_in_branch(past, present, buffer)
                graph.set_output(output, filled)
                graph.replace(present, respell(slice_axis(filled, axis, 0, self.growth.after), present.shape))
            else:
                graph.set_output(output, self._start_afresh(present, buffer))
            if past:
                graph.replace(past, slice_axis(buffer, axis, 0, self.growth.before))

    def _append(self, joined: Value, buffer: Value) -> Value:
        """A cache rounds what is new as it stores it."""
        graph, axis, before = buffer.graph, self.growth.axis, self.growth.before
        if isinstance(joined.op, Extend):
            _, new, filled = joined.operands
            return graph.add(RaggedAppend(axis, before, joined.op.length), buffer, convert(new, buffer.dtype), filled)
        parts = [convert(new, buffer.dtype) for new in joined.operands[1:]]
        return graph.add(Append(axis, before), buffer, concat(parts, axis))

    def _start_afresh(self, present: Value, buffer: Value) -> Value:
        """A decoder's branch for its first step. An empty cache makes its result as long as the other branch's."""
        graph, axis, before = buffer.graph, self.growth.axis, self.growth.before
        if _changes_shape(buffer.type, present):
            raise ModelError(f"a branch neither appends to the state {self.name!r} nor starts it afresh")
        graph.require(-before, f"the state {self.name!r} must be empty in the branch that starts it afresh")
        shape = (*buffer.shape[:axis], self.growth.after - before, *buffer.shape[axis + 1 :])
        message = f"the branches must add the same amount to the state {self.name!r}"
        return graph.add(Append(axis, before), buffer, with_shape(present, shape, message))

    def _append_in_branch(self, past: Value, present: Value, buffer: Value) -> Value:
        graph, (node,) = buffer.graph, present.operands
        assert isinstance(present.op, Result) and isinstance(node.op, Branch)
        number, operands = present.op.number, [node.operands[0]]
        captured = iter(node.operands[1:])
        for side in _sides(past, present):
            outer = {name: next(captured) for name in side.body.inputs}
            port = next((name for name, value in outer.items() if value is past), f"state{number}")
            operands += (outer | {port: buffer}).values()
            self.give(str(number), side.past, side.body.add_input(port, buffer.type))
        types = (*node.op.types[:number], buffer.type, *node.op.types[number + 1 :])
        symbols = sorted_symbols((*node.op.outer_symbols, *buffer.shape, self.growth.before, self.growth.after))
        branch = graph.add(replace(node.op, types=types, outer_symbols=symbols), *operands)
        graph.replace(node, branch)
        return graph.add(Result(number, buffer.type), branch)


def append_without_padding(value: Value) -> Value | None:
    """For a device that exchanges only the positions at a cache's end with the caller's buffer."""
    if not isinstance(op := value.op, RaggedAppend):
        return None
    graph, (buffer, new, filled) = value.graph, value.operands
    message = "on a GPU, each sequence must fill a cache that is state, with no padding"
    graph.require_equal(op.length, op.start + new.shape[op.axis], message)
    graph.add_check(reduce(Reducer.MIN, ew.equal(filled, graph.sizes(op.start)), [0]), message)
    return graph.add(Append(op.axis, op.start), buffer, new)
