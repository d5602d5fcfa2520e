"""From logits to the next token, with transformers' meaning of each setting and its order of applying them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from tensorkiln.core.dtypes import Array
from tensorkiln.core.errors import InputError, RunError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        require_count("top_k", self.top_k)
        if not (_is_finite(self.temperature) and self.temperature >= 0):
            raise InputError(f"temperature must be a number from 0 up, got {self.temperature!r}")
        if not (_is_finite(self.top_p) and 0 < self.top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, got {self.top_p!r}")
        if not (_is_finite(self.repetition_penalty) and self.repetition_penalty > 0):
            raise InputError(f"repetition_penalty must be a number above 0, got {self.repetition_penalty!r}")

    def choose(self, logits: Array, earlier: Sequence[int], random: "np.random.Generator") -> int:
        """Overwrites the logits of the `earlier` tokens."""
        if (penalty := self.repetition_penalty) != 1:
            seen = np.array(earlier)
            logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise RunError(f"the model gave a logit of {logits[best]}")
        if self.temperature == 0:
            return best
        tokens = np.argpartition(logits, -self.top_k)[-self.top_k :] if 0 < self.top_k < len(logits) else None
        weights = np.exp(((logits if tokens is None else logits[tokens]) - np.float64(logits[best])) / self.temperature)
        if self.top_p < 1:
            weights[weights < _least_in_nucleus(weights, self.top_p)] = 0
        totals = weights.cumsum()
        chosen = int(totals.searchsorted(random.random() * totals[-1], side="right"))
        return chosen if tokens is None else int(tokens[chosen])


def _least_in_nucleus(weights: Array, share: float) -> float:
    """The smallest of the fewest weights that make up this share of the total."""
    total = weights.sum()
    # Those below this bound cannot fill the rest between them, which spares sorting most of a vocabulary.
    descending = np.sort(weights[weights >= (1 - share) * total / len(weights)])[::-1]
    return float(descending[min(descending.cumsum().searchsorted(share * total), len(descending) - 1)])


def require_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 0:
        raise InputError(f"{name} must be an int from 0 up, got {value!r}")


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
