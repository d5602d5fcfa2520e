"""Where a compile's time and memory went."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from tensorkiln.core.progress import Facts, Kind, Progress
from tensorkiln.tools.profile.trace import counter, span, trace

_SAMPLE_SECONDS = 0.01
_NOTICEABLE_SECONDS = 2.0
_ADVICE = {
    "import": "Most of that is translating nodes and folding constants. --keep leaves out unwanted outputs.",
    "optimise": "That grows with the number of nodes.",
    "schedule": "That grows with the number of distinct kernels. Sizes fixed with --shape make each simpler.",
    "plan": "That grows with the number of steps and of buffers that are alive together.",
    "compile C": "That grows with the number of distinct kernels and of tiers, and is shared among the cores.",
    "pack weights": "That is copying and hashing the weights, so it grows with their size.",
    "save": "That is writing the weights to the disk.",
}


@dataclass(eq=False)
class Piece:
    kind: Kind
    name: str
    thread: int
    start: float
    """In seconds from the start of the recording."""
    seconds: float = 0.0
    peak_bytes: int = 0
    """The most that was resident meanwhile, in this process and the compilers that it had started."""
    facts: Facts = field(default_factory=dict)

    def to_json(self) -> dict[str, object]:
        return {"name": self.name, "seconds": self.seconds, "peak_bytes": self.peak_bytes, **self.facts}


class Timings(Progress):
    """Records each piece of work, and leaves the rest to `display`. While entered, it samples the memory."""

    def __init__(self, display: Progress) -> None:
        self.seconds = display.seconds
        self.pieces: list[Piece] = []
        self._display, self._origin = display, time.perf_counter()
        self._open: set[Piece] = set()
        self._samples: list[tuple[float, int]] = []
        self._lock, self._finished = threading.Lock(), threading.Event()
        self._sampler = threading.Thread(target=self._keep_sampling, daemon=True)

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._finished.set()
        self._sampler.join()

    def report(self, phase: str, done: int, total: int | None) -> None:
        self._display.report(phase, done, total)

    def artifact(self, name: str, text: Callable[[], str]) -> None:
        self._display.artifact(name, text)

    @contextmanager
    def piece(self, kind: Kind, name: str) -> Iterator[Facts]:
        piece = Piece(kind, name, threading.get_ident(), self._now())
        with self._lock:
            self.pieces.append(piece)
            self._open.add(piece)
        try:
            yield piece.facts
        finally:
            piece.seconds = self._now() - piece.start
            self._note(_resident_bytes(with_children=False))
            with self._lock:
                self._open.remove(piece)

    def _now(self) -> float:
        return time.perf_counter() - self._origin

    def _keep_sampling(self) -> None:
        while not self._finished.wait(_SAMPLE_SECONDS):
            with self._lock:
                has_children = any(map(_may_have_children, self._open))
            resident = _resident_bytes(has_children)
            self._samples.append((self._now(), resident))
            self._note(resident)

    def _note(self, resident: int) -> None:
        with self._lock:
            for piece in self._open:
                piece.peak_bytes = max(piece.peak_bytes, resident)

    def of(self, kind: Kind) -> list[Piece]:
        return [piece for piece in self.pieces if piece.kind == kind]

    def cache_hits(self, kind: Kind) -> tuple[int, int]:
        """How many the cache had, and how many were needed."""
        return sum(bool(piece.facts["cached"]) for piece in self.of(kind)), len(self.of(kind))

    def to_json(self) -> dict[str, object]:
        lists: dict[str, Kind] = {"phases": "phase", "passes": "pass", "kernels": "kernel", "files": "file"}
        hits = {name: self.cache_hits(lists[name]) for name in ("kernels", "files")}
        return {
            **{name: [piece.to_json() for piece in self.of(kind)] for name, kind in lists.items()},
            "cache": {name: {"hits": found, "misses": total - found} for name, (found, total) in hits.items()},
            "peak_bytes": max((piece.peak_bytes for piece in self.pieces), default=0),
            "diagnosis": diagnose(self.pieces),
        }

    def to_trace(self) -> dict[str, object]:
        threads = {thread: n for n, thread in enumerate(dict.fromkeys(piece.thread for piece in self.pieces))}
        tracks = [f"C compiler {n}" if n else "tensorkiln" for n in threads.values()]
        spans = [span(x.name, x.kind, threads[x.thread], x.start, x.seconds, x.to_json()) for x in self.pieces]
        memory = [counter("memory", at, {"MB": size / 1e6}) for at, size in self._samples]
        return trace("compile", tracks, [*spans, *memory])


def _may_have_children(piece: Piece) -> bool:
    """Finding a process's children means listing all processes, so that is done only when there may be some."""
    return piece.kind == "file" or (piece.kind == "phase" and piece.name in ("compile C", "link"))


def _resident_bytes(with_children: bool) -> int:
    # Imported here, so that a compile that is not timed does not wait for psutil.
    from tensorkiln.tools.memory import own_memory, tree_memory

    return tree_memory(os.getpid()) if with_children else own_memory()


def diagnose(pieces: Sequence[Piece]) -> str | None:
    """What took over half of a slow compile, as narrowly as can be said."""
    phases = [piece for piece in pieces if piece.kind == "phase"]
    total = sum(phase.seconds for phase in phases)
    dominant = [piece for piece in pieces if piece.seconds > total / 2]
    if total < _NOTICEABLE_SECONDS or not dominant:
        return None
    piece = max(dominant, key=lambda each: (each.kind != "phase", each.seconds))
    took = f"took {piece.seconds / total:.0%} of the time"
    # Files are compiled side by side, so several may each take most of the time.
    if piece.kind == "phase" or sum(each.kind == piece.kind for each in dominant) > 1:
        phase = max(phases, key=lambda each: each.seconds)
        advice = _ADVICE.get(phase.name, "")
        return f"The phase '{phase.name}' took {phase.seconds / total:.0%} of the time. {advice}".rstrip()
    if piece.kind == "pass":
        return f"The pass '{piece.name}' {took}, and left {piece.facts['nodes']} nodes. --dump shows its work."
    if piece.kind == "kernel":
        return f"Scheduling the one kernel for '{piece.name}' {took}. --dump shows what was fused into it."
    return f"The C compiler {took} for the one file {piece.name}, of {piece.facts['characters']} characters."
