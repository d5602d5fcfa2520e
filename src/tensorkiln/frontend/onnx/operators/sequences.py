"""Sequences of tensors, which exporters write for Python's lists and for splits into a variable number of pieces."""

from tensorkiln.core.dtypes import F32, DType
from tensorkiln.core.errors import ModelError
from tensorkiln.frontend.onnx.registry import Node, translates
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.sequences import Listed, TensorSequence, split_to_sequence
from tensorkiln.ops.primitives.primitive import normalize_axis
from tensorkiln.ops.primitives.reindex import reshape


def _position(given: Value) -> Value:
    if not given.dtype.is_integer:
        raise ModelError(f"a position must be an integer, not {given.type}")
    return reshape(given, ())


@translates("SequenceEmpty", 11)
def empty(*, node: Node, dtype: DType = F32) -> TensorSequence:
    return Listed(node.graph, ())


@translates("SequenceConstruct", 11)
def construct(*items: Value) -> TensorSequence:
    return Listed(items[0].graph, items)


@translates("SplitToSequence", 11, "As in ONNX Runtime, keepdims also counts with a constant scalar split of 1.")
def split(x: Value, lengths: Value | None = None, *, axis: int = 0, keepdims: bool = True) -> TensorSequence:
    if lengths and (lengths.rank > 1 or not lengths.dtype.is_integer):
        raise ModelError(f"the lengths must be an integer or a vector of integers, not {lengths.type}")
    return split_to_sequence(x, normalize_axis(axis, x.rank), lengths, keepdims)


@translates("SequenceLength", 11)
def length(sequence: TensorSequence, *, node: Node) -> Value:
    return node.graph.sizes(sequence.length)


@translates("SequenceAt", 11)
def at(sequence: TensorSequence, position: Value) -> Value:
    return sequence.at(_position(position))


@translates(
    "SequenceInsert",
    11,
    "A loop appends in place. Any other insertion copies the sequence, if only a run knows its length.",
)
def insert(sequence: TensorSequence, item: Value, position: Value | None = None) -> TensorSequence:
    return sequence.spliced(position and _position(position), 0, [item])


@translates("SequenceErase", 11)
def erase(sequence: TensorSequence, position: Value | None = None) -> TensorSequence:
    return sequence.spliced(position and _position(position), 1, [])


@translates("ConcatFromSequence", 11)
def concat(sequence: TensorSequence, *, axis: int, new_axis: bool = False) -> Value:
    return sequence.joined(axis, new_axis)
