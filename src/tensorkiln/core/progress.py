"""How a compile tells its caller what it is doing."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Progress:
    """Times each phase. A display overrides `report`, and a dump `artifact`."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.report(name, 0, None)
        start = time.perf_counter()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start

    def report(self, phase: str, done: int, total: int | None) -> None:
        """Called when a phase starts, and as it finishes each of its `total` pieces."""

    def artifact(self, name: str, text: Callable[[], str]) -> None:
        """Offers an intermediate form. `text` is valid only during the call, and costs nothing unless it is called."""
