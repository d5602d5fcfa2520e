"""The kernels of several instruction tiers, under the symbols that they have in one library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorkiln.core.target import Target
from tensorkiln.plan.plan import Call, Plan


@dataclass(frozen=True)
class Tier:
    """A model as one instruction set runs it. The tiers of a library share their plans' weights."""

    target: Target
    plan: Plan
    functions: Mapping[str, str]
    """The definitions to compile for it, by symbol."""
    threads: Mapping[str, int] = field(default_factory=dict)
    """On a GPU, the size of each one's blocks, ..."""
    shared_bytes: Mapping[str, int] = field(default_factory=dict)
    """... and the shared memory that a launch must give each block, if any."""
    host_functions: Mapping[str, str] = field(default_factory=dict)
    """The definitions of the kernels that run on the CPU beside that GPU."""


def combine(tiers: Sequence[Tier], name: str) -> list[Tier]:
    """The tiers, from the lowest, with symbols that no other tier or model has.

    A tier calls the functions of one that it extends wherever their C is the same.
    """
    return [_renamed(tier, [lower for lower in tiers if tier.target.extends(lower.target)], name) for tier in tiers]


def _renamed(tier: Tier, extended: Sequence[Tier], name: str) -> Tier:
    """`extended` ends with the tier itself."""
    owners = {old: next(each for each in extended if old in each.functions) for old in tier.functions}
    symbols = {old: qualified_symbol(old, name, owner.target) for old, owner in owners.items()}
    functions = qualified({old: text for old, text in tier.functions.items() if owners[old] is tier}, name, tier.target)

    def calls(program: Sequence[Call]) -> tuple[Call, ...]:
        return tuple(replace(call, function=symbols[call.function]) for call in program)

    return Tier(tier.target, replace(tier.plan, setup=calls(tier.plan.setup), steps=calls(tier.plan.steps)), functions)


def qualified(functions: Mapping[str, str], name: str, target: Target) -> dict[str, str]:
    """The definitions under the symbols that they have in this tier of the model with this name."""
    symbols = {old: qualified_symbol(old, name, target) for old in functions}
    return {new: functions[old].replace(f" {old}(", f" {new}(", 1) for old, new in symbols.items()}


def qualified_symbol(plain: str, name: str, target: Target) -> str:
    return f"{name}_{target.tier}_{plain}"
