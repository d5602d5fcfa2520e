"""Which groups of a model for a GPU run on the host's CPU.

Those with no GPU form must. So does every decision: the host reads each flag, and each size that depends on the data.
Around those, a region stays on the GPU only if what it gains there pays for its transfers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set

from tensorkiln.core.symbolic import typical
from tensorkiln.fusion.group import HOST, Group
from tensorkiln.graph.graph import Graph, Value
from tensorkiln.graph.regions import convex_regions
from tensorkiln.graph.rewrite import NearMiss
from tensorkiln.ops.analysis.flops import nominal_flops
from tensorkiln.ops.primitives.control import Branch, Loop, Result
from tensorkiln.ops.primitives.custom import External
from tensorkiln.ops.primitives.state import is_filled_buffer, is_grown
from tensorkiln.ops.primitives.suppression import Suppress

# Orders of magnitude, for a card on PCIe beside one core with 16-byte vectors. No GPU has been measured.
_LAUNCH_SECONDS, _TRANSFER_SECONDS = 4e-6, 10e-6
_TRANSFER_BYTES_PER_SECOND = _HOST_BYTES_PER_SECOND = _HOST_FLOPS_PER_SECOND = 10e9
_GPU_SPEED_UP = 50

_RULE = "run_on_the_GPU"
_TOO_SMALL = "its region is too small to pay for the transfers to the GPU and back"


def needs_host(graph: Graph, groups: Sequence[Group]) -> bool:
    """Whether a run is more than one straight sequence of the GPU's own kernels."""
    has_decisions = bool(graph.definitions) or any(value.op.has_results for value in graph.order())
    return has_decisions or any(group.on_host or why_not_on_gpu(group) for group in groups)


def why_not_on_gpu(group: Group) -> str | None:
    match (group.anchor or group.output).op:
        case Suppress():
            return "non-maximum suppression has no GPU form"
        case External():
            return "it calls a C function"
    return None


def must_stay_on_gpu(group: Group) -> bool:
    """A buffer that is appended to lies on the GPU, and moving it would undo what appending saves."""
    return any(is_filled_buffer(x) or is_grown(x) for x in (group.output, *group.inputs))


def choose_sides(graph: Graph, groups: Sequence[Group]) -> tuple[list[Group], list[NearMiss]]:
    """The same groups, with some given to the host, and the reason for each of those."""
    if not needs_host(graph, groups):
        return list(groups), []
    reasons = {group: reason for group in groups if (reason := why_not_on_gpu(group))}
    bodies = {value.op.body for each in graph.family() for value in each.order() if isinstance(value.op, Loop)}
    for each in graph.family():
        own = {group.output: group for group in groups if group.output.graph is each}
        sides = _Sides(each, own, {x for x, group in own.items() if group in reasons}, each in bodies)
        reasons |= {own[value]: _TOO_SMALL for value in sides.move_small_regions()}
    misses = [NearMiss(_RULE, group.origins, reason) for group, reason in reasons.items() if group.origins]
    return [group.given_to(HOST) if group in reasons else group for group in groups], misses


class _Sides:
    """Those of one graph's groups. Its inputs and outputs may lie on either side, so they count for neither."""

    def __init__(self, graph: Graph, groups: Mapping[Value, Group], on_host: Set[Value], is_loop_body: bool) -> None:
        self._graph, self._groups, self._on_host = graph, groups, set(on_host)
        self._readers: dict[Value, list[Value]] = {}
        for output, group in groups.items():
            for value in group.inputs:
                self._readers.setdefault(value, []).append(output)
        self._decisions = {*graph.definitions.values(), *(passed for passed, _ in graph.checks)}
        self._decisions |= {value.operands[0] for value in graph.order() if isinstance(value.op, Branch | Loop)}
        if is_loop_body:  # The flag and the counter.
            self._on_host.update(list(graph.inputs.values())[:2])
            self._decisions.update(list(graph.outputs.values())[:2])

    def move_small_regions(self) -> Iterator[Value]:
        def side(value: Value) -> bool | None:
            is_free = value in self._groups and not must_stay_on_gpu(self._groups[value])
            return value in self._on_host if is_free else None

        def operands(value: Value) -> Sequence[Value]:
            return self._groups[value].inputs if value in self._groups else value.operands

        stored = [x for x in self._graph.order() if x in self._groups or isinstance(x.op, Result) or x.op.has_results]
        for region in convex_regions(stored, operands, side):
            if side(region[0]) is False and self._is_too_small(set(region)):
                self._on_host.update(region)
                yield from region

    def _is_too_small(self, region: Set[Value]) -> bool:
        on_gpu, on_host = (self._transfer_seconds(region, side) for side in (False, True))
        work = sum(_host_seconds(self._groups[value]) for value in region)
        return on_gpu > 0 and on_host + work < on_gpu + work / _GPU_SPEED_UP + len(region) * _LAUNCH_SECONDS

    def _transfer_seconds(self, region: Set[Value], on_host: bool) -> float:
        def lies_across(value: Value) -> bool:
            has_side = value in self._groups or value in self._on_host
            return has_side and value not in region and (value in self._on_host) != on_host

        moved = {x for value in region for x in self._groups[value].inputs if lies_across(x)}
        moved |= {x for x in region if any(map(lies_across, self._readers.get(x, ())))}
        moved |= set() if on_host else region & self._decisions
        return sum(_TRANSFER_SECONDS + typical(x.type.bytes) / _TRANSFER_BYTES_PER_SECOND for x in moved)


def _host_seconds(group: Group) -> float:
    flops = sum(typical(nominal_flops(member)) for member in group.members)
    return flops / _HOST_FLOPS_PER_SECOND + 2 * typical(group.output.type.bytes) / _HOST_BYTES_PER_SECOND
