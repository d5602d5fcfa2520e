"""The kernels of several instruction tiers, as the C files of one library."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorkiln.core.target import Target
from tensorkiln.plan.plan import Call, Plan

# Starting clang costs about 30 ms, as much as compiling a few thousand characters of kernels.
# The number of files does not depend on this machine's cores, because the library's bytes must not.
_SHORTEST_FILE = 16_000
_LONGEST_FILE = 250_000
_USUAL_FILES = 8


@dataclass(frozen=True)
class Tier:
    """A model as one instruction set runs it. The tiers of a library share their plans' weights."""

    target: Target
    plan: Plan
    functions: Mapping[str, str]
    """The definitions to compile for it, by symbol."""
    threads: Mapping[str, int] = field(default_factory=dict)
    """On a GPU, the size of each one's blocks."""


def combine(tiers: Sequence[Tier], name: str) -> list[Tier]:
    """The tiers, from the lowest, with symbols that no other tier or model has.

    A tier calls the functions of one that it extends wherever their C is the same.
    """
    return [_renamed(tier, [lower for lower in tiers if tier.target.extends(lower.target)], name) for tier in tiers]


def _renamed(tier: Tier, extended: Sequence[Tier], name: str) -> Tier:
    """`extended` ends with the tier itself."""
    owners = {old: next(each for each in extended if old in each.functions) for old in tier.functions}
    symbols = {old: f"{name}_{owner.target.tier}_{old}" for old, owner in owners.items()}
    functions = {
        symbols[old]: text.replace(f" {old}(", f" {symbols[old]}(", 1)
        for old, text in tier.functions.items()
        if owners[old] is tier
    }

    def calls(program: Sequence[Call]) -> tuple[Call, ...]:
        return tuple(replace(call, function=symbols[call.function]) for call in program)

    return Tier(tier.target, replace(tier.plan, setup=calls(tier.plan.setup), steps=calls(tier.plan.steps)), functions)


def batches(functions: Mapping[str, str]) -> list[str]:
    """The functions in files of about equal length: the longest first, each into the shortest file so far."""
    total = sum(map(len, functions.values()))
    count = max(1, min(total // _SHORTEST_FILE, _USUAL_FILES), total // _LONGEST_FILE)
    files: list[list[str]] = [[] for _ in range(count)]
    lengths = [(0, number) for number in range(count)]
    for symbol in sorted(functions, key=lambda symbol: (-len(functions[symbol]), symbol)):
        length, number = lengths[0]
        files[number].append(functions[symbol])
        heapq.heapreplace(lengths, (length + len(functions[symbol]), number))
    return ["\n".join(batch) + "\n" for batch in files if batch]
