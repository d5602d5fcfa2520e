"""Ways to vectorise a loop that the families of every back end share."""

from __future__ import annotations

from tensorkiln.kernel.algorithm import Stage
from tensorkiln.kernel.schedule import Loop, Schedule, Tail

CHAINS = 4
"""Independent accumulators, so that an addition need not wait for the one before."""


def unrolled_vectors(s: Schedule, loop: Loop, lanes: int) -> tuple[Loop, Loop]:
    """Turn a short loop into a few vectors. They need no peeling, since unrolling gives each its own code."""
    vectors, lane = s.vectorize(loop, lanes, Tail.SHORTEN)
    s.unroll(vectors)
    return vectors, lane


def vector_total(s: Schedule, stage: Stage, lanes: int) -> None:
    """Run vectors along a reduction's last axis, with partial accumulators that are folded at the end."""
    _, block = s.split(s.loops(stage)[-1], CHAINS * lanes, Tail.PEEL)
    s.rfactor(s.vectorize(block, lanes, Tail.SHORTEN)[0])
