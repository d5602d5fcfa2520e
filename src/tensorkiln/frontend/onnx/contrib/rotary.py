"""ONNX Runtime's rotary embeddings."""

from typing import Literal

import numpy as np

from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.frontend.onnx.registry import Ints, contrib
from tensorkiln.graph.graph import Value
from tensorkiln.ops.composites.grids import positions
from tensorkiln.ops.composites.indexing import take
from tensorkiln.ops.composites.shaping import split, unstack
from tensorkiln.ops.composites.transformer import merge_heads, rotate, split_heads
from tensorkiln.ops.primitives import elementwise as ew
from tensorkiln.ops.primitives.reindex import reshape


@contrib("RotaryEmbedding", "No scale.")
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: bool = False,
    is_packed_batching: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """`is_packed_batching` only lets a sequence be longer than the tables, which is always allowed here."""
    if position_ids.rank < 2:
        position_ids = ew.add(reshape(position_ids, (1, 1)), positions(x.graph, x.shape[-2]))
    angles = [take(table, position_ids, 0) for table in (cosines, sines)]
    return _rotated(x, angles, interleaved, num_heads, rotary_embedding_dim, scale)


@contrib("MRotaryEmbedding", "No scale.")
def multimodal_rotary_embedding(
    x: Value,
    position_ids: Value,
    cosines: Value,
    sines: Value,
    *,
    mrope_section: Ints,
    interleaved: bool = False,
    is_packed_batching: bool = False,
    mrope_layout: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A token has a position in time, in height and in width. Each pair of a head turns by one of the three."""
    pairs = rotary_embedding_dim // 2 or cosines.shape[1]
    if len(mrope_section) != 3 or min(mrope_section) < 0 or sum(mrope_section) != pairs:
        raise ModelError(f"mrope_section must divide {pairs} pairs into three, not into {list(mrope_section)}")
    stream_of_pair = np.repeat(range(3), mrope_section)
    if mrope_layout == 1:
        stream_of_pair[:] = 0
        for stream in (1, 2):
            stream_of_pair[stream : 3 * mrope_section[stream] : 3] = stream
    streams = x.graph.constant(stream_of_pair)

    def mixed(table: Value) -> Value:
        time, height, width = unstack(_first_pairs(take(table, position_ids, 0), rotary_embedding_dim), 0, 3)
        return ew.where(ew.equal(streams, 0), time, ew.where(ew.equal(streams, 1), height, width))

    return _rotated(x, [mixed(cosines), mixed(sines)], interleaved, num_heads, rotary_embedding_dim, scale)


def _first_pairs(table: Value, width: int) -> Value:
    """The columns for turning `width` elements of a head, or all of them if that is 0."""
    return split(table, table.rank - 1, (width // 2, table.shape[-1] - width // 2))[0] if width else table


def _rotated(x: Value, angles: list[Value], interleaved: bool, num_heads: int, width: int, scale: float) -> Value:
    if scale != 1:
        raise UnsupportedError("a scale other than 1 is not implemented")
    cosines, sines = (_first_pairs(each, width) for each in angles)
    if x.rank == 4:
        return rotate(x, cosines, sines, interleaved)
    count = num_heads if width else x.shape[-1] // (2 * cosines.shape[-1])
    return merge_heads(rotate(split_heads(x, count), cosines, sines, interleaved))
