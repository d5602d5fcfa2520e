"""A transformers model's own code, traced into programs that keep the convention of `decoder.py`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

from tensorkiln.core import dim
from tensorkiln.core.errors import UnsupportedError
from tensorkiln.frontend.torch.reader import calling_torch, export
from tensorkiln.text.decoder import SOURCE
from tensorkiln.text.sources import Network, decoder_dimensions

Layers = Sequence[dict[str, torch.Tensor]]
"""The `key` and the `value` of each layer."""

_EXAMPLE_TOKENS, _EXAMPLE_PAST, _EXAMPLE_SOURCE = 3, 5, 7
"""They differ, and are above 1, so that tracing takes none for another or for a broadcast."""
_TYPICAL_SOURCE = 64


class _StoredLayer(DynamicLayer):  # type: ignore[misc]
    """Appends in the type of the stored cache. It keeps all positions, since the mask applies any sliding window."""

    def __init__(self, key: torch.Tensor, value: torch.Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = key, value, True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys = torch.cat([self.keys, keys.to(self.keys.dtype)], dim=-2)
        self.values = torch.cat([self.values, values.to(self.values.dtype)], dim=-2)
        return self.keys.to(keys.dtype), self.values.to(values.dtype)


def _as_cache(layers: Layers) -> Cache:
    cache = DynamicCache()
    cache.layers = [_StoredLayer(**layer) for layer in layers]
    return cache


def _as_layers(cache: Cache) -> Layers:
    return [{"key": layer.keys, "value": layer.values} for layer in cache.layers]


class _Step(torch.nn.Module):
    """From some tokens and the cache, to the logits after the last token and the longer cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # transformers has renamed the parameter, model by model.
        self.keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def forward(self, input_ids: torch.Tensor, past: Layers, encoded: Layers) -> dict[str, Any]:
        cache = _as_cache(past)
        if encoded:
            # The keys and values of cross-attention are given, so only the length of the encoder's result is read.
            unread = torch.zeros(1, encoded[0]["key"].shape[-2], self.model.config.hidden_size)
            both = EncoderDecoderCache(cache, _as_cache(encoded))
            inputs = {"decoder_input_ids": input_ids, "encoder_outputs": (unread,), self.keyword: both}
        else:
            inputs = {"input_ids": input_ids, self.keyword: cache}
        with self.model.get_output_embeddings().register_forward_pre_hook(_last_position):
            logits = self.model(**inputs, use_cache=True).logits
        return {"logits": logits[0, -1], "present": _as_layers(cache)}


def _last_position(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    (hidden,) = inputs
    return hidden.select(1, hidden.shape[1] - 1).unsqueeze(1)


class _Encoder(torch.nn.Module):
    """Gives the keys and values that the decoder's cross-attention makes of the source. The rest is dead code."""

    def __init__(self, model: Any, features: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.features = model, features

    def forward(self, source: torch.Tensor) -> dict[str, Layers]:
        return {"encoded": _as_layers(_first_cache(self.model, self.features(source)).cross_attention_cache)}


class LogMel(torch.nn.Module):
    """Whisper's features of a window of samples. Its feature extractor has the numbers, but cannot be traced."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.hop, self.window = extractor.hop_length, torch.hann_window(extractor.n_fft)
        self.filters = torch.tensor(extractor.mel_filters.T, dtype=torch.float32)

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(samples, len(self.window), self.hop, window=self.window, return_complex=True)
        power = torch.view_as_real(spectrum).square().sum(-1)[..., :-1]
        bels = (self.filters @ power).clamp(min=1e-10).log10()
        return (torch.maximum(bels, bels.max() - 8) + 4) / 4


def _first_cache(model: Any, source: torch.Tensor | None = None) -> Any:
    """That which the model leaves after one token. Its shapes say what no configuration says in one way."""
    token = torch.zeros(1, 1, dtype=torch.int64)
    inputs = {"input_ids": token} if source is None else {model.main_input_name: source, "decoder_input_ids": token}
    return next((x for x in model(**inputs, use_cache=True).values() if isinstance(x, Cache)), None)


def _examples(model: Any, cache: Any, length: int | None, dtype: torch.dtype) -> Layers:
    def example(x: torch.Tensor) -> torch.Tensor:
        return torch.zeros(*x.shape[:-2], length or x.shape[-2], x.shape[-1], dtype=dtype)

    layers = getattr(cache, "layers", [])
    if not layers or not all(type(layer).__name__ in ("DynamicLayer", "DynamicSlidingWindowLayer") for layer in layers):
        raise _has_other_state(model)
    return [{"key": example(layer.keys), "value": example(layer.values)} for layer in layers]


def _has_other_state(model: Any) -> UnsupportedError:
    return UnsupportedError(
        f"{type(model).__name__} keeps a state other than keys and values, which is not implemented"
    )


def _export(module: Any, inputs: tuple[Any, ...], shapes: tuple[Any, ...]) -> ExportedProgram:
    return export(module, inputs, dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=True)


def _along(layers: Layers, length: Any) -> list[dict[str, dict[int, Any]]]:
    return [{name: {x.dim() - 2: length} for name, x in layer.items()} for layer in layers]


def trace(model: Any, context: int, has_half_cache: bool, extractor: Any = None) -> tuple[Network, Network | None]:
    """The decoder, and any encoder. With a feature `extractor`, that takes a window of samples, and else token ids."""
    dtype = torch.float16 if has_half_cache else torch.float32
    with calling_torch(UnsupportedError, f"PyTorch cannot trace {type(model).__name__}"), torch.no_grad():
        encoded: Layers = []
        encoder, source_length = None, Dim.STATIC
        if model.config.is_encoder_decoder:
            features: torch.nn.Module
            if extractor is None:
                features, source = torch.nn.Identity(), torch.zeros(1, _EXAMPLE_SOURCE, dtype=torch.int64)
                source_length = Dim("source", min=1, max=context)
            else:
                features, source = LogMel(extractor), torch.zeros(1, extractor.n_samples)
            encoder = _export(_Encoder(model, features), (source,), ({1: source_length},))
            both = _first_cache(model, features(source))
            cache, encoded = (
                both.self_attention_cache,
                _examples(model, both.cross_attention_cache, None, torch.float32),
            )
        else:
            cache = _first_cache(model)
        tokens, past = torch.zeros(1, _EXAMPLE_TOKENS, dtype=torch.int64), _examples(model, cache, _EXAMPLE_PAST, dtype)
        shapes = (
            {1: Dim("tokens", min=1, max=context)},
            _along(past, Dim("past", min=0, max=context)),
            _along(encoded, source_length),
        )
        decoder = _export(_Step(model), (tokens, past, encoded), shapes)

    new, filled = decoder_dimensions(context)
    source_size = None if extractor else dim.Dim(SOURCE, min=1, max=context, typical=min(_TYPICAL_SOURCE, context))
    caches = _shapes("past", past, filled)
    options = {
        "shapes": {"input_ids": (1, new), **caches, **_shapes("encoded", encoded, source_size)},
        "state": {name: name.replace("past", "present") for name in caches},
    }
    encoder_options = {"shapes": {"source": (1, source_size)}} if source_size else {}
    return Network(decoder, options), Network(encoder, encoder_options) if encoder else None


def _shapes(prefix: str, layers: Layers, length: dim.Dim | None) -> dict[str, tuple[int | dim.Dim, ...]]:
    return {
        f"{prefix}_{number}_{name}": (*x.shape[:-2], length or x.shape[-2], x.shape[-1])
        for number, layer in enumerate(layers)
        for name, x in layer.items()
    }
