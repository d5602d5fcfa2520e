"""The parts of attention's algorithm by name: its operator makes them, and each back end's family places them."""

from dataclasses import dataclass

from tensorkiln.kernel.algorithm import Stage


@dataclass(frozen=True, kw_only=True)
class AttentionStages:
    queries: Stage
    keys: Stage
    values: Stage
    scores: Stage
    logits: Stage
    scale: Stage
    mixed: Stage
    result: Stage
