"""The switch for the verifiers of the graph, the loop nests and the plan, and how their findings name a culprit.

A verifier raises AssertionError: what it finds is a fault of the compiler, and never one of the model.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager


def is_verifying() -> bool:
    """The switch is in the environment, so that child processes inherit it."""
    return os.environ.get("TENSORKILN_VERIFY", "0") not in ("", "0")


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Puts the name of a pass, a kernel or a step in front of any assertion that fails inside."""
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{culprit}: {error}") from error
