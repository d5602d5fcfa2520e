"""Where a language model comes from, and what each kind of source yields for the compiler."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from tensorkiln.core.dim import Dim
from tensorkiln.core.errors import ModelError
from tensorkiln.frontend.hub import PREFIX
from tensorkiln.text.decoder import CHUNK, PAST, TOKENS
from tensorkiln.text.packages import gist, require
from tensorkiln.text.settings import Settings

GENAI_CONFIG = "genai_config.json"
_CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_EXPORTS = ("model.onnx", "decoder_model_merged.onnx", "onnx/model.onnx", "onnx/decoder_model_merged.onnx")
_DESCRIPTIONS = ("*.json", "*.jinja", "*.model", "*.spm", "merges.txt", "vocab.txt")
_TYPICAL_PAST = 256
_DEFAULT_CONTEXT = 8192
"""For a model whose positions are relative, and that states no limit."""


@dataclass(frozen=True)
class Network:
    """A source for the compiler, with the options that it needs."""

    source: Any
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Imported:
    settings: Settings
    decoder: Network
    encoder: Network | None = None


@dataclass(frozen=True)
class Located:
    folder: Path
    """It has the configuration and the tokenizer."""
    onnx_file: Path | None


def decoder_dimensions(context: int) -> tuple[Dim, Dim]:
    most = min(CHUNK, context)
    return Dim(TOKENS, min=1, max=most, typical=most), Dim(PAST, max=context, typical=min(_TYPICAL_PAST, context))


def chosen_context(asked: int | None, limit: int | None) -> int:
    if asked and limit and asked > limit:
        raise ModelError(f"the context cannot be {asked}: the model has {limit} positions")
    return asked or limit or _DEFAULT_CONTEXT


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(file.read_bytes()) if file.exists() else {}
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {file}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{file} must hold a JSON object")
    return content


def locate(source: str | os.PathLike[str]) -> Located:
    """From the Hub, only the files of one form of the model are downloaded."""
    spec = os.fspath(source)
    path = _download(spec, _model_files) if spec.startswith(PREFIX) else Path(spec)
    if path.is_file() and path.suffix == ".onnx":
        # The Hub's repositories keep their exports in a folder below the configuration.
        is_below = not any((path.parent / name).exists() for name in ("config.json", GENAI_CONFIG))
        return Located(path.parent.parent if is_below and path.parent.name == "onnx" else path.parent, path)
    if not path.is_dir():
        raise ModelError(f"{spec} is not a folder, an ONNX file or hf:ORG/REPO")
    if genai := read_json(path / GENAI_CONFIG):
        return Located(path, path / genai.get("model", {}).get("decoder", {}).get("filename", _EXPORTS[0]))
    if found := next((name for name in (*_CHECKPOINTS, *_EXPORTS) if (path / name).exists()), None):
        return Located(path, path / found if found in _EXPORTS else None)
    raise ModelError(f"{spec} holds neither a transformers checkpoint nor an export of optimum or onnxruntime-genai")


def locate_tokenizer(source: str | os.PathLike[str]) -> Path:
    spec = os.fspath(source)
    folder = _download(spec, lambda names: ()) if spec.startswith(PREFIX) else Path(spec)
    if not folder.is_dir():
        raise ModelError(f"the tokenizer {spec} is not a folder or hf:ORG/REPO")
    return folder


def _model_files(names: set[str]) -> list[str]:
    """Patterns for the weights, given what a repository's folder has."""
    if GENAI_CONFIG in names:
        return ["*.onnx", "*.onnx.data"]
    if names & {*_CHECKPOINTS[:2]}:
        return ["model*.safetensors"]
    if names & {*_CHECKPOINTS}:
        return ["pytorch_model*.bin"]
    return [f"{name}*" for name in _EXPORTS if name in names][:1]


def _download(spec: str, choose: Callable[[set[str]], Iterable[str]]) -> Path:
    """`hf:ORG/REPO`, which a folder or an ONNX file in it may follow."""
    parts = spec.removeprefix(PREFIX).rstrip("/").split("/")
    if len(parts) < 2 or not all(parts):
        raise ModelError(f"{spec!r} must have the form hf:ORG/REPO")
    hub = require("huggingface_hub", f"fetching {spec}")
    repository, inside = "/".join(parts[:2]), PurePosixPath(*parts[2:])
    try:
        if inside.suffix == ".onnx":
            patterns = [f"{inside}*", *_DESCRIPTIONS]
        else:
            try:
                files = [*map(PurePosixPath, hub.list_repo_files(repository))]
            except Exception as error:  # Offline, an earlier download will do.
                try:
                    cached = Path(hub.hf_hub_download(repository, "config.json", local_files_only=True))
                except OSError:
                    raise error from None
                return cached.parent / inside
            names = {str(file.relative_to(inside)) for file in files if file.is_relative_to(inside)}
            patterns = [str(inside / pattern) for pattern in (*_DESCRIPTIONS, *choose(names))]
        return Path(hub.snapshot_download(repository, allow_patterns=patterns), inside)
    except Exception as error:
        raise ModelError(f"cannot fetch {spec}: {gist(error)}") from error
