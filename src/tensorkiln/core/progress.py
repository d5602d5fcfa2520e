"""How a compile tells its caller what it is doing."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["phase", "pass", "kernel", "file"]
Facts: TypeAlias = dict[str, int | bool | str]


class Progress:
    """Times each phase. A display overrides `report`, a dump `artifact`, and a recorder `piece`."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.report(name, 0, None)
        start = time.perf_counter()
        with self.piece("phase", name):
            yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start

    @contextmanager
    def piece(self, kind: Kind, name: str) -> Iterator[Facts]:
        """Surrounds a piece of work, on any thread, which may note facts about itself in the result."""
        yield {}

    def report(self, phase: str, done: int, total: int | None) -> None:
        """Called when a phase starts, and as it finishes each of its `total` pieces."""

    def artifact(self, name: str, text: Callable[[], str]) -> None:
        """Offers an intermediate form. `text` is valid only during the call, and costs nothing unless it is called."""
