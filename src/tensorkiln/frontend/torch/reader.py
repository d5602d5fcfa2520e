"""Loads programs with PyTorch's own readers, and turns PyTorch's failures into ours."""

from __future__ import annotations

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.ao.quantization.fx._decomposed  # Defines the operators that a quantised program names.
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2

from tensorkiln.core.errors import DamagedModelError, TensorkilnError
from tensorkiln.frontend.torch.formats import archive_entries, describe


@contextmanager
def calling_torch(failure: type[TensorkilnError], what: str) -> Iterator[None]:
    """PyTorch's errors share no base, and its warnings here are about calls that the user did not make."""
    # Fake tensors log a traceback of each error before they raise it.
    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except TensorkilnError:
        raise
    except Exception as error:
        raise failure(f"{what}: {_gist(error)}") from error
    finally:
        log.disabled = was_disabled


def export(module: torch.nn.Module, inputs: tuple[Any, ...], **options: Any) -> ExportedProgram:
    """`torch.export.export`, without what only costs time here.

    With symbolic sizes, PyTorch's cache of fake tensors makes tracing a quarter slower.
    """
    with (
        mock.patch("torch.fx.config.do_not_emit_stack_traces", True),
        mock.patch("torch._dynamo.config.fake_tensor_cache_enabled", False),
    ):
        return torch.export.export(module, inputs, **options)


def _gist(error: Exception) -> str:
    """One line. TorchScript puts the cause after a traceback of its own."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return lines[-1] if "TorchScript" in lines[0] else " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]


def _as_file(source: object) -> io.BytesIO:
    assert isinstance(source, Path | bytes)
    return io.BytesIO(source.read_bytes() if isinstance(source, Path) else source)


def read_exported(source: object) -> ExportedProgram:
    if isinstance(source, ExportedProgram):
        return source
    # torch.export.load would log the cause of a failure with a traceback, and raise an error that lacks it.
    with calling_torch(DamagedModelError, f"PyTorch cannot load {describe(source)}"):
        programs = load_pt2(_as_file(source)).exported_programs
    if "model" not in programs:
        raise DamagedModelError(f"{describe(source)} holds no exported program; write it with torch.export.save")
    return programs["model"]


def read_script(source: object) -> torch.jit.ScriptModule:
    """A private copy, whose inputs have their types if it was traced."""
    with calling_torch(DamagedModelError, f"PyTorch cannot load {describe(source)}"):
        if isinstance(source, torch.jit.ScriptModule):
            source = source.save_to_buffer()
        assert isinstance(source, Path | bytes)
        is_traced = "traced_inputs.pkl" in archive_entries(source)
        load: Callable[..., torch.jit.ScriptModule] = torch.jit.load
        module = load(_as_file(source), "cpu", _restore_shapes=is_traced)
    if not hasattr(module, "forward"):
        raise DamagedModelError(f"{describe(source)} is a TorchScript module with no forward method")
    return module
