"""From any source to the compiled parts of a language model."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from types import ModuleType
from typing import Any

from tensorkiln.compiler.options import Options, PublicOptions, declarations
from tensorkiln.compiler.pipeline import build, collecting_rarely
from tensorkiln.core.errors import ModelError, UnsupportedError
from tensorkiln.core.progress import Progress
from tensorkiln.runtime.bundle import Bundle
from tensorkiln.runtime.model import JustCompiled
from tensorkiln.text.decoder import Decoder
from tensorkiln.text.language_model import DECIDED_OPTIONS
from tensorkiln.text.packages import require
from tensorkiln.text.parts import DECODER, ENCODER, Parts
from tensorkiln.text.sources import Network, locate, locate_tokenizer, read_json
from tensorkiln.text.tokenizer import FILE as TOKENIZER_FILE


@collecting_rarely()
def compile_parts(
    source: object,
    tokenizer: object,
    context: int | None,
    threads: int | None,
    keywords: Mapping[str, Any],
    progress: Progress | None = None,
) -> Parts:
    if unknown := keywords.keys() - (declarations(PublicOptions).keys() - DECIDED_OPTIONS):
        raise TypeError(f"compile() got an unexpected keyword argument {min(unknown)!r}")
    if context is not None and not (isinstance(context, Integral) and context >= 16):
        raise ModelError(f"context must be None or an int from 16 up, got {context!r}")
    options, progress = Options(**keywords), progress or Progress()

    located = locate(source) if isinstance(source, str | os.PathLike) else None
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = locate_tokenizer(tokenizer)
    if located and located.onnx_file:
        from tensorkiln.text.onnx_export import import_export

        definition, chat = _read_tokenizer(located.folder if tokenizer is None else tokenizer, is_as_saved=True)
        imported = import_export(located.onnx_file, located.folder, context, options.passes)
    else:
        with progress.phase("trace"):
            checkpoint = _checkpoint_module()
            model = checkpoint.read_model(located.folder) if located else source
            checkpoint.require_decoder(model)
            definition, chat = _read_tokenizer(checkpoint.origin(model) if tokenizer is None else tokenizer)
            imported = checkpoint.import_checkpoint(model, context, has_half_cache=options.precision != "float32")
    if tokenizer is not None and definition is None:
        raise ModelError(f"the tokenizer has no {TOKENIZER_FILE}")

    def compiled(network: Network, name: str) -> Bundle:
        return build(network.source, replace(options, name=name, **network.options), progress)

    decoder = Decoder(compiled(imported.decoder, DECODER), threads)
    if len(decoder.manifest.caches) != len(decoder.outputs) - 1:
        raise UnsupportedError("the decoder does not only append to its caches, which generating needs")
    # An export that was traced on one token may have left out the causal mask, and nothing in the file says so.
    if located and located.onnx_file and options.target == "host" and decoder.looks_ahead():
        raise UnsupportedError(f"{located.onnx_file} has no causal mask beside its cache; compile its checkpoint")
    encoder = JustCompiled(compiled(imported.encoder, ENCODER), threads) if imported.encoder else None
    return Parts(replace(imported.settings, has_tokenizer=bool(definition), **chat), decoder, encoder, definition)


def _checkpoint_module() -> ModuleType:
    for package in ("torch", "transformers"):
        require(package, "compiling a checkpoint")
    from tensorkiln.text import checkpoint

    return checkpoint


def _read_tokenizer(tokenizer: object, is_as_saved: bool = False) -> tuple[bytes | None, dict[str, Any]]:
    """Its definition, and the settings for chat. With `is_as_saved`, a folder is read without transformers."""
    if tokenizer is None:
        return None, {}
    if not (is_as_saved and isinstance(tokenizer, Path)):
        with _checkpoint_module().tokenizer_files(tokenizer) as folder:
            return _read_tokenizer(folder, is_as_saved=True)
    if not (tokenizer / TOKENIZER_FILE).exists():
        return None, {}
    config = read_json(tokenizer / "special_tokens_map.json") | read_json(tokenizer / "tokenizer_config.json")
    template = config.get("chat_template")
    if (file := tokenizer / "chat_template.jinja").exists():
        template = file.read_text(encoding="utf-8")
    elif isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    # As transformers saves it, more than half of the file is indentation.
    definition = json.dumps(read_json(tokenizer / TOKENIZER_FILE), ensure_ascii=False, separators=(",", ":"))
    return definition.encode(), {"chat_template": template, "special_tokens": special_tokens}
