"""State pairs: an input and the output that replaces it in the next call, kept in one buffer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.core.dim import LARGEST_DIMENSION
from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import ModelError
from tensorkiln.core.symbolic import Shape, Size, Symbol, symbol, symbols_of, typical
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.types import Dimensions, Op, TensorType
from tensorkiln.ops.primitives.conversions import convert, is_held_wide, widened
from tensorkiln.ops.primitives.movement import Concat, concat
from tensorkiln.ops.primitives.reindex import Reindex, respell, slice_axis


@dataclass(frozen=True)
class Append(Op):
    """The first operand, with the second written into it from `start` on. Its result must share the first's memory."""

    axis: int
    start: Size

    @property
    def sizes(self) -> Shape:
        return (self.start,)

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]

    def evaluate(self, dimensions: Dimensions, *operands: Array) -> Array:
        result, new, start = operands[0].copy(), operands[1], dimensions.size(self.start)
        result.swapaxes(0, self.axis)[start : start + new.shape[self.axis]] = new.swapaxes(0, self.axis)
        return result


@dataclass(frozen=True)
class Growth:
    """The buffer has `room` positions on the axis. A call finds `before` of them filled, and leaves `after`."""

    axis: int
    room: Symbol
    before: Symbol
    after: Size


@dataclass(frozen=True)
class StatePair:
    input: str
    output: str
    growth: Growth | None


def declare_state(graph: Graph, pairs: Mapping[str, str]) -> list[StatePair]:
    if not isinstance(pairs, Mapping):
        raise ModelError(f"state must be a dict from input names to output names, not {type(pairs).__name__}")
    for names, known, kind in ((pairs, graph.inputs, "input"), (pairs.values(), graph.outputs, "output")):
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise ModelError(f"state names the {kind} {name!r}, but the model has {', '.join(map(repr, known))}")
    if len(set(pairs.values())) < len(pairs):
        raise ModelError("state names an output twice")
    # Buffers that are filled to one length share one room, so its typical size must serve them all.
    longest = max((typical(size) for name in pairs.values() for size in graph.outputs[name].shape), default=0)
    return [StatePair(old, new, _grow_in_place(graph, old, new, 2 * longest)) for old, new in pairs.items()]


def _grow_in_place(graph: Graph, input_name: str, output_name: str, typical_room: int) -> Growth | None:
    _join_in_narrow_type(graph, input_name, output_name)
    past, present = graph.inputs[input_name], graph.outputs[output_name]
    axis = present.op.axis if isinstance(present.op, Concat) else None
    if axis is None or not _is_respelling(present.operands[0], past):
        message = f"the state {output_name!r} must have the type of {input_name!r}, or be that with more appended"
        if past.dtype != present.dtype:
            raise ModelError(message)
        graph.require_shape(past.shape, present.shape, message)
        return None
    before, after = past.shape[axis], present.shape[axis]
    if not isinstance(before, Symbol) or not symbols_of(after).isdisjoint(graph.unknowns):
        raise ModelError(f"axis {axis} of {input_name!r} must be symbolic, and grow by an amount that the shapes give")

    room = symbol(f"room for {before.name}", 0, LARGEST_DIMENSION, min(typical_room, LARGEST_DIMENSION))
    graph.require(room - after, f"{room.name} must be at least {after}")
    graph.other_dimensions.append(before)
    shape = (*past.shape[:axis], room, *past.shape[axis + 1 :])
    buffer = graph.add_input(input_name, TensorType(past.dtype, shape))
    graph.replace(past, slice_axis(buffer, axis, 0, before))
    present = graph.outputs[output_name]
    with graph.deriving_from(present.origins):
        filled = graph.add(Append(axis, before), buffer, concat(present.operands[1:], axis))
        graph.set_output(output_name, filled)
        graph.replace(present, respell(slice_axis(filled, axis, 0, after), present.shape))
    return Growth(axis, room, before, after)


def _join_in_narrow_type(graph: Graph, input_name: str, output_name: str) -> None:
    """Importers join 16-bit floats in float32, to put off the rounding. A cache rounds what is new as it stores it."""
    past, present = graph.inputs[input_name], graph.outputs[output_name]
    if not is_held_wide(present) or past.dtype != present.dtype:
        return
    (wide,) = present.operands
    if isinstance(wide.op, Concat) and _is_respelling(wide.operands[0], widened(past)):
        with graph.deriving_from(present.origins):
            joined = concat([past, *(convert(new, past.dtype) for new in wide.operands[1:])], wide.op.axis)
            graph.replace(wide, widened(respell(joined, wide.shape)))
            graph.set_output(output_name, joined)


def _is_respelling(value: Value, source: Value) -> bool:
    return value is source or (
        isinstance(value.op, Reindex) and value.rank == source.rank and respell(source, value.shape) is value
    )
