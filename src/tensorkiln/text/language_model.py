"""The public face of a language model."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorkiln.text.parts import Parts
from tensorkiln.text.session import Prompt, Session

DECIDED_OPTIONS = ("shapes", "constants", "outputs", "state", "pixels", "name")
"""They would change the interface that `decoder.py` relies on."""


class LanguageModel:
    """A compiled decoder with its tokenizer and any encoder, from `compile` or `load`. Sessions run concurrently."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.context: int = parts.settings.context

    def generate(self, prompt: Prompt, **settings: Any) -> Iterator[str]:
        """`Session.generate`, in a new session."""
        return self.session().generate(prompt, **settings)

    def session(self, source: Prompt | None = None) -> Session:
        """An empty sequence. To `feed` a model that has an encoder, give the `source` that it is to encode."""
        return Session(self._parts, source)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it, atomically, to a new or empty folder or over an earlier language model."""
        self._parts.save(path)


def compile(
    source: object,
    *,
    tokenizer: object = None,
    context: int | None = None,
    threads: int | None = None,
    **options: Any,
) -> LanguageModel:
    """Compile a language model, with the options of `tensorkiln.compile`.

    Args:
        source: `hf:ORG/REPO` or a folder, with a transformers checkpoint or an export of optimum or onnxruntime-genai.
            Or one ONNX file of such an export, or a transformers model.
        tokenizer: `hf:ORG/REPO`, a folder or a transformers tokenizer. The default is the source's own, if it has one.
        context: The most tokens in a sequence. The default is the model's own limit.
        threads: How many threads a run uses. The default is the CPUs that the process may use.
    """
    from tensorkiln.text.compiling import compile_parts

    return LanguageModel(compile_parts(source, tokenizer, context, threads, options))


def load(path: str | os.PathLike[str], *, threads: int | None = None, share_weights: bool = False) -> LanguageModel:
    """Open a saved language model. It holds native code, and the arguments are those of `tensorkiln.load`."""
    return LanguageModel(Parts.read(Path(path), threads, share_weights))
