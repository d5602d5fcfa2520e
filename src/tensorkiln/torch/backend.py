"""The backend of `torch.compile`, for inference.

Dynamo hands over a graph whose inputs are the weights as well as the data, and calls the result for every module that
passes its guards. So a graph is exported at its first call, and compiled for each set of weights that it meets.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tensorkiln.core.errors import InputError, ModelError, UnsupportedError
from tensorkiln.torch import aliases
from tensorkiln.torch.captured import Captured, Compiled
from tensorkiln.torch.weights import Snapshot

_OPTIONS = ("threads", "strict_math")


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[object],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Sequence[object]]:
    """`torch.compile(model, backend="tensorkiln", options={"threads": 2, "strict_math": True})`."""
    if mode is not None or not set(options or ()) <= set(_OPTIONS):
        given = f"mode={mode!r}" if mode else sorted(set(options or ()) - set(_OPTIONS))
        raise ModelError(f"the tensorkiln backend takes the options {' and '.join(_OPTIONS)}, not {given}")
    return _Runner(Captured(module, example_inputs, options or {})).run


class _Runner:
    def __init__(self, captured: Captured) -> None:
        self._captured = captured
        self._by_weights: dict[tuple[object, ...], tuple[Snapshot, list[Compiled]]] = {}
        self._compiling = threading.Lock()

    def run(self, *arguments: Any) -> Sequence[object]:
        captured = self._captured
        written = captured.written(arguments)
        weights = [arguments[number] for number in captured.weights if number not in written]
        overlaps = aliases.overlaps(arguments, written)
        key = (*map(id, weights), *(arguments[number].item() for number in captured.floats), *overlaps)
        found = self._by_weights.get(key)
        if found is None or not found[0].is_current(weights):
            # The models go with the weights, before another tensor can be given the identity of one.
            forget = self._by_weights.pop
            found = self._by_weights[key] = Snapshot(weights, lambda _: forget(key, None)), []
        results = captured.results.restore(self._run_any(found[1], arguments, overlaps), arguments)
        if torch.is_grad_enabled() and (differentiable := captured.results.differentiable):
            sources = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
            mark: Callable[..., Sequence[torch.Tensor]] = _WithoutBackward.apply
            marked = mark([results[number] for number in differentiable], *sources)
            for number, result in zip(differentiable, marked, strict=True):
                results[number] = result
        if captured.grad_mode is not None:
            torch.set_grad_enabled(bool(captured.grad_mode))
        return results

    def _run_any(self, models: list[Compiled], given: Sequence[Any], overlaps: Sequence[aliases.Overlap]) -> list[Any]:
        arguments = list(given)
        for overlap in overlaps:
            arguments[overlap.argument] = overlap.memory(given)
        for compiled in models:
            try:
                return compiled.run(arguments)
            except InputError:
                pass  # The export assumed more of the sizes than dynamo's guards do.
        with self._compiling:
            compiled = self._captured.compile(arguments, overlaps, export_again=bool(models))
        results = compiled.run(arguments)
        models.append(compiled)
        return results


class _WithoutBackward(torch.autograd.Function):
    """Ties results to the tensors that they came from, so that asking for a gradient fails instead of giving none."""

    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], *sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise UnsupportedError(
            "the tensorkiln backend is for inference and computes no gradients; train the model without torch.compile"
            ", or call the compiled part under torch.no_grad()"
        )
