"""Chrome's Trace Event format, which Perfetto opens."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Event = dict[str, Any]


def span(name: str, category: str, track: int, start: float, seconds: float, details: Mapping[str, object]) -> Event:
    times = {"ts": start * 1e6, "dur": seconds * 1e6}
    return {"ph": "X", "name": name, "cat": category, "tid": track + 1, **times, "args": details}


def counter(name: str, at: float, values: Mapping[str, float]) -> Event:
    return {"ph": "C", "name": name, "ts": at * 1e6, "args": values}


def trace(title: str, tracks: Sequence[str], events: Iterable[Event]) -> dict[str, Any]:
    process: Event = {"ph": "M", "name": "process_name", "args": {"name": title}}
    threads = [process | {"name": "thread_name", "tid": n, "args": {"name": name}} for n, name in enumerate(tracks, 1)]
    return {"traceEvents": [{"pid": 1, **event} for event in (process, *threads, *events)]}
