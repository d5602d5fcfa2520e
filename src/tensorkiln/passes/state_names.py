"""Finds a model's state pairs from the names that exporters give them."""

from __future__ import annotations

import re
from collections.abc import Collection

from tensorkiln.core.errors import ModelError

_PREFIX = re.compile(r"(past|present)[._]key_values?(?![a-z])")
_OLD = {"past", "prev", "previous", "old"}
_NEW = {"present", "next", "new", "updated"}
_SAY_STATE = {"state", "states", "cache", "caches"}
"""`in` and `out` mark a pair only beside one of these, since they also mark a model's signal."""
_WRITTEN_ONCE = {"encoder", "cross"}
"""The keys and values of an encoder's output. After the first step, a decoder gives nothing in their place."""


def find_pairs(inputs: Collection[str], outputs: Collection[str]) -> dict[str, str]:
    """An output that is marked as new goes with the one input whose name is the same but for such marks."""
    pairs: dict[str, str] = {}
    stems = {name: _stem(name, _OLD, "in") for name in inputs}
    for output in outputs:
        stem = _stem(output, _NEW, "out")
        if stem != _words(output) and not (_WRITTEN_ONCE.intersection(stem) and "present" in _words(output)):
            matches = [name for name in inputs if stems[name] == stem]
            if len(matches) > 1 or any(name in pairs for name in matches):
                raise ModelError(f"state='auto' cannot tell what {output!r} is paired with; name the pairs")
            pairs |= dict.fromkeys(matches, output)
    if not pairs:
        raise ModelError("state='auto' finds no input and output with names like past.0 and present.0; name the pairs")
    return pairs


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", _PREFIX.sub(r"\1", name.lower()))


def _stem(name: str, marks: set[str], weak_mark: str) -> list[str]:
    words = _words(name)
    dropped = marks | {weak_mark, f"{weak_mark}put"} if _SAY_STATE.intersection(words) else marks
    return [word for word in words if word not in dropped]
