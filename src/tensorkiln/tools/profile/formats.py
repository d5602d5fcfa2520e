"""A profile as JSON, as a Chrome trace, and as a web page."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.tools.profile import trace
from tensorkiln.tools.profile.batches import BatchTiming
from tensorkiln.tools.profile.measure import KernelProfile, Profile


class _Span(NamedTuple):
    """A thread at work on one step of a kernel, in seconds from the start of the run."""

    kernel: KernelProfile
    thread: int
    start: float
    end: float


def as_json(profile: Profile, batches: Sequence[BatchTiming]) -> dict[str, Any]:
    return {
        "model": profile.model,
        "inputs": [tensor.to_json() for tensor in profile.inputs],
        "threads": profile.threads,
        "warning": profile.warning,
        "seconds": profile.seconds,
        "control_seconds": profile.control_seconds,
        "arena_bytes": profile.arena_bytes,
        "ceilings": asdict(profile.ceilings),
        "kernels": [*map(_kernel_json, profile.kernels)],
        "batches": [*map(asdict, batches)],
    }


def _kernel_json(kernel: KernelProfile) -> dict[str, Any]:
    return {
        "name": kernel.name,
        "nodes": kernel.nodes,
        "calls": kernel.calls,
        "seconds": kernel.timing.seconds,
        "flops": kernel.work.flops,
        "executed_flops": kernel.work.executed_flops,
        "bytes": kernel.work.bytes,
        "idle_share": kernel.timing.idle_share,
        **asdict(kernel.verdict),
    }


def as_trace(profile: Profile) -> dict[str, Any]:
    spans = [
        trace.span(kernel.name, kernel.verdict.bound, thread, start, end - start, _kernel_json(kernel))
        for kernel, thread, start, end in sorted(_spans(profile), key=lambda span: span.start)
    ]
    return trace.trace(profile.model, [f"thread {thread}" for thread in range(profile.threads)], spans)


def as_page(profile: Profile, batches: Sequence[BatchTiming]) -> str:
    """One file with its style, script and data inside."""
    owners = {step: kernel.name for kernel in profile.kernels for step in kernel.steps}
    edges = [0.0, *np.cumsum(profile.timeline.control_seconds + profile.timeline.step_seconds).tolist()]
    data = as_json(profile, batches) | {
        "runs": profile.runs,
        "spans": [span._asdict() | {"kernel": span.kernel.name} for span in _spans(profile)],
        "arena": [
            {
                "kernel": owners[block.first_step],
                "offset": block.offset,
                "bytes": block.bytes,
                "start": edges[block.first_step],
                "end": edges[block.last_step + 1],
            }
            for block in profile.arena
        ],
    }
    folder = Path(__file__).with_name("page")
    # Without a "<", no name from the model can close the element that holds the data.
    parts = {"data": json.dumps(data, allow_nan=False).replace("<", "\\u003c")}
    parts |= {file.name: file.read_text(encoding="utf-8") for file in folder.iterdir()}
    return re.sub(r"\{\{([\w.]+)\}\}", lambda slot: parts[slot[1]], parts["page.html"])


def _spans(profile: Profile) -> Iterator[_Span]:
    starts, ends = profile.timeline.starts, profile.timeline.ends
    for kernel in profile.kernels:
        for step in kernel.steps:
            for thread in np.flatnonzero(~np.isnan(ends[:, step])).tolist():
                yield _Span(kernel, thread, float(starts[thread, step]), float(ends[thread, step]))
