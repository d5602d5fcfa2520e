"""Operator fusion: which nodes share a kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from tensorkiln.core.indexing import flatten, is_static, stride_along
from tensorkiln.core.symbolic import Shape, Substitution, ceil_div, highest, index, typical
from tensorkiln.fusion.chains import layer_chains
from tensorkiln.fusion.group import Group, epilogue_positions, reduces
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.leaves import Constant, Input, KnownSizes
from tensorkiln.graph.rewrite import NearMiss
from tensorkiln.kernel.algorithm import axes_of
from tensorkiln.ops.primitives.control import Result
from tensorkiln.ops.primitives.custom import External
from tensorkiln.ops.primitives.elementwise import Elementwise, copy
from tensorkiln.ops.primitives.halves import Rounding, from_half
from tensorkiln.ops.primitives.integer import IntegerLayer, IntegerMatMul
from tensorkiln.ops.primitives.matmul import MatMul
from tensorkiln.ops.primitives.movement import Concat, Gather, Iota, Pad, is_table_lookup
from tensorkiln.ops.primitives.packed import Unpack
from tensorkiln.ops.primitives.quantization import Decoding
from tensorkiln.ops.primitives.reduce import Normalize
from tensorkiln.ops.primitives.regions import PoolRegions
from tensorkiln.ops.primitives.reindex import DEEPEST_NESTING, Reindex
from tensorkiln.ops.primitives.scaled import RoundRows, ScaledMatMul
from tensorkiln.ops.primitives.state import is_filled_buffer, is_grown
from tensorkiln.ops.primitives.window import Conv, Depthwise, Pool

_Readings = dict[tuple[Value, Value], int]
"""By group, and by the node in it that decides at which positions a value is read: how intricate that read is."""

LONGEST_CHAIN = 48
"""Nodes in an epilogue, or inlined into one group. It keeps each kernel's compile time bounded."""
_MOST_REPEATS = 4
"""A pad or a concatenation that is read in more places than this is stored instead."""
_MOST_INTRICATE = DEEPEST_NESTING + _MOST_REPEATS
"""A value is stored if reading it takes more paths, guards and divisions than this. Paths multiply along a chain."""
_USUAL_LANES = 8
_SHALLOW = 64
"""On an image of unknown size, halos and part-filled tiles repeat about a tenth of a pointwise layer's products.
Beyond this many input channels, that costs more than the copy that fusion saves."""


def fuse(
    graph: Graph, bands: bool, cache_bytes: int = 0, integer_bands: bool = False
) -> tuple[list[Group], list[NearMiss]]:
    """Each graph's groups in an order that can run, and why some elementwise nodes are in no epilogue.

    With `cache_bytes`, layers on images larger than that form chains, and a result may be transposed after its layer.
    With `integer_bands`, `bands` are of bytes too.
    """
    fused = [_fuse_one(each, bands, cache_bytes, integer_bands) for each in graph.family()]
    return [group for groups, _ in fused for group in groups], [miss for _, misses in fused for miss in misses]


def _fuse_one(graph: Graph, bands: bool, cache_bytes: int, integer_bands: bool) -> tuple[list[Group], list[NearMiss]]:
    _give_results_their_own_nodes(graph)
    order = [value for value in graph.order() if _needs_kernel(value)]
    place = {value: number for number, value in enumerate(order)}
    chains: dict[Value, list[Value]] = {}
    claimed: set[Value] = set()
    misses: list[NearMiss] = []
    # Last first, so that a sum of two anchors joins the later one, and only one of them waits in memory.
    for anchor in reversed(order):
        if reduces(anchor):
            chain = _epilogue_of(anchor, place, claimed, cache_bytes)
            claimed.update(chain)
            chains[chain[-1]] = chain
    members = _assign(order, chains)
    pairs = _band_pairs(chains, members, integer_bands) if bands else []
    layers = layer_chains(chains, cache_bytes)
    pairs = [pair for pair in pairs if not any(set(pair) & set(each) for each in layers)]
    pairs += [(consumer, producer) for each in layers for producer, consumer in pairwise(each)]
    for consumer, producer in (*_norms_before_rounding(chains), *pairs):
        earlier = members.pop(producer)
        members[consumer] = [value for value in members[consumer] if value not in earlier] + earlier
    groups = []
    for output in sorted(members, key=place.__getitem__):
        chain = chains.get(output, [])
        groups.append(Group(chain[0] if chain else None, tuple(chain[1:]), tuple(reversed(members[output]))))
    for group in groups:
        misses += _near_misses(group, members)
    return groups, misses


def _give_results_their_own_nodes(graph: Graph) -> None:
    """A result needs a kernel to write it, even if it is an input, a constant or another result."""
    results: list[Value] = []
    seen: set[Value] = set()
    for value in graph.results.operands:
        is_written = _needs_kernel(value) or is_filled_buffer(value) or is_grown(value)
        results.append(value if value.op.bodies or (is_written and value not in seen) else copy(value))
        seen.add(value)
    graph.set_operands(graph.results, tuple(results))
    for value in graph.order():
        if _takes_buffers(value):
            graph.set_operands(value, tuple(copy(x) if isinstance(x.op, KnownSizes) else x for x in value.operands))


def _takes_buffers(value: Value) -> bool:
    return value.op.has_results or isinstance(value.op, External)


def _needs_kernel(value: Value) -> bool:
    return not (isinstance(value.op, Input | Constant | KnownSizes | Result) or value.op.has_results)


def _must_be_stored(value: Value) -> bool:
    return any(user is value.graph.results or _takes_buffers(user) for user in value.users)


def _epilogue_of(anchor: Value, place: dict[Value, int], claimed: set[Value], cache_bytes: int) -> list[Value]:
    """The anchor and the longest run of nodes after it, from which nothing but the last is used elsewhere."""
    chain, best = [anchor], 1
    positions: dict[Value, Shape] = {anchor: axes_of(anchor.shape)}
    waiting = set(anchor.users)
    while waiting and len(chain) < LONGEST_CHAIN and not _takes_buffers(anchor):
        value = min(waiting, key=lambda user: place.get(user, len(place)))
        inside = [operand for operand in value.operands if operand in positions]
        if isinstance(value.op, Elementwise):
            fits = all(x.shape == value.shape and positions[x] == positions[inside[0]] for x in inside)
        else:
            nesting = sum(x.op.nesting for x in (*chain, value) if isinstance(x.op, Reindex))
            fits = isinstance(value.op, Reindex) and value.op.inverse is not None and nesting <= DEEPEST_NESTING
        if value in claimed or not fits or value.op is from_half:
            break
        chain.append(value)
        positions[value] = epilogue_positions(inside[0], [value], positions[inside[0]])[value]
        waiting.remove(value)
        if not waiting and _is_worth_storing(value, positions[value], anchor, cache_bytes):
            best = len(chain)
        waiting.update(value.users)
    return chain[:best]


def _is_worth_storing(value: Value, position: Shape, anchor: Value, cache_bytes: int) -> bool:
    """An epilogue that scatters single elements is slow. It pays only where it spares a copy into an output."""
    if not anchor.rank:
        return True
    if _must_be_stored(value):
        return not _is_better_transposed(value, position, anchor, cache_bytes)
    if isinstance(value.op, Decoding):
        return False  # Its readers decode the bytes, which are a quarter of the memory.
    last = axes_of(anchor.shape)[-1]
    lane = index("lane", _USUAL_LANES)
    in_vector = Substitution({last: index("vector", ceil_div(anchor.shape[-1], _USUAL_LANES)) * _USUAL_LANES + lane})
    return last.high == 0 or stride_along(in_vector(flatten(position, value.shape)), lane) == 1


def _is_better_transposed(value: Value, position: Shape, anchor: Value, cache_bytes: int) -> bool:
    """Whether a copy by tiles beats scattering a product's lanes, as it does from a cache or at a symbolic stride."""
    if not (cache_bytes and isinstance(anchor.op, MatMul | Conv)) or typical(anchor.shape[-1]) < 2 * _USUAL_LANES:
        return False
    stride = stride_along(flatten(position, value.shape), axes_of(anchor.shape)[-1])
    if not isinstance(stride, int):
        return stride is not None
    return stride >= 2 * _USUAL_LANES and cache_bytes // 8 <= typical(value.type.bytes) <= 4 * cache_bytes


def _assign(order: Sequence[Value], chains: dict[Value, list[Value]]) -> dict[Value, list[Value]]:
    """For each stored value, the members of its group, users first."""
    owner = {value: chain[-1] for chain in chains.values() for value in chain}
    members: dict[Value, list[Value]] = {}
    readings: dict[Value, _Readings] = {value: {} for value in order}
    for value in reversed(order):
        if value in owner:
            mine = {(owner[value], owner[value]): 1}
        elif _can_inline(value, readings[value], members):
            mine = readings[value]
        else:
            mine = {(value, value): 1}
        for group in dict.fromkeys(group for group, _ in mine):
            members.setdefault(group, []).append(value)
        for operand in filter(readings.__contains__, value.operands):
            keeps_position = isinstance(value.op, Elementwise) and operand.shape == value.shape
            readings[operand] |= mine if keeps_position else _readings_through(value, operand, mine)
    return members


def _readings_through(value: Value, operand: Value, readings: _Readings) -> _Readings:
    """Those of the operand of a node that reads it at positions of its own."""
    added = value.op.nesting if isinstance(value.op, Reindex) else isinstance(value.op, Pad | Concat)
    repeats = value.operands.count(operand)
    return {(group, value): repeats * total + added for group, total in _intricacy_by_group(readings).items()}


def _intricacy_by_group(readings: _Readings) -> Counter[Value]:
    totals = Counter[Value]()
    for (group, _), intricacy in readings.items():
        totals[group] += intricacy
    return totals


def _band_pairs(
    chains: dict[Value, list[Value]], members: dict[Value, list[Value]], integers: bool
) -> list[tuple[Value, Value]]:
    """Groups that slide a window over each channel, with a pointwise layer that feeds nothing else.

    The window needs a padded copy of its input anyway. Computing that in place of copying it keeps it in cache.
    """
    pairs, narrow = [], (ScaledMatMul, IntegerMatMul) if integers else (ScaledMatMul,)
    for output, (window, *_) in chains.items():
        is_window = isinstance(window.op, Depthwise | Pool) and not window.op.window.has_wide_padding
        source = window.operands[0] if is_window else None
        reader = window
        if source and isinstance(source.op, Decoding) and list(source.users) == [window]:
            reader, source = source, source.operands[0]
        if source and is_table_lookup(source) and source in members[output] and list(source.users) == [reader]:
            reader, source = source, source.operands[1]
        if source and source in chains and list(source.users) == [reader]:
            layer, *after = chains[source]
            is_pointwise = type(layer.op) in narrow or (
                isinstance(layer.op, MatMul) and layer.operands[1].rank == 2 and layer.operands[1].data is not None
            )
            is_plain = len(members[source]) == len(chains[source]) and all(isinstance(x.op, Elementwise) for x in after)
            if (
                is_pointwise
                and is_plain
                and (is_static(source.shape[1:]) or typical(layer.operands[0].shape[-1]) <= _SHALLOW)
            ):
                pairs.append((output, source))
    return pairs


def _norms_before_rounding(chains: dict[Value, list[Value]]) -> list[tuple[Value, Value]]:
    """Groups that round rows, with a norm that feeds nothing else. Its result then need not be stored in float32."""
    pairs = []
    for output, (rounding, *_) in chains.items():
        source = rounding.operands[0] if isinstance(rounding.op, RoundRows) else None
        if source and source in chains and list(source.users) == [rounding]:
            norm, *after = chains[source]
            if isinstance(norm.op, Normalize) and all(isinstance(x.op, Elementwise) for x in after):
                pairs.append((output, source))
    return pairs


def _can_inline(value: Value, readings: _Readings, members: dict[Value, list[Value]]) -> bool:
    if _must_be_stored(value):
        return False
    if isinstance(value.op, Iota | Unpack) or value.op is from_half:
        return True
    if isinstance(value.op, Rounding):
        return not value.op.is_stored
    nesting = value.op.nesting if isinstance(value.op, Reindex) else 0
    if any(total + nesting > _MOST_INTRICATE for total in _intricacy_by_group(readings).values()):
        return False
    if isinstance(value.op, Reindex):
        return not _is_scattered_table(value, value.op)
    if _is_read_as_words(value) or _is_round_of_joining(value):
        return False
    # A node that reads only the graph's leaves adds no depth. Stored, it would be a kernel for one operation.
    most = LONGEST_CHAIN if any(map(_needs_kernel, value.operands)) else 2 * LONGEST_CHAIN
    if any(len(members[group]) >= most for group, _ in readings):
        return False
    if isinstance(value.op, Pad | Concat | Decoding):
        return len(readings) <= _MOST_REPEATS
    return len(readings) == 1 and not _is_repeated(value, next(iter(readings))[1])


def _is_scattered_table(value: Value, view: Reindex) -> bool:
    """Whether much is gathered from a view whose rows are not contiguous, or take divisions to find.

    Transposing it first then costs less.
    """
    picked, gathered = 0, set[int]()
    for user in (user for user in value.users if user.operands[:1] == (value,)):
        if isinstance(user.op, PoolRegions):
            # An open number of regions is typically 1 only because it is the first axis.
            work = user.op.operations(*(operand.shape for operand in user.operands))
            picked += typical(work if isinstance(user.shape[0], int) else value.type.elements)
        elif isinstance(user.op, Gather) and user.op.axis < value.rank - 1:
            picked += typical(user.type.elements)
            gathered.add(user.op.axis)
    if not picked or 2 * picked < typical(value.type.elements):
        return False
    strides = [stride_along(flatten(view.indices, value.operands[0].shape), axis) for axis in axes_of(value.shape)]
    if highest(value.shape[-1]) >= _USUAL_LANES:
        return strides[-1] not in (0, 1)
    return any(strides[axis] is None for axis in gathered)


def _is_round_of_joining(value: Value) -> bool:
    """A wide concatenation is joined in rounds, which inlining would put back into one kernel."""
    is_wide = isinstance(value.op, Concat) and len(value.operands) > 2 * _MOST_REPEATS
    return is_wide and any(isinstance(user.op, Concat) for user in value.users)


def _is_read_as_words(value: Value) -> bool:
    """An integer layer loads several bytes at once, so they have to be in memory."""
    users = list(value.users)
    for user in users:
        users += user.users if isinstance(user.op, Reindex) else ()
    return any(isinstance(user.op, IntegerLayer) for user in users)


def _is_repeated(value: Value, reader: Value) -> bool:
    """Whether the reader, by broadcasting, would compute each element several times."""
    if not isinstance(reader.op, Elementwise | Reindex | Gather):
        return False
    return typical(reader.type.elements) > 2 * typical(value.type.elements) or any(
        isinstance(user.op, Elementwise) and typical(user.type.elements) > 2 * typical(value.type.elements)
        for user in (reader.users if isinstance(reader.op, Reindex) else ())
    )


def _near_misses(group: Group, stored: dict[Value, list[Value]]) -> list[NearMiss]:
    """An elementwise kernel of its own right after an anchor is a pass over memory that fusion usually saves."""
    if group.anchor or not any(isinstance(member.op, Elementwise) for member in group.members):
        return []
    for source in filter(stored.__contains__, group.inputs):
        if any(map(reduces, stored[source])):
            if source.graph.results in source.users:
                reason = "its operand is an output of the model, so that is stored first"
            elif any(user not in group.members for user in source.users):
                reason = "its operand has other users, so that is stored first"
            else:
                reason = "its elements do not correspond one to one with those of its operand"
            return [NearMiss("fuse_into_epilogue", group.origins, reason)]
    return []
