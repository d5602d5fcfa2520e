"""The roofline model: the least time that a kernel's work could take, and what keeps the kernel from it."""

from dataclasses import dataclass, replace
from enum import StrEnum

from tensorkiln.tools.profile.ceilings import Ceilings, Level
from tensorkiln.tools.profile.work import Work

_STEP_OVERHEAD_SECONDS = 4e-6
"""What a step may cost with no work: its timers, a hand-over between threads, and a few dozen cache misses in a row."""
_NOTABLE_IDLE_SHARE = 0.2
_MOST_CREDIBLE_SHARE = 1.2
"""A kernel that beats a level's bandwidth by more than this has found its data in a nearer cache."""
_BEYOND_THE_CACHES = 8
"""With this many times their size it cannot have: something else was using the memory while it was probed."""


class Bound(StrEnum):
    COMPUTE = "compute"
    BANDWIDTH = "bandwidth"
    OVERHEAD = "overhead"
    IMBALANCE = "imbalance"


@dataclass(frozen=True)
class Timing:
    seconds: float
    idle_share: float = 0.0
    """Of all the threads' time."""
    steps: int = 1


@dataclass(frozen=True)
class Verdict:
    bound: Bound
    ceiling: str
    """`FMA`, or the name of a memory level: whichever needs the most time."""
    ceiling_seconds: float


def judge(work: Work, timing: Timing, ceilings: Ceilings, model_bytes: int, calls: int = 1) -> Verdict:
    """`work` is that of one call, and the times are those of all `calls`.

    `model_bytes` is all that is touched between two calls. The weights stay only in a cache that holds that.
    """
    if calls != 1:
        verdict = judge(work, replace(timing, seconds=timing.seconds / (calls or 1)), ceilings, model_bytes)
        return Verdict(verdict.bound if calls else Bound.OVERHEAD, verdict.ceiling, verdict.ceiling_seconds * calls)
    own_bytes = work.read_bytes + work.written_bytes * (not work.in_place)
    everything = [(_traffic_seconds(work, level), level.name) for level in _levels_up_to(own_bytes, ceilings)]
    weights = [(work.weight_bytes / level.read, level.name) for level in _levels_up_to(model_bytes, ceilings)]
    credible = [limit for limit in everything[1:] + weights if limit[0] <= _MOST_CREDIBLE_SHARE * timing.seconds]
    if own_bytes > _BEYOND_THE_CACHES * max(level.capacity_bytes or 0 for level in ceilings.levels):
        credible.append(everything[-1])
    arithmetic = (work.executed_flops / ceilings.flops_per_second, "FMA")
    least, ceiling = max(arithmetic, everything[0], *credible)

    lost = timing.seconds - least
    if lost > least and timing.seconds < timing.steps * _STEP_OVERHEAD_SECONDS:
        bound = Bound.OVERHEAD
    elif timing.idle_share > _NOTABLE_IDLE_SHARE and timing.idle_share * timing.seconds > lost / 2:
        bound = Bound.IMBALANCE
    else:
        bound = Bound.COMPUTE if ceiling == "FMA" else Bound.BANDWIDTH
    return Verdict(bound, ceiling, least)


def _levels_up_to(working_set: int, ceilings: Ceilings) -> tuple[Level, ...]:
    """Those that its bytes pass through: from the nearest to the first that holds them all."""
    overflowed = sum(working_set > (level.capacity_bytes or working_set) for level in ceilings.levels)
    return ceilings.levels[: overflowed + 1]


def _traffic_seconds(work: Work, level: Level) -> float:
    """Each written byte goes with two read ones at the rate of a streaming add, and the rest at the rate of reading."""
    streamed = min(work.bytes, 3 * work.written_bytes)
    return streamed / (level.update if work.in_place else level.write) + (work.bytes - streamed) / level.read
